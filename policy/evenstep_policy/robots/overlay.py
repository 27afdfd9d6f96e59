"""Lays a partial description over a whole one. It may add to what training fixed, and never change it."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from evenstep_policy.errors import InvalidInput
from evenstep_policy.robots.base import DEFAULT_SETTINGS, SAMPLING, Column, column_parts
from evenstep_policy.robots.description import describe_columns, parse_columns
from evenstep_policy.robots.domains import domain_id
from evenstep_policy.robots.normalization import METHODS, read_statistics

Flat = dict[str, Any]  # a description by the paths of its keys, such as cameras.rows

# The policy setting that says the same as a key. A checkpoint may store it, and its flag overrides both.
SETTING_OF = {
    "domain": "domain_name",
    "cameras.picture_size": "image_height",
    "cameras.resolution": "resolution",
    "caption.format": "prompt_format",
    "state.rows": "history_length",
    "actions.normalization": "action_normalization",
} | {f"settings.{name}": name for name in DEFAULT_SETTINGS}
# What a whole description says by leaving a key out. Any other key that it leaves out is open.
IMPLIED: Flat = {
    "cameras.view_size": None,
    "cameras.picture_size": None,
    "cameras.resolution": None,
    "cameras.turn": {},
    "cameras.spare": None,
    "caption.view": "",
    "caption.idle_frame": False,
    "caption.style": "training",
    "state.rows": 0,
    "state.width": None,
    "state.normalization": "none",
}
_PARTS = ("cameras", "caption", "state", "actions", "settings")
_FREE = ("version", "name", "columns", *(f"settings.{name}" for name in SAMPLING))
_ROUNDING = 1e-4  # relative: a copy of the statistics may have fewer digits


def flattened(content: Any) -> Flat:
    """Null counts as absent, except among the settings."""
    if not isinstance(content, Mapping):
        raise InvalidInput("robot", f"got {content!r:.60}, need a JSON object")
    flat: Flat = {}
    for key, value in content.items():
        if "." in key:
            raise InvalidInput(f"{key:.60}", "unknown key; need an object within an object in place of the dot")
        if key not in _PARTS or value is None:
            flat[key] = value
        elif isinstance(value, Mapping):
            flat |= {f"{key}.{name}": each for name, each in value.items()}
        else:
            raise InvalidInput(key, f"got {value!r:.60}, need a JSON object")
    return {path: value for path, value in flat.items() if value is not None or path.startswith("settings.")}


def nested(flat: Flat) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for path, value in flat.items():
        part, dot, key = path.partition(".")
        content[part] = content.get(part, {}) | {key: value} if dot else value
    return content


def lay_over(own: Flat, given: Flat, whose: str, flags: Collection[str] = ()) -> Flat:
    """`own` with what `given` adds. `whose` names the source of `own`, and `flags` are the settings that a user set."""
    facts = {path: value for path, value in (IMPLIED | own).items() if path not in _FREE}
    refuse_contradictions(facts, given, whose, flags)
    merged = own | {path: value for path, value in given.items() if path not in facts}
    if "columns" in given:
        merged["columns"] = describe_columns(_columns(parse_columns(own.get("columns")), given["columns"], whose))
    return merged


def refuse_contradictions(facts: Flat, given: Flat, whose: str, flags: Collection[str]) -> None:
    """A key whose flag is set is passed over, since the flag wins."""
    for path in sorted(facts.keys() & given.keys() - set(_FREE)):  # a method before its statistics
        got, trained, flag = given[path], facts[path], SETTING_OF.get(path)
        if flag in flags:
            continue
        if path.endswith(".statistics"):
            _refuse_other_statistics(
                path, str(facts.get(path.replace("statistics", "normalization"))), got, trained, whose
            )
        elif _meaning(path, got) != _meaning(path, trained):
            fix = f"; only --{flag.replace('_', '-')} overrides that" if flag and path.startswith("settings.") else ""
            raise InvalidInput(path, f"got {_shown(got)}, but {whose} has {_shown(trained)}{fix}")


def _meaning(path: str, value: Any) -> Any:
    if path == "domain":
        return domain_id(str(value))
    return str(value).strip() if path in ("cameras.resolution", "caption.view") else value


def _shown(value: Any) -> str:
    return "none" if value is None else f"{json.dumps(value, ensure_ascii=False):.300}"


def _refuse_other_statistics(path: str, method: str, got: Any, trained: Any, whose: str) -> None:
    if not isinstance(got, Mapping):
        raise InvalidInput(path, f"got {got!r:.60}, need an object or the name of a JSON file")
    if method not in METHODS or not isinstance(trained, Mapping):
        return  # parsing refuses it
    theirs, ours = (read_statistics(path, method, each, None).statistics for each in (got, trained))
    for name, new, old in zip(METHODS[method], theirs, ours, strict=True):
        if len(new) != len(old) or not np.allclose(new, old, rtol=_ROUNDING, atol=1e-6):
            shown = [", ".join(f"{value:g}" for value in row) for row in (new, old)]
            raise InvalidInput(f"{path}.{name}", f"got [{shown[0]}], but {whose} has [{shown[1]}]")


def _columns(own: Sequence[Column], given: Any, whose: str) -> Sequence[Column]:
    """Entries amend the columns of their names. A list with new names regroups the whole row."""
    if not isinstance(given, list) or not all(isinstance(entry, Mapping) and "name" in entry for entry in given):
        raise InvalidInput("columns", f"got {given!r:.60}, need a list of objects, each with a name")
    by_name, names = {column.name: column for column in own}, [str(entry["name"]) for entry in given]
    if not by_name.keys() >= set(names):
        return _regrouped(own, given, whose)
    has_widths = all("width" in entry for entry in given)
    if len(set(names)) < len(names) or (has_widths and names != [name for name in by_name if name in names]):
        raise InvalidInput("columns", f"got {', '.join(names)}, but {whose} has {_layout(own)}")
    olds = [by_name[name] for name in names]
    entries = [{key: value for key, value in entry.items() if value is not None} for entry in given]
    amended = [
        old | entry | {"width": old["width"]} for old, entry in zip(describe_columns(olds), entries, strict=True)
    ]
    for index, new in enumerate(parse_columns(amended) if amended else ()):
        old, stated, by_name[new.name] = olds[index], entries[index], new
        for key, got in (("width", stated.get("width", old.width)), ("flip", new.flip), ("unit", new.unit)):
            if (trained := getattr(old, key)) not in (got, ""):
                raise InvalidInput(f"columns[{index}].{key}", f"got {_shown(got)}, but {whose} has {_shown(trained)}")
    return list(by_name.values())


def _regrouped(own: Sequence[Column], given: list[Any], whose: str) -> Sequence[Column]:
    """Only columns that say nothing but their names can be regrouped, and a name that stays keeps its place."""
    places = {column.name: part for column, part in column_parts(own)}
    is_bare = all(column == Column(column.name, column.width) for column in own)
    if is_bare and all("width" in entry for entry in given):
        new = parse_columns(given)
        if flipped := [index for index, column in enumerate(new) if column.flip]:
            raise InvalidInput(f"columns[{flipped[0]}].flip", f"got true, but {whose} has false")
        is_as_wide = sum(column.width for column in new) == sum(column.width for column in own)
        if is_as_wide and all(places.get(column.name, part) == part for column, part in column_parts(new)):
            return new
    got = ", ".join(f"{entry['name']} ({entry.get('width', 'no width')})" for entry in given)
    need = "use those names, or list the whole row with widths" if is_bare else "use those names"
    raise InvalidInput("columns", f"got {got:.300}, but {whose} has {_layout(own)}; {need}")


def _layout(columns: Sequence[Column]) -> str:
    return ", ".join(f"{column.name} ({column.width})" for column in columns)
