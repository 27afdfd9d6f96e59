"""Turns a checkpoint and the user's options into exactly what to build, on which backend."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from evenstep_engines.backends.base import Backend, GraphSpec, Scales
from evenstep_engines.cache.identity import Identity, execution_identity
from evenstep_engines.cosmos3.fp8_export import with_precision_decided
from evenstep_engines.options import EngineOptions
from evenstep_engines.plan import Plan
from evenstep_policy.checkpoint import Checkpoint
from evenstep_policy.cosmos3.checkpoint.config import FRAMES_PER_LATENT
from evenstep_policy.cosmos3.policy import policy_geometry
from evenstep_policy.cosmos3.settings import PolicySettings, resolve_settings, settings_warnings
from evenstep_policy.cosmos3.variants.pruning import pruned_geometry
from evenstep_policy.errors import CheckpointError, SettingsError
from evenstep_policy.graphs import PRUNED, TRIMMED, UNROUNDED, Geometry, Shape, VariantPlan
from evenstep_policy.model.fp8 import exported_scales, layer_paths
from evenstep_policy.model.weight_pool import WeightPool
from evenstep_policy.robots.registry import robot_for

_SHORT_ROW_TOKENS, _SHORT_ROWS = 512, 8  # LIBERO's rows have 266 tokens, and DROID's 3,093


@dataclass(frozen=True)
class BuildSpec:
    """The graphs of one engine."""

    checkpoint: Checkpoint
    options: EngineOptions
    backend: Backend
    precision: str
    specs: list[GraphSpec]
    identities: dict[str, Identity]  # by `GraphSpec.name`


@dataclass(frozen=True)
class PolicyBuildSpec(BuildSpec):
    settings: PolicySettings

    @property
    def answering(self) -> dict[str, Identity]:
        """The identities as fingerprints and recordings have them: with all that changes the answer, and no more."""
        identities = {spec.name: self.identities[spec.name] for spec in self.specs if spec.variant != TRIMMED}
        if (name := Shape("denoise", variant=UNROUNDED).name) in identities:
            identities[name] = {**identities[name], "steps": list(self.specs[0].plan.variants.unrounded_steps)}
        return identities


def chosen_precision(options: EngineOptions, backend: Backend) -> str:
    known = backend.precisions
    if (precision := options.precision or known[0]) not in known:
        raise SettingsError(f"precision: got {precision!r}, backend {backend.label} has {', '.join(known)}")
    return precision


def chosen_settings(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> PolicySettings:
    if checkpoint.not_a_policy:
        raise CheckpointError(f"{checkpoint.not_a_policy}; `serve --world-model` and `generate` can use it")
    settings = resolve_settings(checkpoint.config.family, checkpoint.stored_settings, overrides)
    checkpoint.training.require_settled(settings, checkpoint.stored_settings, overrides)
    return settings


def why_no_policy(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> str | None:
    """Why it can serve only as a world model: it is no policy, or one for a robot that nothing describes."""
    if checkpoint.not_a_policy:
        return checkpoint.not_a_policy
    settings = resolve_settings(checkpoint.config.family, checkpoint.stored_settings, overrides)
    return "; and ".join(checkpoint.training.why_not_droid(settings, checkpoint.stored_settings, overrides)) or None


def warnings_about(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> list[str]:
    """What a user should hear before this checkpoint drives a robot with these flags."""
    settings, stored = chosen_settings(checkpoint, overrides), checkpoint.stored_settings
    return [
        *robot_for(settings).warnings,
        *settings_warnings(settings, stored),
        *checkpoint.training.warnings(settings, stored, overrides),
    ]


def chosen_plan(options: EngineOptions) -> Plan:
    chosen: dict[str, Any] = {"buckets": options.prompt_buckets, "max_rows": options.max_rows}
    return Plan(**{name: value for name, value in chosen.items() if value is not None})


def policy_plan(options: EngineOptions, backend: Backend, geometry: Geometry) -> Plan:
    """A short row leaves a GPU waiting for its weights and for the host, so more of them share a call."""
    is_short = sum(count for _, count in geometry.tokens) <= _SHORT_ROW_TOKENS
    if options.max_rows is None and is_short and (backend.needs_gpu or backend.uses_gpu):
        options = replace(options, max_rows=_SHORT_ROWS)
    return chosen_plan(options)


def chosen_variants(options: EngineOptions) -> VariantPlan:
    first, last = options.unrounded_steps or (0, 0)
    if (first or last) and options.precision != "fp8":
        raise SettingsError("unrounded_steps: only fp8 uses it; add --precision fp8, or leave it out")
    return VariantPlan(options.keep_tokens, (first, last), options.trim_last_layer)


def base_precision(options: EngineOptions, backend: Backend) -> str:
    """FP8 touches only the policy's generation tower's linear layers; all else keeps the backend's default."""
    precision = chosen_precision(options, backend)
    return backend.precisions[0] if precision == "fp8" else precision


def policy_specs(
    checkpoint: Checkpoint, settings: PolicySettings, options: EngineOptions, backend: Backend, scales: Scales | None
) -> list[GraphSpec]:
    geometry = policy_geometry(checkpoint.config, settings)
    plan = replace(policy_plan(options, backend, geometry), variants=chosen_variants(options))
    encode = GraphSpec("encode", checkpoint, geometry, plan, base_precision(options, backend))
    prefill = replace(encode, graph="prefill", offloaded=bool(options.offload_text))
    denoise = replace(encode, graph="denoise", scales=scales, pool=WeightPool())
    return [encode, prefill, *_denoise_specs(denoise, settings, backend)]


def _denoise_specs(dense: GraphSpec, settings: PolicySettings, backend: Backend) -> list[GraphSpec]:
    """A built engine holds weights of its own, whereas torch's variants share them."""
    variants, specs, shared = dense.plan.variants, {"": dense}, not backend.builds
    if variants.kept_share is not None:
        frames = settings.action_chunk_size // FRAMES_PER_LATENT
        geometry = pruned_geometry(dense.geometry, frames, variants.kept_share)
        specs[""] = replace(dense, scored_frames=frames)
        specs[PRUNED] = replace(dense, variant=PRUNED, geometry=geometry, shares_weights=shared)
    if any(variants.unrounded_steps):
        specs[UNROUNDED] = replace(dense, variant=UNROUNDED, scales=None)
    if variants.trimmed:
        specs[TRIMMED] = replace(specs[variants.last], variant=TRIMMED, shares_weights=shared)
    return list(specs.values())


def largest_specs(
    checkpoint: Checkpoint, settings: PolicySettings, options: EngineOptions, backend: Backend
) -> list[GraphSpec]:
    """What a start must have memory for. FP8 saves some only in an export, since calibration runs in 16 bits."""
    options = with_precision_decided(checkpoint, settings, options, backend)
    scales = exported_scales(checkpoint) if options.precision == "fp8" else None
    if not scales and any(chosen_variants(options).unrounded_steps):  # it serves on more than calibration held
        scales = dict.fromkeys(layer_paths(checkpoint.config.num_hidden_layers), 1.0)
    return policy_specs(checkpoint, settings, options, backend, scales or None)


def make_build_spec(
    checkpoint: Checkpoint, settings: PolicySettings, options: EngineOptions, backend: Backend, scales: Scales | None
) -> PolicyBuildSpec:
    precision = chosen_precision(options, backend)
    specs = policy_specs(checkpoint, settings, options, backend, scales)
    identities = identities_of(specs, options, backend)
    return PolicyBuildSpec(checkpoint, options, backend, precision, specs, identities, settings)


def identities_of(specs: list[GraphSpec], options: EngineOptions, backend: Backend) -> dict[str, Identity]:
    return {spec.name: execution_identity(spec, backend, options.cache_folder) for spec in specs}
