"""Which limits are in effect: those of the robot's description, or those that `--limits` names."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.robots.base import Column, JointLimits, RobotSpec, Values
from evenstep_policy.robots.description import describe_columns, describe_robot, parse_robot
from evenstep_policy.robots.overlay import flattened, lay_over, nested
from evenstep_policy.settings import PolicySettings
from evenstep_service.config.options import ServingOptions
from evenstep_service.runtime.action_limits import why_not
from evenstep_service.storage.robot_file import load_limits

DROID_LIMITS = "panda"
_NARROWEST = 0.1  # of the training data's span, for most limited values: radians for degrees allow about 0.04


class LimitChoice:
    """Reads `--limits` at once, so that a bad file is refused before the policy loads."""

    def __init__(self, options: ServingOptions) -> None:
        self._name, self._on_limit = options.limits, options.on_limit
        self._chosen = None if options.limits is None else load_limits(options.limits)

    def name_for(self, settings: PolicySettings) -> str:
        return self._name or (DROID_LIMITS if settings.robot is None else "the robot's own")

    def apply(self, robot: RobotSpec, settings: PolicySettings) -> RobotSpec:
        """`robot` with the limits in effect. Raises `SettingsError` if `--limits` or `--on-limit` does not suit it."""
        if settings.robot is None:
            robot = _with_droids_limits(robot)
        if isinstance(self._chosen, list):
            try:
                robot = _with_column_limits(robot, self._chosen)
            except InvalidInput as error:
                raise SettingsError(f"--limits {self._name}: {error}") from None
        elif self._name is not None:
            if settings.robot is not None and self._chosen is not None:
                self._check_fit(robot, len(self._chosen.min_position_rad))
            robot = with_joint_limits(robot, self._chosen)
        if cause := why_not(self._on_limit, robot, settings.action_space):
            raise SettingsError(f"--on-limit {self._on_limit}: {cause}")
        return robot

    def _check_fit(self, robot: RobotSpec, joints: int) -> None:
        if not robot.absolute:
            cause = f"the actions of {robot.name} are not known to be absolute targets"
        elif sum(_is_arm(column, joints) for column in robot.columns) != 1:
            columns = (f"{each.name} ({each.width}, {each.unit or 'no unit'})" for each in robot.columns)
            cause = f"the columns of {robot.name} are {', '.join(columns)}"
        else:
            return
        raise SettingsError(
            f"--limits {self._name} is for one arm of {joints} joint angles in radians, and {cause}; "
            "pass a file that gives the limits by column"
        )


def with_joint_limits(robot: RobotSpec, joints: JointLimits | None) -> RobotSpec:
    """They replace the arm's own limits, and the other columns keep theirs. None takes all limits away."""

    def limited(column: Column) -> Column:
        bare = Column(column.name, column.width, column.unit, column.flip)
        if joints is None:
            return bare
        return replace(bare, **_column_limits(joints)) if _is_arm(column, len(joints.min_position_rad)) else column

    return replace(robot, columns=tuple(map(limited, robot.columns)))


def _with_droids_limits(robot: RobotSpec) -> RobotSpec:
    """A Panda's, wherever the file of `--robot` gave none."""
    joints = load_limits(DROID_LIMITS)
    assert isinstance(joints, JointLimits)
    return _overlaid(with_joint_limits(robot, joints), describe_columns(robot.columns))


def _with_column_limits(robot: RobotSpec, columns: list[Any]) -> RobotSpec:
    """Each limit in the file replaces the robot's own, and the others stay."""
    # New names would reach clients, while the policy went on reading the state by the old ones.
    for index, entry in enumerate(columns):
        if isinstance(entry, Mapping) and str(name := entry.get("name")) not in robot.slices:
            need = f"one of {', '.join(robot.slices)}; a file that regroups the columns goes to --robot"
            raise InvalidInput(f"columns[{index}].name", f"got {name!r:.80}, need {need}")
    limited = _overlaid(robot, columns)
    _check_units(limited)
    return limited


def _overlaid(robot: RobotSpec, columns: list[Any]) -> RobotSpec:
    content = lay_over(flattened(describe_robot(robot)), {"columns": columns}, "the robot")
    return replace(robot, columns=parse_robot(nested(content), Path()).columns)


def _check_units(robot: RobotSpec) -> None:
    """Limits in radians would have a runner pull an arm that works in degrees to its zero pose."""
    if not (normalization := robot.action_normalization).statistics:
        return
    allowed = np.concatenate([each.limits or np.full((2, each.width), np.nan) for each in robot.columns], 1)
    shares = np.diff(allowed, axis=0)[0] / np.diff(span := normalization.span, axis=0)[0]
    if (shares < _NARROWEST).sum() > np.isfinite(shares).sum() / 2:
        label = [label for column in robot.columns for label in column.labels][worst := np.nanargmin(shares)]
        got, trained = ("{:.3g} to {:.3g}".format(*each[:, worst]) for each in (allowed, span))
        raise InvalidInput("columns", f"got {got} for {label}, where training saw {trained}; need the same units")


def _is_arm(column: Column, joints: int) -> bool:
    return (column.width, column.unit) == (joints, "radian")


def _column_limits(joints: JointLimits) -> Mapping[str, Any]:
    def values(row: Any) -> Values | None:
        return None if row is None else tuple(row.tolist())

    return {
        "limits": (values(joints.min_position_rad), values(joints.max_position_rad)),
        "max_velocity": values(joints.max_velocity_rad_s),
        "max_acceleration": values(joints.max_acceleration_rad_s2),
        "max_jerk": values(joints.max_jerk_rad_s3),
        "max_jump": values(joints.max_jump_rad),
    }
