"""The world model's graphs: the policy's text tower, an engine for each named geometry, and eager torch for others."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import compress
from typing import cast

from evenstep_engines.backends import get_backend
from evenstep_engines.backends.base import Backend
from evenstep_engines.build_spec import BuildSpec, base_precision
from evenstep_engines.cache.verdict import Verdict
from evenstep_engines.cosmos3.geometries import Geometries, GeometryBuilds
from evenstep_engines.cosmos3.graphs import Cosmos3Spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.cosmos3.world.memory_budget import MemoryBudget
from evenstep_engines.cosmos3.world.video_codecs import DiffusersCodecs
from evenstep_engines.memory import unloaded_bytes, working_bytes
from evenstep_engines.observer import Observer, OnDevice, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.candidates import Candidate, candidate_backends, runnable, start_first
from evenstep_engines.startup.devices import checked_device
from evenstep_engines.startup.launch import Launcher
from evenstep_engines.startup.policy import LoadedPolicy
from evenstep_policy.checkpoint import Checkpoint, hub
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint, as_cosmos3
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.cosmos3.kv_cache import PromptCache
from evenstep_policy.cosmos3.policy import Cosmos3Policy
from evenstep_policy.cosmos3.tokenizer import load_tokenizer
from evenstep_policy.cosmos3.world.geometries import JobGeometry
from evenstep_policy.cosmos3.world.model import SOUND_FOLDER, SoundFormat, WorldModel, read_sound_format
from evenstep_policy.cosmos3.world.selection import possible_modes, unsupported_reason
from evenstep_policy.errors import SettingsError
from evenstep_policy.graphs import Graphs, Shape
from evenstep_policy.model.weight_pool import WeightPool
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
        plan, narrow = Cosmos3Plan.from_options(options), _row_by_row(options)
        together = replace(plan, max_rows=1 + len(further), batched_up_to=MAX_PROMPT_TOKENS)
        pool = policy.graphs.specs["denoise"].pool if policy else WeightPool()
        describe, config = GeometryBuilds(checkpoint, options, backend, pool), checkpoint.config
        modalities = compress(("video", "sound", "action"), (True, config.sound_gen, config.action_gen))
        eager = describe.specs(Geometry(0, 0, tuple((name, 0) for name in modalities)), narrow, "denoise")
        self._has_own_scratch, self._eager_spec = backend.has_own_scratch, cast(Cosmos3Spec, eager[0])
        planned = _graph_geometries(geometries, checkpoint, sound)
        served_policy = cast(Cosmos3Policy, policy.policy) if policy else None
        tokenizer = served_policy.tokenizer if served_policy else load_tokenizer(checkpoint)
        with ExitStack() as stack:
            if policy:  # `graphs` hold the text tower
                self.graphs, verdicts = policy.graphs, dict[str, Verdict]()
            else:
                self.graphs, verdicts = launcher.launch(describe.build(_TEXT, plan, "prefill"))
                stack.callback(self.graphs.engine.close)
            builds = [describe.build(geometry, narrow, "denoise") for geometry in planned]
            self._media = Geometries(self.graphs, backend, launcher, builds, eager, further, together)
            stack.callback(self._media.close)
            self._engines = stack.pop_all()
        failed = self._media.failed_graphs | {graph for graph, verdict in verdicts.items() if not verdict.passed}
        self.failed_graphs = {f"world_{graph}" for graph in failed}  # its own, which serve under `--parity warn`
        cache = served_policy.cache if served_policy else PromptCache(options.prompt_cache_bytes)
        device, served = self.graphs.device, policy.graphs.loaded_specs if policy else list
        self._budgets = [MemoryBudget(device, served, cache)]
        self._budgets += [MemoryBudget(each, lambda: [spec for spec in served() if spec.batches]) for each in further]
        codecs = served_policy and served_policy.codecs
        codecs = codecs or DiffusersCodecs(checkpoint, device, self.graphs.dtype, self._budgets[0])
        self._engines.callback(codecs.close)
        robot = (lambda: policy.policy.robot) if policy else lambda: robot_for(checkpoint.resolve_settings({}))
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
    checkpoint, launcher = as_cosmos3(opened, "the world model"), Launcher(observer, warm, on_device)

    def load(candidate: Candidate) -> LoadedWorld:
        return LoadedWorld(checkpoint, options, candidate.backend, geometries, policy, launcher)

    backends = [get_backend(policy.backend)] if policy else candidate_backends(options)
    runnable(backends[0])
    return start_first([Candidate(backend, options) for backend in backends], load, observer)


def world_builds(opened: Checkpoint, options: EngineOptions, geometries: Sequence[JobGeometry]) -> list[BuildSpec]:
    """Lists the engines that the checkpoint's policy, if it has one, does not bring."""
    checkpoint = as_cosmos3(opened, "the world model")
    describe = GeometryBuilds(checkpoint, options, candidate_backends(options)[0])
    planned = _graph_geometries(geometries, checkpoint, _sound_format(checkpoint))
    builds = [describe.build(each, _row_by_row(options), "denoise") for each in planned]
    if checkpoint.not_a_policy:
        builds.append(describe.build(_TEXT, Cosmos3Plan.from_options(options), "prefill"))
    return builds


def _row_by_row(options: EngineOptions) -> Cosmos3Plan:
    """Plans one row a call, so that a robot waits for one pass. A pass is far too long to gain by capture."""
    return replace(Cosmos3Plan.from_options(options), max_rows=1, batched_up_to=0)


def _graph_geometries(
    geometries: Sequence[JobGeometry], checkpoint: Cosmos3Checkpoint, sound: SoundFormat | None
) -> list[Geometry]:
    for geometry in geometries:
        if geometry.kind in _MODE_OF_KIND and (
            reason := unsupported_reason(_MODE_OF_KIND[geometry.kind], checkpoint, sound)
        ):
            raise SettingsError(f"--geometries: got {geometry}, but {reason}")
    return list(dict.fromkeys(each for geometry in geometries for each in geometry.graph_geometries(sound)))


def _sound_format(checkpoint: Cosmos3Checkpoint) -> SoundFormat | None:
    if checkpoint.config.sound_gen and checkpoint.folder and checkpoint.revision:
        hub.download_part(checkpoint.name, checkpoint.folder, SOUND_FOLDER)
    return read_sound_format(checkpoint)
