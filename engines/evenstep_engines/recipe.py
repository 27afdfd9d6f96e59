"""Turns a checkpoint and the user's options into exactly what to build, on which backend."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from evenstep_engines import cuda
from evenstep_engines.backends import get_backend
from evenstep_engines.backends.base import Backend, GraphSpec, Scales
from evenstep_engines.costs import Costs, read_costs
from evenstep_engines.identity import Identity, execution_identity
from evenstep_engines.options import EngineOptions
from evenstep_engines.plan import Plan
from evenstep_policy.checkpoint import Checkpoint
from evenstep_policy.errors import CheckpointError, SettingsError
from evenstep_policy.graphs import GraphName
from evenstep_policy.policy import policy_geometry
from evenstep_policy.settings import PolicySettings, resolve_settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    """The graphs of one engine."""

    checkpoint: Checkpoint
    options: EngineOptions
    backend: Backend
    precision: str
    specs: list[GraphSpec]
    identities: dict[str, Identity]  # by graph


@dataclass(frozen=True)
class PolicyRecipe(Recipe):
    settings: PolicySettings
    costs: Costs | None


def candidate_backends(options: EngineOptions) -> Iterator[Backend]:
    """The one that was named, or those that `auto` would try here, best first."""
    if options.backend != "auto" or options.compile:
        yield get_backend("torch" if options.backend == "auto" else options.backend, options.compile)
        return
    has_gpu = cuda.compute_capability() is not None
    first = get_backend("tensorrt" if has_gpu else "onnxruntime")
    lacks_precision = options.precision not in (None, *first.precisions)
    if reason := f"it has no {options.precision}" if lacks_precision else first.unavailable():
        logger.info("backend auto: not %s, because %s", first.name, reason)
    else:
        logger.info("backend auto: %s, because torch sees %s GPU", first.name, "a" if has_gpu else "no")
        yield first
    logger.info("backend auto: torch")
    yield get_backend("torch")


def chosen_precision(options: EngineOptions, backend: Backend) -> str:
    precision = options.precision or backend.precisions[0]
    if precision not in backend.precisions:
        raise SettingsError(f"precision: got {precision!r}, backend {backend.name} has {', '.join(backend.precisions)}")
    return precision


def chosen_settings(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> PolicySettings:
    if checkpoint.not_a_policy:
        raise CheckpointError(f"{checkpoint.not_a_policy}; `serve --world-model` and `generate` can use it")
    return resolve_settings(checkpoint.config.family, checkpoint.stored_settings, overrides)


def chosen_plan(options: EngineOptions) -> Plan:
    chosen: dict[str, Any] = {"buckets": options.prompt_buckets, "max_rows": options.max_rows}
    return Plan(**{name: value for name, value in chosen.items() if value is not None})


def base_precision(options: EngineOptions, backend: Backend) -> str:
    """FP8 touches only the policy's generation tower's linear layers; all else keeps the backend's default."""
    precision = chosen_precision(options, backend)
    return backend.precisions[0] if precision == "fp8" else precision


def make_recipe(
    checkpoint: Checkpoint, settings: PolicySettings, options: EngineOptions, backend: Backend, scales: Scales | None
) -> PolicyRecipe:
    precision, base, plan = chosen_precision(options, backend), base_precision(options, backend), chosen_plan(options)
    geometry = policy_geometry(checkpoint.config, settings)
    specs = [
        GraphSpec(graph, checkpoint, geometry, plan, base, scales if graph == "denoise" else None)
        for graph in get_args(GraphName)
    ]
    identities: dict[str, Identity] = {
        spec.graph: execution_identity(spec, backend, options.cache_folder) for spec in specs
    }
    costs = None if options.costs is None else read_costs(options.costs, identities, plan.shapes())
    return PolicyRecipe(checkpoint, options, backend, precision, specs, identities, settings, costs)
