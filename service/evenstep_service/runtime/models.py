"""The models in service, by name, and those that a swap has replaced but that requests still use."""

import asyncio
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from evenstep_client.protocol.messages import Request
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

DEFAULT_NAME = "default"


class ServedPolicy(NamedTuple):
    """All that answers one request."""

    loaded: "LoadedPolicy"
    robot: RobotSpec  # with the limits in effect in its columns
    estimates: Estimates
    is_eager: bool = False  # an image size that has no engine


class DerivedPolicies(Protocol):
    """Policies on a model's weights under settings that each request decides, as on the HTTP port."""

    def policy_for(self, request: Request, main: ServedPolicy) -> ServedPolicy | Future[ServedPolicy]: ...

    def close(self) -> None: ...


@dataclass(eq=False)
class ServedModel:
    """One checkpoint: as a policy, a world model, or both."""

    policy: ServedPolicy | None
    world: "LoadedWorld | None"
    derived: DerivedPolicies | None
    in_flight: int = 0  # requests and jobs that keep it open after a swap

    @property
    def loaded(self) -> "LoadedPolicy | None":
        return self.policy.loaded if self.policy else None

    @property
    def robot(self) -> RobotSpec | None:
        return self.policy.robot if self.policy else None

    def as_policy(self) -> ServedPolicy:
        if self.policy is None:
            raise ServingError("NOT_A_POLICY", "this server has a world model, but its checkpoint cannot drive a robot")
        return self.policy

    def close(self) -> None:
        for part in (self.derived, self.world, self.loaded):
            if part is not None:
                part.close()


def find_policy(models: Mapping[str, ServedModel], request: Request) -> ServedPolicy | Future[ServedPolicy]:
    """Returns the policy that answers `request`, or a future if it has yet to be made. Any thread may call it."""
    model = models[DEFAULT_NAME]
    return model.derived.policy_for(request, model.as_policy()) if model.derived else model.as_policy()


class ServedModels:
    """Use it from one event loop. It closes a model once that has been replaced and nothing holds it."""

    def __init__(self, scheduler: Scheduler, metrics: Metrics, options: ServingOptions) -> None:
        self._scheduler, self._metrics, self.limits = scheduler, metrics, LimitChoice(options)
        self.current: dict[str, ServedModel] = {}
        self.started = asyncio.Event()  # the first model is installed, or the server has given up on that
        self.stopping = asyncio.Event()

    def install(
        self,
        loaded: "LoadedPolicy | None",
        world: "LoadedWorld | None" = None,
        derived: DerivedPolicies | None = None,
        name: str = DEFAULT_NAME,
    ) -> None:
        """Sends later requests for `name` to these, which must be warm, and takes over closing them."""
        policy = None
        if loaded is not None:
            robot = self.limits.apply(loaded.policy.robot.spec)
            seconds = loaded.costs or loaded.graphs.warmup_seconds
            policy = ServedPolicy(loaded, robot, Estimates(seconds, loaded.costs is not None, loaded.graphs.timer))
            self._metrics.describe_policy(loaded)
        old, self.current[name] = self.current.get(name), ServedModel(policy, world, derived)
        if old is not None:
            self._close_if_unused(old)
        self.started.set()

    def get(self, name: str = DEFAULT_NAME) -> ServedModel:
        """Returns the model in service. Raises `ServingError` unless the server is ready."""
        if self.stopping.is_set():
            raise shutting_down()
        if not self.current:
            raise ServingError("NOT_READY", "the server is still loading the policy; wait for health to report SERVING")
        return self.current[name]

    @contextmanager
    def hold(self) -> Iterator[Mapping[str, ServedModel]]:
        """Keeps the current models open until the block ends. Which one a request needs shows only once it is read."""
        models = dict(self.current)
        for model in models.values():
            model.in_flight += 1
        try:
            yield models
        finally:
            for model in models.values():
                model.in_flight -= 1
                self._close_if_unused(model)

    def _close_if_unused(self, model: ServedModel) -> None:
        if not model.in_flight and model not in self.current.values():
            with suppress(ServingError):  # the server is exiting
                self._scheduler.call_when_idle(model.close)
                self._scheduler.call_when_idle(return_freed_memory)
