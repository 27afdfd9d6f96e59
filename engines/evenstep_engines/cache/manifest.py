"""What a stored engine is, and the checksums that show it is still that. Importing this does not import torch."""

import errno
import json
import logging
import os
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from evenstep_engines.cache.identity import Identity
from evenstep_engines.errors import CacheError
from evenstep_engines.options import PLAIN_MARK
from evenstep_engines.store import MALFORMED, digest, file_digest, read_versioned, try_to_store, write_whole

MANIFEST_FILE = "manifest.json"
MANIFEST_VERSION = 1
CHECKED_FILE = "checked.json"

_CHECKED_VERSION = 1
_USE_FILE, _USE_VERSION = "tensors.json", 1
_CHECK_AGAIN_SECONDS = 7 * 86400  # a failing disk changes bytes and no stamp
_SETTLE_NS = 2 * 10**9  # the coarsest file clocks: a second write within one tick leaves the same stamp

# These are the entry's fault. Any other error, such as a lack of permission, says nothing about its contents.
_DAMAGE = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EIO)


class Damaged(Exception):
    """An entry is not what was stored. The message says how."""


class NewerManifest(CacheError):
    """A later release made the entry, and may still need it."""


@dataclass(frozen=True)
class Manifest:
    identity: Identity
    source: str  # the checkpoint's name, which outlives its weights
    created: str  # ISO 8601
    files: dict[str, dict[str, Any]]  # size_bytes and sha256, by path within the entry


class Use(NamedTuple):
    """Which checkpoints an engine can serve, and which it has served."""

    tensors: str | None  # its `tensors_digest`
    last_used: dict[str, float]  # seconds since the epoch, by the checkpoint's name


def read_use(folder: Path) -> Use:
    stored = read_versioned(folder / _USE_FILE, _USE_VERSION)
    with suppress(*MALFORMED):
        return Use(stored["tensors"], {source: float(at) for source, at in stored["last_used"].items()})
    return Use(None, {})


def note_use(folder: Path, tensors: str, source: str) -> None:
    use = Use(tensors, read_use(folder).last_used | {source: time.time()})
    content = json.dumps({"version": _USE_VERSION} | use._asdict())
    try_to_store(folder / _USE_FILE, content, "other checkpoints may not find this engine", logging.DEBUG)


def lineage(source: str, identity: Identity) -> list[Any]:
    """Names the job that an engine does, so that one can be called a rebuild of another."""
    return [source, backend_label(identity), *map(identity.get, ("graph", "geometry", "variant", "kernels"))]


def backend_label(identity: Identity) -> str:
    return f"{identity['backend']}{'-opset20' * str(identity.get('backend_version')).endswith(PLAIN_MARK)}"


def entry_name(identity: Identity) -> str:
    return f"{identity['backend']}-{identity['graph']}-{digest(identity)[:20]}"


def seal(folder: Path, identity: Identity, source: str) -> None:
    """Writes the manifest for the files in `folder`, and returns once all of it is on the disk."""
    files: dict[str, dict[str, Any]] = {
        path.relative_to(folder).as_posix(): {"size_bytes": path.stat().st_size, "sha256": file_digest(path)}
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    manifest = Manifest(identity, source, datetime.now(UTC).isoformat(timespec="seconds"), files)
    (folder / MANIFEST_FILE).write_text(json.dumps({"version": MANIFEST_VERSION} | asdict(manifest), indent=2))
    for path in (*folder.rglob("*"), folder):
        flush(path)
    _note_checked(folder, {name: _stamp(folder / name, file["sha256"]) for name, file in files.items()}, time.time())


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def read_manifest(folder: Path) -> Manifest:
    try:
        stored = json.loads((folder / MANIFEST_FILE).read_bytes())
        version = stored["version"]
        if version > MANIFEST_VERSION:
            raise NewerManifest(
                f"{folder} has manifest version {version}, and this release reads version {MANIFEST_VERSION}; "
                "upgrade evenstep, pass another --cache-dir, or remove it with `evenstep cache prune --all`"
            )
        manifest = Manifest(stored["identity"], stored["source"], stored["created"], stored["files"])
        if entry_name(manifest.identity) != folder.name:
            raise Damaged(f"{MANIFEST_FILE} describes another engine")
        if version != MANIFEST_VERSION or not _is_well_formed(manifest):
            raise Damaged(f"{MANIFEST_FILE} is malformed")
    except MALFORMED:
        raise Damaged(f"{MANIFEST_FILE} is malformed") from None
    except OSError as error:
        raise _blame(MANIFEST_FILE, error) from None
    return manifest


def check_files(folder: Path, manifest: Manifest) -> None:
    """Reads every byte."""
    for name, recorded in manifest.files.items():
        _check_file(folder, name, recorded, None)


def check_changed_files(folder: Path, manifest: Manifest) -> None:
    """Reads only the files that have changed since they last matched, and all of them once a week."""
    known: dict[str, Any] = {}
    checked_at, stored = time.time(), read_versioned(folder / CHECKED_FILE, _CHECKED_VERSION)
    with suppress(*MALFORMED):
        if 0 <= checked_at - stored["checked_at"] < _CHECK_AGAIN_SECONDS:
            known, checked_at = dict(stored["files"]), stored["checked_at"]
    stamps = {name: _check_file(folder, name, recorded, known.get(name)) for name, recorded in manifest.files.items()}
    if stamps != known:
        _note_checked(folder, stamps, checked_at)


def _check_file(folder: Path, name: str, recorded: dict[str, Any], known: object) -> dict[str, Any]:
    """Returns the file's stamp from before it was read."""
    try:
        stamp = _stamp(folder / name, recorded["sha256"])
        if (size := stamp["size_bytes"]) != recorded["size_bytes"]:
            raise Damaged(f"{name} has {size} bytes, and was stored with {recorded['size_bytes']}")
        if stamp != known and file_digest(folder / name) != recorded["sha256"]:
            raise Damaged(f"{name} does not match its checksum")
    except OSError as error:
        raise _blame(name, error) from None
    return stamp


def _stamp(path: Path, sha256: str) -> dict[str, Any]:
    with path.open("rb") as file:  # a file that this user cannot read must not pass
        status = os.fstat(file.fileno())
    times = {"mtime_ns": status.st_mtime_ns, "ctime_ns": status.st_ctime_ns}
    return {"sha256": sha256, "inode": status.st_ino, "size_bytes": status.st_size} | times


def _note_checked(folder: Path, stamps: dict[str, dict[str, Any]], checked_at: float) -> None:
    if settled := {name: stamp for name, stamp in stamps.items() if time.time_ns() - stamp["ctime_ns"] > _SETTLE_NS}:
        note = {"version": _CHECKED_VERSION, "checked_at": checked_at, "files": settled}
        with suppress(OSError):  # a read-only cache only costs time
            write_whole(folder / CHECKED_FILE, json.dumps(note))


def _is_well_formed(manifest: Manifest) -> bool:
    return (
        isinstance(manifest.source, str)
        and isinstance(manifest.created, str)
        and bool(manifest.files)
        and all(name.isprintable() and {"size_bytes", "sha256"} <= file.keys() for name, file in manifest.files.items())
    )


def _blame(name: str, error: OSError) -> Exception:
    return Damaged(f"{name}: {error.strerror}") if error.errno in _DAMAGE else error
