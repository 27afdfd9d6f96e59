"""A loaded policy under other settings: its own engines, engines for each planned size, or eager torch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast, get_args

from evenstep_engines.backends import get_backend
from evenstep_engines.build_spec import BuildSpec
from evenstep_engines.cache.identity import policy_fingerprint
from evenstep_engines.cosmos3.geometries import Geometries, GeometryBuilds, JoinedGraphs
from evenstep_engines.cosmos3.graphs import Cosmos3Spec
from evenstep_engines.cosmos3.plan import policy_plan
from evenstep_engines.observer import Observer, OnDevice
from evenstep_engines.options import EngineOptions
from evenstep_engines.runner import GraphRunner
from evenstep_engines.startup.fallback import candidate_backends
from evenstep_engines.startup.launch import Launcher
from evenstep_engines.startup.policy import LoadedPolicy
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.cosmos3.policy import Cosmos3Policy, policy_geometry
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.graphs import GraphName

_SIZED: tuple[GraphName, ...] = ("encode", "denoise")  # the text tower does not depend on the image


class GeometryPolicy(NamedTuple):
    loaded: LoadedPolicy  # shares the main policy's text tower, prompt cache and codecs, so it must not be closed
    runner: GraphRunner | None  # runs its encode and denoise graphs; None on eager torch


class PolicyGeometries:
    """Close it before `main`."""

    def __init__(
        self,
        main: LoadedPolicy,
        options: EngineOptions,
        planned: Sequence[Cosmos3Settings],
        observer: Observer,
        on_device: OnDevice,
    ) -> None:
        self._main, self._on_device = main, on_device
        self._spec = spec = cast(Cosmos3Spec, main.graphs.specs["denoise"])
        backend = get_backend(main.backend)
        self._builds = GeometryBuilds(spec.checkpoint, replace(options, devices=None), backend, spec.pool)
        self._planned = {
            size: _build(self._builds, size) for size in _geometries(spec.checkpoint, planned, spec.geometry)
        }
        eager = self._builds.specs(spec.geometry, policy_plan(options, backend, spec.geometry), *_SIZED)
        launcher = Launcher(observer, on_device=on_device)
        self._others = Geometries(main.graphs, backend, launcher, list(self._planned.values()), eager)
        self.failed_graphs = self._others.failed_graphs  # of its own engines, which serve under `--parity warn`

    def make(self, settings: Cosmos3Settings) -> GeometryPolicy:
        """Makes a policy. The first size that is not planned waits for weights, so keep off the device's thread."""
        main, others = self._main, self._others
        geometry = policy_geometry(self._spec.config, settings)
        runner: GraphRunner | None = main.graphs
        if geometry == self._spec.geometry:
            graphs = JoinedGraphs(main.graphs, main.graphs.run, main.graphs.plan)
        else:
            runner, graphs = others.runners.get(geometry), others.graphs_for(geometry)
            eager = get_backend("torch" if others.has_our_kernels else "torch-uncompiled")
            options = replace(self._builds.options, precision=self._spec.precision, calibration=None)
            build = self._planned.get(geometry) or _build(
                self._builds._replace(options=options, backend=eager), geometry
            )
            main = replace(
                main,
                backend=build.backend.label,
                precision=build.precision,
                identities={graph: main.identities[graph] for graph in get_args(GraphName)} | build.identities,
                verdicts={**main.verdicts, **others.verdicts[geometry]} if runner else {},
                costs=None,
            )
        own = cast(Cosmos3Policy, main.policy)
        policy = self._on_device(
            partial(Cosmos3Policy, own.config, settings, own.tokenizer, graphs, own.cache, own.codecs)
        )
        fingerprint = policy_fingerprint(list(main.identities.values()), main.tokenizer_digest, settings)
        return GeometryPolicy(replace(main, policy=policy, fingerprint=fingerprint), runner)

    def close(self) -> None:
        self._others.close()


def planned_geometry_builds(
    checkpoint: Cosmos3Checkpoint, options: EngineOptions, main: Cosmos3Settings, planned: Sequence[Cosmos3Settings]
) -> list[BuildSpec]:
    """Lists the engines that the main policy does not bring."""
    geometries = _geometries(checkpoint, planned, policy_geometry(checkpoint.config, main))
    return [_build(GeometryBuilds(checkpoint, options, candidate_backends(options)[0]), each) for each in geometries]


def _geometries(checkpoint: Cosmos3Checkpoint, planned: Sequence[Cosmos3Settings], own: Geometry) -> list[Geometry]:
    geometries = dict.fromkeys(policy_geometry(checkpoint.config, settings) for settings in planned)
    return [geometry for geometry in geometries if geometry != own]


def _build(builds: GeometryBuilds, geometry: Geometry) -> BuildSpec:
    return builds.build(geometry, policy_plan(builds.options, builds.backend, geometry), *_SIZED)
