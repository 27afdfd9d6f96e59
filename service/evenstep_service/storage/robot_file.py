"""A robot's limits, by name or from a JSON file."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.robots.base import JointLimits
from evenstep_policy.values import check_number
from evenstep_service.storage.user_files import read_json_object

Array = NDArray[Any]


FORMAT_VERSION = 1
_JOINT_COUNT = 7
_NARROWEST_RAD = 0.001
# field: (lowest, highest). The bounds catch degrees.
_FIELDS = {
    "min_position_rad": (-10, 10),
    "max_position_rad": (-10, 10),
    "max_velocity_rad_s": (0.01, 20),
    "max_jump_rad": (_NARROWEST_RAD, 10),
    "max_acceleration_rad_s2": (0.01, 200),
    "max_jerk_rad_s3": (0.01, 100_000),
}
_OPTIONAL = ("max_jump_rad", "max_acceleration_rad_s2", "max_jerk_rad_s3")


_DROID_LEAD_RAD = np.full(7, 0.2)  # of a target over the measured joints: `max_joint_delta` in DROID's controller

# Franka's published figures; docs/action-limits.md names the sources.
_BUILT_IN = {
    "panda": JointLimits(
        np.array([-2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973]),
        np.array([2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973]),
        np.array([2.175, 2.175, 2.175, 2.175, 2.61, 2.61, 2.61]),
        max_jump_rad=_DROID_LEAD_RAD,
        max_acceleration_rad_s2=np.array([15, 7.5, 10, 12.5, 15, 20, 20]),
        max_jerk_rad_s3=np.array([7500.0, 3750, 5000, 6250, 7500, 10000, 10000]),
    ),
    "fr3": JointLimits(
        np.array([-2.7437, -1.7837, -2.9007, -3.0421, -2.8065, 0.5445, -3.0159]),
        np.array([2.7437, 1.7837, 2.9007, -0.1518, 2.8065, 4.5169, 3.0159]),
        np.array([2.62, 2.62, 2.62, 2.62, 5.26, 4.18, 5.26]),
        max_jump_rad=_DROID_LEAD_RAD,
        max_acceleration_rad_s2=np.full(7, 10.0),
        max_jerk_rad_s3=np.full(7, 5000.0),
    ),
    "none": None,
}


def load_limits(name: str) -> JointLimits | list[Any] | None:
    """`name` is a built-in arm, "none", or the path of a JSON file. A list is the `columns` of a description."""
    if name.lower() in _BUILT_IN:
        return _BUILT_IN[name.lower()]
    path = Path(name).expanduser()
    try:
        content = read_json_object(path, "--limits", "columns")
    except InvalidInput as error:
        raise SettingsError(f"{error}; --limits takes {', '.join(_BUILT_IN)} or a JSON file") from None
    try:
        return _columns(content) if "columns" in content else _from_json(content)
    except InvalidInput as error:
        raise SettingsError(f"--limits {path}: {error}") from None


def _columns(content: dict[str, Any]) -> list[Any]:
    """Only the robot can check the entries. As in a description, a file without `version` is version 1."""
    if (version := content.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InvalidInput("version", f"got {version!r:.40}, need {FORMAT_VERSION}")
    if not isinstance(columns := content.pop("columns"), list) or not columns:
        raise InvalidInput(
            "columns", f'got {columns!r:.60}, need a list such as [{{"name": "arm", "limits": [-1, 1]}}]'
        )
    if content:
        raise InvalidInput(f"{min(content)!r:.80}", "a limits file has only columns; pass a description as --robot")
    return columns


def _from_json(content: dict[str, Any]) -> JointLimits:
    version = content.pop("version", None)
    if version != FORMAT_VERSION or isinstance(version, bool):
        got = "missing;" if version is None else f"got {version!r:.40},"
        raise InvalidInput("version", f"{got} need {FORMAT_VERSION}")
    if unknown := sorted(set(content) - set(_FIELDS)):
        raise InvalidInput(f"{unknown[0]!r:.80}", f"unknown field; need columns, or version, {', '.join(_FIELDS)}")
    given = [name for name in _FIELDS if name not in _OPTIONAL or content.get(name) is not None]
    limits = JointLimits(**{name: _per_joint(name, content.get(name)) for name in given})
    for joint, (low, high) in enumerate(zip(limits.min_position_rad, limits.max_position_rad, strict=True)):
        if high - low < _NARROWEST_RAD:
            need = f"at least {_NARROWEST_RAD} above its min_position_rad, which is {low:g}"
            raise InvalidInput(f"max_position_rad of joint {joint + 1}", f"got {high:g}, need {need}")
    return limits


def _per_joint(name: str, values: Any) -> Array:
    if not isinstance(values, list) or len(values) != _JOINT_COUNT:
        got = "missing;" if values is None else f"got {values!r:.80},"
        raise InvalidInput(name, f"{got} need a list of {_JOINT_COUNT} numbers, one for each joint")
    for joint, value in enumerate(values):
        check_number(f"{name} of joint {joint + 1}", value, *_FIELDS[name])
    return np.array(values, np.float64)
