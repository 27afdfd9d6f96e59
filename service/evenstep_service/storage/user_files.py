"""Lists and reads the files that a user names, with errors that say which one is at fault."""

import io
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from evenstep_policy.errors import InvalidInput, SettingsError

_MAX_FILE_BYTES = 64 * 1024 * 1024
_MAX_PROMPT_CHARACTERS = 2**20


def visible_files(root: Path, *suffixes: str) -> list[Path]:
    """Sorted, from the folder and its subfolders, hidden ones aside."""

    def refuse(error: OSError) -> None:
        raise SettingsError(f"cannot list {error.filename}: {error.strerror}; need a folder")

    files, seen = list[Path](), set[str]()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # links may form a loop
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(filter(_is_visible, subfolders))
        files += [Path(folder, name) for name in filter(_is_visible, names) if name.lower().endswith(suffixes)]
    return sorted(files)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def parse_json(data: bytes | str, place: str, need: str) -> Any:
    """`place` is the file, or its line. A key that repeats is refused, since one of its values would be lost."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise InvalidInput(place, f"got the key {key!r:.80} {count} times, need it once")
        return dict(pairs)

    try:
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a byte order mark.
        return json.loads(data, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(place, f"need {need} in UTF-8 ({error})") from None


def read_text(key: str, path: Path) -> str:
    """UTF-8, or UTF-16 with its byte order mark, as Windows saves it. Lines end in a line feed."""
    data = read_bytes(key, path)
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise InvalidInput(key, f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None


def read_json_object(path: Path, name: str, example_key: str) -> dict[str, Any]:
    """`name` and `example_key` tell the user which file is meant, if it is not one."""
    content = parse_json(read_bytes(name, path), str(path), "a JSON object")
    if not isinstance(content, dict):
        need = f"an object with keys such as {example_key!r}"
        raise InvalidInput(str(path), f"got a JSON {type(content).__name__}, need {need}")
    return content


def read_bytes(key: str, path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidInput(key, f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise InvalidInput(key, f"{path} is too large, need at most {_MAX_FILE_BYTES >> 20} MiB")
    return content


def read_prompt(key: str, path: Path, may_be_empty: bool = False) -> str:
    """Reads words, or a JSON object. An object with a typo is refused: as words it would lose its format fields."""
    text = read_text(key, path).strip()
    if len(text) > _MAX_PROMPT_CHARACTERS:
        raise InvalidInput(key, f"{path} has {len(text)} characters, need at most {_MAX_PROMPT_CHARACTERS}")
    if "\0" in text:
        raise InvalidInput(key, f"{path} has a NUL character, need a text file")
    if not text and not may_be_empty:
        raise InvalidInput(key, f"{path} is empty; need words or a JSON object")
    if not text or not (path.suffix.lower() == ".json" or text.startswith("{")):
        return text
    if not isinstance(fields := parse_json(text, str(path), "a JSON object"), dict | str):
        raise InvalidInput(str(path), f"got a JSON {type(fields).__name__}, need one prompt: an object or a string")
    return fields if isinstance(fields, str) else json.dumps(fields)


def read_actions(key: str, path: Path) -> Any:
    """Reads a list of rows, or an object that holds them."""
    plan = parse_json(read_bytes(key, path), str(path), "a JSON list of rows, or an object with them,")
    if not isinstance(plan, list | dict):
        raise InvalidInput(key, f"{path} holds no list; need a list of rows of numbers, or an object with them")
    return plan
