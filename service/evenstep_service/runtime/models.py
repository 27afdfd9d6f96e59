"""The models in service, by name, and those that have been replaced or unloaded but that requests still use."""

import asyncio
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol
from weakref import WeakSet

from evenstep_client.protocol.messages import DEFAULT_NAME, POLICY, Request
from evenstep_policy.robots.base import RobotSpec
from evenstep_service.config.options import ServingOptions
from evenstep_service.errors import ServingError, shutting_down
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.allocator import return_freed_memory
from evenstep_service.runtime.batching import Estimates
from evenstep_service.runtime.robot_limits import LimitChoice
from evenstep_service.runtime.scheduler import Scheduler

if TYPE_CHECKING:
    from evenstep_engines.cosmos3.world.loading import LoadedWorld
    from evenstep_engines.startup.policy import LoadedPolicy


class ServedPolicy(NamedTuple):
    """All that answers one request."""

    loaded: "LoadedPolicy"
    robot: RobotSpec  # with the limits in effect in its columns
    estimates: Estimates
    is_eager: bool = False  # an image size that has no engine
    name: str = DEFAULT_NAME
    on_limit: str = "report"


class DerivedPolicies(Protocol):
    """Policies on a model's weights under settings that each request decides, as on the HTTP port."""

    def policy_for(self, request: Request, main: ServedPolicy) -> ServedPolicy | Future[ServedPolicy]: ...

    def close(self) -> None: ...


@dataclass(eq=False)
class ServedModel:
    """One checkpoint: as a policy, a world model, or both."""

    name: str
    limits: LimitChoice
    policy: ServedPolicy | None
    world: "LoadedWorld | None"
    derived: DerivedPolicies | None
    in_flight: int = 0  # requests and jobs that keep it open after a swap
    drained: asyncio.Event = field(default_factory=asyncio.Event)  # its closing is queued on the device's thread

    @property
    def loaded(self) -> "LoadedPolicy | None":
        return self.policy.loaded if self.policy else None

    @property
    def robot(self) -> RobotSpec | None:
        return self.policy.robot if self.policy else None

    @property
    def running(self) -> "LoadedPolicy | LoadedWorld":
        return self.world or self.as_policy().loaded

    def as_policy(self) -> ServedPolicy:
        if self.policy is None:
            raise ServingError("NOT_A_POLICY", "this server has a world model, but its checkpoint cannot drive a robot")
        return self.policy

    def policy_for(self, request: Request) -> ServedPolicy | Future[ServedPolicy]:
        """Returns the policy that answers `request`, or a future if it has yet to be made. Any thread may call it."""
        return self.derived.policy_for(request, self.as_policy()) if self.derived else self.as_policy()

    def close(self) -> None:
        for part in (self.derived, self.world, self.loaded):
            if part is not None:
                part.close()


class Routes(NamedTuple):
    """The models in service at one moment. Any thread may use it."""

    models: Mapping[str, ServedModel]
    default: str | None

    def get(self, name: str | None) -> ServedModel:
        if (wanted := name or self.default) and wanted in self.models:
            return self.models[wanted]
        need = f"need one of {', '.join(sorted(self.models))}" if self.models else "no policy is loaded"
        if wanted is None:
            raise ServingError("INVALID_INPUT", f"missing, and this server has no default; {need}", POLICY)
        raise ServingError("UNKNOWN_POLICY", f"{wanted!r} is not served here; {need}", POLICY)


class ServedModels:
    """Use it from one event loop. It closes a model once that has been replaced and nothing holds it."""

    def __init__(self, scheduler: Scheduler, metrics: Metrics, options: ServingOptions) -> None:
        self._scheduler, self._metrics, self.limits = scheduler, metrics, LimitChoice(options)
        self.current: dict[str, ServedModel] = {}
        self._retired: WeakSet[ServedModel] = WeakSet()  # replaced or unloaded
        self.default: str | None = DEFAULT_NAME  # answers a request that names no policy
        self.started = asyncio.Event()  # the first models are installed, or the server has given up on that
        self.stopping = asyncio.Event()

    def install(
        self,
        loaded: "LoadedPolicy | None",
        world: "LoadedWorld | None" = None,
        derived: DerivedPolicies | None = None,
        name: str = DEFAULT_NAME,
        limits: LimitChoice | None = None,
    ) -> ServedModel:
        """Sends later requests for `name` to these, which must be warm, and takes over closing them."""
        policy, limits = None, limits or self.limits
        self._metrics.add_policy(name)
        if loaded is not None:
            robot = limits.apply(loaded.policy.robot.spec)
            seconds = loaded.costs or loaded.graphs.warmup_seconds
            estimates = Estimates(seconds, loaded.costs is not None, loaded.graphs.timer)
            policy = ServedPolicy(loaded, robot, estimates, name=name, on_limit=limits.on_limit)
            self._metrics.describe_policy(name, loaded)
        old, self.current[name] = self.current.get(name), ServedModel(name, limits, policy, world, derived)
        if old is not None:
            self._retired.add(old)
            self._close_if_unused(old)
        self.started.set()
        return self.current[name]

    def remove(self, name: str) -> ServedModel:
        """Refuses later requests for `name`. The model is closed once those in flight have ended."""
        self._retired.add(model := self.current.pop(self.get(name).name))
        self._close_if_unused(model)
        return model

    async def wait_closed(self, name: str | None = None) -> None:
        """Returns once every replaced or unloaded model of that name, or of any, has been closed."""
        for drained in [model.drained for model in self._retired if name in (None, model.name)]:
            await drained.wait()
        await asyncio.wrap_future(self._scheduler.call_when_idle(lambda: None))  # which runs after their closing

    def require_ready(self) -> None:
        if self.stopping.is_set():
            raise shutting_down()
        if not self.started.is_set():
            raise ServingError("NOT_READY", "the server is still loading the policy; wait for health to report SERVING")

    def get(self, name: str | None = None) -> ServedModel:
        """Returns the model of that name, or the default. Raises `ServingError` unless the server is ready with it."""
        self.require_ready()
        return Routes(self.current, self.default).get(name)

    def policies(self) -> list[ServedPolicy]:
        """Lists those that a request could be for. Raises unless the server is ready, or if none can drive a robot."""
        self.require_ready()
        models = self.current.values()
        return [model.policy for model in models if model.policy] or [model.as_policy() for model in models]

    @contextmanager
    def hold(self, only: ServedModel | None = None) -> Iterator[Routes]:
        """Keeps the current models open until the block ends. Which one a request needs shows only once it is read."""
        models = {only.name: only} if only else dict(self.current)
        for model in models.values():
            model.in_flight += 1
        try:
            yield Routes(models, self.default)
        finally:
            for model in models.values():
                model.in_flight -= 1
                self._close_if_unused(model)

    def _close_if_unused(self, model: ServedModel) -> None:
        if not model.in_flight and model not in self.current.values():
            with suppress(ServingError):  # the server is exiting
                self._scheduler.call_when_idle(model.close)
                self._scheduler.call_when_idle(return_freed_memory)
            model.drained.set()
