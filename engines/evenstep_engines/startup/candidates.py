"""The ways in which a policy can run here, best first: on each backend, with its precision, offloading and kernels.

`serve` takes the first that starts. `build`, `verify`, `capacity` and `doctor` take the first.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Backend
from evenstep_engines.build_spec import PolicyBuildSpec, make_build_spec
from evenstep_engines.errors import OutOfMemory
from evenstep_engines.family import Calibration, Family
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.kernel_names import STOCK
from evenstep_engines.memory import free_memory, memory_needs
from evenstep_engines.observer import Observer, OnDevice, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.fallback import Candidate
from evenstep_engines.startup.kernel_choice import reject_choice, with_asked_kernels, with_chosen_kernels
from evenstep_engines.startup.sharing import Shared
from evenstep_policy.observation import Observation

logger = logging.getLogger(__name__)


@dataclass
class PolicyCandidate(Candidate):
    """Making one reads no weights. Its `options` have the precision and the offloading decided."""

    family: Family
    instead_of: "PolicyCandidate | None" = None  # the same with chosen kernels; if this one starts, they were to blame
    # The build with only the kernels that were asked for, once others are known to have been chosen.
    unchosen: PolicyBuildSpec | None = field(default=None, init=False)

    @property
    def largest_specs(self) -> list[GraphSpec]:
        return self.family.largest_specs(self.options, self.backend)

    def specs_to_load(self, shared: Shared | None) -> list[GraphSpec]:
        """Lists what it must have memory for, which leaves out what it can borrow."""
        return shared.lacking(self.largest_specs, self.options, self.backend) if shared else self.largest_specs

    def build_spec(
        self,
        calibration: Sequence[Observation],
        observer: Observer,
        on_device: OnDevice = run_here,
        time_kernels: bool = False,
    ) -> PolicyBuildSpec:
        """Says exactly what to build. That hashes the weights, and may calibrate FP8 and time the kernels."""
        scales = self.family.find_scales(self.options, self.backend, Calibration(calibration, observer, on_device))
        asked = with_asked_kernels(make_build_spec(self.family, self.options, self.backend, scales))
        chosen = with_chosen_kernels(asked, observer, time_kernels)
        self.unchosen = None if chosen is asked else asked
        return chosen

    def reject_kernels(self) -> None:
        """Keeps later starts from taking the chosen kernels, unless they only lacked memory, which may pass."""
        if self.unchosen and not isinstance(self.failure, OutOfMemory):
            reject_choice(self.unchosen, str(self.failure))


def candidates(
    family: Family,
    options: EngineOptions,
    backends: Sequence[Backend],
    by_free_memory: bool = True,
    shared: Shared | None = None,
) -> Iterator[PolicyCandidate]:
    """Yields each backend with the chosen kernels and then the stock ones, and then all again with the text offloaded.

    What comes next depends on the last candidate's `failure`: offloading follows only a lack of memory. It comes first
    where the GPU cannot hold the model, unless `by_free_memory` is false because a server may be using the GPU now.
    """

    def on(backend: Backend, options: EngineOptions) -> PolicyCandidate:
        return PolicyCandidate(backend, family.decide_precision(options, backend), family)

    family.check_options(options)
    rounds = [options]
    may_offload = options.offload_text is None and "offload_text" in family.options
    if may_offload and backends[0].uses_gpu and not cuda.shares_host_memory():
        rounds.append(replace(options, offload_text=True))
        if by_free_memory and not _fits_the_gpu(on(backends[0], options).specs_to_load(shared)):
            logger.warning("the GPU cannot hold the whole model, so the text tower stays on the host (--offload-text)")
            del rounds[0]
    for each in rounds:
        for backend in backends:
            yield (last := on(backend, each))
            if last.unchosen:
                if cuda.is_lost():  # the process must end, and the next one should not do the same
                    last.reject_kernels()
                yield (last := replace(on(backend, replace(each, kernels=STOCK)), instead_of=last))
        if not isinstance(last.failure, OutOfMemory):
            return


def _fits_the_gpu(specs: Sequence[GraphSpec]) -> bool:
    return memory_needs(specs, on_gpu=True).device <= free_memory(on_gpu=True).device
