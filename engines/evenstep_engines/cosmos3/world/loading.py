"""The world model's graphs: the policy's text tower, an engine for each named geometry, and eager torch for others."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import cast

from evenstep_engines.backends import get_backend
from evenstep_engines.backends.base import Backend
from evenstep_engines.build_spec import BuildSpec, base_precision
from evenstep_engines.cosmos3.geometries import Geometries, geometry_build
from evenstep_engines.cosmos3.graphs import Cosmos3Spec, graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.cosmos3.world.memory_budget import MemoryBudget
from evenstep_engines.cosmos3.world.video_codecs import DiffusersCodecs
from evenstep_engines.memory import unloaded_bytes, working_bytes
from evenstep_engines.observer import Observer, OnDevice, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.runner import GraphRunner
from evenstep_engines.startup.devices import checked_device
from evenstep_engines.startup.fallback import Candidate, candidate_backends, runnable, start_first
from evenstep_engines.startup.launch import Launcher
from evenstep_engines.startup.policy import LoadedPolicy
from evenstep_policy.checkpoint import Checkpoint, hub
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint, as_cosmos3
from evenstep_policy.cosmos3.graphs import Geometry, VariantPlan
from evenstep_policy.cosmos3.kv_cache import PromptCache
from evenstep_policy.cosmos3.policy import Cosmos3Policy
from evenstep_policy.cosmos3.tokenizer import load_tokenizer
from evenstep_policy.cosmos3.world.geometries import JobGeometry
from evenstep_policy.cosmos3.world.model import SOUND_FOLDER, SoundFormat, WorldModel, read_sound_format
from evenstep_policy.cosmos3.world.selection import possible_modes, unsupported_reason
from evenstep_policy.errors import SettingsError
from evenstep_policy.graphs import GraphName, Graphs, Shape
from evenstep_policy.model.weight_pool import WeightPool
from evenstep_policy.robots.adapter import RobotAdapter
from evenstep_policy.robots.registry import robot_for
from evenstep_policy.settings import MAX_PROMPT_TOKENS

_MODE_OF_KIND = {"sound": "video_with_sound", "dynamics": "forward_dynamics", "transfer": "transfer"}
_TEXT = Geometry(0, 0, ())  # the text tower does not depend on the image
_BRANCHES_OF_ONE_LAYOUT = 2  # the prompt and the negative prompt; only those can share a call
_PASS_HEADROOM = 3  # over `working_bytes`, which is a lower bound; it covers the allocator's gaps too
_STATE_COPIES = 16  # in float32: the solver's memory, each branch's velocity, and the step cache with its filter


class LoadedWorld:
    """With a `policy`, it shares that one's text tower, prompt cache and backend, and must be closed first."""

    def __init__(
        self,
        checkpoint: Cosmos3Checkpoint,
        options: EngineOptions,
        backend: Backend,
        geometries: Sequence[JobGeometry],
        policy: LoadedPolicy | None,
        launcher: Launcher,
    ) -> None:
        self.backend, self.device_name = backend.label, backend.device_name()
        self.precision, self.geometries = base_precision(options, backend), geometries
        self.checkpoint, sound = checkpoint, _sound_format(checkpoint)
        self.modes = possible_modes(checkpoint, sound)
        options = replace(options, devices=options.devices and options.devices[:_BRANCHES_OF_ONE_LAYOUT])
        further = [checked_device(index, backend) for index in (options.devices or ())[1:]]
        together = replace(
            Cosmos3Plan.from_options(options), max_rows=1 + len(further), batched_up_to=MAX_PROMPT_TOKENS
        )
        pool = policy.graphs.specs["denoise"].pool if policy else WeightPool()
        build_spec = partial(_build_spec, checkpoint, options, backend, pool=None if backend.builds else pool)
        planned = _graph_geometries(geometries, checkpoint, sound)
        served_policy = cast(Cosmos3Policy, policy.policy) if policy else None
        tokenizer = served_policy.tokenizer if served_policy else load_tokenizer(checkpoint)
        with ExitStack() as stack:
            # These hold the text tower.
            self.graphs, verdicts = (policy.graphs, {}) if policy else launcher.launch(build_spec("prefill", _TEXT))
            if not policy:
                stack.callback(self.graphs.engine.close)
            self._has_own_scratch, self._eager_spec = backend.has_own_scratch, _eager_spec(self.graphs, pool)
            builds = [build_spec("denoise", geometry) for geometry in planned]
            self._media = Geometries(self.graphs, backend, launcher, builds, [self._eager_spec], further, together)
            stack.callback(self._media.close)
            self._engines = stack.pop_all()
        failed = self._media.failed_graphs | {graph for graph, verdict in verdicts.items() if not verdict.passed}
        self.failed_graphs = {f"world_{graph}" for graph in failed}  # its own, which serve under `--parity warn`
        cache = served_policy.cache if served_policy else PromptCache(options.prompt_cache_bytes)
        served, device = list(policy.graphs.specs.values()) if policy else [], self.graphs.device
        shared = [spec for spec in served if spec.batches]
        self._budgets = [MemoryBudget(device, served, cache), *(MemoryBudget(each, shared) for each in further)]
        codecs = served_policy and served_policy.codecs
        codecs = codecs or DiffusersCodecs(checkpoint, device, self.graphs.dtype, self._budgets[0])
        self._engines.callback(codecs.close)
        robot = partial(_robot, checkpoint, policy)
        self.model = WorldModel(checkpoint, tokenizer, cache, codecs, sound, self._graphs_for, robot)

    def is_planned(self, geometry: JobGeometry) -> bool:
        return all(each in self._media.runners for each in geometry.graph_geometries(self.model.sound))

    def close(self) -> None:
        self._engines.close()

    def _graphs_for(self, geometry: Geometry) -> Graphs:
        planned, spec = geometry in self._media.runners, replace(self._eager_spec, geometry=geometry)
        needed = _PASS_HEADROOM * working_bytes(spec, activations=not (planned and self._has_own_scratch))
        needed += _STATE_COPIES * sum(4 * math.prod(each.shape) for each in spec.outputs(Shape("denoise")).values())
        for budget in self._budgets:
            weights = 0 if planned else unloaded_bytes(spec, budget.device)
            budget.require(needed + weights, "denoising a job of this size")
        return self._media.graphs_for(geometry)


def load_world(
    opened: Checkpoint,
    options: EngineOptions,
    geometries: Sequence[JobGeometry],
    policy: LoadedPolicy | None,
    observer: Observer,
    warm: bool = True,
    on_device: OnDevice = run_here,
) -> LoadedWorld:
    checkpoint = as_cosmos3(opened, "the world model")

    def load(candidate: Candidate) -> LoadedWorld:
        return LoadedWorld(
            checkpoint, options, candidate.backend, geometries, policy, Launcher(observer, warm, on_device)
        )

    backends = [get_backend(policy.backend)] if policy else candidate_backends(options)
    runnable(backends[0])
    return start_first([Candidate(backend, options) for backend in backends], load, observer)


def world_builds(opened: Checkpoint, options: EngineOptions, geometries: Sequence[JobGeometry]) -> list[BuildSpec]:
    """Lists the engines that the checkpoint's policy, if it has one, does not bring."""
    checkpoint = as_cosmos3(opened, "the world model")
    build = partial(_build_spec, checkpoint, options, candidate_backends(options)[0])
    builds = [build("denoise", each) for each in _graph_geometries(geometries, checkpoint, _sound_format(checkpoint))]
    return [*builds, build("prefill", _TEXT)] if checkpoint.not_a_policy else builds


def _build_spec(
    checkpoint: Cosmos3Checkpoint,
    options: EngineOptions,
    backend: Backend,
    graph: GraphName,
    geometry: Geometry,
    pool: WeightPool | None = None,
) -> BuildSpec:
    plan, precision = Cosmos3Plan.from_options(options), base_precision(options, backend)
    spec = graph_spec(graph, checkpoint, geometry, plan, precision)
    if graph == "denoise":
        spec = replace(spec, plan=_row_by_row(plan), pool=pool)
    else:
        spec = replace(spec, offloaded=bool(options.offload_text))
    return geometry_build([spec], options, backend)


def _row_by_row(plan: Cosmos3Plan) -> Cosmos3Plan:
    """So that a robot waits for one pass. A pass is far too long to gain by capture."""
    return replace(plan, max_rows=1, batched_up_to=0, variants=VariantPlan())


def _eager_spec(graphs: GraphRunner, pool: WeightPool | None) -> Cosmos3Spec:
    text = cast(Cosmos3Spec, graphs.specs["prefill"])
    config = text.checkpoint.config
    modalities = ["video"] + ["sound"] * config.sound_gen + ["action"] * config.action_gen
    geometry = Geometry(0, 0, tuple((name, 0) for name in modalities))
    return graph_spec("denoise", text.checkpoint, geometry, _row_by_row(text.plan), text.precision, pool=pool)


def _graph_geometries(
    geometries: Sequence[JobGeometry], checkpoint: Cosmos3Checkpoint, sound: SoundFormat | None
) -> list[Geometry]:
    for geometry in geometries:
        if geometry.kind in _MODE_OF_KIND and (
            reason := unsupported_reason(_MODE_OF_KIND[geometry.kind], checkpoint, sound)
        ):
            raise SettingsError(f"--geometries: got {geometry}, but {reason}")
    return list(dict.fromkeys(each for geometry in geometries for each in geometry.graph_geometries(sound)))


def _robot(checkpoint: Cosmos3Checkpoint, policy: LoadedPolicy | None) -> RobotAdapter:
    return policy.policy.robot if policy else robot_for(checkpoint.resolve_settings({}))


def _sound_format(checkpoint: Cosmos3Checkpoint) -> SoundFormat | None:
    if checkpoint.config.sound_gen and checkpoint.folder and checkpoint.revision:
        hub.download_part(checkpoint.name, checkpoint.folder, SOUND_FOLDER)
    return read_sound_format(checkpoint)
