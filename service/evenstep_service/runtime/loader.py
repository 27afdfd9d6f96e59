"""Puts policies into service: the first, and each one that replaces it while requests go on."""

import gc
import json
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from evenstep_client.protocol.messages import InputError
from evenstep_engines.observer import Observer, OnDevice, run_here
from evenstep_policy.errors import EvenstepError, SettingsError
from evenstep_policy.observation import Observation
from evenstep_service.config.http import NO_HTTP, HttpOptions, HttpSettings
from evenstep_service.config.options import NO_WORLD, WorldOptions
from evenstep_service.config.source import PolicySource
from evenstep_service.observability.metrics import CountingObserver, Metrics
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
        metrics: Metrics,
        world: WorldOptions = NO_WORLD,
        http: HttpOptions = NO_HTTP,
    ) -> None:
        self._service, self._source, self._metrics, self._world = service, source, metrics, world
        self._http, self._is_serving = http, False

    async def load_first(self) -> None:
        with StartupProgress() as display:
            loaded = await start_thread(lambda: self._load(self._source, display))
        return_freed_memory()
        self._install(*loaded)

    async def swap(self) -> None:
        """Loads the checkpoint again. Whatever goes wrong, the old one goes on serving."""
        old = self._service.model()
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
        self._service.install(policy, world, http)
        self._is_serving = True
        if world is not None:
            self._metrics.describe_world(world)
        if http is not None:
            self._metrics.describe_http(http.geometries.failed_graphs)
        main, options = policy or world, self._service.options
        assert main is not None
        name, revision = main.checkpoint.origin, main.checkpoint.revision or "none"
        logger.info("serving checkpoint %r, revision %s", name, revision)
        limits = "none" if policy is None else self._service.limits.name_for(policy.policy.settings)
        logger.info("action limits %r, on_limit %s", limits, options.on_limit)

    def _load_successor(self, old: ServedModel) -> Loaded:

        source, running = self._source, _running(old)
        checkpoint = source.open()
        if old.http is not None:
            before, after = old.http.settings, HttpSettings(checkpoint, source.settings)
            check_same_robot(before.main, after.main)
            check_same_robot(before.common, after.common)
            if before.requires_state != after.requires_state:
                raise SettingsError("use_state would change under running robots; restart")
        elif old.loaded is not None:
            check_same_robot(old.loaded.policy.settings, checkpoint.resolve_settings(source.settings))
        # Under `auto`, a failing engine or a full GPU would otherwise put something slower in place of a sound policy.
        offloaded = any(spec.offloaded for spec in running.graphs.specs.values())
        options = replace(source.options, backend=running.backend, offload_text=offloaded)
        return self._load(replace(source, checkpoint=checkpoint, options=options), StartupProgress())

    def _load(self, source: PolicySource, display: Observer) -> Loaded:
        observer = CountingObserver(self._metrics, display)
        if self._http.http_port is None:
            return *self._load_models(source, observer), None
        from evenstep_engines.cosmos3.policy_geometries import PolicyGeometries

        checkpoint, on_limit = source.open(), self._service.options.on_limit
        settings = HttpSettings(checkpoint, source.settings)
        planned = settings.planned(self._http)
        if on_limit != "report" and not settings.has_robot:
            raise SettingsError(f"--on-limit {on_limit}: requests to --http-port have no limits without --robot")
        if settings.not_for_other_ports:
            logger.warning("--http-port: %s", settings.not_for_other_ports)
        source = replace(source, checkpoint=settings.checkpoint, settings=settings.main_overrides)
        policy, world = self._load_models(source, observer)
        assert policy is not None
        with ExitStack() as on_failure:
            on_failure.callback(ServedModel(policy, world).close)
            geometries = PolicyGeometries(policy, source.options, planned, observer, self._on_device)
            on_failure.pop_all()
        return policy, world, HttpPolicies(settings, policy, geometries)

    def _load_models(
        self, source: PolicySource, observer: Observer
    ) -> tuple["LoadedPolicy | None", "LoadedWorld | None"]:
        if not self._world.world_model:
            return self._load_policy(source, observer), None
        from evenstep_engines.cosmos3.world.loading import load_world

        geometries, checkpoint = self._world.planned(), source.open()
        if cause := checkpoint.why_no_policy(source.settings):
            logger.info("serving only the world model, because %s", cause)
        policy = None if cause else self._load_policy(replace(source, checkpoint=checkpoint), observer)
        with ExitStack() as on_failure:
            if policy is not None:
                on_failure.callback(policy.close)
            world = load_world(checkpoint, source.options, geometries, policy, observer, on_device=self._on_device)
            on_failure.pop_all()
        logger.info("world model: %s; planned: %s", ", ".join(world.modes), ", ".join(map(str, geometries)) or "none")
        return policy, world

    def _load_policy(self, source: PolicySource, observer: Observer) -> "LoadedPolicy":
        loaded = load_source(source, observer, on_device=self._on_device, time_kernels=not self._is_serving)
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
    return model.world or model.as_policy()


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
