"""Keeps a checkpoint that a remote caller has chosen, and all that it names, inside one folder. No torch is imported.

Whatever opens a path that came from a checkpoint calls `check_path` first, as `read_json` and `TensorFiles` do.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path

from evenstep_policy.errors import NotAllowed

_NAMES_A_FILE = re.compile(r"\w+_files?|vocab|merges")  # among the keys of tokenizer_config.json


@dataclass(frozen=True)
class Fence:
    folder: Path | None
    allows_hub: bool
    trusted: list[str] = field(default_factory=list)  # paths and Hub ids that the operator chose, wherever they are

    def holds(self, path: Path) -> bool:
        return self.folder is not None and _real(path).is_relative_to(_real(self.folder))

    def is_writable(self, name: str) -> bool:
        """Whether the way to a path passes through the folder, so that whoever writes there decides where it leads."""
        path = Path(os.path.expanduser(name)).absolute()
        links = [each for each in (path, *path.parents) if os.path.islink(each) and os.path.exists(each)]
        targets = (str(each.parent / each.readlink()) for each in links)
        return any(map(self.holds, (path, *path.parents))) or any(map(self.is_writable, targets))


_FENCE: ContextVar[Fence | None] = ContextVar("fence", default=None)


@contextmanager
def fenced(fence: Fence) -> Iterator[None]:
    """Makes this module's checks apply on this thread. Elsewhere they pass everything."""
    mark = _FENCE.set(replace(fence, trusted=[name for name in fence.trusted if not fence.is_writable(name)]))
    try:
        yield
    finally:
        _FENCE.reset(mark)


def check_path(path: Path) -> None:
    if (fence := _FENCE.get()) is None or fence.holds(path):
        return
    spellings = [_real(path)] if ".." in path.parts else [_real(path), path]  # a trusted folder's links are trusted
    if not any(each.is_relative_to(_real(name)) for each in spellings for name in fence.trusted):
        why = "leads outside the server's --admin-folder" if fence.folder else "needs a server with --admin-folder"
        raise NotAllowed(f"the path {str(path)!r:.300} {why}")


def check_folder(folder: Path, seen: set[Path] | None = None) -> None:
    """Checks a folder, its links and what its tokenizers name, because libraries open its files too."""
    check_path(folder)
    seen = set() if seen is None else seen
    if _FENCE.get() is None or _real(folder) in seen:
        return
    seen.add(_real(folder))
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            if path.is_symlink():
                check_folder(path, seen)
            if path.name == "tokenizer_config.json":
                _check_tokenizer(path)


def check_repository(repository: str, cache: Path) -> None:
    """Checks that a Hub id may be used, and lets its folder in the Hub's cache be read."""
    if (fence := _FENCE.get()) is None:
        return
    if not fence.allows_hub and repository not in (name.partition("@")[0] for name in fence.trusted):
        raise NotAllowed(f"{repository!r:.200} is no folder in --admin-folder, and a Hub id needs --admin-hub")
    fence.trusted.append(str(cache))


def _check_tokenizer(config: Path) -> None:
    """Saved tokenizers often name a file on the trainer's machine, which does no harm if it is not here."""
    with suppress(OSError, ValueError, AttributeError):  # the tokenizer's loader reports a damaged one
        values = [value for key, value in json.loads(config.read_bytes()).items() if _NAMES_A_FILE.fullmatch(key)]
        for name in (str(name) for value in values for name in (value if isinstance(value, list) else [value])):
            for path in filter(os.path.isfile, (Path(name), config.parent / name)):
                check_path(path)


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
