"""A loaded policy under other settings: its own engines, engines for each planned size, or eager torch."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, get_args

from evenstep_engines.backends import get_backend
from evenstep_engines.backends.base import Backend, GraphSpec
from evenstep_engines.build_spec import BuildSpec, base_precision, policy_plan
from evenstep_engines.cache.engines import Entry
from evenstep_engines.cache.identity import execution_identity, policy_fingerprint
from evenstep_engines.loading.fallback import candidate_backends
from evenstep_engines.loading.joined import EagerGraphs, JoinedGraphs
from evenstep_engines.loading.launch import fetch_engines, launch
from evenstep_engines.loading.policy import LoadedPolicy
from evenstep_engines.observer import Observer, OnDevice
from evenstep_engines.options import EngineOptions
from evenstep_engines.runner import GraphRunner
from evenstep_policy.checkpoint import Checkpoint
from evenstep_policy.graphs import Geometry, GraphName, Graphs
from evenstep_policy.model.weight_pool import WeightPool
from evenstep_policy.policy import Policy, policy_geometry
from evenstep_policy.settings import PolicySettings

_SIZED: tuple[GraphName, ...] = ("encode", "denoise")  # the text tower does not depend on the picture


class Variant(NamedTuple):
    loaded: LoadedPolicy  # shares the main policy's text tower, prompt cache and codecs, so it must not be closed
    runner: GraphRunner | None  # runs its encode and denoise graphs; None on eager torch


class Variants:
    """Close it before `main`."""

    def __init__(
        self,
        main: LoadedPolicy,
        options: EngineOptions,
        planned: Sequence[PolicySettings],
        observer: Observer,
        on_device: OnDevice,
    ) -> None:
        self._main, self._on_device = main, on_device
        backend, own = get_backend(main.backend), main.graphs.specs["denoise"].geometry
        pool = main.graphs.specs["denoise"].pool
        # FP8 scales were measured at the main policy's size, and hold for no other.
        self._options = options = replace(options, precision=base_precision(options, backend), calibration=None)
        self._engines: dict[Geometry, tuple[GraphRunner, dict[str, Any]]] = {own: (main.graphs, {})}
        self.failed_graphs: set[str] = set()  # of its own engines, which serve under `--parity warn`
        with ExitStack() as stack:
            for geometry in _geometries(main.checkpoint, planned, own):
                build = _build_spec(main.checkpoint, options, backend, geometry, None if backend.builds else pool)
                runner, verdicts = launch(build, observer, True, on_device, {})
                stack.callback(runner.engine.close)
                self._engines[geometry] = runner, self._facts(build) | {"verdicts": {**main.verdicts, **verdicts}}
                self.failed_graphs |= {graph for graph, verdict in verdicts.items() if not verdict.passed}
            specs = _build_spec(main.checkpoint, options, backend, own, pool).specs
            self._eager = EagerGraphs(main.graphs, backend, specs)
            stack.callback(self._eager.close)
            self._owned = stack.pop_all()

    def make(self, settings: PolicySettings) -> Variant:
        """Any thread but the device's may call it. The first size that was not planned waits for weights to load."""
        main, checkpoint = self._main, self._main.checkpoint
        geometry = policy_geometry(checkpoint.config, settings)
        runner: GraphRunner | None = None
        graphs: Graphs
        if geometry in self._engines:
            runner, facts = self._engines[geometry]
            graphs = JoinedGraphs(main.graphs, runner.run, runner.plan)
        else:
            backend = get_backend("torch" if self._eager.has_our_kernels else "torch-uncompiled")
            build = _build_spec(checkpoint, self._options, backend, geometry)
            graphs, facts = self._eager.joined(), self._facts(build) | {"verdicts": {}}
        tokenizer, cache = main.policy.tokenizer, main.policy.cache
        policy = self._on_device(partial(Policy, checkpoint.config, settings, tokenizer, graphs, cache))
        loaded = replace(main, policy=policy, **facts)
        fingerprint = policy_fingerprint(list(loaded.identities.values()), tokenizer.digest, settings)
        return Variant(replace(loaded, fingerprint=fingerprint), runner)

    def close(self) -> None:
        self._owned.close()

    def _facts(self, build: BuildSpec) -> dict[str, Any]:
        """The fields of `LoadedPolicy` that say what ran."""
        identities = {graph: build.identities.get(graph, self._main.identities[graph]) for graph in get_args(GraphName)}
        return {"backend": build.backend.label, "precision": build.precision, "identities": identities, "costs": None}


def build_variant_engines(
    checkpoint: Checkpoint,
    options: EngineOptions,
    main: PolicySettings,
    planned: Sequence[PolicySettings],
    observer: Observer,
) -> list[Entry]:
    """Those that the main policy does not bring."""
    geometries = _geometries(checkpoint, planned, policy_geometry(checkpoint.config, main))
    builds = [_build_spec(checkpoint, options, candidate_backends(options)[0], each) for each in geometries]
    return [entry for build in builds for entry in fetch_engines(build, observer, retry_failed=True)]


def _geometries(checkpoint: Checkpoint, planned: Sequence[PolicySettings], own: Geometry) -> list[Geometry]:
    geometries = dict.fromkeys(policy_geometry(checkpoint.config, settings) for settings in planned)
    return [geometry for geometry in geometries if geometry != own]


def _build_spec(
    checkpoint: Checkpoint, options: EngineOptions, backend: Backend, geometry: Geometry, pool: WeightPool | None = None
) -> BuildSpec:
    precision = base_precision(options, backend)
    plan = policy_plan(options, backend, geometry)
    specs = [GraphSpec(graph, checkpoint, geometry, plan, precision) for graph in _SIZED]
    specs = [replace(spec, pool=pool) if spec.graph == "denoise" else spec for spec in specs]
    identities = {str(spec.graph): execution_identity(spec, backend, options.cache_folder) for spec in specs}
    return BuildSpec(checkpoint, options, backend, precision, specs, identities)
