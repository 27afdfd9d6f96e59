"""From a build spec to graphs that are ready to serve: build, load, verify, and run every planned shape once."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import torch

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Backend, Engine, GraphSpec
from evenstep_engines.backends.offload import OffloadingEngine
from evenstep_engines.backends.torch.forms import has_our_kernels
from evenstep_engines.build_spec import BuildSpec, uses_gpu
from evenstep_engines.cache.build_process import Builder
from evenstep_engines.cache.engines import EngineCache, Entry
from evenstep_engines.cache.verdict import Verdict
from evenstep_engines.loading.fallback import blamed_on
from evenstep_engines.memory import require_memory
from evenstep_engines.observer import Observer, OnDevice
from evenstep_engines.parity.gate import judge, require_passed
from evenstep_engines.runner import GraphRunner


def launch(
    build: BuildSpec, observer: Observer, warm: bool, on_device: OnDevice, seconds: dict[str, float]
) -> tuple[GraphRunner, dict[str, Verdict]]:
    """Adds the time of each phase to `seconds`. The caller closes the engine."""
    backend = build.backend
    require_memory(build.specs, uses_gpu(backend))
    with timed(seconds, "engines"), blamed_on(backend, "build its engines"):
        entries = fetch_engines(build, observer)
    with ExitStack() as on_failure:
        with timed(seconds, "load"):
            engine = load_engine(build, entries)
        on_failure.callback(close_failed, engine)
        with timed(seconds, "verify"), blamed_on(backend, "get through the parity gate"):
            is_reference = backend.is_eager and build.precision == "fp32"
            verdicts = {} if is_reference else judge(build, engine, entries, observer, on_device)
            require_passed(build, verdicts)
        graphs = GraphRunner(engine, build.specs, observer)
        warm_up(graphs, build.specs if warm else (), backend, observer, on_device, seconds)
        if uses_gpu(backend):
            # Small requests would cut up the blocks of the longest prompt, and a small card could never get them back.
            on_device(torch.cuda.empty_cache)
        on_failure.pop_all()
    return graphs, verdicts


def warm_up(
    graphs: GraphRunner,
    specs: Sequence[GraphSpec],
    backend: Backend,
    observer: Observer,
    on_device: OnDevice,
    seconds: dict[str, float],
) -> None:
    with timed(seconds, "warm"), blamed_on(backend, "warm up"):
        shapes = [shape for spec in specs for shape in spec.plan.shapes(spec.name)]
        for done, shape in enumerate(shapes, 1):
            on_device(partial(graphs.warm, shape))
            observer.progress("warming shapes", done, len(shapes))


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
            entries.append(cache.fetch(spec, build.identities[spec.name], builder))
            observer.progress(phase, len(entries), len(specs))
    return entries


def load_engine(build: BuildSpec, entries: list[Entry]) -> Engine:
    backend, folders = build.backend, {entry.graph: entry.path for entry in entries}
    built = [(spec, folders.get(spec.name, Path())) for spec in build.specs if not spec.offloaded]
    with blamed_on(backend, "load its engines"), ExitStack() as on_failure:
        with cuda.loading() if uses_gpu(backend) else nullcontext():
            engine = backend.load(built)
            on_failure.callback(close_failed, engine)
            for spec in build.specs:
                if spec.offloaded:
                    engine = OffloadingEngine(engine, spec, has_our_kernels(backend, engine.device))
        torch.cuda.empty_cache()  # what the loader's stream has freed, no other stream can reuse
        on_failure.pop_all()
    return engine


def close_failed(engine: Engine) -> None:
    """A broken engine may fail to close too, which must not hide what broke it."""
    with suppress(Exception):
        engine.close()


@contextmanager
def timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        seconds[phase] = seconds.get(phase, 0.0) + time.perf_counter() - started
