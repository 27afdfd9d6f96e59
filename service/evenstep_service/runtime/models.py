"""The models in service, by name, and those that have been replaced or unloaded but that requests still use."""

import asyncio
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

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
    from evenstep_service.runtime.http_policies import HttpPolicies


class ServedPolicy(NamedTuple):
    """All that answers one request."""

    loaded: "LoadedPolicy"
    robot: RobotSpec  # with the limits in effect in its columns
    estimates: Estimates
    is_eager: bool = False  # an image size that has no engine
    name: str = DEFAULT_NAME
    on_limit: str = "report"


@dataclass(eq=False)
class ServedModel:
    """One checkpoint: as a policy, a world model, or both."""

    name: str
    limits: LimitChoice
    policy: ServedPolicy | None
    world: "LoadedWorld | None"
    http: "HttpPolicies | None"

    @property
    def loaded(self) -> "LoadedPolicy | None":
        return self.policy.loaded if self.policy else None

    @property
    def running(self) -> "LoadedPolicy | LoadedWorld":
        return self.world or self.as_policy().loaded

    def as_policy(self) -> ServedPolicy:
        if self.policy is None:
            raise ServingError("NOT_A_POLICY", "this server has a world model, but its checkpoint cannot drive a robot")
        return self.policy

    def policy_for(self, request: Request) -> ServedPolicy | Future[ServedPolicy]:
        """Returns the policy that answers `request`, or a future if it has yet to be made. Any thread may call it."""
        return self.http.policy_for(request, self.as_policy()) if self.http else self.as_policy()

    def close(self) -> None:
        for part in (self.http, self.world, self.loaded):
            if part is not None:
                part.close()


@dataclass(eq=False)
class Routes:
    """The models that one request may be for: those in service when it arrived. Any thread may use it."""

    models: Mapping[str, ServedModel]
    default: str | None

    def get(self, name: str | None) -> ServedModel:
        if (wanted := name or self.default) and wanted in self.models:
            return self.models[wanted]
        need = f"need one of {', '.join(sorted(self.models))}" if self.models else "no policy is loaded"
        if wanted is None:
            raise ServingError("INVALID_INPUT", f"missing, and this server has no default; {need}", POLICY)
        raise ServingError("UNKNOWN_POLICY", f"{wanted!r} is not served here; {need}", POLICY)

    def claim(self, name: str | None) -> ServedModel:
        """Gets a model and lets go of the others, so that one policy's long request holds up no other's closing."""
        model = self.get(name)
        self.models = {model.name: model}
        return model


class ServedModels:
    """Use it from one event loop. It closes a model once that has been replaced and nothing holds it."""

    def __init__(self, scheduler: Scheduler, metrics: Metrics, options: ServingOptions) -> None:
        self._scheduler, self._metrics, self._options = scheduler, metrics, options
        self.current: dict[str, ServedModel] = {}
        self._held: set[Routes] = set()
        self._retired: dict[ServedModel, asyncio.Event] = {}  # each event is set once its model's closing is queued
        self.default: str | None = DEFAULT_NAME  # answers a request that names no policy
        self.started = asyncio.Event()  # the first models are installed, or the server has given up on that
        self.stopping = asyncio.Event()

    def install(
        self,
        loaded: "LoadedPolicy | None",
        world: "LoadedWorld | None" = None,
        http: "HttpPolicies | None" = None,
        name: str = DEFAULT_NAME,
        limits: LimitChoice | None = None,
    ) -> ServedModel:
        """Sends later requests for `name` to these, which must be warm, and takes over closing them."""
        policy, limits = None, limits or LimitChoice(self._options)
        self._metrics.add_policy(name)
        if loaded is not None:
            robot = limits.apply(loaded.policy.robot.spec)
            seconds = loaded.costs or loaded.graphs.warmup_seconds
            estimates = Estimates(seconds, loaded.costs is not None, loaded.graphs.timer)
            policy = ServedPolicy(loaded, robot, estimates, name=name, on_limit=limits.on_limit)
            self._metrics.describe_policy(name, loaded)
        if world is not None:
            self._metrics.describe_parity(name, ("world_prefill", "world_denoise"), world.failed_graphs)
        if http is not None:
            self._metrics.describe_parity(name, ("encode", "denoise"), http.geometries.failed_graphs, "http_")
        self._retire(name)
        self.current[name] = ServedModel(name, limits, policy, world, http)
        self.started.set()
        return self.current[name]

    def remove(self, name: str) -> None:
        """Refuses later requests for `name`. The model is closed once those in flight have ended."""
        self._retire(self.get(name).name)

    async def wait_closed(self, name: str | None = None) -> None:
        """Returns once every replaced or unloaded model of that name, or of any, has been closed."""
        for drained in [event for model, event in self._retired.items() if name in (None, model.name)]:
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
    def hold(self) -> Iterator[Routes]:
        """Keeps the current models open until the block ends, or until it has claimed one of them."""
        self._held.add(routes := Routes(dict(self.current), self.default))
        try:
            yield routes
        finally:
            self._held.remove(routes)
            self._close_unused()

    def _retire(self, name: str) -> None:
        if name in self.current:
            self._retired[self.current.pop(name)] = asyncio.Event()
            self._close_unused()

    def _close_unused(self) -> None:
        for model in list(self._retired):
            if not any(model in routes.models.values() for routes in self._held):
                with suppress(ServingError):  # the server is exiting
                    self._scheduler.call_when_idle(model.close)
                    self._scheduler.call_when_idle(return_freed_memory)
                self._retired.pop(model).set()
