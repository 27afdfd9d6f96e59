"""From a checkpoint to a warm policy: build, load, verify, and run every planned shape once."""

import gc
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from evenstep_engines.backends.base import Backend, Engine, HostEngine
from evenstep_engines.builder import Builder
from evenstep_engines.cache import EngineCache, Entry
from evenstep_engines.calibration import find_scales
from evenstep_engines.costs import Costs
from evenstep_engines.errors import EngineError, ParityError
from evenstep_engines.events import Observer, OnDevice, run_here
from evenstep_engines.graphs import PlannedGraphs
from evenstep_engines.identity import Identity, policy_fingerprint
from evenstep_engines.options import EngineOptions
from evenstep_engines.parity.gate import judge, require_passed
from evenstep_engines.parity.verdict import Verdict
from evenstep_engines.recipe import Recipe, candidate_backends, chosen_precision, chosen_settings, make_recipe
from evenstep_policy.checkpoint import Checkpoint, open_checkpoint
from evenstep_policy.errors import SettingsError
from evenstep_policy.observation import Observation
from evenstep_policy.policy import Policy
from evenstep_policy.prompts import PromptCache
from evenstep_policy.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)

_SILENT = Observer()

CheckpointSource = Checkpoint | Path | str


@dataclass(frozen=True)
class LoadedPolicy:
    policy: Policy
    checkpoint: Checkpoint
    graphs: PlannedGraphs
    backend: str
    precision: str
    device_name: str
    identities: Mapping[str, Identity]  # by graph
    verdicts: Mapping[str, Verdict]  # by graph; empty where the backend is the reference itself
    costs: Costs | None
    fingerprint: str
    startup_seconds: Mapping[str, float]  # by phase

    def close(self) -> None:
        self.policy.cache.clear()
        self.graphs.engine.close()


def load_policy(
    checkpoint: CheckpointSource,
    settings: Mapping[str, Any],
    options: EngineOptions,
    observer: Observer = _SILENT,
    revision: str | None = None,
    warm: bool = True,
    calibration: Sequence[Observation] = (),
    on_device: OnDevice = run_here,
) -> LoadedPolicy:
    """`settings` override the checkpoint's. Without `warm`, the first call of each shape counts as a recompile.

    All computing on the device goes through `on_device` in short pieces, so another policy can serve meanwhile.
    """
    backends, seconds = candidate_backends(options), dict[str, float]()
    backend = _runnable(next(backends))
    chosen_precision(options, backend)
    with _timed(seconds, "open"):
        opened = _open(checkpoint, revision)
        tokenizer = load_tokenizer(opened)  # before the build, which may take minutes
    while True:
        try:
            with _timed(seconds, "identity"):
                recipe = _recipe(opened, settings, options, backend, calibration, observer, on_device)
            return _load(recipe, tokenizer, observer, warm, on_device, seconds)
        except EngineError as error:
            if (following := next(backends, None)) is None:
                raise
            logger.error("FALLING BACK from %s to %s: %s", backend.name, following.name, error)
            observer.fell_back(backend.name, "parity" if isinstance(error, ParityError) else "engine")
            backend = following
        gc.collect()  # the failed engine's device memory


def build_engines(
    checkpoint: CheckpointSource,
    settings: Mapping[str, Any],
    options: EngineOptions,
    observer: Observer = _SILENT,
    revision: str | None = None,
    calibration: Sequence[Observation] = (),
) -> list[Entry]:
    """The backend need not be able to run them here."""
    backend = next(candidate_backends(options))
    chosen_precision(options, backend)
    return _build(_recipe(_open(checkpoint, revision), settings, options, backend, calibration, observer), observer)


def verify_engines(
    checkpoint: CheckpointSource,
    settings: Mapping[str, Any],
    options: EngineOptions,
    observer: Observer = _SILENT,
    revision: str | None = None,
    calibration: Sequence[Observation] = (),
) -> tuple[Recipe, dict[str, Verdict]]:
    """Judges the engines that `load_policy` would try first, whatever verdicts are stored, and stores the new ones."""
    backend = _runnable(next(candidate_backends(options)))
    recipe = _recipe(_open(checkpoint, revision), settings, options, backend, calibration, observer)
    entries = _build(recipe, observer)
    engine = _load_engine(recipe, entries)
    try:
        return recipe, judge(recipe, engine, entries, observer, run_here, again=True)
    finally:
        engine.close()


def outline_policy(
    checkpoint: CheckpointSource,
    settings: Mapping[str, Any],
    options: EngineOptions,
    revision: str | None = None,
    calibration: Sequence[Observation] = (),
) -> tuple[Policy, Costs | None]:
    """A policy without engines, which can say what calls a request would make but cannot make them."""
    opened = _open(checkpoint, revision)
    recipe = _recipe(opened, settings, options, next(candidate_backends(options)), calibration, _SILENT)
    graphs = PlannedGraphs(cast(Engine, HostEngine()), recipe.specs, _SILENT)
    return Policy(opened.config, recipe.settings, load_tokenizer(opened), graphs, PromptCache(0)), recipe.costs


def _load(
    recipe: Recipe, tokenizer: Tokenizer, observer: Observer, warm: bool, on_device: OnDevice, seconds: dict[str, float]
) -> LoadedPolicy:
    with _timed(seconds, "engines"):
        entries = _build(recipe, observer)
    with ExitStack() as on_failure:
        with _timed(seconds, "load"):
            engine = _load_engine(recipe, entries)
        on_failure.callback(engine.close)
        with _timed(seconds, "verify"):
            is_reference = recipe.backend.is_eager and recipe.precision == "fp32"
            verdicts = {} if is_reference else judge(recipe, engine, entries, observer, on_device)
            require_passed(recipe, verdicts)
        graphs = PlannedGraphs(engine, recipe.specs, observer)
        with _timed(seconds, "warm"):
            shapes = graphs.plan.shapes() if warm else []
            for done, shape in enumerate(shapes, 1):
                on_device(partial(graphs.warm, shape))
                observer.progress("warming shapes", done, len(shapes))
        cache = PromptCache(recipe.options.prompt_cache_bytes)
        policy = on_device(partial(Policy, recipe.checkpoint.config, recipe.settings, tokenizer, graphs, cache))
        on_failure.pop_all()
    return LoadedPolicy(
        policy=policy,
        checkpoint=recipe.checkpoint,
        graphs=graphs,
        backend=recipe.backend.name,
        precision=recipe.precision,
        device_name=recipe.backend.device_name(),
        identities=recipe.identities,
        verdicts=verdicts,
        costs=recipe.costs,
        fingerprint=policy_fingerprint(list(recipe.identities.values()), tokenizer.digest, recipe.settings),
        startup_seconds=seconds,
    )


def _runnable(backend: Backend) -> Backend:
    if reason := backend.unavailable():
        raise SettingsError(f"backend {backend.name} cannot run here: {reason}")
    return backend


def _open(source: CheckpointSource, revision: str | None) -> Checkpoint:
    return source if isinstance(source, Checkpoint) else open_checkpoint(source, revision)


def _recipe(
    checkpoint: Checkpoint,
    overrides: Mapping[str, Any],
    options: EngineOptions,
    backend: Backend,
    calibration: Sequence[Observation],
    observer: Observer,
    on_device: OnDevice = run_here,
) -> Recipe:
    settings = chosen_settings(checkpoint, overrides)
    is_fp8 = options.precision == "fp8"
    scales = find_scales(checkpoint, settings, options, calibration, observer, on_device) if is_fp8 else None
    return make_recipe(checkpoint, settings, options, backend, scales)


def _build(recipe: Recipe, observer: Observer) -> list[Entry]:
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


def _load_engine(recipe: Recipe, entries: list[Entry]) -> Engine:
    folders = [entry.path for entry in entries] or [Path()] * len(recipe.specs)
    return recipe.backend.load(list(zip(recipe.specs, folders, strict=True)))


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        seconds[phase] = seconds.get(phase, 0.0) + time.perf_counter() - started
