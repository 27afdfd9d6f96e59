"""From a build spec to graphs that are ready to serve: build, load, verify, and run every planned shape once."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Engine
from evenstep_engines.backends.offload import StreamedTower
from evenstep_engines.backends.torch import has_our_kernels
from evenstep_engines.build_spec import BuildSpec
from evenstep_engines.cache.build_process import Builder
from evenstep_engines.cache.engines import EngineCache, Entry
from evenstep_engines.cache.identity import tensors_digest
from evenstep_engines.cache.verdict import Verdict
from evenstep_engines.memory import require_memory
from evenstep_engines.observer import Observer, OnDevice, run_here
from evenstep_engines.parity.gate import judge, require_passed
from evenstep_engines.plan import Plan
from evenstep_engines.runner import GraphRunner
from evenstep_engines.startup.candidates import blamed_on
from evenstep_engines.startup.devices import SpreadEngine, other_devices
from evenstep_engines.startup.sharing import Shared, SharingEngine

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launcher:
    observer: Observer
    warm: bool = True
    on_device: OnDevice = run_here
    shared: Shared = field(default_factory=Shared)
    only_judges: bool = False  # measures anew whatever is stored, and leaves a failure to the caller
    seconds: dict[str, float] = field(default_factory=dict)  # by phase, over all of its launches

    def launch(self, build: BuildSpec, together: Plan | None = None) -> tuple[GraphRunner, dict[str, Verdict]]:
        """Starts `build` on every device, each with its own memory check and gate. The caller closes the engine.

        `together` is the plan of several devices as one, where that has more rows than each engine's own.
        """
        backend, specs, others = build.backend, build.specs, list(other_devices(build))
        if others and not backend.uses_gpu:
            logger.warning(
                "--devices: this backend runs on the CPU, so its engines take turns and are no faster than one"
            )
        with ExitStack() as stack:
            first, verdicts = self._verified(build, self.shared, self.on_device, stack)
            engines: list[Engine] = [first]
            for device, part in others:
                with cuda.selected(device):
                    further, own = self._verified(part, Shared(), partial(self._on_selected, device), stack)
                engines.append(further)
                verdicts |= {graph: Verdict(verdicts[graph].checks + each.checks) for graph, each in own.items()}
            if others:
                specs = [replace(spec, plan=together or spec.plan) for spec in specs]
            graphs = GraphRunner(SpreadEngine(engines, specs) if others else first, specs, self.observer)
            first.pass_on(graphs)
            with self.timed("warm"), blamed_on(backend, "warm up"):
                shapes = [shape for spec in specs for shape in spec.plan.shapes(spec.name)] if self.warm else []
                shapes = [shape for shape in shapes if shape not in graphs.warmup_seconds]
                for done, shape in enumerate(shapes, 1):
                    self.on_device(partial(graphs.warm, shape))
                    self.observer.progress("warming shapes", done, len(shapes))
            if backend.uses_gpu:
                # Small requests would cut up the longest prompt's blocks, and a small card could never get them back.
                self.on_device(torch.cuda.empty_cache)
            if self.warm:
                first.lend(verdicts, graphs.warmup_seconds)
        return graphs, verdicts

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - started

    def _verified(
        self, build: BuildSpec, shared: Shared, on_device: OnDevice, stack: ExitStack
    ) -> tuple[SharingEngine, dict[str, Verdict]]:
        """Loads and judges the current device's engine, which `stack` closes after a failure."""
        backend, engine = build.backend, SharingEngine(shared, build)
        stack.enter_context(closed_on_failure(engine))
        own = BuildSpec(build.options, backend, [spec for spec in build.specs if spec.name not in engine.borrowed])
        require_memory(own.specs, backend.uses_gpu)
        with self.timed("engines"), blamed_on(backend, "build its engines"):
            entries = fetch_engines(own, self.observer)
        with self.timed("load"):
            engine.take_over(_load_engine(own, entries), own.specs)
        verdicts = {str(each.spec.graph): each.verdict for each in engine.borrowed.values() if each.verdict}
        is_reference = backend.is_eager and build.precision == "fp32"
        with self.timed("verify"), blamed_on(backend, "get through the parity gate"):
            if self.only_judges or not is_reference:
                verdicts |= judge(build, engine, entries, self.observer, on_device, self.only_judges, engine.borrowed)
        if not self.only_judges:
            require_passed(build, verdicts)
        return engine, verdicts

    def _on_selected(self, device: torch.device, work: Callable[[], Any]) -> Any:
        return self.on_device(cuda.selected(device)(work))


def fetch_engines(build: BuildSpec, observer: Observer, retry_failed: bool = False) -> list[Entry]:
    if not build.backend.builds:
        return []
    cache = EngineCache(build.options.cache_folder, observer, build.options.build, retry_failed)
    specs, entries = [spec for spec in build.specs if not spec.offloaded], []
    phase = "building engines" if build.options.build else "finding engines"
    with ExitStack() as stack:
        builder = Builder(stack)
        observer.progress(phase, 0, len(specs))
        for spec in specs:
            tensors = tensors_digest(spec, build.options.cache_folder)
            entries.append(cache.fetch(spec, build.identities[spec.name], builder, tensors))
            observer.progress(phase, len(entries), len(specs))
    return entries


def _load_engine(build: BuildSpec, entries: list[Entry]) -> Engine:
    backend, folders = build.backend, {entry.graph: entry.path for entry in entries}
    built = [(spec, folders.get(spec.name, Path())) for spec in build.specs if not spec.offloaded]
    offloaded = [spec for spec in build.specs if spec.offloaded]
    with blamed_on(backend, "load its engines"), ExitStack() as stack:
        with cuda.loading(backend.uses_gpu):
            engine = backend.load(built)
            stack.enter_context(closed_on_failure(engine))
            triton = has_our_kernels(backend, engine.device)
            engine.modules |= {spec.name: StreamedTower(spec, engine.device, triton) for spec in offloaded}
        torch.cuda.empty_cache()  # what the loader's stream has freed, no other stream can reuse
    return engine


@contextmanager
def closed_on_failure(engine: Engine) -> Iterator[None]:
    """Closes `engine` if the block fails. It may fail to close too, which must not hide what broke it."""
    try:
        yield
    except BaseException:
        with suppress(Exception), cuda.selected(engine.device):
            engine.close()
        raise
