"""The TOML file of `--config`: checks it against the flags, and gives each value as its flag would."""

import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from evenstep_policy.errors import SettingsError
from evenstep_service.config.names import checked_name
from evenstep_service.config.variables import nearest

FORMAT_VERSION = 1
POLICIES = "policies"  # the key of the tables
DEMO = "demo"  # a folder of that name is ./demo
_MAX_BYTES = 2**20
_LISTS_OF_WORDS = ("geometries", "parts")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ALWAYS_ON = re.compile(r"\b(fused-adds|fused-rope|compiled-encoder)\b[, ]*")
_NEEDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    Path: "a path in quotes",
    tuple: "a list of numbers",
}
_TOML_TYPES = {bool: "a boolean", int: "a whole number", float: "a decimal number", str: "text", list: "a list"}


def read_config(
    path: Path, kinds: Mapping[str, Any], known: Collection[str], table_kinds: Mapping[str, Any]
) -> dict[str, Any]:
    """Reads the keys in `kinds`, which has their flags' types. The other `known` keys are passed over.

    Any policies' tables come by name under `POLICIES`, and may hold the keys in `table_kinds`.
    """
    content = _parse(path)
    if (version := content.pop("version", FORMAT_VERSION)) != FORMAT_VERSION or isinstance(version, bool):
        raise SettingsError(f"{path}: version: got {version!r:.40}, need {FORMAT_VERSION}")
    try:
        tables, folder = content.pop(POLICIES, {}), path.absolute().parent
        if not isinstance(tables, dict) or not all(isinstance(each, dict) for each in tables.values()):
            raise SettingsError(f"{POLICIES}: need a heading [policies.NAME] for each, with its keys under it")
        values = read_table(_migrated(content), folder, kinds, {*known, POLICIES})
        policies = {name: _read_policy(name, table, folder, table_kinds, known) for name, table in tables.items()}
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None
    return values | {POLICIES: policies} if policies else values


def _read_policy(
    name: str, table: dict[str, Any], folder: Path, kinds: Mapping[str, Any], known: Collection[str]
) -> dict[str, Any]:
    heading = f"[policies.{checked_name('[policies.NAME]', name)}]"
    for written, value in table.items():
        if isinstance(value, dict):
            need = 'a name with a dot needs quotes, as in [policies."v1.2"]'
            raise SettingsError(f"{heading}: {written!r:.80} is a table; {need}")
        if (key := written.replace("-", "_")) not in kinds and key in (*known, "version"):
            raise SettingsError(f"{heading}: {written} is not one policy's; move it above the first [heading]")
    try:
        return read_table(table, folder, kinds, kinds)
    except SettingsError as error:
        raise SettingsError(f"{heading}: {error}") from None


def read_table(table: dict[str, Any], folder: Path, kinds: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Does the same for one table of a file, whose relative paths start at `folder`."""
    values, seen = {}, set()
    for written, value in table.items():
        key = written.replace("-", "_")
        if isinstance(value, dict):
            raise SettingsError(f"{written!r:.80} is a table; the only headings are [policies.NAME]")
        if key not in known:
            closest = nearest(key.lower(), known).replace("_", "_" if "_" in written else "-")
            raise SettingsError(f"unknown key {written!r:.80}; the nearest is {closest!r}")
        if key in seen:
            raise SettingsError(f"{written} is given twice, with dashes and with underscores")
        seen.add(key)
        if key in kinds:
            values[key] = _flag_value(written, value, kinds[key], folder)
            if kinds[key] is float:  # as its flag gives it, since 3 and 3.0 have other digests
                values[key] = float(str(values[key]))
    return values


def _migrated(content: dict[str, Any]) -> dict[str, Any]:
    """Rewrites what files for 0.1 may hold: `compile`, which chose torch, and kernels that are now always on."""
    if content.pop("compile", False) is True and content.get("backend", "auto") == "auto":
        content["backend"] = "torch"
    if isinstance(kernels := content.get("kernels"), str) and _ALWAYS_ON.search(kernels):
        content["kernels"] = _ALWAYS_ON.sub("", kernels).strip(", ") or "stock"
    return content


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise SettingsError(f"--config: {path} is over {_MAX_BYTES} bytes; need a TOML file of flags")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"--config: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"--config: {path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"--config: {path} is not TOML: {error}") from None


def _flag_value(written: str, value: Any, kind: Any, folder: Path) -> Any:
    """Its errors name the value's type and never the value, which may be the token."""
    key, shape = written.replace("-", "_"), get_origin(kind) or kind
    if shape is list:  # a flag that may repeat
        items = value if isinstance(value, list) else [value]
        return [_flag_value(written, item, get_args(kind)[0], folder) for item in items]
    if isinstance(value, list) and (shape is tuple or key in _LISTS_OF_WORDS):
        value = " ".join(str(_flag_value(written, item, float if shape is tuple else str, folder)) for item in value)
    elif key == "resolution" and type(value) is int:  # a tier, such as 480
        value = str(value)
    if type(value) not in {bool: (bool,), int: (int,), float: (int, float)}.get(shape, (str,)):
        got = _TOML_TYPES.get(type(value), "a date, time or table")
        raise SettingsError(f"{written}: got {got}, need {_NEEDS[shape]}")
    if not isinstance(value, str):
        return value
    if not value:
        raise SettingsError(f"{written}: it is empty; give it a value, or leave the key out")
    if "\0" in value:
        raise SettingsError(f"{written}: it holds a NUL character")
    path = folder / os.path.expanduser(value)  # links stay: repointing one is how users roll out new weights
    return path if kind is Path else str(path) if _names_a_path(key, value, folder) else value


def _names_a_path(key: str, text: str, folder: Path) -> bool:
    """For the flags that take either a name or a path."""
    if key in ("checkpoint", "base_checkpoint"):
        return text != DEMO and (os.path.isdir(folder / text) or not HUB_ID.fullmatch(text.partition("@")[0]))
    return key in ("limits", "robot") and (not text.isalnum() or os.path.isfile(folder / text))
