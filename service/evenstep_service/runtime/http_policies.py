"""The policies that answer NVIDIA's HTTP protocol: one for each form of request, all on one checkpoint's weights."""

import logging
import threading
from collections import OrderedDict
from typing import TYPE_CHECKING, NamedTuple

from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_service.config.http import Form, HttpSettings
from evenstep_service.runtime.batching import Estimates

if TYPE_CHECKING:
    from evenstep_engines.loading.policy import LoadedPolicy
    from evenstep_engines.loading.policy_geometries import Variants

logger = logging.getLogger(__name__)

MAX_FORMS = 16  # each holds its noise and its position tables, some on the device


class HttpPolicy(NamedTuple):
    loaded: "LoadedPolicy"
    estimates: Estimates | None  # None where it runs on the main policy's engines
    is_eager: bool


class HttpPolicies:
    """Any thread but the device's may use it."""

    def __init__(self, settings: HttpSettings, main: "LoadedPolicy", variants: "Variants") -> None:
        self.settings, self.variants, self._main = settings, variants, main
        self._recent: OrderedDict[Form, HttpPolicy] = OrderedDict()
        self._lock, self._making = threading.Lock(), threading.Lock()

    def get(self, form: Form) -> HttpPolicy:
        form = self.settings.checked(form)
        if policy := self.remembered(form):
            return policy
        with self._making:  # a batch's items must get the same policy, or they could not share calls
            policy = self.remembered(form) or self._make(form)
            with self._lock:
                self._recent[form] = policy
                if len(self._recent) > MAX_FORMS:
                    self._recent.popitem(last=False)
        return policy

    def close(self) -> None:
        self._recent.clear()
        self.variants.close()

    def remembered(self, form: Form) -> HttpPolicy | None:
        """Never waits for one to be made."""
        with self._lock:
            if form in self._recent:
                self._recent.move_to_end(form)
            return self._recent.get(form)

    def _make(self, form: Form) -> HttpPolicy:
        from evenstep_engines.memory import DoesNotFit

        size = f"{form.width}x{form.height}{'+state' * form.has_state}"
        try:
            settings = self.settings.of(form)
            if settings.domain_id >= (domains := self._main.checkpoint.config.num_embodiment_domains):
                raise InvalidInput("domain_name", f"got {form.domain!r}, and the checkpoint has {domains} domains")
            loaded, runner = self.variants.make(settings)
        except SettingsError as error:
            raise InvalidInput("image_size", f"cannot serve a picture of {size}: {error}") from None
        except DoesNotFit as error:
            raise InvalidInput("image_size", f"no engine was built for {size}, and on eager torch {error}") from None
        if runner is None:
            logger.info("HTTP pictures of %s run on eager torch; --http-sizes builds engines for them", size)
        estimates = None
        if runner is not self._main.graphs:
            estimates = Estimates(runner.warmup_seconds, timer=runner.timer) if runner else Estimates({})
        return HttpPolicy(loaded, estimates, runner is None)
