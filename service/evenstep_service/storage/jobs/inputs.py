"""Prompt files and action files."""

import json
from pathlib import Path
from typing import Any

from evenstep_policy.errors import InvalidInput
from evenstep_service.storage.user_files import parse_json, read_bytes, read_text

_MAX_PROMPT_CHARACTERS = 2**20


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
