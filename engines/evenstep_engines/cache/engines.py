"""Built engines on disk, each in a folder named after its execution identity."""

import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from filelock import Timeout

from evenstep_engines import store
from evenstep_engines.cache import failed_builds
from evenstep_engines.cache.build_process import Builder, BuildError, require_resources
from evenstep_engines.cache.identity import Identity, differing_field
from evenstep_engines.cache.manifest import (
    MANIFEST_FILE,
    Damaged,
    NewerManifest,
    backend_label,
    check_changed_files,
    entry_name,
    flush,
    lineage,
    note_use,
    read_manifest,
    read_use,
    seal,
)
from evenstep_engines.errors import CacheError
from evenstep_engines.observer import Observer

if TYPE_CHECKING:
    from evenstep_engines.graph_spec import GraphSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    graph: str  # with its variant, as in `GraphSpec.name`
    path: Path
    fresh: bool  # built just now
    identity: Identity  # as it was built, perhaps for another checkpoint with the same tensors

    @property
    def size_bytes(self) -> int:
        return store.size_bytes(self.path)


class _Miss(NamedTuple):
    reason: str | None  # one of REBUILD_REASONS, or None for a first build
    detail: str


class EngineCache:
    def __init__(self, folder: Path, observer: Observer, may_build: bool = True, retry_failed: bool = False) -> None:
        self._root, self._folder, self._observer = folder, folder / store.ENGINES_FOLDER, observer
        self._may_build, self._retry_failed = may_build, retry_failed

    def fetch(self, spec: "GraphSpec", identity: Identity, builder: Builder, tensors: str | None = None) -> Entry:
        """An entry whose files match their checksums, built now if need be. A hit needs no right to write.

        With the graph's `tensors_digest`, it takes an engine that another checkpoint built from the same tensors.
        """
        with store.reporting("read engines in", self._folder):
            identity = self._built_from(tensors, identity) if tensors else identity
            path, source = self._folder / entry_name(identity), spec.checkpoint.name
            miss = self._look_up(path, identity, source)
        if miss is not None:
            self._refuse_known_failure(identity)  # even with --no-build, so that `auto` moves on as it did before
            if not self._may_build:
                raise CacheError(
                    f"--no-build: {self._folder} has no usable {identity['backend']} {spec.graph} engine "
                    f"({miss.detail}); run `evenstep build` with the same flags"
                )
            with store.reporting("store engines in", self._folder), self._locked(path):
                if miss := self._look_up(path, identity, source):  # the last holder may have built it
                    self._refuse_known_failure(identity)  # or failed to
                    self._build(spec, identity, builder, path, miss)
        with suppress(OSError):
            os.utime(path / MANIFEST_FILE)  # the time of last use, for pruning
        if tensors:
            note_use(path, tensors, source)
        return Entry(spec.name, path, fresh=miss is not None, identity=identity)

    def _built_from(self, tensors: str, identity: Identity) -> Identity:
        """Returns the identity of a stored engine that differs only in its checkpoint's files, or else `identity`."""
        if not (self._folder / entry_name(identity)).exists():
            for path in store.entries(self._folder):
                with suppress(Damaged, NewerManifest, OSError):
                    if read_use(path).tensors == tensors:
                        stored = read_manifest(path).identity
                        if {**stored, "weights": identity["weights"]} == identity:
                            return stored
        return identity

    def _refuse_known_failure(self, identity: Identity) -> None:
        note = None if self._retry_failed else failed_builds.read_note(failed_builds.note_path(self._root, identity))
        if note is not None and note.still_holds():
            sooner = "" if note.free_bytes is None else ", as does a start with more memory free or a day later"
            raise BuildError(
                f"{note.cause} (remembered from an earlier start; `evenstep build` with the same flags tries again"
                f"{sooner})"
            )

    def _look_up(self, path: Path, identity: Identity, source: str) -> _Miss | None:
        if not path.exists():
            return self._explain_absence(identity, source)
        try:
            manifest = read_manifest(path)
            if field := differing_field(manifest.identity, identity):
                raise Damaged(f"{MANIFEST_FILE} has another {field}")
            check_changed_files(path, manifest)
        except Damaged as damage:
            return _Miss("damaged", f"damaged: {damage}")
        return None

    def _explain_absence(self, identity: Identity, source: str) -> _Miss:
        """Compares with the relative that differs least and, among those, was used last."""
        relatives: list[tuple[int, int, Identity]] = []
        for path in store.entries(self._folder):
            with suppress(Damaged, NewerManifest, OSError):
                manifest = read_manifest(path)
                if lineage(manifest.source, manifest.identity) == lineage(source, identity):
                    distance = sum(manifest.identity.get(name) != value for name, value in identity.items())
                    relatives.append((distance, -(path / MANIFEST_FILE).stat().st_mtime_ns, manifest.identity))
        nearest = min(relatives, key=lambda relative: relative[:2])[2] if relatives else identity
        if field := differing_field(nearest, identity):
            return _Miss(field, f"{field} changed from {nearest.get(field)!r} to {identity.get(field)!r}")
        return _Miss(None, "none was built")

    @contextmanager
    def _locked(self, path: Path) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = store.lock_of(path)
        try:
            held = lock.acquire(timeout=0)
        except Timeout:
            logger.info("waiting for another process that is building %s", path.name)
            held = lock.acquire()
        with held:
            yield

    def _build(self, spec: "GraphSpec", identity: Identity, builder: Builder, path: Path, miss: _Miss) -> None:
        if miss.reason:
            logger.warning("rebuilding the %s engine: %s", spec.graph, miss.detail)
        started = time.monotonic()
        store.sweep_drafts(self._folder, held=path)
        if path.is_symlink() or path.is_file():
            raise CacheError(f"{path} is in the way of an engine, and the cache did not make it; remove it")
        if path.exists():
            store.discard(path)  # first, because the disk may not hold both
        require_resources(identity["backend"], spec, self._folder)
        draft = store.new_draft(path)
        draft.mkdir()
        try:
            builder.build(backend_label(identity), spec, draft, self._root)
            seal(draft, identity, spec.checkpoint.name)
            draft.rename(path)
            flush(self._folder)
        except BuildError as error:
            if error.blame != "circumstance":
                failed_builds.remember(self._root, identity, spec.checkpoint.name, str(error), error.blame == "memory")
            raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            failed_builds.note_path(self._root, identity).unlink()
        seconds = time.monotonic() - started
        logger.info("built the %s engine in %.1f s", spec.name, seconds)
        self._observer.built(spec.graph, seconds)
        if miss.reason:
            self._observer.rebuilt(spec.graph, miss.reason)
