"""The outcome of comparing one engine with the reference, and the file that keeps it beside the engine."""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from evenstep_engines.cache.identity import Identity, differing_field
from evenstep_engines.store import MALFORMED, try_to_store

VERDICT_FILE = "verdict.json"
# Raise this when the format, the probes or the limits change: engines are then verified again.
VERDICT_VERSION = 2
_MOST_CONTEXTS = 64


@dataclass(frozen=True)
class Check:
    """Errors are relative L2 distances from float32."""

    shape: str
    route: str
    lengths: list[int]
    error: float  # infinite where the engine gave NaN
    limit: float
    measure: str = "row"  # a shape's worst `row`, its `typical` token, or the `actions` of whole requests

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

    @property
    def actions(self) -> Check | None:
        """A policy's whole requests count with its denoise graph."""
        return next((check for check in self.checks if check.measure == "actions"), None)


@dataclass(frozen=True)
class VerdictFile:
    version: int
    identity: Identity
    driver: str | None  # of the GPU
    verdicts: dict[str, Verdict]  # by context, which names what else the outcome depends on; the newest comes last

    def outdated(self, identity: Identity, driver: str | None) -> str | None:
        """Why none of its verdicts holds any more."""
        if self.version != VERDICT_VERSION:
            return f"its verdict has version {self.version}, and this release's gate has version {VERDICT_VERSION}"
        if field := differing_field(self.identity, identity):
            return f"its {field} changed"
        return None if self.driver == driver else f"the driver changed from {self.driver} to {driver}"


def open_verdicts(path: Path) -> VerdictFile | None:
    """Reads every released version. None if the file is missing or damaged."""
    with suppress(OSError, *MALFORMED):
        stored = json.loads(path.read_bytes())
        contexts = {"": stored["checks"]} if stored["version"] == 1 else stored["contexts"]
        verdicts = {context: Verdict(list(map(_parsed, checks))) for context, checks in contexts.items()}
        if verdicts and all(each.checks and all(c.limit > 0 for c in each.checks) for each in verdicts.values()):
            return VerdictFile(stored["version"], dict(stored["identity"]), stored.get("driver"), verdicts)
    return None


def read_verdict(path: Path, identity: Identity) -> Verdict | None:
    """Reads the newest verdict, of any context and driver. None if this gate has never judged the engine."""
    stored = open_verdicts(path)
    return None if stored is None or stored.outdated(identity, stored.driver) else list(stored.verdicts.values())[-1]


def write_verdict(
    path: Path, identity: Identity, verdict: Verdict, context: str = "", driver: str | None = None
) -> None:
    """Replaces the verdicts of every context that starts with `context`, and keeps the others."""
    stored = open_verdicts(path)
    earlier = {} if stored is None or stored.outdated(identity, driver) else stored.verdicts
    verdicts = [*(pair for pair in earlier.items() if not pair[0].startswith(context)), (context, verdict)]
    contexts = {name: list(map(_serialised, each.checks)) for name, each in verdicts[-_MOST_CONTEXTS:]}
    content = {"version": VERDICT_VERSION, "identity": identity, "driver": driver, "contexts": contexts}
    try_to_store(path, json.dumps(content, indent=1), "the next start will verify again")


def _parsed(check: dict[str, Any]) -> Check:
    error: Any = math.inf if check["error"] is None else float(check["error"])
    return Check(**check | {"error": error})


def _serialised(check: Check) -> dict[str, Any]:
    return asdict(check) | ({} if math.isfinite(check.error) else {"error": None})
