"""From a checkpoint to a warm policy, on the best backend that works."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from evenstep_engines.backends.base import Engine
from evenstep_engines.build_spec import BuildSpec, PolicyBuildSpec
from evenstep_engines.cache.engines import Entry
from evenstep_engines.cache.identity import Identity, policy_fingerprint, policy_id
from evenstep_engines.cache.verdict import Verdict
from evenstep_engines.costs import Costs, CostTable, read_costs
from evenstep_engines.family import open_family
from evenstep_engines.kernel_names import kernels_text
from evenstep_engines.memory import require_memory
from evenstep_engines.observer import Observer, OnDevice, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.runner import GraphRunner
from evenstep_engines.startup.candidates import PolicyCandidate, candidate_backends, candidates, runnable, start_first
from evenstep_engines.startup.kernel_choice import kernels_in
from evenstep_engines.startup.launch import Launcher, closed_on_failure, fetch_engines
from evenstep_engines.startup.sharing import Shared
from evenstep_policy.checkpoint import Checkpoint, open_checkpoint
from evenstep_policy.observation import Observation
from evenstep_policy.policy import Policy

logger = logging.getLogger(__name__)

_SILENT = Observer()

CheckpointSource = Checkpoint | Path | str


@dataclass(frozen=True)
class LoadedPolicy:
    policy: Policy
    checkpoint: Checkpoint
    graphs: GraphRunner
    backend: str
    precision: str
    device_name: str
    identities: Mapping[str, Identity]  # by `GraphSpec.name`
    verdicts: Mapping[str, Verdict]  # by graph; empty where the backend is the reference itself
    costs: Costs | None
    tokenizer_digest: str
    startup_seconds: Mapping[str, float]  # by phase

    @cached_property
    def fingerprint(self) -> str:
        return policy_fingerprint(list(self.identities.values()), self.tokenizer_digest, self.policy.settings)

    @cached_property
    def policy_id(self) -> str:
        return policy_id(self.identities, self.tokenizer_digest, self.policy.settings)

    def close(self) -> None:
        self.policy.close()
        self.graphs.engine.close()


def load_policy(
    checkpoint: CheckpointSource,
    settings: Mapping[str, Any],
    options: EngineOptions,
    observer: Observer = _SILENT,
    revision: str | None = None,
    warm: bool = True,
    calibration: Sequence[Observation] = (),
    on_device: OnDevice = run_here,
    base: str | None = None,
    time_kernels: bool = True,
    shared: Shared | None = None,
) -> LoadedPolicy:
    """Starts the first of the policy's `candidates` that works. `settings` override the checkpoint's.

    Without `warm`, the first call of each shape counts as a recompile. All computing on the device goes through
    `on_device` in short pieces, so another policy can serve meanwhile. Turn `time_kernels` off if one does. Policies
    that are loaded with one `shared` hold their equal graphs and prompts once, and each of them must be closed.
    """
    backends, launcher = candidate_backends(options), Launcher(observer, warm, on_device, shared or Shared())
    runnable(backends[0])
    with launcher.timed("open"):
        family = open_family(_open(checkpoint, revision, base), settings)
        tokenizer_digest = family.tokenizer_digest  # before the build, which may take minutes
    for warning in family.checkpoint.warnings(settings):
        logger.warning("%s", warning)

    def start(candidate: PolicyCandidate) -> LoadedPolicy:
        # Hashing the weights takes minutes, so refuse first. FP8's needs are known only once its scales are.
        if options.precision != "fp8":
            require_memory(candidate.specs_to_load(launcher.shared), candidate.backend.uses_gpu)
        with launcher.timed("identity"):
            build = candidate.build_spec(calibration, observer, on_device, time_kernels and warm)
        loaded = _load(build, tokenizer_digest, launcher)
        if candidate.instead_of:
            candidate.instead_of.reject_kernels()
        return loaded

    return start_first(candidates(family, options, backends, shared=shared), start, observer)


def build_engines(
    checkpoint: CheckpointSource,
    settings: Mapping[str, Any],
    options: EngineOptions,
    observer: Observer = _SILENT,
    calibration: Sequence[Observation] = (),
) -> list[Entry]:
    """Builds and stores the first candidate's engines. The backend need not be able to run them here."""
    candidate = _first_candidate(checkpoint, settings, options, runs=False)
    return fetch_engines(candidate.build_spec(calibration, observer), observer, retry_failed=True)


def verify_engines(
    checkpoint: CheckpointSource,
    settings: Mapping[str, Any],
    options: EngineOptions,
    observer: Observer = _SILENT,
    calibration: Sequence[Observation] = (),
) -> tuple[BuildSpec, dict[str, Verdict]]:
    """Judges the first candidate's engines, whatever verdicts are stored, and stores the new ones."""
    build = _first_candidate(checkpoint, settings, options, runs=True).build_spec(calibration, observer)
    graphs, verdicts = Launcher(observer, warm=False, only_judges=True).launch(build)
    graphs.engine.close()
    return build, verdicts


def outline_policy(
    checkpoint: CheckpointSource,
    settings: Mapping[str, Any],
    options: EngineOptions,
    calibration: Sequence[Observation] = (),
) -> tuple[Policy, CostTable | None]:
    """A policy without engines, which can say what calls a request would make but cannot make them."""
    build = _first_candidate(checkpoint, settings, options, runs=False).build_spec(calibration, _SILENT)
    return build.family.make_policy(GraphRunner(Engine(), build.specs, _SILENT), options), _costs(build)


def _first_candidate(
    checkpoint: CheckpointSource, settings: Mapping[str, Any], options: EngineOptions, runs: bool
) -> PolicyCandidate:
    backends = candidate_backends(options)
    if runs:
        runnable(backends[0])
    return next(candidates(open_family(_open(checkpoint), settings), options, backends, by_free_memory=runs))


def _load(build: PolicyBuildSpec, tokenizer_digest: str, launcher: Launcher) -> LoadedPolicy:
    costs = _costs(build)
    graphs, verdicts = launcher.launch(build)
    with closed_on_failure(graphs.engine):
        policy = launcher.on_device(partial(build.family.make_policy, graphs, build.options))
    if build.backend.uses_gpu:
        logger.info("kernels: %s", kernels_text(kernels_in(build)))
    return LoadedPolicy(
        policy=policy,
        checkpoint=build.family.checkpoint,
        graphs=graphs,
        backend=build.backend.label,
        precision=build.precision,
        device_name=build.backend.device_name(),
        identities=build.answering,
        verdicts=verdicts,
        costs=costs.seconds if costs else None,
        tokenizer_digest=tokenizer_digest,
        startup_seconds=launcher.seconds,
    )


def _costs(build: PolicyBuildSpec) -> CostTable | None:
    table = build.options.costs
    return None if table is None else read_costs(table, build.answering, build.specs[0].plan.shapes())


def _open(source: CheckpointSource, revision: str | None = None, base: str | None = None) -> Checkpoint:
    return source if isinstance(source, Checkpoint) else open_checkpoint(source, revision, base)
