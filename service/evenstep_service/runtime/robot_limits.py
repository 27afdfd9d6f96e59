"""Which limits are in effect: those of the robot's description, or those that `--limits` names."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.robots.base import Column, RobotSpec
from evenstep_policy.robots.description import describe_robot, parse_robot
from evenstep_policy.robots.overlay import flattened, lay_over, nested
from evenstep_service.config.options import ServingOptions
from evenstep_service.runtime.action_limits import has_limits, why_not
from evenstep_service.storage.robot_file import ARMS, load_limits

_NARROWEST = 0.1  # of the training data's span, for most limited values: radians for degrees allow about 0.04


class LimitChoice:
    """Reads `--limits` at once, so that a bad file is refused before the policy loads."""

    def __init__(self, options: ServingOptions) -> None:
        self._name, self.on_limit = options.limits, options.on_limit
        self._chosen = None if options.limits is None else load_limits(options.limits)

    def name_for(self, robot: RobotSpec) -> str:
        return self._name or robot.usual_arm or ("the robot's own" if has_limits(robot) else "none")

    def apply(self, robot: RobotSpec) -> RobotSpec:
        """Gives `robot` the limits in effect. Raises `SettingsError` if `--limits` or `--on-limit` does not suit it."""
        if robot.usual_arm is not None:
            robot = _with_arm(robot, ARMS[robot.usual_arm], keep_own=True)
        if isinstance(self._chosen, list):
            try:
                robot = _with_column_limits(robot, self._chosen)
            except InvalidInput as error:
                raise SettingsError(f"--limits {self._name}: {error}") from None
        elif self._chosen is not None:
            if robot.usual_arm is None:  # else it has such an arm, even where its actions are the hand's poses
                self._check_fit(robot, self._chosen)
            robot = _with_arm(robot, self._chosen)
        elif self._name is not None:  # none
            robot = replace(robot, columns=tuple(Column(c.name, c.width, c.unit, c.flip) for c in robot.columns))
        if robot.state_width:  # so no request's state will show that a description's limits are in other units
            _check_units(robot)
        if cause := why_not(self.on_limit, robot):
            raise SettingsError(f"--on-limit {self.on_limit}: {cause}")
        return robot

    def _check_fit(self, robot: RobotSpec, arm: Column) -> None:
        if not robot.absolute:
            cause = f"the actions of {robot.name} are not known to be absolute targets"
        elif sum(_fits(arm, column) for column in robot.columns) != 1:
            columns = (f"{each.name} ({each.width}, {each.unit or 'no unit'})" for each in robot.columns)
            cause = f"the columns of {robot.name} are {', '.join(columns)}"
        else:
            return
        raise SettingsError(
            f"--limits {self._name} is for one arm of {arm.width} joint angles in radians, and {cause}; "
            "pass a file that gives the limits by column"
        )


def _with_arm(robot: RobotSpec, arm: Column, keep_own: bool = False) -> RobotSpec:
    """Gives the limits of `arm` to the column that it fits. With `keep_own`, only those that the column lacks."""

    def limited(column: Column) -> Column:
        own = {key: value for key, value in vars(column).items() if value is not None}
        return replace(arm, **own) if keep_own else replace(arm, name=column.name, flip=column.flip)

    return replace(robot, columns=tuple(limited(each) if _fits(arm, each) else each for each in robot.columns))


def _fits(arm: Column, column: Column) -> bool:
    return (column.width, column.unit) == (arm.width, arm.unit)


def _with_column_limits(robot: RobotSpec, columns: list[Any]) -> RobotSpec:
    """Each limit in the file replaces the robot's own, and the others stay."""
    # New names would reach clients, while the policy went on reading the state by the old ones.
    for index, entry in enumerate(columns):
        if isinstance(entry, Mapping) and str(name := entry.get("name")) not in robot.slices:
            need = f"one of {', '.join(robot.slices)}; a file that regroups the columns goes to --robot"
            raise InvalidInput(f"columns[{index}].name", f"got {name!r:.80}, need {need}")
    content = lay_over(flattened(describe_robot(robot)), {"columns": columns}, "the robot")
    limited = replace(robot, columns=parse_robot(nested(content), Path()).columns)
    _check_units(limited)
    return limited


def _check_units(robot: RobotSpec) -> None:
    """Limits in radians would have a runner pull an arm that works in degrees to its zero pose."""
    if not (normalization := robot.action_normalization).statistics:
        return
    allowed = np.concatenate([each.limits or np.full((2, each.width), np.nan) for each in robot.columns], 1)
    span, state = normalization.span, robot.state_normalization
    if robot.absolute and state.statistics and not robot.state_width:  # the actions' may be of offsets from the state
        span = np.where(np.diff(state.span, axis=0) > np.diff(span, axis=0), state.span, span)
    shares = np.diff(allowed, axis=0)[0] / np.diff(span, axis=0)[0]
    if (shares < _NARROWEST).sum() > np.isfinite(shares).sum() / 2:
        label = robot.labels[worst := np.nanargmin(shares)]
        got, trained = ("{:.3g} to {:.3g}".format(*each[:, worst]) for each in (allowed, span))
        raise InvalidInput("columns", f"got {got} for {label}, where training saw {trained}; need the same units")
