"""Puts policies into service: the first ones, and those that are loaded, replaced and unloaded while requests go on."""

import asyncio
import gc
import json
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

from evenstep_client.protocol.messages import InputError
from evenstep_engines.errors import OutOfMemory
from evenstep_engines.observer import Observer, OnDevice, run_here
from evenstep_policy.errors import EvenstepError, NotAllowed, SettingsError
from evenstep_policy.fence import Fence
from evenstep_policy.observation import Observation
from evenstep_policy.settings import PolicySettings
from evenstep_service.config.options import NO_HTTP, NO_WORLD, HttpOptions, WorldOptions
from evenstep_service.config.source import PolicySet, PolicySource, about, title_of
from evenstep_service.errors import ServingError
from evenstep_service.observability.metrics import CountingObserver
from evenstep_service.observability.terminal import StartupProgress, one_line
from evenstep_service.runtime.allocator import return_freed_memory
from evenstep_service.runtime.background import start_thread
from evenstep_service.runtime.http_policies import HttpPolicies, HttpSettings
from evenstep_service.runtime.models import ServedModel
from evenstep_service.runtime.robot_limits import LimitChoice
from evenstep_service.runtime.rollout import check_rollout
from evenstep_service.runtime.service import InferenceService
from evenstep_service.runtime.swap_checks import (
    FIXED_BY_TRAINING,
    check_same_actions,
    check_same_robot,
    check_shared_setting,
)
from evenstep_service.runtime.world_jobs import planned_geometries
from evenstep_service.storage.observations import read_calibration

if TYPE_CHECKING:
    from evenstep_engines.cosmos3.world.loading import LoadedWorld
    from evenstep_engines.startup.policy import LoadedPolicy
    from evenstep_engines.startup.sharing import Shared

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CLOSING_SECONDS = 10  # a load waits this long for the memory of replaced models, which a job may hold for minutes

Loaded = tuple["LoadedPolicy | None", "LoadedWorld | None", HttpPolicies | None]


class Loader:
    """Makes one change at a time. `load`, `reload` and `unload` raise only `ServingError`, with the cause.

    Cancel them only to exit, since the thread of a load cannot be stopped.
    """

    def __init__(
        self,
        service: InferenceService,
        policies: PolicySet,
        world: WorldOptions = NO_WORLD,
        http: HttpOptions = NO_HTTP,
    ) -> None:
        self._service, self._metrics, self._models = service, service.metrics, service.models
        if world.world_model or http.http_port is not None:  # their clients cannot name a policy
            policies = replace(policies, default=policies.require_main())
        self._policies, self._world, self._http = policies, world, http
        self.sources = dict(policies.sources)  # of the policies in service
        self._last_served: dict[str, PolicySettings] = {}  # by name; a runner goes on asking for one that is unloaded
        self.on_change: Callable[[], Awaitable[None]] = partial(asyncio.sleep, 0)
        self._turn = asyncio.Lock()
        for name in self.sources:
            self._metrics.add_policy(name)

    async def load_first(self) -> None:
        """Loads every configured policy, and then puts them all into service at once."""
        limits, loaded = {}, {}
        for name, source in self.sources.items():  # first, so that a bad file does not cost a build
            with about(name):
                limits[name] = self._limits_of(source)
        for name, source in self.sources.items():
            with about(name), StartupProgress() as display:
                loaded[name] = await start_thread(partial(self._load, name, source, limits[name], display))
            return_freed_memory()
        for name, parts in loaded.items():
            self._install(name, limits[name], parts)
        await self._note_change()

    def source_for(self, name: str, checkpoint: str, revision: str | None = None) -> PolicySource:
        """Puts another checkpoint under a policy's flags. A name that was never configured gets the common ones."""
        source = {**self._policies.unserved, **self._policies.sources}.get(name, self._policies.common)
        return replace(source, checkpoint=checkpoint, revision=revision)

    async def load(self, name: str, source: PolicySource) -> ServedModel:
        """Adds a policy, or swaps the one of that name. Whatever goes wrong, those in service go on serving."""
        async with self._turn:
            self._models.require_ready()
            return await self._add_or_swap(name, source)

    async def reload(self, name: str, fence: Fence | None = None) -> ServedModel:
        """Swaps a policy for what its checkpoint holds now. `fence` is a remote caller's."""
        async with self._turn:
            source = self.sources[self._models.get(name).name]
            # The operator's own checkpoint may lie anywhere, but in the folder a caller could have repointed it.
            if fence and not source.fence and fence.is_writable(str(source.checkpoint)):
                source = source.within(fence)
            return await self._add_or_swap(name, source)

    async def unload(self, name: str) -> None:
        """Refuses new requests for a policy, and returns once the others are answered and it is closed."""
        async with self._turn:
            self._models.remove(name)
            del self.sources[name]
            await self._note_change()
            await self._models.wait_closed(name)
            self._metrics.remove_policy(name)
            logger.info("%sunloaded", title_of(name))

    async def _add_or_swap(self, name: str, source: PolicySource) -> ServedModel:
        old, title = self._models.current.get(name), title_of(name)
        logger.info("%s%s", title, "swap: loading the checkpoint again" if old else "loading the checkpoint")
        with suppress(TimeoutError):
            await asyncio.wait_for(self._models.wait_closed(), _CLOSING_SECONDS)
        try:
            limits = old.limits if old else self._limits_of(source)
            new = await start_thread(partial(self._load_while_serving, name, source, limits, old))
        except Exception as error:
            failure = self._failure(error, title, old)
        else:
            self.sources[name], model = source, self._install(name, limits, new)
            if old is not None:
                self._metrics.swaps.labels("ok").inc()
                logger.info("%sswapped from %s to %s", title, _name(old.loaded), _name(model.loaded))
            await self._note_change()
            return model
        for each in self._models.current.values():
            self._service.scheduler.check_device(each.running.graphs.engine)
        self._service.scheduler.call_when_idle(gc.collect)  # the traceback held whatever had been loaded
        await asyncio.wrap_future(self._service.scheduler.call_when_idle(return_freed_memory))
        raise failure

    def _failure(self, error: Exception, title: str, old: ServedModel | None) -> ServingError:
        """Counts and logs a load that failed."""
        from evenstep_engines.memory import DoesNotFit

        cause = one_line(str(error) or type(error).__name__)
        unexpected = None if isinstance(error, EvenstepError | MemoryError) else error
        if old is not None:
            self._metrics.swaps.labels("failed").inc()
        outcome = f"swap failed, still serving {_name(old.loaded)}" if old else "loading failed"
        logger.error("%s%s: %s", title, outcome, cause, exc_info=unexpected)
        if isinstance(error, NotAllowed):
            return ServingError("NOT_ALLOWED", cause)
        is_memory = isinstance(error, DoesNotFit | OutOfMemory | MemoryError)
        return ServingError("DOES_NOT_FIT" if is_memory else "LOAD_FAILED", cause)

    async def _note_change(self) -> None:
        """The only configured policy is the default while it is alone. No other ever takes the default's place."""
        main = self._policies.main
        self._models.default = main if self._policies.default or self.sources.keys() == {main} else None
        if self._models.default is None:
            logger.info("there is no --default-policy, so requests must name one of: %s", ", ".join(self.sources))
        await self.on_change()

    def _limits_of(self, source: PolicySource) -> LimitChoice:
        options = self._service.options
        limits, on_limit = source.limits or options.limits, source.on_limit or options.on_limit
        return LimitChoice(replace(options, limits=limits, on_limit=on_limit))

    def _install(self, name: str, limits: LimitChoice, parts: Loaded) -> ServedModel:
        model = self._models.install(*parts, name, limits)
        if model.loaded:
            self._last_served[name] = model.loaded.policy.settings
        title, checkpoint = title_of(name), model.running.checkpoint
        logger.info("%sserving checkpoint %r, revision %s", title, checkpoint.origin, checkpoint.revision or "none")
        arm = limits.name_for(model.loaded.policy.settings.robot) if model.loaded else "none"
        logger.info("%saction limits %r, on_limit %s", title, arm, limits.on_limit)
        return model

    def _load_while_serving(
        self, name: str, source: PolicySource, limits: LimitChoice, old: ServedModel | None
    ) -> Loaded:
        with source.confined() as source:
            return self._load(name, _as_successor(old, source) if old else source, limits, StartupProgress())

    def _load(self, name: str, source: PolicySource, limits: LimitChoice, display: Observer) -> Loaded:
        """Loads the policy, and what `--world-model` and `--http-port` add to it. Those two need Cosmos3."""
        observer, on_limit = CountingObserver(self._metrics, display), limits.on_limit
        is_default = name == self._policies.default
        policy = world = http = http_settings = no_policy = None
        if is_default and self._http.http_port is not None:
            http_settings = HttpSettings(source.open(), source.settings)
            sizes = http_settings.planned(self._http)
            if on_limit != "report" and not http_settings.has_robot:
                raise SettingsError(f"--on-limit {on_limit}: requests to --http-port have no limits without --robot")
            if http_settings.not_for_other_ports:
                logger.warning("--http-port: %s", http_settings.not_for_other_ports)
            source = replace(source, checkpoint=http_settings.checkpoint, settings=http_settings.main_overrides)
        if has_world := is_default and self._world.world_model:
            geometries, source = planned_geometries(self._world), replace(source, checkpoint=source.open())
            if no_policy := source.open().why_no_policy(source.settings):
                logger.info("serving only the world model, because %s", no_policy)
        with ExitStack() as on_failure:
            if not no_policy:
                policy = self._load_policy(self._checked(name, source), observer, on_failure)
                limits.apply(policy.policy.robot.spec)  # here, where a refusal closes it
            if has_world:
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

    def _checked(self, name: str, source: PolicySource) -> PolicySource:
        """Refuses what robots of that name would misread, and settings that seem meant for another policy."""
        shared = shared_keys(self._policies, name, source)
        unloaded = None if name in self._models.current else self._last_served.get(name)
        if not shared and not unloaded:
            return source
        checkpoint = source.open()
        for key in shared:
            check_shared_setting(checkpoint, source.settings, key)
        if unloaded:
            settings = checkpoint.resolve_settings(source.settings)
            try:
                check_same_actions(unloaded, settings)
            except SettingsError as error:
                raise SettingsError(f"robots may still ask for {name}: {error}, or use another name") from None
        return replace(source, checkpoint=checkpoint)

    def _load_policy(self, source: PolicySource, observer: Observer, on_failure: ExitStack) -> "LoadedPolicy":
        is_idle = not self._models.current
        loaded = load_source(
            source, observer, on_device=self._on_device, time_kernels=is_idle, shared=lambda: self._shared
        )
        on_failure.callback(loaded.close)
        if self._service.options.decode_video:  # every OpenPI request will need it
            try:
                check_rollout(loaded.policy)
            except InputError as error:
                raise SettingsError(f"--decode-video: {error.problem}") from None
            loaded.policy.load_video_decoder()
        return loaded

    @cached_property
    def _shared(self) -> "Shared":
        from evenstep_engines.startup.sharing import Shared  # imports torch, which must wait for the ports to open

        return Shared()

    def _on_device(self, work: Callable[[], T]) -> T:
        return self._service.scheduler.call_when_idle(work).result()


def _as_successor(old: ServedModel, source: PolicySource) -> PolicySource:
    """Opens the checkpoint, refuses it if robots would notice the swap, and has it run as `old` does."""
    checkpoint, running = source.open(), old.running
    if old.http is not None:
        old.http.check_successor(HttpSettings(checkpoint, source.settings))
    elif old.loaded is not None:
        check_same_robot(old.loaded.policy.settings, checkpoint.resolve_settings(source.settings))
    # Under `auto`, a failing engine or a full GPU would otherwise put something slower in place of a sound policy.
    offloaded = any(spec.offloaded for spec in running.graphs.specs.values())
    options = replace(source.options, backend=running.backend, offload_text=offloaded)
    return replace(source, checkpoint=checkpoint, options=options)


def _name(loaded: "LoadedPolicy | None") -> str:
    return f"policy_id {loaded.policy_id} (fingerprint {loaded.fingerprint})" if loaded else "a world model"


def shared_keys(policies: PolicySet, name: str, source: PolicySource) -> list[str]:
    """Names what training fixes, and this policy gets from flags that other policies get too."""
    common = {} if policies.sources.keys() == {name} else policies.common.settings
    return [key for key in FIXED_BY_TRAINING if key in common and source.settings.get(key) == common[key]]


def calibration_of(source: PolicySource) -> Sequence[Observation]:
    return () if source.options.calibration is None else read_calibration(source.options.calibration, source)


def load_source(
    source: PolicySource,
    observer: Observer,
    warm: bool = True,
    on_device: OnDevice = run_here,
    time_kernels: bool = True,
    shared: "Callable[[], Shared | None]" = lambda: None,  # called once torch's import has been timed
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
        shared(),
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
