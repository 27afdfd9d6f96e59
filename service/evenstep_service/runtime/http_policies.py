"""The policies that answer NVIDIA's HTTP protocol: one for each request geometry, all on one checkpoint's weights."""

import logging
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evenstep_client.protocol.messages import Request
from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_service.config.http import HttpSettings, RequestGeometry
from evenstep_service.errors import ServingError
from evenstep_service.runtime.batching import Estimates
from evenstep_service.runtime.models import ServedPolicy
from evenstep_service.runtime.swap_checks import check_same_robot

if TYPE_CHECKING:
    from evenstep_engines.cosmos3.geometries import PolicyGeometries

logger = logging.getLogger(__name__)

MAX_GEOMETRIES = 16  # each holds its noise and its position tables, some on the device
# Its own, so that loading weights holds up no request's preparation. One, so that a batch's items get the same policy.
_MAKER = ThreadPoolExecutor(1, thread_name_prefix="http-policy")


@dataclass(frozen=True, kw_only=True)
class RequestWithGeometry(Request):
    geometry: RequestGeometry


class HttpPolicies:
    """Any thread but the device's may use it."""

    def __init__(self, settings: HttpSettings, geometries: "PolicyGeometries") -> None:
        self.settings, self.geometries = settings, geometries
        self._recent: OrderedDict[RequestGeometry, ServedPolicy] = OrderedDict()
        self._lock = threading.Lock()

    def policy_for(self, request: Request, main: ServedPolicy) -> ServedPolicy | Future[ServedPolicy]:
        """Returns the policy for an HTTP request's geometry, or its future. Other ports' requests get `main`."""
        if isinstance(request, RequestWithGeometry):
            geometry = self.settings.checked(request.geometry)
            return self._cached(geometry) or _MAKER.submit(lambda: self._cached(geometry) or self._make(geometry, main))
        if self.settings.not_for_other_ports:
            raise ServingError("NOT_A_POLICY", self.settings.not_for_other_ports)
        return main

    def check_successor(self, new: HttpSettings) -> None:
        """Refuses a swap that would change what this port's robots rely on."""
        check_same_robot(self.settings.main, new.main)
        check_same_robot(self.settings.common, new.common)
        if self.settings.requires_state != new.requires_state:
            raise SettingsError("use_state would change under running robots; restart")

    def close(self) -> None:
        self._recent.clear()
        self.geometries.close()

    def _cached(self, geometry: RequestGeometry) -> ServedPolicy | None:
        with self._lock:
            if geometry in self._recent:
                self._recent.move_to_end(geometry)
            return self._recent.get(geometry)

    def _make(self, geometry: RequestGeometry, main: ServedPolicy) -> ServedPolicy:
        from evenstep_engines.memory import DoesNotFit

        size = f"{geometry.width}x{geometry.height}{'+state' if geometry.has_state else ''}"
        try:
            settings = self.settings.of(geometry)
            if settings.domain_id >= (domains := self.settings.checkpoint.config.num_embodiment_domains):
                raise InvalidInput("domain_name", f"got {geometry.domain!r}, and the checkpoint has {domains} domains")
            loaded, runner = self.geometries.make(settings)
        except SettingsError as error:
            raise InvalidInput("image_size", f"cannot serve an image of {size}: {error}") from None
        except DoesNotFit as error:
            raise InvalidInput("image_size", f"no engine was built for {size}, and on eager torch {error}") from None
        if runner is None:
            logger.info("HTTP images of %s run on eager torch; --http-sizes builds engines for them", size)
            estimates = Estimates({})
        elif runner is main.loaded.graphs:
            estimates = main.estimates
        else:
            estimates = Estimates(runner.warmup_seconds, timer=runner.timer)
        robot = main.robot if self.settings.has_robot else loaded.policy.robot.spec
        policy = main._replace(loaded=loaded, robot=robot, estimates=estimates, is_eager=runner is None)
        with self._lock:
            self._recent[geometry] = policy
            if len(self._recent) > MAX_GEOMETRIES:
                self._recent.popitem(last=False)
        return policy
