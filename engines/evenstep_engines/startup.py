"""From a checkpoint to a warm policy: choose a backend, build, load, and run every planned shape once."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from evenstep_engines import cuda
from evenstep_engines.backends import get_backend
from evenstep_engines.backends.base import Backend, GraphSpec
from evenstep_engines.builder import Builder
from evenstep_engines.cache import EngineCache, Entry
from evenstep_engines.events import Observer
from evenstep_engines.graphs import PlannedGraphs
from evenstep_engines.identity import Identity, execution_identity, policy_fingerprint
from evenstep_engines.options import EngineOptions
from evenstep_engines.plan import Plan
from evenstep_policy.checkpoint import Checkpoint, open_checkpoint
from evenstep_policy.errors import SettingsError
from evenstep_policy.graphs import GraphName
from evenstep_policy.policy import Policy, policy_geometry
from evenstep_policy.prompts import PromptCache
from evenstep_policy.settings import PolicySettings, resolve_settings
from evenstep_policy.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

_SILENT = Observer()


@dataclass(frozen=True)
class LoadedPolicy:
    policy: Policy
    checkpoint: Checkpoint
    graphs: PlannedGraphs
    backend: str
    precision: str
    device_name: str
    identities: Mapping[str, Identity]  # by graph
    fingerprint: str

    def close(self) -> None:
        self.graphs.engine.close()


@dataclass(frozen=True)
class Recipe:
    """What to build and load, with everything resolved."""

    checkpoint: Checkpoint
    settings: PolicySettings
    options: EngineOptions
    backend: Backend
    specs: list[GraphSpec]
    identities: dict[str, Identity]


def load_policy(
    checkpoint: Checkpoint | Path | str,
    settings: Mapping[str, Any],
    options: EngineOptions,
    observer: Observer = _SILENT,
    revision: str | None = None,
    warm: bool = True,
) -> LoadedPolicy:
    """`settings` override the checkpoint's. Without `warm`, the first call of each shape counts as a recompile."""
    backend = _choose_backend(options)
    if reason := backend.unavailable():
        raise SettingsError(f"backend {backend.name} cannot run here: {reason}")
    recipe = _recipe(checkpoint, revision, settings, options, backend)
    tokenizer = load_tokenizer(recipe.checkpoint)  # before the build, which may take minutes
    folders = [entry.path for entry in _build(recipe, observer)] or [Path()] * len(recipe.specs)
    with ExitStack() as on_failure:
        engine = backend.load(list(zip(recipe.specs, folders, strict=True)))
        on_failure.callback(engine.close)
        graphs = PlannedGraphs(engine, recipe.specs, observer)
        shapes = graphs.plan.shapes() if warm else []
        for done, shape in enumerate(shapes, 1):
            graphs.warm(shape)
            observer.progress("warming shapes", done, len(shapes))
        cache = PromptCache(options.prompt_cache_bytes)
        policy = Policy(recipe.checkpoint.config, recipe.settings, tokenizer, graphs, cache)
        on_failure.pop_all()
    fingerprint = policy_fingerprint(list(recipe.identities.values()), tokenizer.digest, recipe.settings)
    precision, device_name = recipe.specs[0].precision, backend.device_name()
    return LoadedPolicy(
        policy, recipe.checkpoint, graphs, backend.name, precision, device_name, recipe.identities, fingerprint
    )


def build_engines(
    checkpoint: Checkpoint | Path | str,
    settings: Mapping[str, Any],
    options: EngineOptions,
    observer: Observer = _SILENT,
    revision: str | None = None,
) -> list[Entry]:
    """The backend need not be able to run them here."""
    return _build(_recipe(checkpoint, revision, settings, options, _choose_backend(options)), observer)


def _choose_backend(options: EngineOptions) -> Backend:
    if options.backend != "auto":
        return get_backend(options.backend)
    for name in ("tensorrt", "torch") if cuda.compute_capability() else ("onnxruntime", "torch"):
        backend = get_backend(name)
        lacks_precision = options.precision not in (None, *backend.precisions)
        if not (reason := f"it has no {options.precision}" if lacks_precision else backend.unavailable()):
            break
        logger.info("backend auto: not %s, because %s", name, reason)
    logger.info("backend auto: %s, because torch sees %s GPU", name, "a" if cuda.compute_capability() else "no")
    return backend


def _recipe(
    source: Checkpoint | Path | str,
    revision: str | None,
    overrides: Mapping[str, Any],
    options: EngineOptions,
    backend: Backend,
) -> Recipe:
    precision = options.precision or backend.precisions[0]
    if precision not in backend.precisions:
        raise SettingsError(f"precision: got {precision!r}, backend {backend.name} has {', '.join(backend.precisions)}")
    chosen: dict[str, Any] = {"buckets": options.prompt_buckets, "max_rows": options.max_rows}
    plan = Plan(**{name: value for name, value in chosen.items() if value is not None})
    checkpoint = source if isinstance(source, Checkpoint) else open_checkpoint(source, revision)
    settings = resolve_settings(checkpoint.config.family, checkpoint.stored_settings, overrides)
    geometry = policy_geometry(checkpoint.config, settings)
    specs = [GraphSpec(graph, checkpoint, geometry, plan, precision) for graph in get_args(GraphName)]
    identities: dict[str, Identity] = {
        spec.graph: execution_identity(spec, backend, options.cache_folder) for spec in specs
    }
    return Recipe(checkpoint, settings, options, backend, specs, identities)


def _build(recipe: Recipe, observer: Observer) -> list[Entry]:
    if not recipe.backend.builds:
        return []
    cache, entries = EngineCache(recipe.options.cache_folder, observer), []
    with ExitStack() as stack:
        builder = Builder(stack)
        observer.progress("building engines", 0, len(recipe.specs))
        for spec in recipe.specs:
            entries.append(cache.fetch(spec, recipe.identities[spec.graph], builder))
            observer.progress("building engines", len(entries), len(recipe.specs))
    return entries
