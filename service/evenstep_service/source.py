"""Which policy to run. Importing this does not import torch, so a server can listen before it loads."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from evenstep_engines.events import Observer
from evenstep_engines.options import EngineOptions

if TYPE_CHECKING:
    from evenstep_engines.startup import LoadedPolicy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PolicySource:
    checkpoint: str  # a folder or a Hub id
    revision: str | None
    settings: Mapping[str, Any]  # only those that the user set; the checkpoint decides the rest
    options: EngineOptions

    def load(self, observer: Observer, warm: bool = True) -> "LoadedPolicy":
        from evenstep_engines.startup import load_policy

        loaded = load_policy(self.checkpoint, self.settings, self.options, observer, self.revision, warm)
        logger.info(
            "loaded %r (%s): %s, %s, on %s; fingerprint %s",
            loaded.checkpoint.name,
            loaded.checkpoint.config.family,
            loaded.backend,
            loaded.precision,
            loaded.device_name,
            loaded.fingerprint,
        )
        logger.info("settings in effect: %s", json.dumps(asdict(loaded.policy.settings)))
        return loaded
