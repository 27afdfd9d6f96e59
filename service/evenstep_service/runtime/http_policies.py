"""The policies that answer NVIDIA's HTTP protocol: one for each request geometry, all on one checkpoint's weights."""

import logging
import threading
from collections import OrderedDict
from typing import TYPE_CHECKING, NamedTuple

from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_service.config.http import HttpSettings, RequestGeometry
from evenstep_service.runtime.batching import Estimates

if TYPE_CHECKING:
    from evenstep_engines.cosmos3.policy_geometries import PolicyGeometries
    from evenstep_engines.startup.policy import LoadedPolicy

logger = logging.getLogger(__name__)

MAX_GEOMETRIES = 16  # each holds its noise and its position tables, some on the device


class HttpPolicy(NamedTuple):
    loaded: "LoadedPolicy"
    estimates: Estimates | None  # None where it runs on the main policy's engines
    is_eager: bool


class HttpPolicies:
    """Any thread but the device's may use it."""

    def __init__(self, settings: HttpSettings, main: "LoadedPolicy", geometries: "PolicyGeometries") -> None:
        self.settings, self.geometries, self._main = settings, geometries, main
        self._recent: OrderedDict[RequestGeometry, HttpPolicy] = OrderedDict()
        self._lock, self._making = threading.Lock(), threading.Lock()

    def get(self, geometry: RequestGeometry) -> HttpPolicy:
        geometry = self.settings.checked(geometry)
        if policy := self.get_cached(geometry):
            return policy
        with self._making:  # a batch's items must get the same policy, or they could not share calls
            policy = self.get_cached(geometry) or self._make(geometry)
            with self._lock:
                self._recent[geometry] = policy
                if len(self._recent) > MAX_GEOMETRIES:
                    self._recent.popitem(last=False)
        return policy

    def close(self) -> None:
        self._recent.clear()
        self.geometries.close()

    def get_cached(self, geometry: RequestGeometry) -> HttpPolicy | None:
        """Never waits for one to be made."""
        with self._lock:
            if geometry in self._recent:
                self._recent.move_to_end(geometry)
            return self._recent.get(geometry)

    def _make(self, geometry: RequestGeometry) -> HttpPolicy:
        from evenstep_engines.memory import DoesNotFit

        size = f"{geometry.width}x{geometry.height}{'+state' * geometry.has_state}"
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
        estimates = None
        if runner is not self._main.graphs:
            estimates = Estimates(runner.warmup_seconds, timer=runner.timer) if runner else Estimates({})
        return HttpPolicy(loaded, estimates, runner is None)
