"""Built engines on disk, each in a folder named after its execution identity."""

import json
import logging
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from evenstep_engines.backends.base import GraphSpec
from evenstep_engines.builder import Builder, BuildError
from evenstep_engines.digests import digest
from evenstep_engines.events import Observer
from evenstep_engines.identity import Identity

logger = logging.getLogger(__name__)

MANIFEST_FILE = "manifest.json"


@dataclass(frozen=True)
class Entry:
    graph: str
    path: Path
    fresh: bool  # built just now

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.path.iterdir())


class EngineCache:
    def __init__(self, folder: Path, observer: Observer) -> None:
        self._folder, self._observer = folder / "engines", observer

    def fetch(self, spec: GraphSpec, identity: Identity, builder: Builder) -> Entry:
        """Builds the engine unless it is stored."""
        path = self._folder / f"{identity['backend']}-{spec.graph}-{digest(identity)[:20]}"
        if path.exists():
            return Entry(spec.graph, path, fresh=False)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if path.exists():
                    return Entry(spec.graph, path, fresh=False)
                self._build(spec, identity, builder, path)
        except OSError as error:
            raise BuildError(
                f"cannot store engines in {self._folder}: {error.strerror}; pass another --cache-dir"
            ) from None
        return Entry(spec.graph, path, fresh=True)

    def _build(self, spec: GraphSpec, identity: Identity, builder: Builder, path: Path) -> None:
        started = time.monotonic()
        draft = Path(tempfile.mkdtemp(prefix=f"{path.name}.draft-", dir=self._folder))
        try:
            builder.build(identity["backend"], spec, draft)
            (draft / MANIFEST_FILE).write_text(json.dumps({"version": 1, "identity": identity}, indent=2))
            draft.rename(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        seconds = time.monotonic() - started
        logger.info("built the %s engine in %.1f s", spec.graph, seconds)
        self._observer.built(spec.graph, seconds)
