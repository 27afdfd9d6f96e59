"""From a checkpoint to a warm policy, on the best backend that works."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from evenstep_engines.backends.base import Backend, Engine, HostEngine
from evenstep_engines.cache import Entry
from evenstep_engines.calibration import find_scales
from evenstep_engines.codecs import DiffusersCodecs
from evenstep_engines.costs import Costs
from evenstep_engines.events import Observer, OnDevice, run_here
from evenstep_engines.graphs import PlannedGraphs
from evenstep_engines.identity import Identity, policy_fingerprint
from evenstep_engines.launch import build_recipe, launch, load_engine, runnable, timed, with_fallback
from evenstep_engines.options import EngineOptions
from evenstep_engines.parity.gate import judge
from evenstep_engines.parity.verdict import Verdict
from evenstep_engines.recipe import (
    PolicyRecipe,
    Recipe,
    candidate_backends,
    chosen_precision,
    chosen_settings,
    make_recipe,
)
from evenstep_policy.checkpoint import Checkpoint, open_checkpoint
from evenstep_policy.observation import Observation
from evenstep_policy.policy import Policy
from evenstep_policy.prompts import PromptCache
from evenstep_policy.tokenizer import Tokenizer, load_tokenizer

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
    codecs: DiffusersCodecs  # loads nothing until it is used
    fingerprint: str
    startup_seconds: Mapping[str, float]  # by phase

    def close(self) -> None:
        self.policy.cache.clear()
        self.codecs.close()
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
    backend = runnable(next(backends))
    chosen_precision(options, backend)
    with timed(seconds, "open"):
        opened = _open(checkpoint, revision)
        tokenizer = load_tokenizer(opened)  # before the build, which may take minutes

    def load(backend: Backend) -> LoadedPolicy:
        with timed(seconds, "identity"):
            recipe = _recipe(opened, settings, options, backend, calibration, observer, on_device)
        return _load(recipe, tokenizer, observer, warm, on_device, seconds)

    return with_fallback(load, backend, backends, observer)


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
    return build_recipe(
        _recipe(_open(checkpoint, revision), settings, options, backend, calibration, observer), observer
    )


def verify_engines(
    checkpoint: CheckpointSource,
    settings: Mapping[str, Any],
    options: EngineOptions,
    observer: Observer = _SILENT,
    revision: str | None = None,
    calibration: Sequence[Observation] = (),
) -> tuple[Recipe, dict[str, Verdict]]:
    """Judges the engines that `load_policy` would try first, whatever verdicts are stored, and stores the new ones."""
    backend = runnable(next(candidate_backends(options)))
    recipe = _recipe(_open(checkpoint, revision), settings, options, backend, calibration, observer)
    entries = build_recipe(recipe, observer)
    engine = load_engine(recipe, entries)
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
    recipe: PolicyRecipe,
    tokenizer: Tokenizer,
    observer: Observer,
    warm: bool,
    on_device: OnDevice,
    seconds: dict[str, float],
) -> LoadedPolicy:
    with ExitStack() as on_failure:
        graphs, verdicts = launch(recipe, observer, warm, on_device, seconds)
        on_failure.callback(graphs.engine.close)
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
        codecs=DiffusersCodecs(recipe.checkpoint, graphs.device, graphs.dtype),
        fingerprint=policy_fingerprint(list(recipe.identities.values()), tokenizer.digest, recipe.settings),
        startup_seconds=seconds,
    )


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
) -> PolicyRecipe:
    settings = chosen_settings(checkpoint, overrides)
    is_fp8 = options.precision == "fp8"
    scales = find_scales(checkpoint, settings, options, calibration, observer, on_device) if is_fp8 else None
    return make_recipe(checkpoint, settings, options, backend, scales)
