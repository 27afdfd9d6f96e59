"""The folders, drafts and locks that make up the cache. Importing this does not import torch.

Only the holder of an entry's lock makes, replaces or removes the entry or a draft of it. Readers take no lock,
because an entry appears and disappears by renaming.
"""

import hashlib
import json
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from evenstep_engines.errors import CacheError

logger = logging.getLogger(__name__)

MALFORMED = (ValueError, KeyError, TypeError, AttributeError)  # what using JSON of another layout raises
ENGINES_FOLDER = "engines"
FAILURES_FOLDER = "failures"
KERNELS_FOLDER = "kernels"
TIMINGS_FOLDER = "timings"

_KERNEL_CACHE_FORMAT = b"evenstep kernel cache 1\n"
_ENTRY = r"[a-z0-9_]+-[a-z0-9_]+-[0-9a-f]{20}"
_DRAFT = _ENTRY + r"\.draft-\w{8}"


def entries(engines: Path) -> list[Path]:
    return [path for path in matching(engines, _ENTRY) if path.is_dir()]


def drafts(engines: Path) -> list[Path]:
    return [path for path in matching(engines, _DRAFT) if path.is_dir()]


def failure_notes(cache_folder: Path) -> list[Path]:
    return [path for path in matching(cache_folder / FAILURES_FOLDER, _ENTRY + r"\.(json|\d+)") if path.is_file()]


def matching(folder: Path, pattern: str) -> list[Path]:
    """Lists the paths whose names match. The cache makes no links, so a link is somebody else's and is left out."""
    try:
        return sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name) and not path.is_symlink())
    except FileNotFoundError:
        return []


def new_draft(entry: Path) -> Path:
    """Names a draft. The name is always new, since the builder of a killed server may go on writing for a moment."""
    return entry.with_suffix(f".draft-{secrets.token_hex(4)}")


def lock_of(entry_or_draft: Path) -> BaseFileLock:
    """Returns its lock, which ends with its holder. The file is never deleted, or two processes could each hold one."""
    return FileLock(entry_or_draft.with_suffix(".lock"))


def discard(entry: Path) -> None:
    shutil.rmtree(entry.rename(new_draft(entry)))


def write_whole(path: Path, content: str | bytes, hidden: bool = False) -> None:
    """Writes a file so that a reader sees the old or the new one. A failure leaves no draft."""
    # In the cache, a name that `prune` knows, should a kill leave it behind. `hidden` is for a folder of the user's.
    draft = path.with_name(f".{path.name}.{os.getpid()}") if hidden else path.with_suffix(f".{os.getpid()}")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise


def try_to_store(path: Path, content: str | bytes, otherwise: str, level: int = logging.WARNING) -> None:
    """Writes a file that only saves time. If that fails, it logs what will happen `otherwise`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)
    except OSError as error:
        logger.log(level, "cannot store %s (%s), so %s", path, error.strerror, otherwise)


def read_versioned(path: Path, *versions: int) -> dict[str, Any]:
    """Returns a JSON file's fields, or none if it is missing, damaged or of another version."""
    with suppress(OSError, *MALFORMED):
        if (stored := json.loads(path.read_bytes()))["version"] in versions:
            return dict(stored)
    return {}


def read_kernel_cache(path: Path) -> bytes:
    """Returns TensorRT's timing or runtime cache if it is intact. One holds GPU code, and TensorRT checks little."""
    with suppress(OSError):
        stored = path.read_bytes()
        content = stored[len(_kernel_cache_header(b"")) :]
        if stored.startswith(_kernel_cache_header(content)):
            return content
        logger.warning("ignoring %s, which is damaged or in another format", path)
    return b""


def write_kernel_cache(path: Path, content: bytes) -> None:
    try_to_store(path, _kernel_cache_header(content) + content, "TensorRT will do this work again", logging.INFO)


def _kernel_cache_header(content: bytes) -> bytes:
    return _KERNEL_CACHE_FORMAT + hashlib.sha256(content).digest()


def sweep_drafts(engines: Path, held: Path) -> None:
    """Removes the drafts of dead builders. The caller holds the lock of `held`."""
    for draft in drafts(engines):
        if draft.stem == held.name:
            shutil.rmtree(draft, ignore_errors=True)
            continue
        with suppress(Timeout, OSError), lock_of(draft).acquire(timeout=0):
            shutil.rmtree(draft)


def size_bytes(path: Path) -> int:
    total = 0
    with suppress(FileNotFoundError):  # a draft's files come and go
        for file in (path, *path.rglob("*")):
            total += file.stat().st_size if file.is_file() else 0
    return total


@contextmanager
def reporting(action: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheError(
            f"cannot {action} {folder}: {error.strerror or error}; "
            "check its permissions and free space, or pass another --cache-dir"
        ) from None


def digest(*values: Any) -> str:
    """Hashes JSON values and dataclasses."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=asdict).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
