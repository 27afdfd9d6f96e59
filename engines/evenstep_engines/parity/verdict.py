"""The outcome of comparing one engine with the reference, as it is stored beside the engine."""

import json
import logging
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from evenstep_engines.identity import Identity, differing_field
from evenstep_engines.store import write_whole

logger = logging.getLogger(__name__)

VERDICT_FILE = "verdict.json"
# Raise this when the format, the probes or the limits change: engines are then verified again.
VERDICT_VERSION = 1


@dataclass(frozen=True)
class Check:
    """The row of one call that came nearest to its limit. Errors are relative L2 distances from float32."""

    shape: str
    route: str
    lengths: list[int]
    error: float  # infinite where the engine gave NaN
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def worst(self) -> Check:
        return max(self.checks, key=lambda check: check.error / check.limit)


def read_verdict(path: Path, identity: Identity) -> Verdict | None:
    """None if there is none to trust."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != VERDICT_VERSION or differing_field(stored["identity"], identity):
            return None
        checks = [Check(**check | {"error": _number(check["error"])}) for check in stored["checks"]]
        return Verdict(checks) if checks and all(check.limit > 0 for check in checks) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def write_verdict(path: Path, identity: Identity, verdict: Verdict) -> None:
    checks = [asdict(check) | ({} if math.isfinite(check.error) else {"error": None}) for check in verdict.checks]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps({"version": VERDICT_VERSION, "identity": identity, "checks": checks}, indent=1))
    except OSError as error:
        logger.warning("cannot store %s (%s), so the next start will verify again", path, error.strerror)


def _number(value: float | None) -> float:
    return math.inf if value is None else float(value)
