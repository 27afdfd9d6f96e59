"""From a checkpoint to a warm policy, on the best backend that works."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Backend, Engine, HostEngine
from evenstep_engines.backends.devices import selected
from evenstep_engines.build_spec import (
    BuildSpec,
    PolicyBuildSpec,
    can_offload,
    chosen_precision,
    chosen_settings,
    largest_specs,
    make_build_spec,
    uses_gpu,
    warnings_about,
    with_offloading_decided,
)
from evenstep_engines.cache.engines import Entry
from evenstep_engines.cache.identity import Identity, policy_fingerprint
from evenstep_engines.cache.verdict import Verdict
from evenstep_engines.calibration import find_scales
from evenstep_engines.costs import Costs, CostTable, read_costs
from evenstep_engines.errors import EngineError, OutOfMemory
from evenstep_engines.fp8_export import report_precision, with_precision_decided
from evenstep_engines.loading.devices import launch_on_devices, other_devices, with_checks_of
from evenstep_engines.loading.fallback import blamed_on, candidate_backends, free_failed_engine, runnable, with_fallback
from evenstep_engines.loading.kernel_choice import reject_choice, with_asked_kernels, with_chosen_kernels
from evenstep_engines.loading.launch import close_failed, fetch_engines, load_engine, timed
from evenstep_engines.loading.room import Room
from evenstep_engines.loading.video_codecs import DiffusersCodecs
from evenstep_engines.memory import require_memory
from evenstep_engines.observer import Observer, OnDevice, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.parity.gate import judge
from evenstep_engines.runner import GraphRunner
from evenstep_engines.store import digest
from evenstep_policy.checkpoint import Checkpoint, open_checkpoint
from evenstep_policy.kv_cache import PromptCache
from evenstep_policy.observation import Observation
from evenstep_policy.policy import Policy
from evenstep_policy.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)

_SILENT = Observer()
_SMALLEST_PROMPT_CACHE_BYTES = 2**27  # a few short prompts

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
    codecs: DiffusersCodecs  # loads nothing until it is used
    fingerprint: str
    startup_seconds: Mapping[str, float]  # by phase

    @cached_property
    def policy_id(self) -> str:
        """What clients pin. Unlike `fingerprint`, it leaves out how and where the policy runs."""
        weights = sorted({identity["weights"] for identity in self.identities.values()})
        return digest(weights, self.policy.tokenizer.digest, self.policy.settings.as_json())[:16]

    def close(self) -> None:
        self.policy.cache.clear()
        self.codecs.close()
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
) -> LoadedPolicy:
    """`settings` override the checkpoint's. Without `warm`, the first call of each shape counts as a recompile.

    All computing on the device goes through `on_device` in short pieces, so another policy can serve meanwhile.
    """
    backends, seconds = candidate_backends(options), dict[str, float]()
    chosen_precision(options, runnable(backends[0]))
    with timed(seconds, "open"):
        opened = _open(checkpoint, revision, base)
        tokenizer = load_tokenizer(opened)  # before the build, which may take minutes
    for doubt in warnings_about(opened, settings):
        logger.warning("%s", doubt)

    def load(options: EngineOptions, backend: Backend) -> LoadedPolicy:
        # Hashing the weights takes minutes, so refuse first. FP8's needs are known only once its scales are.
        if options.precision != "fp8":
            specs = largest_specs(opened, chosen_settings(opened, settings), options, backend)
            require_memory(specs, uses_gpu(backend))
        with timed(seconds, "identity"):
            asked = _build_spec(opened, settings, options, backend, calibration, observer, on_device)
        with timed(seconds, "engines"):
            build = with_chosen_kernels(asked, observer, may_time=warm)
        if build is not asked:
            try:
                with blamed_on(backend, "start"):
                    return _load(build, tokenizer, observer, warm, on_device, seconds)
            except EngineError as error:
                if not isinstance(error, OutOfMemory):  # which may pass
                    reject_choice(asked, build, str(error))
                if cuda.is_lost():
                    raise EngineError(f"{error}; the next start does without the kernels that were chosen") from None
                logger.error("FALLING BACK from kernels that were chosen: %s", str(error))
            free_failed_engine()
        return _load(asked, tokenizer, observer, warm, on_device, seconds)

    options = _with_offloading(opened, settings, options, backends[0])
    try:
        return with_fallback(partial(load, options), backends, observer)
    except OutOfMemory as error:
        if options.offload_text is not None or not can_offload(backends[0]):
            raise
        logger.error("FALLING BACK to --offload-text: %s", str(error))
        observer.fell_back(backends[-1].label, "engine")
    free_failed_engine()
    return with_fallback(partial(load, replace(options, offload_text=True)), backends, observer)


def build_engines(
    checkpoint: CheckpointSource,
    settings: Mapping[str, Any],
    options: EngineOptions,
    observer: Observer = _SILENT,
    revision: str | None = None,
    calibration: Sequence[Observation] = (),
) -> list[Entry]:
    """The backend need not be able to run them here."""
    backend = candidate_backends(options)[0]
    chosen_precision(options, backend)
    # Not offloaded unless asked: a server may be using the GPU's memory now that the next start will have.
    build = _build_spec(_open(checkpoint, revision), settings, options, backend, calibration, observer)
    return fetch_engines(_with_stored_kernels(build), observer, retry_failed=True)


def verify_engines(
    checkpoint: CheckpointSource,
    settings: Mapping[str, Any],
    options: EngineOptions,
    observer: Observer = _SILENT,
    revision: str | None = None,
    calibration: Sequence[Observation] = (),
) -> tuple[BuildSpec, dict[str, Verdict]]:
    """Judges the engines that `load_policy` would try first, whatever verdicts are stored, and stores the new ones."""
    backend, opened = runnable(candidate_backends(options)[0]), _open(checkpoint, revision)
    options = _with_offloading(opened, settings, options, backend)
    build = _with_stored_kernels(_build_spec(opened, settings, options, backend, calibration, observer))
    require_memory(build.specs, uses_gpu(backend))

    def judged(part: BuildSpec) -> dict[str, Verdict]:
        entries = fetch_engines(part, observer)
        with blamed_on(part.backend, "get through the parity gate"), closing(load_engine(part, entries)) as engine:
            return judge(part, engine, entries, observer, run_here, again=True)

    others, verdicts = list(other_devices(build)), judged(build)
    for device, part in others:
        with selected(device):
            verdicts = with_checks_of(verdicts, judged(part))
    return build, verdicts


def outline_policy(
    checkpoint: CheckpointSource,
    settings: Mapping[str, Any],
    options: EngineOptions,
    revision: str | None = None,
    calibration: Sequence[Observation] = (),
) -> tuple[Policy, CostTable | None]:
    """A policy without engines, which can say what calls a request would make but cannot make them."""
    opened = _open(checkpoint, revision)
    backend = candidate_backends(options)[0]
    build = _with_stored_kernels(_build_spec(opened, settings, options, backend, calibration, _SILENT))
    graphs = GraphRunner(cast(Engine, HostEngine()), build.specs, _SILENT)
    return Policy(opened.config, build.settings, load_tokenizer(opened), graphs, PromptCache(0)), _costs(build)


def _load(
    build: PolicyBuildSpec,
    tokenizer: Tokenizer,
    observer: Observer,
    warm: bool,
    on_device: OnDevice,
    seconds: dict[str, float],
) -> LoadedPolicy:
    costs = _costs(build)
    with ExitStack() as on_failure:
        graphs, verdicts = launch_on_devices(build, observer, warm, on_device, seconds)
        on_failure.callback(close_failed, graphs.engine)
        cache = PromptCache(_prompt_cache_bytes(build))
        policy = on_device(partial(Policy, build.checkpoint.config, build.settings, tokenizer, graphs, cache))
        on_failure.pop_all()
    return LoadedPolicy(
        policy=policy,
        checkpoint=build.checkpoint,
        graphs=graphs,
        backend=build.backend.label,
        precision=build.precision,
        device_name=build.backend.device_name(),
        identities=build.answering,
        verdicts=verdicts,
        costs=costs.seconds if costs else None,
        codecs=DiffusersCodecs(build.checkpoint, graphs.device, graphs.dtype, Room(graphs.device, build.specs, cache)),
        fingerprint=policy_fingerprint(list(build.answering.values()), tokenizer.digest, build.settings),
        startup_seconds=seconds,
    )


def _with_stored_kernels(build: PolicyBuildSpec) -> PolicyBuildSpec:
    return with_chosen_kernels(build, _SILENT, may_time=False)


def _costs(build: PolicyBuildSpec) -> CostTable | None:
    table = build.options.costs
    return None if table is None else read_costs(table, build.answering, build.specs[0].plan.shapes())


def _with_offloading(
    checkpoint: Checkpoint, overrides: Mapping[str, Any], options: EngineOptions, backend: Backend
) -> EngineOptions:
    decided = with_offloading_decided(checkpoint, chosen_settings(checkpoint, overrides), options, backend)
    if decided.offload_text and not options.offload_text:
        logger.warning("the GPU cannot hold the whole model, so the text tower stays on the host (--offload-text)")
    return decided


def _prompt_cache_bytes(build: PolicyBuildSpec) -> int:
    """On a small card, a cache of the size asked for would make requests run out of memory once it had filled."""
    asked = build.options.prompt_cache_bytes
    if not uses_gpu(build.backend) or cuda.shares_host_memory():
        return asked
    room = max(torch.cuda.mem_get_info()[0] // 2, _SMALLEST_PROMPT_CACHE_BYTES)  # the rest is for requests
    if room < asked:
        logger.info("the GPU has room for %d MiB of cached prompts, not %d", room // 2**20, asked // 2**20)
    return min(asked, room)


def _open(source: CheckpointSource, revision: str | None, base: str | None = None) -> Checkpoint:
    return source if isinstance(source, Checkpoint) else open_checkpoint(source, revision, base)


def _build_spec(
    checkpoint: Checkpoint,
    overrides: Mapping[str, Any],
    options: EngineOptions,
    backend: Backend,
    calibration: Sequence[Observation],
    observer: Observer,
    on_device: OnDevice = run_here,
) -> PolicyBuildSpec:
    settings = chosen_settings(checkpoint, overrides)
    options = with_precision_decided(checkpoint, settings, options, backend)
    report_precision(checkpoint, settings, options, backend)
    is_fp8 = options.precision == "fp8"
    scales = find_scales(checkpoint, settings, options, calibration, observer, on_device) if is_fp8 else None
    return with_asked_kernels(make_build_spec(checkpoint, settings, options, backend, scales))
