"""What a stored engine is, and the checksums that show it is still that. Importing this does not import torch."""

import errno
import json
import os
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from evenstep_engines.digests import digest, file_digest
from evenstep_engines.errors import CacheError
from evenstep_engines.identity import Identity

MANIFEST_FILE = "manifest.json"
MANIFEST_VERSION = 1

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

    @property
    def lineage(self) -> list[Any]:
        return lineage(self.source, self.identity)


def lineage(source: str, identity: Identity) -> list[Any]:
    """Equal for engines that do the same job, so that one can be called a rebuild of another."""
    return [source, *(identity.get(name) for name in ("graph", "backend", "geometry"))]


def entry_name(identity: Identity) -> str:
    return f"{identity['backend']}-{identity['graph']}-{digest(identity)[:20]}"


def seal(folder: Path, identity: Identity, source: str) -> None:
    """Writes the manifest for the files in `folder`, and returns once all of it is on the disk."""
    files = {
        path.relative_to(folder).as_posix(): {"size_bytes": path.stat().st_size, "sha256": file_digest(path)}
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    manifest = Manifest(identity, source, datetime.now(UTC).isoformat(timespec="seconds"), files)
    (folder / MANIFEST_FILE).write_text(json.dumps({"version": MANIFEST_VERSION} | asdict(manifest), indent=2))
    for path in (*folder.rglob("*"), folder):
        flush(path)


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
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(f"{MANIFEST_FILE} is malformed") from None
    except OSError as error:
        raise _blame(MANIFEST_FILE, error) from None
    return manifest


def check_files(folder: Path, manifest: Manifest) -> None:
    for name, recorded in manifest.files.items():
        try:
            if (size := (folder / name).stat().st_size) != recorded["size_bytes"]:
                raise Damaged(f"{name} has {size} bytes, and was stored with {recorded['size_bytes']}")
            if file_digest(folder / name) != recorded["sha256"]:
                raise Damaged(f"{name} does not match its checksum")
        except OSError as error:
            raise _blame(name, error) from None


def _is_well_formed(manifest: Manifest) -> bool:
    return (
        isinstance(manifest.source, str)
        and isinstance(manifest.created, str)
        and bool(manifest.files)
        and all(name.isprintable() and {"size_bytes", "sha256"} <= file.keys() for name, file in manifest.files.items())
    )


def _blame(name: str, error: OSError) -> Exception:
    return Damaged(f"{name}: {error.strerror}") if error.errno in _DAMAGE else error
