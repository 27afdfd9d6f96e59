"""From a recipe to graphs that are ready to serve: build, load, verify, and run every planned shape once."""

import gc
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from evenstep_engines.backends.base import Backend, Engine
from evenstep_engines.builder import Builder
from evenstep_engines.cache import EngineCache, Entry
from evenstep_engines.errors import EngineError, ParityError
from evenstep_engines.events import Observer, OnDevice
from evenstep_engines.graphs import PlannedGraphs
from evenstep_engines.parity.gate import judge, require_passed
from evenstep_engines.parity.verdict import Verdict
from evenstep_engines.recipe import Recipe
from evenstep_policy.errors import SettingsError

logger = logging.getLogger(__name__)

T = TypeVar("T")


def launch(
    recipe: Recipe, observer: Observer, warm: bool, on_device: OnDevice, seconds: dict[str, float]
) -> tuple[PlannedGraphs, dict[str, Verdict]]:
    """Adds the time of each phase to `seconds`. The caller closes the engine."""
    with timed(seconds, "engines"):
        entries = build_recipe(recipe, observer)
    with ExitStack() as on_failure:
        with timed(seconds, "load"):
            engine = load_engine(recipe, entries)
        on_failure.callback(engine.close)
        with timed(seconds, "verify"):
            is_reference = recipe.backend.is_eager and recipe.precision == "fp32"
            verdicts = {} if is_reference else judge(recipe, engine, entries, observer, on_device)
            require_passed(recipe, verdicts)
        graphs = PlannedGraphs(engine, recipe.specs, observer)
        with timed(seconds, "warm"):
            shapes = [shape for spec in recipe.specs if warm for shape in spec.plan.shapes(spec.graph)]
            for done, shape in enumerate(shapes, 1):
                on_device(partial(graphs.warm, shape))
                observer.progress("warming shapes", done, len(shapes))
        on_failure.pop_all()
    return graphs, verdicts


def with_fallback(load: Callable[[Backend], T], backend: Backend, others: Iterator[Backend], observer: Observer) -> T:
    """Loads on `backend`, and whenever its engines fail, on the next of `others`."""
    while True:
        try:
            return load(backend)
        except EngineError as error:
            if (following := next(others, None)) is None:
                raise
            logger.error("FALLING BACK from %s to %s: %s", backend.name, following.name, error)
            observer.fell_back(backend.name, "parity" if isinstance(error, ParityError) else "engine")
            backend = following
        gc.collect()  # the failed engine's device memory


def runnable(backend: Backend) -> Backend:
    if reason := backend.unavailable():
        raise SettingsError(f"backend {backend.name} cannot run here: {reason}")
    return backend


def build_recipe(recipe: Recipe, observer: Observer) -> list[Entry]:
    if not recipe.backend.builds:
        return []
    cache, entries = EngineCache(recipe.options.cache_folder, observer, recipe.options.build), []
    with ExitStack() as stack:
        builder = Builder(stack)
        observer.progress("building engines", 0, len(recipe.specs))
        for spec in recipe.specs:
            entries.append(cache.fetch(spec, recipe.identities[spec.graph], builder))
            observer.progress("building engines", len(entries), len(recipe.specs))
    return entries


def load_engine(recipe: Recipe, entries: list[Entry]) -> Engine:
    folders = [entry.path for entry in entries] or [Path()] * len(recipe.specs)
    return recipe.backend.load(list(zip(recipe.specs, folders, strict=True)))


@contextmanager
def timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        seconds[phase] = seconds.get(phase, 0.0) + time.perf_counter() - started
