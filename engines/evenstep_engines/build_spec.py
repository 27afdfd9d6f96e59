"""Turns a checkpoint and the user's options into exactly what to build, on which backend."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from evenstep_engines.backends.base import Backend
from evenstep_engines.cache.identity import Identity, execution_identity
from evenstep_engines.family import Family
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.options import EngineOptions
from evenstep_policy.errors import SettingsError
from evenstep_policy.model.fp8 import Scales


@dataclass(frozen=True)
class BuildSpec:
    """The graphs of one engine."""

    options: EngineOptions
    backend: Backend
    precision: str
    specs: list[GraphSpec]
    identities: dict[str, Identity]  # by `GraphSpec.name`

    def without(self, names: Collection[str]) -> "BuildSpec":
        specs = [spec for spec in self.specs if spec.name not in names]
        identities = {name: each for name, each in self.identities.items() if name not in names}
        return BuildSpec(self.options, self.backend, self.precision, specs, identities)


@dataclass(frozen=True)
class PolicyBuildSpec(BuildSpec):
    family: Family

    @property
    def answering(self) -> dict[str, Identity]:
        """The identities as fingerprints and recordings have them: with all that changes the answer, and no more."""
        return {
            spec.name: {**self.identities[spec.name], **({"steps": list(spec.steps)} if spec.steps else {})}
            for spec in self.specs
            if spec.changes_answer
        }


def resolve_precision(options: EngineOptions, backend: Backend) -> str:
    known = backend.precisions
    if (precision := options.precision or known[0]) not in known:
        raise SettingsError(f"precision: got {precision!r}, backend {backend.label} has {', '.join(known)}")
    return precision


def base_precision(options: EngineOptions, backend: Backend) -> str:
    """Returns the precision around the few layers that FP8 touches, which is then the backend's default."""
    precision = resolve_precision(options, backend)
    return backend.precisions[0] if precision == "fp8" else precision


def make_build_spec(family: Family, options: EngineOptions, backend: Backend, scales: Scales | None) -> PolicyBuildSpec:
    precision, specs = resolve_precision(options, backend), family.specs(options, backend, scales)
    return PolicyBuildSpec(options, backend, precision, specs, identities_of(specs, options, backend), family)


def identities_of(specs: Sequence[GraphSpec], options: EngineOptions, backend: Backend) -> dict[str, Identity]:
    return {spec.name: execution_identity(spec, backend, options.cache_folder) for spec in specs}
