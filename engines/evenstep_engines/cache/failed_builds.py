"""Notes of builds that failed, so that a restart does not spend minutes on them again. This imports no torch."""

import json
import logging
import math
import platform
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from evenstep_engines import store
from evenstep_engines.cache.identity import Identity
from evenstep_engines.cache.manifest import entry_name

NOTE_VERSION = 1

_MORE_MEMORY = 1.1  # less growth than this is the noise between two starts
# Linux kills the builder first even if another program exhausted the memory, so a shortage is soon forgotten.
_SHORTAGE_SECONDS = 86400
_PACKAGES = ("evenstep", "torch", "onnx", "onnxscript")


@dataclass(frozen=True)
class FailedBuild:
    identity: Identity
    source: str  # the checkpoint's name
    cause: str
    failed_at: float  # seconds since the epoch
    tools: dict[str, str]  # versions that the identity leaves out, but that can fix a build
    free_bytes: list[float] | None  # on the host and on the GPU, if memory ran out

    def still_holds(self) -> bool:
        """Whether another try would meet the same conditions."""
        if self.tools != _tools():
            return False
        return self.free_bytes is None or (
            time.time() - self.failed_at < _SHORTAGE_SECONDS
            and all(now <= _MORE_MEMORY * then for now, then in zip(_free_bytes(), self.free_bytes, strict=False))
        )


def note_path(cache_folder: Path, identity: Identity) -> Path:
    return cache_folder / store.FAILURES_FOLDER / f"{entry_name(identity)}.json"


def remember(cache_folder: Path, identity: Identity, source: str, cause: str, out_of_memory: bool) -> None:
    note = FailedBuild(identity, source, cause, time.time(), _tools(), _free_bytes() if out_of_memory else None)
    content = json.dumps({"version": NOTE_VERSION} | asdict(note), indent=2)
    store.try_to_store(note_path(cache_folder, identity), content, "the next start will build again", logging.DEBUG)


def read_note(path: Path) -> FailedBuild | None:
    """Reads the note of a failed build. None if there is none to trust, which costs one more try."""
    stored = store.read_versioned(path, NOTE_VERSION)
    with suppress(*store.MALFORMED):
        if entry_name(stored["identity"]) == path.stem:
            free = stored["free_bytes"] and [float(size) for size in stored["free_bytes"]]
            source, cause, failed_at = str(stored["source"]), str(stored["cause"]), float(stored["failed_at"])
            return FailedBuild(stored["identity"], source, cause, failed_at, stored["tools"], free)
    return None


def _tools() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    with suppress(OSError):
        if driver := re.search(r"\s(\d+\.[\d.]+)\s", Path("/proc/driver/nvidia/version").read_text()):
            found["driver"] = driver[1]
    return found


def _free_bytes() -> list[float]:
    from evenstep_engines import memory  # these import torch
    from evenstep_engines.backends import cuda

    free = memory.free_memory(on_gpu=cuda.compute_capability() is not None)
    return [size if math.isfinite(size) else 0 for size in free]
