"""Reads the JSON files of checkpoints and robots. No torch is imported."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from evenstep_policy.errors import CheckpointError
from evenstep_policy.fence import check_path


def read_json(path: Path, repeats: Callable[[str], None] = lambda key: None) -> dict[str, Any]:
    """Reads a JSON object. `repeats` is told of each key that is there twice, of which the last value counts."""

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                repeats(key)
        return dict(pairs)

    check_path(path)
    try:
        values = json.loads(path.read_bytes(), object_pairs_hook=as_object)  # bytes, for a BOM or UTF-16
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise CheckpointError(f"{path} holds a {type(values).__name__}, need a JSON object")
    return values


def misspelling_of(key: str, known: Sequence[str]) -> str | None:
    """The known key that `key` is so like that its writer must have meant it."""
    return next(iter(get_close_matches(key.lower().replace("-", "_"), known, 1, cutoff=0.85)), None)


def unknown_key(key: str, known: Sequence[str]) -> str:
    nearest = get_close_matches(key.lower().replace("-", "_"), known, 1)
    return f"unknown key; did you mean {nearest[0]}?" if nearest else f"unknown key; the keys are {', '.join(known)}"


def require_values(path: Path, values: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    """Refuses values other than the `fixed` ones. An absent key has the wanted value."""
    for name, wanted in fixed.items():
        if values.get(name, wanted) != wanted:
            raise CheckpointError(f"{path}: {name} is {values[name]!r}, and only {wanted!r} is supported")


def object_at(path: Path, values: Any, keys: str) -> dict[str, Any]:
    """The object under dotted `keys`; empty if it is absent or null."""
    for key in keys.split("."):
        if not isinstance(values := values.get(key) or {}, dict):
            raise CheckpointError(f"{path}: {key} is {values!r:.60}, need a JSON object")
    return dict(values)
