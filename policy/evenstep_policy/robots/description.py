"""The JSON form of a robot: what `--robot` reads, what `checkpoint.json` may hold, and what recordings keep."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from evenstep_policy.errors import InvalidInput
from evenstep_policy.json_files import read_json, unknown_key
from evenstep_policy.robots.base import WHOLE_STATE, Cameras, Caption, Column, RobotSpec, Size, Values
from evenstep_policy.robots.normalization import METHODS, Normalization, read_statistics
from evenstep_policy.values import check_number

FORMAT_VERSION = 1  # a description without "version" is version 1
UNITS = ("", "radian", "degree", "metre", "fraction", "percent")
REQUIRED = ("domain", "cameras", "columns", "actions")
SAMPLING = ("num_steps", "guidance", "guidance_interval", "shift")
DEFAULT_SETTINGS = ("action_chunk_size", "conditioning_fps", *SAMPLING)  # flags override them

_RATES = ("max_velocity", "max_acceleration", "max_jerk", "max_jump")
_UNIT_SPELLINGS = {"rad": "radian", "deg": "degree", "m": "metre", "meter": "metre", "%": "percent"}
_NAME = re.compile(r"\w[\w.-]{0,63}")
_MAX_CAMERAS, _MAX_WIDTH, _LARGEST = 8, 256, 1e12


def parse_robot(content: Any, folder: Path, name: str = "custom") -> RobotSpec:
    """Statistics files are named relative to `folder`. Raises `InvalidInput` with the path of the key at fault."""
    if isinstance(content, Mapping) and content.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InvalidInput("version", f"got {content['version']!r:.40}, need {FORMAT_VERSION} or a newer evenstep")
    optional = ("version", "name", "caption", "state", "settings")
    robot = _object("", content, REQUIRED, optional)
    columns = parse_columns(robot["columns"])
    width = sum(column.width for column in columns)
    state = _object("state", robot.get("state", {"rows": 0}), ("rows",), ("normalization", "statistics"))
    check_number("state.rows", state["rows"], 0, 1024, whole=True)
    actions = _object("actions", robot["actions"], ("normalization",), ("statistics", "absolute"))
    if state["rows"] and "normalization" not in state and actions["normalization"] != "none":
        raise InvalidInput("state.normalization", "missing; need it since actions are normalised, even if it is none")
    if type(robot["domain"]) not in (str, int):
        raise InvalidInput("domain", f"got {robot['domain']!r:.40}, need a name or a number")
    spec = RobotSpec(
        name=_name("name", robot.get("name", name)),
        domain=str(robot["domain"]),
        cameras=_cameras(robot["cameras"]),
        caption=_caption(robot.get("caption", {})),
        columns=columns,
        state_rows=int(state["rows"]),
        state_normalization=_normalization("state", state, folder, width),
        action_normalization=_normalization("actions", actions, folder, width),
        absolute=_choice("actions.absolute", actions.get("absolute"), (True, False, None)),
        settings=_object("settings", robot.get("settings", {}), (), DEFAULT_SETTINGS),
    )
    if not spec.absolute and (rated := [rate for rate in _RATES for each in columns if getattr(each, rate)]):
        raise InvalidInput(
            f"columns.{rated[0]}", "only absolute actions have it; set actions.absolute, or leave it out"
        )
    return spec


def describe_robot(spec: RobotSpec) -> dict[str, Any]:
    """The inverse of `parse_robot`, with the statistics inline."""

    def units(normalization: Normalization) -> dict[str, Any]:
        statistics = dict(zip(METHODS[normalization.method], normalization.statistics, strict=True))
        return {"normalization": normalization.method, "statistics": statistics or None}

    described = {
        "version": FORMAT_VERSION,
        "name": spec.name,
        "domain": spec.domain,
        "cameras": asdict(spec.cameras),
        "caption": asdict(spec.caption),
        "columns": describe_columns(spec.columns),
        "state": {"rows": spec.state_rows} | units(spec.state_normalization),
        "actions": {"absolute": spec.absolute} | units(spec.action_normalization),
    }
    return _plain(described) | {"settings": dict(spec.settings)}


def describe_columns(columns: Sequence[Column]) -> list[dict[str, Any]]:
    return [_plain(asdict(column)) for column in columns]


def read_statistics_file(name: str, folder: Path) -> dict[str, Any]:
    """A description written on Windows separates folders with backslashes."""
    return read_json(folder / Path(name.replace("\\", "/")).expanduser())


def _plain(value: Any) -> Any:
    """Absent rather than null, so that a key added later changes no fingerprint."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items() if each is not None}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


def _cameras(content: Any) -> Cameras:
    given = _object("cameras", content, ("rows", "resize"), ("view_size", "picture_size", "resolution", "turn"))
    if not (isinstance(rows := given["rows"], list) and rows and all(isinstance(row, list) and row for row in rows)):
        raise InvalidInput("cameras.rows", f'got {rows!r:.60}, need rows of names, such as [["front", "wrist"]]')
    names = _distinct("cameras.rows", [name for row in rows for name in row], _MAX_CAMERAS)
    view_size, picture_size = (_size(f"cameras.{key}", given.get(key)) for key in ("view_size", "picture_size"))
    if view_size is None and picture_size is None:
        raise InvalidInput("cameras.view_size", "missing; need [height, width] as in training")
    turns = _object("cameras.turn", given.get("turn", {}), (), names)
    return Cameras(
        tuple(map(tuple, rows)),
        view_size,
        _choice("cameras.resize", given["resize"], ("droid", "pillow", "lerobot")),
        picture_size,
        None if given.get("resolution") is None else str(given["resolution"]),
        {name: _choice(f"cameras.turn.{name}", turn, ("rotate180", "flip")) for name, turn in turns.items()},
    )


def _caption(content: Any) -> Caption:
    given = _object("caption", content, (), ("format", "view", "idle_frame", "style"))
    if not isinstance(view := given.get("view", ""), str) or not view.isprintable():
        raise InvalidInput("caption.view", f"got {view!r:.60}, need a sentence on one line")
    return Caption(
        _choice("caption.format", given.get("format"), ("json", "plain", None)),
        view,
        _choice("caption.idle_frame", given.get("idle_frame", False), (True, False)),
        _choice("caption.style", given.get("style", "training"), ("training", "http")),
    )


def parse_columns(content: Any) -> tuple[Column, ...]:
    if not isinstance(content, list) or not content:
        raise InvalidInput("columns", f'got {content!r:.60}, need a list such as [{{"name": "arm", "width": 6}}]')
    columns = tuple(parse_column(f"columns[{index}]", each) for index, each in enumerate(content))
    if WHOLE_STATE in _distinct("columns", [column.name for column in columns], _MAX_WIDTH) and len(columns) > 1:
        raise InvalidInput("columns", f"{WHOLE_STATE!r} names all columns together; call this one something else")
    return columns


def parse_column(path: str, content: Any) -> Column:
    given = _object(path, content, ("name", "width"), ("unit", "flip", "limits", *_RATES))
    check_number(f"{path}.width", given["width"], 1, _MAX_WIDTH, whole=True)
    width, limits = int(given["width"]), given.get("limits")
    if limits is not None:
        if not isinstance(limits, list) or len(limits) != 2:
            raise InvalidInput(f"{path}.limits", f"got {limits!r:.60}, need [lowest, highest], each a number or a list")
        limits = tuple(_values(f"{path}.limits", edge, width, -_LARGEST) for edge in limits)
        if any(low >= high for low, high in zip(*limits, strict=True)):
            raise InvalidInput(f"{path}.limits", "need each lowest value below its highest")
    unit = str(given.get("unit", "")).lower()
    unit = _UNIT_SPELLINGS.get(unit.removesuffix("s"), unit.removesuffix("s"))
    return Column(
        given["name"],
        width,
        _choice(f"{path}.unit", unit, UNITS),
        _choice(f"{path}.flip", given.get("flip", False), (True, False)),
        limits,
        *(_values(f"{path}.{rate}", given[rate], width, 1e-6) if rate in given else None for rate in _RATES),
    )


def _normalization(path: str, given: Mapping[str, Any], folder: Path, width: int) -> Normalization:
    method = _choice(f"{path}.normalization", given.get("normalization", "none"), tuple(METHODS))
    field, statistics = f"{path}.statistics", given.get("statistics")
    if method == "none":
        if statistics is not None:
            raise InvalidInput(field, "got them, but normalization is none; name the method that training used")
        return Normalization()
    if isinstance(statistics, str):
        statistics = read_statistics_file(statistics, folder)
    if not isinstance(statistics, Mapping):
        flag = ", or pass --action-stats-path" * (path == "actions")
        raise InvalidInput(field, f"{method} needs the training data's; name their JSON file{flag}")
    return read_statistics(field, method, statistics, width)


def _object(path: str, content: Any, required: Collection[str], optional: Collection[str]) -> dict[str, Any]:
    """Null counts as absent, except among the settings, where it has a meaning."""
    if not isinstance(content, Mapping):
        raise InvalidInput(path or "robot", f"got {content!r:.60}, need a JSON object")
    prefix = f"{path}." if path else ""
    if stray := [key for key in content if key not in (*required, *optional)]:
        raise InvalidInput(f"{prefix}{stray[0]:.60}", unknown_key(stray[0], [*required, *optional]))
    if missing := [key for key in required if content.get(key) is None]:
        raise InvalidInput(prefix + missing[0], "missing")
    return {key: value for key, value in content.items() if value is not None or path == "settings"}


def _choice(path: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if not any(value == each and type(value) is type(each) for each in choices):
        named = ", ".join(str(each).lower() for each in choices if each not in (None, ""))
        raise InvalidInput(path, f"got {value!r:.40}, need one of {named}")
    return value


def _name(path: str, value: Any) -> str:
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise InvalidInput(path, f"got {value!r:.80}, need up to 64 letters, digits, underscores, dots or dashes")
    return value


def _distinct(path: str, values: list[Any], most: int) -> list[str]:
    names = [_name(path, value) for value in values]
    if len(set(names)) != len(names) or len(names) > most:
        raise InvalidInput(path, f"got {', '.join(names):.200}; need at most {most} names, each once")
    return names


def _size(path: str, value: Any) -> Size | None:
    if value is None:
        return None
    if not isinstance(value, list) or len(value) != 2:
        raise InvalidInput(path, f"got {value!r:.60}, need [height, width]")
    for side in value:
        check_number(path, side, 16, 4096, whole=True)
    return int(value[0]), int(value[1])


def _values(path: str, value: Any, width: int, lowest: float) -> Values:
    values = value if isinstance(value, list) else [value] * width
    if len(values) != width:
        raise InvalidInput(path, f"got {len(values)} values, need one number or {width}")
    for each in values:
        check_number(path, each, lowest, _LARGEST)
    return tuple(map(float, values))
