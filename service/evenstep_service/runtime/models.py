"""The checkpoint in service, and those that a hot reload has replaced but that requests still use."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evenstep_policy.robots.base import RobotSpec
from evenstep_service.errors import ServingError
from evenstep_service.runtime.batching import Estimates
from evenstep_service.runtime.http_policies import HttpPolicies, HttpPolicy

if TYPE_CHECKING:
    from evenstep_engines.cosmos3.world.loading import LoadedWorld
    from evenstep_engines.startup.policy import LoadedPolicy


@dataclass(eq=False)
class ServedModel:
    """One checkpoint: as a policy, a world model, or both."""

    loaded: "LoadedPolicy | None"
    world: "LoadedWorld | None"
    robot: RobotSpec | None = None  # the policy's, with the limits in effect in its columns
    http: HttpPolicies | None = None
    is_eager: bool = False  # a size of image that has no engine
    in_flight: int = 0  # requests and jobs that keep it open after a hot reload

    def __post_init__(self) -> None:
        self.estimates = Estimates({})
        if loaded := self.loaded:
            seconds = loaded.costs or loaded.graphs.warmup_seconds
            self.estimates = Estimates(seconds, loaded.costs is not None, loaded.graphs.timer)

    def as_policy(self) -> "LoadedPolicy":
        if self.loaded is None:
            raise ServingError("NOT_A_POLICY", "this server has a world model, but its checkpoint cannot drive a robot")
        return self.loaded

    def check_pin(self, pinned: str | None) -> None:
        if pinned is not None and pinned != (own := self.as_policy().policy_id):
            raise ServingError("POLICY_MISMATCH", f"the request is pinned to policy {pinned}, and the server has {own}")

    def answering_itself(self) -> "ServedModel":
        """For a request that names no other policy."""
        if self.http is not None and (cause := self.http.settings.not_for_other_ports):
            raise ServingError("NOT_A_POLICY", cause)
        return self

    def answering_as(self, policy: HttpPolicy) -> "ServedModel":
        """A view for one request, good for as long as this model is held."""
        assert self.http is not None
        view = copy.copy(self)
        view.loaded, view.estimates = policy.loaded, policy.estimates or self.estimates
        view.is_eager = policy.is_eager
        view.robot = self.robot if self.http.settings.has_robot else policy.loaded.policy.robot.spec
        return view

    def close(self) -> None:
        for part in (self.http, self.world, self.loaded):
            if part is not None:
                part.close()


class ServedModels:
    """Use it from one event loop. A model goes to `retire` once it has been replaced and nothing holds it."""

    def __init__(self, retire: Callable[[ServedModel], None]) -> None:
        self.current: ServedModel | None = None
        self._retire = retire

    def install(self, model: ServedModel) -> None:
        old, self.current = self.current, model
        if old is not None:
            self._retire_if_unused(old)

    @contextmanager
    def hold(self) -> Iterator[ServedModel]:
        """The current one, which stays open until the block ends."""
        model = self.current
        assert model is not None
        model.in_flight += 1
        try:
            yield model
        finally:
            model.in_flight -= 1
            self._retire_if_unused(model)

    def _retire_if_unused(self, model: ServedModel) -> None:
        if model is not self.current and not model.in_flight:
            self._retire(model)
