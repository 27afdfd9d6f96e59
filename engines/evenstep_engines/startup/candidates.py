"""The ways in which a policy can run here, best first: on each backend, with its precision, offloading and kernels.

`serve` takes the first that starts. `build`, `verify`, `capacity` and `doctor` take the first.
"""

import gc
import logging
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from evenstep_engines.backends import cuda, get_backend
from evenstep_engines.backends.base import Backend
from evenstep_engines.build_spec import PolicyBuildSpec, make_build_spec, resolve_precision
from evenstep_engines.errors import NO_MEMORY, EngineError, OutOfMemory, ParityError
from evenstep_engines.family import Calibration, Family
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.kernel_names import STOCK
from evenstep_engines.memory import free_memory, memory_needs
from evenstep_engines.observer import Observer, OnDevice, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.kernel_choice import reject_choice, with_asked_kernels, with_chosen_kernels
from evenstep_engines.startup.kernel_trials import backend_unsupported_reason
from evenstep_engines.startup.sharing import Shared
from evenstep_policy.errors import EvenstepError, SettingsError
from evenstep_policy.observation import Observation

logger = logging.getLogger(__name__)

T = TypeVar("T")

_ON_A_GPU = ("tensorrt", "tensorrt-opset20", "torch", "torch-uncompiled")
_ON_THE_CPU = ("onnxruntime", "torch")


@dataclass
class Candidate:
    """One way to start."""

    backend: Backend
    options: EngineOptions
    failure: EngineError | None = field(default=None, init=False)  # why it did not start, once it has been tried


C = TypeVar("C", bound=Candidate)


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


def survey_backends(options: EngineOptions) -> list[tuple[Backend, str | None]]:
    """The backend that was named, or all that `auto` considers here, best first, each with why it cannot serve."""
    automatic = _ON_A_GPU if cuda.compute_capability() else _ON_THE_CPU
    backends = map(get_backend, automatic if options.backend == "auto" else [options.backend])
    return [(backend, _unsupported_reason(backend, options)) for backend in backends]


def candidate_backends(options: EngineOptions) -> list[Backend]:
    """The backends that can serve, best first. Where none can, one is left to say why, and may still build."""
    surveyed = survey_backends(options)
    usable = [backend for backend, reason in surveyed if reason is None]
    if not usable:
        # Where kernels were asked for, torch has more to say about them than its uncompiled fallback.
        usable = [get_backend("torch") if options.asked_kernels and surveyed[1:] else surveyed[-1][0]]
    if surveyed[1:]:
        for backend, reason in surveyed:
            if backend not in usable:
                logger.info("backend auto: not %s, because %s", backend.label, reason)
        logger.info("backend auto: %s", ", then ".join(backend.label for backend in usable))
    resolve_precision(options, usable[0])
    return usable


def runnable(backend: Backend) -> Backend:
    if reason := backend.unavailable():
        raise SettingsError(f"backend {backend.label} cannot run here: {reason}")
    return backend


def start_first(candidates: Iterable[C], start: Callable[[C], T], observer: Observer) -> T:
    """Starts each candidate in turn until one works. If none does, the last one's error is raised."""
    failed: C | None = None
    for candidate in candidates:
        if failed is not None:
            _report_fallback(failed, candidate, observer)
            gc.collect()  # here, since the `except` block's traceback held what had been loaded
            torch.cuda.empty_cache()
        try:
            with blamed_on(candidate.backend, "start"):
                return start(candidate)
        except EngineError as error:
            # A new error, since the traceback of this one holds the failed engine's memory.
            failed, candidate.failure = candidate, type(error)(*error.args)
    assert failed and failed.failure
    raise failed.failure


def _report_fallback(failed: Candidate, following: Candidate, observer: Observer) -> None:
    label = failed.backend.label
    if following.options.offload_text != failed.options.offload_text:
        successor = f"{following.backend.label} --offload-text"
    else:
        successor = f"{label} --kernels {STOCK}" if following.backend is failed.backend else following.backend.label
    if cuda.is_lost():
        advice = f"the GPU cannot be used again by this process, so start with --backend {successor}"
        raise EngineError(f"{failed.failure}; {advice}")
    logger.error("FALLING BACK from %s to %s: %s", label, successor, str(failed.failure))
    if not successor.endswith(STOCK):  # the backend itself goes on serving
        observer.fell_back(failed.backend.label, "parity" if isinstance(failed.failure, ParityError) else "engine")


@contextmanager
def blamed_on(backend: Backend, action: str) -> Iterator[None]:
    """Runtimes raise errors of any type. Each becomes one line that another backend may get past."""
    try:
        yield
    except EvenstepError:
        raise
    except Exception as error:
        logger.debug("%s could not %s:\n%s", backend.label, action, traceback.format_exc())
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:500]
        if NO_MEMORY.search(cause):
            advice = "`evenstep doctor` says what it needs"
            cause = f"the GPU ran out of memory; a lower --max-rows or --offload-text needs less, and {advice}"
            if isinstance(error, MemoryError) or not backend.uses_gpu:
                cause = f"the host ran out of memory; {advice}"
            raise OutOfMemory(f"{backend.label} could not {action}: {cause}") from error
        raise EngineError(f"{backend.label} could not {action}: {cause}") from error


def _unsupported_reason(backend: Backend, options: EngineOptions) -> str | None:
    if options.precision not in (None, *backend.precisions):
        return f"it has no {options.precision}"
    for name in options.asked_kernels:
        if reason := backend_unsupported_reason(name, backend):
            return f"it cannot use {name}: {reason}"
    return backend.unavailable()
