"""Which ROS joint each value of the policy's rows is, and where its commands go."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep_ros.parameters import Parameters, typed

_ROS_UNITS = ("radian", "metre")
_FULL_SCALE = {"fraction": 1.0, "percent": 100.0}
# A second, for a column with no max_velocity: beyond any arm's. A gripper may report only open and closed.
_TOP_SPEEDS = {"radian": 2 * math.pi, "metre": 2.0}
ACTION_TYPES = {"gripper_action": "GripperCommand", "parallel_gripper_action": "ParallelGripperCommand"}
_TOPIC_KEYS = ("trajectory_topic", "position_topic", *ACTION_TYPES)
_KEYS = ("joints", "range", "max_effort", *_TOPIC_KEYS)
_JOINT_TARGETS = ("joint_pos", "absolute")
_NOT_JOINT_TARGETS = {
    "midtrain": "end-effector poses",
    "relative": "motions",
    "unknown": "rows that may be motions (if they are targets, serve them with --absolute-actions)",
}


@dataclass(frozen=True)
class Joint:
    """Its position in ROS is `zero + scale * value`."""

    name: str
    zero: float = 0.0
    scale: float = 1.0
    full: float | None = None  # for a fraction or a percentage, which the model may overshoot
    top_speed: float = math.inf  # in ROS's unit a second


@dataclass(frozen=True)
class Output:
    topic: str  # or an action's name
    kind: str  # the parameter that named it
    max_effort: float
    indices: tuple[int, ...]  # into a row

    @property
    def is_trajectory(self) -> bool:
        return self.kind == "trajectory_topic"


@dataclass(frozen=True)
class Wiring:
    joints: tuple[Joint, ...]  # one for each value of a row
    outputs: tuple[Output, ...]

    @classmethod
    def of(cls, parameters: Parameters, info: Mapping[str, Any]) -> "Wiring":
        """Raises unless the parameters describe the robot that the server's policy drives."""
        _check_policy(parameters, info)
        robot = info["robot"]
        cameras = [each for each in robot["cameras"] if each["name"] in parameters.cameras or not each.get("optional")]
        _check_names("cameras", list(parameters.cameras), [each["name"] for each in cameras])
        _check_distinct("cameras", "topic", list(parameters.cameras.values()))
        given: dict[str, dict[str, Any]] = {}
        for name, value in parameters.columns.items():
            column, _, key = name.rpartition(".")  # a column's own name may have dots
            if key not in _KEYS:
                raise ValueError(f"columns.{name}: there is no such parameter; a column has {', '.join(_KEYS)}")
            given.setdefault(column, {})[key] = value
        _check_names("columns", list(given), [each["name"] for each in robot["columns"]])
        joints: list[Joint] = []
        topics: dict[tuple[str, str, float], list[int]] = {}
        for column in robot["columns"]:
            name, start = column["name"], len(joints)
            joints += _joints(column, given[name])
            topics.setdefault(_topic(name, given[name]), []).extend(range(start, len(joints)))
        _check_distinct("columns", "joint", [each.name for each in joints])
        _check_distinct("columns", "topic", [topic for topic, *_ in topics])
        for (topic, kind, _), indices in topics.items():
            if kind in ACTION_TYPES and len(indices) > 1:
                raise ValueError(f"columns: got {len(indices)} joints for the {kind} {topic}, need one")
        return cls(tuple(joints), tuple(Output(*place, tuple(indices)) for place, indices in topics.items()))

    def to_policy(self, positions: NDArray[Any]) -> NDArray[Any]:
        """[rows, joints] of ROS's positions, in the policy's units."""
        return (positions - [each.zero for each in self.joints]) / [each.scale for each in self.joints]

    def to_ros(self, rows: NDArray[Any]) -> NDArray[Any]:
        values = rows.astype(np.float64).T
        values = np.array(
            [v if j.full is None else v.clip(0, j.full) for j, v in zip(self.joints, values, strict=True)]
        )
        return values.T * [each.scale for each in self.joints] + [each.zero for each in self.joints]


def _check_policy(parameters: Parameters, info: Mapping[str, Any]) -> None:
    if not info["robot"]:
        raise ValueError("address: this server describes no robot; need one that serves a policy")
    if parameters.pinned_policy_id not in ("", info["policy_id"]):
        raise ValueError(f"pinned_policy_id: got {parameters.pinned_policy_id}, and the server has {info['policy_id']}")
    if (space := info["settings"]["action_space"]) not in _JOINT_TARGETS:
        raise ValueError(f"the policy gives {_NOT_JOINT_TARGETS.get(space, space)}; need absolute joint targets")
    if (width := info["robot"].get("state_width")) and width != info["robot"]["width"]:
        raise ValueError(f"the policy's state has {width} values of its own; need one that is the joints' positions")
    for column in info["robot"]["columns"]:
        if column["unit"] not in (*_ROS_UNITS, *_FULL_SCALE):
            # Degrees come from a robot's own calibration, whose zeros and signs need not be its URDF's.
            got = f"is in {column['unit']}s" if column["unit"] else "has no unit in the robot's description"
            need = "radians or metres, as ROS has them, or a fraction or percentage of a range"
            raise ValueError(f"the policy's column {column['name']} {got}; need {need}")


def _check_names(group: str, given: Sequence[str], wanted: Sequence[str]) -> None:
    if set(given) != set(wanted):
        raise ValueError(f"{group}: got {', '.join(given) or 'none'}; need the server's {', '.join(wanted)}")


def _check_distinct(group: str, what: str, names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{group}: got the {what} {repeated[0]} for two purposes, need one for each")


def _joints(column: Mapping[str, Any], given: Mapping[str, Any]) -> list[Joint]:
    prefix, unit = f"columns.{column['name']}", column["unit"]
    names = typed(f"{prefix}.joints", given.get("joints"), ())
    if len(names) != column["width"]:
        raise ValueError(f"{prefix}.joints: got {len(names)} names, need {column['width']}")
    speeds = column.get("max_velocity") or [_TOP_SPEEDS.get(unit, math.inf)] * len(names)
    if unit in _ROS_UNITS:
        if "range" in given:
            raise ValueError(f"{prefix}.range: the column is in {unit}s already, so leave this out")
        return [Joint(name, top_speed=speed) for name, speed in zip(names, speeds, strict=True)]
    ends, full = np.array(given.get("range", ())), _FULL_SCALE[unit]
    if ends.shape != (2,) or ends.dtype.kind not in "if" or not np.isfinite(ends).all() or ends[0] == ends[1]:
        need = f"the joint's two positions where the policy's value is 0 and {full:g}"
        raise ValueError(f"{prefix}.range: got {ends.tolist()}, need {need}")
    zero, scale = float(ends[0]), float(ends[1] - ends[0]) / full
    return [Joint(name, zero, scale, full, speed * abs(scale)) for name, speed in zip(names, speeds, strict=True)]


def _topic(column: str, given: Mapping[str, Any]) -> tuple[str, str, float]:
    keys = [key for key in _TOPIC_KEYS if given.get(key)]
    if len(keys) != 1:
        raise ValueError(f"columns.{column}: need exactly one of {', '.join(_TOPIC_KEYS)}")
    kind, effort = keys[0], 0.0
    if kind == "gripper_action":  # an effort controller would take a missing one for no force at all
        effort = typed(f"columns.{column}.max_effort", given.get("max_effort"), 0.0)
    elif "max_effort" in given:
        raise ValueError(f"columns.{column}.max_effort: only a gripper_action takes it; set the controller's own")
    return typed(f"columns.{column}.{kind}", given[kind], ""), kind, effort
