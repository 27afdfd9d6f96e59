"""Turns a runner's ticks into set-points at a servo's rate, within the robot's speed, acceleration and jerk."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evenstep_client._limits import Column, is_gripper, read_columns, row_limits
from evenstep_client._runner import Tick

_RATES = ("max_velocity", "max_acceleration", "max_jerk")
_NEEDED = ("lowest", "highest", *_RATES)
_LATE_TICKS = 0.5  # how late a tick may be before the joints brake
_DRIFT = 0.1  # how much of a tick's lateness moves the timetable; all of it would turn jitter into acceleration
_UNSAMPLED = {
    "midtrain": "they hold a quaternion, and joint limits do not apply to the hand's pose",
    "relative": "they are motions, not positions",
    "unknown": "they may be motions; if they are targets, set actions.absolute in the robot's description",
}


@dataclass(frozen=True)
class SetPoint:
    """Each is float64 and laid out as a row. A value that passes through has no velocity or acceleration."""

    position: NDArray[Any]
    velocity: NDArray[Any]
    acceleration: NDArray[Any]


class _Order(NamedTuple):
    """What one tick asks for. It is replaced whole, so the two threads need no lock."""

    row: NDArray[Any] | None  # None brakes
    aims: NDArray[Any] | None  # [joints, 4], as `Aim`
    tick_seconds: float


class Sampler:
    """Call `follow` with each of a `ChunkRunner`'s ticks, and `sample` at the servo's rate. Each may have its thread.

    `robot` is `info()["robot"]`, and `position` is the row at which the robot stands still now. Make a new sampler
    whenever something else has moved the robot. `limit_fraction` is how much of the speed, acceleration and jerk limits
    to use. `pass_through` names the columns to hand on unsmoothed; left out, they are those of one or two values
    with `gripper` in their name that lack a limit. This is not a safety-rated function.
    """

    def __init__(
        self,
        robot: Mapping[str, Any],
        position: ArrayLike,
        *,
        limit_fraction: float = 0.95,  # libfranka's own limiter stays up to 2.4% below a Panda's top speeds
        pass_through: Collection[str] | None = None,
    ) -> None:
        try:
            from evenstep_client._joint import Aim, Joint
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("Sampler needs Ruckig, the extra `sampler`: pip install ruckig") from error
        if not isinstance(limit_fraction, int | float | np.number) or not 0 < limit_fraction <= 1:
            raise ValueError(f"limit_fraction: got {limit_fraction!r}, need a number above 0 and up to 1")
        columns = _columns_of(robot)
        self._row = _checked_rows("position", position, 1, sum(column["width"] for column in columns))
        sampled = _sampled_columns(columns, pass_through)
        self._range = row_limits(columns, len(self._row), 1)
        self._indices = np.concatenate([column["start"] + np.arange(column["width"]) for column in sampled])
        self._lowest, self._highest, *rates = (np.concatenate([column[key] for column in sampled]) for key in _NEEDED)
        start = self._row[self._indices]
        for index, value, lowest, highest in zip(self._indices, start, self._lowest, self._highest, strict=True):
            if not lowest <= value <= highest:
                raise ValueError(f"position: got {value:g} as value {index + 1}, need {lowest:g} to {highest:g}")
        limits = np.column_stack([start, self._lowest, self._highest, *(limit_fraction * each for each in rates)])
        self._aim, self._joints = Aim, [Joint(*each) for each in limits.tolist()]
        self._before: NDArray[Any] | None = None  # the joints of the last tick's row
        self._order = self._obeyed = _Order(None, None, 0)
        self._due = -math.inf  # seconds until the present row is to be reached

    def follow(self, tick: Tick) -> None:
        """The joints reach `tick.action` a tick from now, or brake if it is None or the next tick does not come."""
        before, self._before = self._before, None
        if tick.action is None:
            self._order = _Order(None, None, 0)
            return
        if tick.action_space in _UNSAMPLED:
            raise ValueError(f"action_space: cannot sample {tick.action_space} rows: {_UNSAMPLED[tick.action_space]}")
        row = _checked_rows("action", tick.action, 1, len(self._row))
        ahead = _checked_rows("ahead", tick.ahead, 2, len(row)) if len(tick.ahead) else row
        rows = np.vstack([row, ahead])[:, self._indices].clip(self._lowest, self._highest)
        back = rows[0] - ([joint.position for joint in self._joints] if before is None else before)
        slope = _slope(back, rows[1] - rows[0]) * tick.rate_hz
        self._before, row = rows[0], row.clip(self._range.lowest, self._range.highest)
        self._order = _Order(row, np.column_stack([rows[0], slope, rows.min(0), rows.max(0)]), 1 / tick.rate_hz)

    def sample(self, seconds: float) -> SetPoint:
        """The set-point `seconds` after the last one. The sampler has no other clock."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"seconds: got {seconds!r}, need the time since the last sample, 0 or more")
        if (order := self._order) is not self._obeyed:
            self._obey(order)
        self._due -= seconds
        point = np.zeros((3, len(self._row)))
        point[0] = self._row
        point.T[self._indices] = [joint.advance(seconds) for joint in self._joints]
        return SetPoint(*point)

    def _obey(self, order: _Order) -> None:
        self._obeyed = order
        if order.row is None or order.aims is None:
            for joint in self._joints:
                joint.steer(None, 0, 0)
            return
        on_time = abs(self._due) <= _LATE_TICKS * order.tick_seconds
        self._row, self._due = order.row, order.tick_seconds + ((1 - _DRIFT) * self._due if on_time else 0)
        for joint, aim in zip(self._joints, order.aims.tolist(), strict=True):
            joint.steer(self._aim(*aim), self._due, self._due + _LATE_TICKS * order.tick_seconds)


def _slope(back: NDArray[Any], onward: NDArray[Any]) -> NDArray[Any]:
    """A row's speed, from the steps to and from it: their mean, cut down where that would overshoot a neighbour."""
    size = np.minimum(abs(back + onward) / 2, 2 * np.minimum(abs(back), abs(onward)))
    return np.where(back * onward > 0, np.sign(onward) * size, 0)


def _columns_of(robot: Mapping[str, Any]) -> list[Column]:
    if not isinstance(robot, Mapping) or not robot.get("columns"):
        raise ValueError("robot: got no columns, need a dict such as info()['robot']")
    if not (absolute := robot.get("absolute", True)):
        space = "unknown" if absolute is None else "relative"
        raise ValueError(f"robot: cannot sample {space} rows: {_UNSAMPLED[space]}")
    columns, width = read_columns(robot), 0
    for column in columns:
        if column["start"] != width:
            raise ValueError(f"robot: got {column['start']} as the start of the column {column['name']}, need {width}")
        width += column["width"]
    for column in columns:
        if "quat" in str(column["name"]).lower():
            raise ValueError(f"robot: cannot sample the column {column['name']}, which is a quaternion")
    return columns


def _sampled_columns(columns: list[Column], pass_through: Collection[str] | None) -> list[Column]:
    names = [str(column["name"]) for column in columns]
    if pass_through is None:
        pass_through = [column["name"] for column in columns if is_gripper(column) and _missing(column)]
    if isinstance(pass_through, str) or not set(pass_through) < set(names):
        raise ValueError(f"pass_through: got {pass_through!r}, need a list of some, not all, of {', '.join(names)}")
    sampled = [column for name, column in zip(names, columns, strict=True) if name not in pass_through]
    for column in sampled:
        if missing := _missing(column):
            advice = "add them to the robot's description, or name a gripper in pass_through"
            raise ValueError(f"robot: the column {column['name']} has no {', '.join(missing)}; {advice}")
    return sampled


def _missing(column: Column) -> list[str]:
    return [key for key in _NEEDED if not len(column.get(key, ())) or not np.isfinite(column[key]).all()]


def _checked_rows(name: str, values: ArrayLike, axes: int, width: int) -> NDArray[Any]:
    rows = np.array(values, np.float64)
    if rows.ndim != axes or rows.shape[-1] != width:
        raise ValueError(f"{name}: got shape {rows.shape}, need {width} values a row, for all of the robot's columns")
    if not np.isfinite(rows).all():
        raise ValueError(f"{name}: got NaN or infinity, need finite values")
    return rows
