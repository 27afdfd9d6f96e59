"""Lists and prunes the cache. Importing this does not import torch."""

import shutil
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from filelock import Timeout

from evenstep_engines import store
from evenstep_engines.cache.failed_builds import FailedBuild, read_note
from evenstep_engines.cache.manifest import (
    MANIFEST_FILE,
    Damaged,
    Manifest,
    NewerManifest,
    check_files,
    lineage,
    read_manifest,
    read_use,
)
from evenstep_engines.cache.verdict import VERDICT_FILE, read_verdict

# Engines that differ in one of these were asked for side by side, so neither supersedes the other.
_CHOICES = ("precision", "plan", "device")
_NOTE_FOLDERS = ("verdicts", "calibrations", "digests", store.KERNELS_FOLDER, store.TIMINGS_FOLDER)
_NOTE = r"[0-9a-f]{16,64}(\.json)?(\.\d+)?"


@dataclass(frozen=True)
class Item:
    path: Path
    state: str  # ok, superseded, damaged, newer, unreadable, draft, failed or note
    size_bytes: int
    last_used: float  # seconds since the epoch
    manifest: Manifest | None = None
    parity: str = "unverified"  # or passed, or failed
    problem: str | None = None
    failure: FailedBuild | None = None


def list_items(cache_folder: Path) -> list[Item]:
    """Every engine, checked against its checksums, every draft, and every note of a failed build."""
    engines, items = cache_folder / store.ENGINES_FOLDER, []
    with store.reporting("read engines in", engines):
        for path in store.entries(engines):
            with suppress(FileNotFoundError):  # removed meanwhile
                items.append(_inspect(path))
        superseded = _superseded(items)
        items = [replace(item, state="superseded") if item in superseded else item for item in items]
        failures = map(_with_cause, _plain_items(store.failure_notes(cache_folder), "failed"))
        return [*items, *_plain_items(store.drafts(engines), "draft"), *failures]


def prune(
    cache_folder: Path, everything: bool = False, unused_seconds: float | None = None, dry_run: bool = False
) -> Iterator[tuple[Item, bool]]:
    """Yields each item that is due, and whether it was free to be removed."""
    now = time.time()
    with store.reporting("prune", cache_folder):
        for item in list_items(cache_folder):
            is_old = unused_seconds is not None and now - item.last_used > unused_seconds
            is_due = item.state in ("damaged", "draft", "superseded") or (item.state in ("ok", "failed") and is_old)
            if is_due or everything:
                yield item, _remove(item, dry_run)
        for name in _NOTE_FOLDERS if everything else ():
            files = [path for path in store.matching(cache_folder / name, _NOTE) if path.is_file()]
            for item in _plain_items(files, "note"):
                if not dry_run:
                    item.path.unlink(missing_ok=True)
                yield item, True


def _remove(item: Item, dry_run: bool) -> bool:
    if item.state == "failed":
        if not dry_run:
            item.path.unlink(missing_ok=True)
        return True
    lock = store.lock_of(item.path)
    can_skip_lock = dry_run and not Path(lock.lock_file).exists()  # a dry run makes no file
    try:
        with nullcontext() if can_skip_lock else lock.acquire(timeout=0):
            if _last_used(item.path) != item.last_used:  # rebuilt or fetched since it was judged
                return False
            if not dry_run:
                (shutil.rmtree if item.state == "draft" else store.discard)(item.path)
    except (Timeout, FileNotFoundError):
        return False
    return True


def _inspect(path: Path) -> Item:
    item = Item(path, "ok", store.size_bytes(path), _last_used(path))
    try:
        manifest = read_manifest(path)
        item = replace(item, manifest=manifest)
        check_files(path, manifest)
    except Damaged as damage:
        return replace(item, state="damaged", problem=str(damage))
    except NewerManifest:
        return replace(item, state="newer", problem="made by a later release of evenstep")
    except OSError as error:
        return replace(item, state="unreadable", problem=error.strerror)
    verdict = read_verdict(path / VERDICT_FILE, manifest.identity)
    return item if verdict is None else replace(item, parity="passed" if verdict.passed else "failed")


def _with_cause(item: Item) -> Item:
    note = read_note(item.path)
    return replace(item, failure=note, problem=note.cause if note else "this release cannot read it, and ignores it")


def _plain_items(paths: list[Path], state: str) -> list[Item]:
    items = []
    for path in paths:
        with suppress(FileNotFoundError):
            items.append(Item(path, state, store.size_bytes(path), _last_used(path)))
    return items


def _last_used(path: Path) -> float:
    try:
        return (path / MANIFEST_FILE).stat().st_mtime
    except OSError:
        return path.stat().st_mtime


def _superseded(items: list[Item]) -> list[Item]:
    """Lists the engines for which every checkpoint that has used them has since used another.

    One that failed the parity gate supersedes nothing: its forerunner is probably still serving.
    """
    uses = [(item, role, at) for item in items if item.state == "ok" for role, at in _roles(item)]
    sound = [(role, at) for item, role, at in uses if item.parity != "failed"]
    needed = [item for item, role, at in uses if not any(other == role and later > at for other, later in sound)]
    return [item for item in items if item.state == "ok" and item not in needed]


def _roles(item: Item) -> Iterator[tuple[list[object], float]]:
    manifest = cast(Manifest, item.manifest)
    for source, at in ({manifest.source: item.last_used} | read_use(item.path).last_used).items():
        yield [*lineage(source, manifest.identity), *map(manifest.identity.get, _CHOICES)], at
