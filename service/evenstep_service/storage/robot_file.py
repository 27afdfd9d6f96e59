"""A robot's limits, by name or from a JSON file."""

from pathlib import Path
from typing import Annotated, Any

from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.robots.base import Column
from evenstep_policy.values import check_number
from evenstep_service.storage.user_files import read_json_object

_JOINT_COUNT = 7
_NARROWEST_RAD = 0.001
# A file's key: the lowest and the highest value. The bounds catch degrees.
_BOUNDS = {
    "min_position_rad": (-10, 10),
    "max_position_rad": (-10, 10),
    "max_velocity_rad_s": (0.01, 20),
    "max_acceleration_rad_s2": (0.01, 200),
    "max_jerk_rad_s3": (0.01, 100_000),
    "max_jump_rad": (_NARROWEST_RAD, 10),
}
_LEAD_RAD = (0.2,) * _JOINT_COUNT  # of a target over the measured joints: `max_joint_delta` in DROID's controller


def _arm(lowest: Any, highest: Any, *rates: Any) -> Column:
    """The arguments are in the order of `_BOUNDS`."""
    low, high, *others = (row and tuple(map(float, row)) for row in (lowest, highest, *rates))
    return Column("arm", _JOINT_COUNT, "radian", False, (low, high), *others)


# Franka's published figures; the docs on action limits name the sources.
ARMS = {
    "panda": _arm(
        [-2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973],
        [2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973],
        [2.175, 2.175, 2.175, 2.175, 2.61, 2.61, 2.61],
        [15, 7.5, 10, 12.5, 15, 20, 20],
        [7500, 3750, 5000, 6250, 7500, 10000, 10000],
        _LEAD_RAD,
    ),
    "fr3": _arm(
        [-2.7437, -1.7837, -2.9007, -3.0421, -2.8065, 0.5445, -3.0159],
        [2.7437, 1.7837, 2.9007, -0.1518, 2.8065, 4.5169, 3.0159],
        [2.62, 2.62, 2.62, 2.62, 5.26, 4.18, 5.26],
        [10] * _JOINT_COUNT,
        [5000] * _JOINT_COUNT,
        _LEAD_RAD,
    ),
}


def load_limits(name: str) -> Column | list[Any] | None:
    """Reads a built-in arm, "none" or a JSON file: one arm's column, or entries for a description's `columns`."""
    if name.lower() in (*ARMS, "none"):
        return ARMS.get(name.lower())
    path = Path(name).expanduser()
    try:
        content = read_json_object(path, "--limits", "columns")
    except InvalidInput as error:
        raise SettingsError(f"{error}; --limits takes {', '.join(ARMS)}, none or a JSON file") from None
    try:
        return _read(content)
    except InvalidInput as error:
        raise SettingsError(f"--limits {path}: {error}") from None


def _read(content: dict[str, Any]) -> Column | list[Any]:
    from pydantic import Field

    from evenstep_policy.validation import Schema, need, number, validated

    Version = Annotated[int, number(1, 1, whole=True), need("1")]
    Joints = Annotated[list[Any], Field(min_length=7, max_length=7), need("a list of 7 numbers, one for each joint")]

    class ByColumn(Schema):
        version: Version = 1
        columns: Annotated[list[Any], Field(min_length=1), need('a list such as [{"name": "arm", "limits": [-1, 1]}]')]

    class ByJoint(Schema):
        version: Version
        min_position_rad: Joints
        max_position_rad: Joints
        max_velocity_rad_s: Joints
        max_acceleration_rad_s2: Joints | None = None
        max_jerk_rad_s3: Joints | None = None
        max_jump_rad: Joints | None = None

    if "columns" in content:  # only the robot can check the entries
        if others := content.keys() - ByColumn.model_fields.keys():
            raise InvalidInput(f"{min(others)!r:.80}", "a limits file has only columns; pass a description as --robot")
        return validated(ByColumn, content).columns
    rows = vars(validated(ByJoint, content))
    for key, bounds in _BOUNDS.items():
        for joint, value in enumerate(rows[key] or (), 1):
            check_number(f"{key} of joint {joint}", value, *bounds)
    for joint, (low, high) in enumerate(zip(rows["min_position_rad"], rows["max_position_rad"], strict=True), 1):
        if high - low < _NARROWEST_RAD:
            least = f"at least {_NARROWEST_RAD} above its min_position_rad, which is {low:g}"
            raise InvalidInput(f"max_position_rad of joint {joint}", f"got {high:g}, need {least}")
    return _arm(*(rows[key] for key in _BOUNDS))
