"""Puts policies into service: the first, and each one that replaces it while requests go on."""

import gc
import json
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from evenstep_client.protocol.messages import InputError
from evenstep_engines.observer import Observer, OnDevice, run_here
from evenstep_policy.errors import EvenstepError, SettingsError
from evenstep_policy.observation import Observation
from evenstep_service.config.http import NO_HTTP, HttpOptions, HttpSettings
from evenstep_service.config.options import NO_WORLD, WorldOptions
from evenstep_service.config.source import PolicySource
from evenstep_service.observability.metrics import CountingObserver
from evenstep_service.observability.terminal import StartupProgress, one_line
from evenstep_service.runtime.allocator import return_freed_memory
from evenstep_service.runtime.background import start_thread
from evenstep_service.runtime.http_policies import HttpPolicies
from evenstep_service.runtime.models import ServedModel
from evenstep_service.runtime.rollout import check_rollout
from evenstep_service.runtime.service import InferenceService
from evenstep_service.runtime.swap_checks import check_same_robot
from evenstep_service.storage.observations import read_calibration

if TYPE_CHECKING:
    from evenstep_engines.cosmos3.world.loading import LoadedWorld
    from evenstep_engines.startup.policy import LoadedPolicy

logger = logging.getLogger(__name__)

T = TypeVar("T")

Loaded = tuple["LoadedPolicy | None", "LoadedWorld | None", HttpPolicies | None]


class Loader:
    def __init__(
        self,
        service: InferenceService,
        source: PolicySource,
        world: WorldOptions = NO_WORLD,
        http: HttpOptions = NO_HTTP,
    ) -> None:
        self._service, self._metrics = service, service.metrics
        self._source, self._world, self._http = source, world, http

    async def load_first(self) -> None:
        with StartupProgress() as display:
            loaded = await start_thread(lambda: self._load(self._source, display))
        return_freed_memory()
        self._install(*loaded)

    async def swap(self) -> None:
        """Loads the checkpoint again. Whatever goes wrong, the old one goes on serving."""
        old = self._service.models.get()
        logger.info("swap: loading the checkpoint again")
        try:
            new = await start_thread(lambda: self._load_successor(old))
        except Exception as error:
            cause = one_line(str(error) or type(error).__name__)
            unexpected = None if isinstance(error, EvenstepError | MemoryError) else error
            self._metrics.swaps.labels("failed").inc()
            logger.error("swap failed, still serving %s: %s", _name(old.loaded), cause, exc_info=unexpected)
        else:
            self._install(*new)
            self._metrics.swaps.labels("ok").inc()
            logger.info("swapped from %s to %s", _name(old.loaded), _name(new[0]))
            return
        self._service.scheduler.check_device(_running(old).graphs.engine)
        self._service.scheduler.call_when_idle(gc.collect)  # the traceback held whatever had been loaded
        self._service.scheduler.call_when_idle(return_freed_memory)

    def _install(self, policy: "LoadedPolicy | None", world: "LoadedWorld | None", http: HttpPolicies | None) -> None:
        self._service.models.install(policy, world, http)
        if world is not None:
            self._metrics.describe_parity(("world_prefill", "world_denoise"), world.failed_graphs)
        if http is not None:
            self._metrics.describe_parity(("encode", "denoise"), http.geometries.failed_graphs, "http_")
        main, options = policy or world, self._service.options
        assert main is not None
        name, revision = main.checkpoint.origin, main.checkpoint.revision or "none"
        logger.info("serving checkpoint %r, revision %s", name, revision)
        limits = "none" if policy is None else self._service.models.limits.name_for(policy.policy.settings.robot)
        logger.info("action limits %r, on_limit %s", limits, options.on_limit)

    def _load_successor(self, old: ServedModel) -> Loaded:
        source, running = self._source, _running(old)
        checkpoint = source.open()
        if isinstance(old.derived, HttpPolicies):
            old.derived.check_successor(HttpSettings(checkpoint, source.settings))
        elif old.loaded is not None:
            check_same_robot(old.loaded.policy.settings, checkpoint.resolve_settings(source.settings))
        # Under `auto`, a failing engine or a full GPU would otherwise put something slower in place of a sound policy.
        offloaded = any(spec.offloaded for spec in running.graphs.specs.values())
        options = replace(source.options, backend=running.backend, offload_text=offloaded)
        return self._load(replace(source, checkpoint=checkpoint, options=options), StartupProgress())

    def _load(self, source: PolicySource, display: Observer) -> Loaded:
        """Loads the policy, and what `--world-model` and `--http-port` add to it. Those two need Cosmos3."""
        observer, on_limit = CountingObserver(self._metrics, display), self._service.options.on_limit
        policy = world = http = http_settings = no_policy = None
        if self._http.http_port is not None:
            http_settings = HttpSettings(source.open(), source.settings)
            sizes = http_settings.planned(self._http)
            if on_limit != "report" and not http_settings.has_robot:
                raise SettingsError(f"--on-limit {on_limit}: requests to --http-port have no limits without --robot")
            if http_settings.not_for_other_ports:
                logger.warning("--http-port: %s", http_settings.not_for_other_ports)
            source = replace(source, checkpoint=http_settings.checkpoint, settings=http_settings.main_overrides)
        if self._world.world_model:
            geometries, source = self._world.planned(), replace(source, checkpoint=source.open())
            if no_policy := source.open().why_no_policy(source.settings):
                logger.info("serving only the world model, because %s", no_policy)
        with ExitStack() as on_failure:
            if not no_policy:
                policy = on_failure.enter_context(closing(self._load_policy(source, observer)))
            if self._world.world_model:
                from evenstep_engines.cosmos3.world.loading import load_world

                world = load_world(
                    source.open(), source.options, geometries, policy, observer, on_device=self._on_device
                )
                on_failure.callback(world.close)
                planned = ", ".join(map(str, geometries)) or "none"
                logger.info("world model: %s; planned: %s", ", ".join(world.modes), planned)
            if http_settings is not None:
                from evenstep_engines.cosmos3.geometries import PolicyGeometries

                assert policy is not None
                sized = PolicyGeometries(policy, source.options, sizes, observer, self._on_device)
                http = HttpPolicies(http_settings, sized)
            on_failure.pop_all()
        return policy, world, http

    def _load_policy(self, source: PolicySource, observer: Observer) -> "LoadedPolicy":
        loaded = load_source(source, observer, on_device=self._on_device, time_kernels=not self._service.models.current)
        if self._service.options.decode_video:  # every OpenPI request will need it
            try:
                check_rollout(loaded.policy)
            except InputError as error:
                raise SettingsError(f"--decode-video: {error.problem}") from None
            loaded.policy.load_video_decoder()
        return loaded

    def _on_device(self, work: Callable[[], T]) -> T:
        return self._service.scheduler.call_when_idle(work).result()


def _running(model: ServedModel) -> "LoadedPolicy | LoadedWorld":
    return model.world or model.as_policy().loaded


def _name(loaded: "LoadedPolicy | None") -> str:
    return f"policy_id {loaded.policy_id} (fingerprint {loaded.fingerprint})" if loaded else "a world model"


def calibration_of(source: PolicySource) -> Sequence[Observation]:
    return () if source.options.calibration is None else read_calibration(source.options.calibration, source)


def load_source(
    source: PolicySource,
    observer: Observer,
    warm: bool = True,
    on_device: OnDevice = run_here,
    time_kernels: bool = True,
) -> "LoadedPolicy":
    calibration, started = calibration_of(source), time.perf_counter()
    from evenstep_engines.startup.policy import load_policy

    imports = time.perf_counter() - started
    loaded = load_policy(
        source.checkpoint,
        source.settings,
        source.options,
        observer,
        source.revision,
        warm,
        calibration,
        on_device,
        source.base,
        time_kernels,
    )
    logger.info(
        "loaded %r (%s): %s, %s, on %s; policy_id %s, fingerprint %s",
        loaded.checkpoint.origin,
        loaded.checkpoint.model_name,
        loaded.backend,
        loaded.precision,
        loaded.device_name,
        loaded.policy_id,
        loaded.fingerprint,
    )
    logger.info("settings in effect: %s", json.dumps(loaded.policy.settings.as_json()))
    phases = {"imports": imports, **loaded.startup_seconds}
    logger.info("seconds by phase: %s", ", ".join(f"{name} {seconds:.2f}" for name, seconds in phases.items()))
    return loaded
