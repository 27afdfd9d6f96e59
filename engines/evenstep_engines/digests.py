"""Digests of weights. Each file is read once, and its digest remembered until the file changes."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evenstep_engines.store import write_whole
from evenstep_policy.errors import CheckpointError

if TYPE_CHECKING:
    from evenstep_policy.checkpoint.weights import Stamp, Weights

_NOTE_VERSION = 1  # part of a note's name, so that a release never reads another format


def digest(*values: Any) -> str:
    """Of JSON values and dataclasses."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=asdict).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def weights_digest(weights: "Weights", cache_folder: Path) -> str:
    if is_dataclass(weights):  # generated, and so wholly described by its fields
        return digest(weights)
    return digest(*(_remembered(path, opened, cache_folder / "digests") for path, opened in weights.files.items()))


def _remembered(path: Path, opened: "Stamp", folder: Path) -> str:
    from evenstep_policy.checkpoint.weights import stamp  # imports torch, which `evenstep cache` does without

    note = folder / digest(_NOTE_VERSION, str(path), opened)
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", known := note.read_text()):
            return known
    try:
        result = file_digest(path)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    if stamp(path) != opened:
        raise CheckpointError(f"{path} changed while it was being loaded; try again once it is complete")
    with suppress(OSError):  # a read-only cache only costs time
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(note, result)
    return result
