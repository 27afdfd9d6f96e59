"""A robot's limits and its measured pose, laid out as a row of actions."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep_client.protocol.droid import RowLayout, row_layout
from evenstep_client.protocol.messages import STATE

Column = Mapping[str, Any]  # keyed by the field names of the message Column

_LIMITS = ("lowest", "highest", "max_velocity", "max_jump")
_NUMBERS = (*_LIMITS, "max_acceleration", "max_jerk")  # the last two are for the sampler
_KEYS = ("name", "start", "width", "unit", *_NUMBERS)


@dataclass(frozen=True)
class Limits:
    """One value for each of a row's. Infinite where there is no such limit."""

    lowest: NDArray[Any]
    highest: NDArray[Any]
    step: NDArray[Any]  # from one row to the next
    jump: NDArray[Any]  # from the measured pose to a first row
    grips: NDArray[Any]  # bool: a gripper's value that no limit ties to its measured position
    turns: NDArray[Any]  # bool: a part of a quaternion whose order is unknown, and which is therefore never faded
    layout: RowLayout


def read_columns(limits: Mapping[str, Any] | None) -> list[Column]:
    """Of a robot's description, or of one column's limits alone, which start at a row's first value."""
    if limits is None:
        return []
    if not isinstance(limits, Mapping):
        raise ValueError(f"limits: got {type(limits).__name__}, need a dict such as info()['robot']")
    return [_checked(column) for column in limits.get("columns", [limits])]


def stated_columns(reply: Mapping[str, Any]) -> list[Column]:
    return json.loads(reply["columns"]) if "policy_id" in reply and "columns" in reply else []


def layout_of(columns: Sequence[Column]) -> str:
    """What the values of a row mean, in words: each column's name, width and unit."""
    return ", ".join(f"{each.get('name')} ({each['width']}, {each.get('unit') or 'no unit'})" for each in columns)


def is_gripper(column: Column) -> bool:
    """One or two fingers. A wider column, such as `gripper_pose`, is where the hand is."""
    return "gripper" in str(column.get("name")).lower() and column["width"] <= 2


def row_limits(columns: Sequence[Column], width: int, rate_hz: float, space: str = "absolute") -> Limits:
    """Lays the columns' limits out as a row. Where columns overlap, the tighter limit holds."""
    rows, grips = {name: np.full(width, np.inf) for name in _LIMITS}, np.zeros(width, bool)
    turns, layout = np.zeros(width, bool), row_layout(space)
    for column in columns:
        part = slice(column["start"], column["start"] + column["width"])
        if part.stop > width:
            raise ValueError(f"limits: got them for {part.stop} values, but the actions have {width}")
        grips[part] |= is_gripper(column)
        turns[part] |= "quat" in str(column.get("name")).lower() and column["width"] == 4
        for name, row in rows.items():
            if len(values := column.get(name, ())):
                row[part] = np.minimum(row[part], np.negative(values) if name == "lowest" else values)
    step, jump = rows["max_velocity"] / rate_hz, rows["max_jump"]
    jump = np.where(np.isinf(jump), step, jump)
    lowest, highest = -_rounded_down(rows["lowest"]), _rounded_down(rows["highest"])
    return Limits(lowest, highest, step, jump, grips & np.isinf(jump), turns & (layout.quaternion is None), layout)


def _rounded_down(values: NDArray[Any]) -> NDArray[Any]:
    """To float32, so that a row which is clipped to a limit is not rounded past it."""
    nearest = values.astype(np.float32)
    return np.where(nearest > values, np.nextafter(nearest, np.float32(-np.inf)), nearest).astype(np.float64)


def measured_pose(seen: Mapping[str, Any], columns: Sequence[Column], limits: Limits) -> NDArray[Any]:
    """The present state as a row of targets, with NaN for what the observation `seen` does not say."""
    named, width = [each for each in columns if each.get("name")], len(limits.jump)
    quaternion = limits.layout.quaternion
    places = [(f"observation/{each['name']}", each["start"], each["width"]) for each in named]
    places += [(f"{STATE}.{each['name']}", each["start"], each["width"]) for each in named]
    places = [] if quaternion else [*places, (STATE, 0, width)]  # beside a hand's pose, the state may be the joints
    pose = np.full(width, np.nan)
    for key, start, count in (*places, *limits.layout.measured):  # a later one wins
        try:
            rows = np.atleast_1d(np.asarray(seen.get(key), np.float64))
        except (TypeError, ValueError):  # the server, which answered, did not need this key
            continue
        if rows.size and rows.shape[-1] == count and start + count <= width and np.isfinite(rows).all():
            pose[start : start + count] = rows.reshape(-1, count)[-1]
    # Fingers that hold something are short of their target, and fading from there would loosen the grip.
    pose[limits.grips] = np.nan
    if quaternion and not pose[quaternion].any():  # no rotation at all, and it would make NaN of a fade
        pose[quaternion] = np.nan
    return pose


def _checked(column: Column) -> Column:
    if unknown := column.keys() - set(_KEYS):
        raise ValueError(f"limits: got the key {min(unknown)!r}, need `columns` or some of {', '.join(_LIMITS)}")
    values = {name: np.array(column[name], np.float64, ndmin=1) for name in _NUMBERS if column.get(name) is not None}
    width = column.get("width", max(map(len, values.values()), default=0))
    for name, row in values.items():
        if row.shape not in ((0,), (width,)) or np.isnan(row).any():
            raise ValueError(f"limits: got {row.tolist()} for {name}, need {width} numbers")
        if name.startswith("max_") and (row <= 0).any():
            raise ValueError(f"limits: got {row.tolist()} for {name}, need numbers above 0")
    return {"name": column.get("name"), "start": column.get("start", 0), "width": width, **values}
