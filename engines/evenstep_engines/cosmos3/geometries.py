"""Other geometries beside one text tower: an engine for each planned one, and torch's modules for the rest."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast, get_args

import torch

from evenstep_engines.backends import cuda, get_backend
from evenstep_engines.backends.base import Backend, Engine
from evenstep_engines.backends.torch import gpu_module, has_our_kernels
from evenstep_engines.build_spec import BuildSpec, base_precision
from evenstep_engines.cache.verdict import Verdict
from evenstep_engines.cosmos3.graphs import Cosmos3Spec, graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan, policy_plan
from evenstep_engines.graph_spec import Forward, GraphSpec
from evenstep_engines.memory import require_memory
from evenstep_engines.observer import Observer, OnDevice
from evenstep_engines.options import EngineOptions
from evenstep_engines.plan import Plan
from evenstep_engines.runner import GraphRunner
from evenstep_engines.startup.candidates import candidate_backends
from evenstep_engines.startup.devices import SpreadEngine
from evenstep_engines.startup.launch import Launcher
from evenstep_engines.startup.policy import LoadedPolicy
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint
from evenstep_policy.cosmos3.graphs import Geometry, VariantPlan
from evenstep_policy.cosmos3.policy import Cosmos3Policy, policy_geometry
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.graphs import GraphName, Shape, Tensors
from evenstep_policy.model.weight_pool import WeightPool

logger = logging.getLogger(__name__)

_SIZED: tuple[GraphName, ...] = ("encode", "denoise")  # the text tower does not depend on the image


class JoinedGraphs:
    """`text` runs the prefill graph, and `media` the others. `plan` may differ from the text's in rows and variants."""

    def __init__(self, text: GraphRunner, media: Callable[[Shape, Tensors], Tensors], plan: Plan | None = None) -> None:
        self._text, self._media = text, media
        self.plan = plan or replace(cast(Cosmos3Plan, text.plan), variants=VariantPlan())
        self.device, self.dtype, self.upload = text.device, text.dtype, text.upload

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        return (self._text.run if shape.graph == "prefill" else self._media)(shape, feed)


class Geometries:
    """Engines for the geometries of `builds`. Any other runs on one module of each graph in `eager`, loaded on demand.

    Those take any size, and compile nothing. Where `backend` has our kernels they use those, which the text tower has
    warmed, and so share its engines' weights. Each of the `further` devices takes its share of the rows of a call.
    """

    def __init__(
        self,
        text: GraphRunner,
        backend: Backend,
        launcher: Launcher,
        builds: Sequence[BuildSpec],
        eager: Sequence[GraphSpec],
        further: Sequence[torch.device] = (),
        together: Plan | None = None,
    ) -> None:
        self._text, self._specs, self._devices, self._plan = text, eager, [text.device, *further], together
        self.has_our_kernels = has_our_kernels(backend, text.device)
        self.runners: dict[Geometry, GraphRunner] = {}
        self.verdicts: dict[Geometry, dict[str, Verdict]] = {}
        self._eager: list[Engine] = []
        self._loading = threading.Lock()
        with ExitStack() as stack:
            for build in builds:
                geometry = cast(Cosmos3Spec, build.specs[0]).geometry
                self.runners[geometry], self.verdicts[geometry] = launcher.launch(build, together)
                stack.callback(self.runners[geometry].engine.close)
            self._engines = stack.pop_all()
        self.failed_graphs = {graph for each in self.verdicts.values() for graph in each if not each[graph].passed}

    def graphs_for(self, geometry: Geometry) -> JoinedGraphs:
        """Returns what runs a geometry. The first unplanned one waits for weights, so keep off the device's thread."""
        if runner := self.runners.get(geometry):
            return JoinedGraphs(self._text, runner.run, runner.plan)
        with self._loading:
            engines = self._eager = self._eager or [self._load(device) for device in self._devices]
        return JoinedGraphs(self._text, SpreadEngine(engines, self._specs).run, self._plan)

    def close(self) -> None:
        self._eager = []
        self._engines.close()

    def _load(self, device: torch.device) -> Engine:
        logger.info("loading the generation tower for geometries that were not planned")
        on_gpu = device.type == "cuda"
        load: Callable[..., Forward] = gpu_module if self.has_our_kernels else GraphSpec.module
        with cuda.selected(device):
            require_memory(self._specs, on_gpu)  # or the kernel would end the robots' server
            with cuda.loading(on_gpu):
                modules = {spec.name: load(spec, device, loaded={}) for spec in self._specs}
        return Engine(modules, device)


class GeometryBuilds(NamedTuple):
    """Describes engines beside the policy's own. They have no FP8, whose scales hold only at the policy's size."""

    checkpoint: Cosmos3Checkpoint
    options: EngineOptions
    backend: Backend
    pool: WeightPool | None = None  # of the generation tower's weights

    def specs(self, geometry: Geometry, plan: Plan, *graphs: GraphName) -> list[GraphSpec]:
        common = self.checkpoint, geometry, plan, base_precision(self.options, self.backend)
        own: dict[str, Any] = {
            "prefill": {"offloaded": bool(self.options.offload_text)},
            "denoise": {"pool": self.pool},
        }
        return [graph_spec(graph, *common, **own.get(graph, {})) for graph in graphs]

    def build(self, geometry: Geometry, plan: Plan, *graphs: GraphName) -> BuildSpec:
        specs = (self._replace(pool=None) if self.backend.builds else self).specs(geometry, plan, *graphs)
        return BuildSpec(self.options, self.backend, specs)

    def sized(self, geometry: Geometry) -> BuildSpec:
        """The graphs of a policy that depend on its image's size."""
        return self.build(geometry, policy_plan(self.options, self.backend, geometry), *_SIZED)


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
        sizes = _geometries(spec.checkpoint, planned, spec.geometry)
        self._planned = {size: self._builds.sized(size) for size in sizes}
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
            build = self._planned.get(geometry) or self._builds._replace(options=options, backend=eager).sized(geometry)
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
        return GeometryPolicy(replace(main, policy=policy), runner)

    def close(self) -> None:
        self._others.close()


def planned_geometry_builds(
    checkpoint: Cosmos3Checkpoint, options: EngineOptions, main: Cosmos3Settings, planned: Sequence[Cosmos3Settings]
) -> list[BuildSpec]:
    """Lists the engines that the main policy does not bring."""
    geometries = _geometries(checkpoint, planned, policy_geometry(checkpoint.config, main))
    return [GeometryBuilds(checkpoint, options, candidate_backends(options)[0]).sized(each) for each in geometries]


def _geometries(checkpoint: Cosmos3Checkpoint, planned: Sequence[Cosmos3Settings], own: Geometry) -> list[Geometry]:
    geometries = dict.fromkeys(policy_geometry(checkpoint.config, settings) for settings in planned)
    return [geometry for geometry in geometries if geometry != own]
