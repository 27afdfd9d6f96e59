"""Turns a checkpoint and the user's options into exactly what to build, on which backend."""

from dataclasses import dataclass

from evenstep_engines.backends.base import Backend
from evenstep_engines.cache.identity import Identity, execution_identity
from evenstep_engines.family import Family
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.options import EngineOptions
from evenstep_policy.errors import SettingsError
from evenstep_policy.model.fp8 import Scales


@dataclass
class BuildSpec:
    """The graphs of one engine. Making one hashes their weights."""

    options: EngineOptions
    backend: Backend
    specs: list[GraphSpec]

    def __post_init__(self) -> None:
        folder = self.options.cache_folder
        self.identities = {spec.name: execution_identity(spec, self.backend, folder) for spec in self.specs}

    @property
    def precision(self) -> str:
        return "fp8" if any(spec.scales is not None for spec in self.specs) else self.specs[0].precision


@dataclass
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
    return PolicyBuildSpec(options, backend, family.specs(options, backend, scales), family)
