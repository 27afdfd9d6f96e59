"""What a load may not change: what running robots rely on, and what training fixed."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from evenstep_policy.errors import SettingsError
from evenstep_policy.robots.normalization import Normalization
from evenstep_policy.settings import PolicySettings

if TYPE_CHECKING:
    from evenstep_policy.checkpoint import Checkpoint

# Robots read these once, and would misread the new policy's actions if they changed.
_FIXED_WHILE_SERVING = ("action_space", "conditioning_fps", "action_chunk_size", "history_length", "use_state")
# By how much a retrain may scale one value's statistics, and those of most values. Radians become degrees by 57,
# fractions become percent by 100, and degrees become a servo's ticks by about 11.
_ONE_VALUE_RATIO, _TYPICAL_RATIO = 20, 5
# Another value than training's gives wrong actions, where another size or number of steps only gives rougher ones.
FIXED_BY_TRAINING = ("conditioning_fps", "prompt_format", "domain_name", "history_length", "use_state")


def check_shared_setting(checkpoint: "Checkpoint", given: Mapping[str, Any], name: str) -> None:
    """Lets a setting that several policies share fill in what a checkpoint leaves open, and no more."""
    used = checkpoint.resolve_settings(given)
    try:
        own = checkpoint.resolve_settings({key: value for key, value in given.items() if key != name})
    except SettingsError:  # it needs that setting
        return
    if getattr(own, name) != getattr(used, name) and not own.rate_is_guessed:
        problem = f"--{name.replace('_', '-')} {given[name]} applies to every policy, and this one's own is"
        raise SettingsError(f"{problem} {getattr(own, name)}; move it to the [policies.NAME] tables that need it")


def check_same_robot(old: PolicySettings, new: PolicySettings) -> None:
    """Refuses a change that robots would notice. Captions, resizing and statistics in the same units may change."""
    _check_unchanged(old, new, _seen_by_robots(old))
    _check_same_units("state", old.robot.state_labels, old.robot.state_normalization, new.robot.state_normalization)


def check_same_actions(old: PolicySettings, new: PolicySettings) -> None:
    """Refuses actions of another meaning under the same columns. Robots refuse other columns themselves."""
    if old.robot.labels == new.robot.labels:
        _check_unchanged(old, new, ("action_space", "conditioning_fps"))


def _check_unchanged(old: PolicySettings, new: PolicySettings, names: Iterable[str]) -> None:
    """Compares those facts, and the actions' units."""
    before, after = _seen_by_robots(old), _seen_by_robots(new)
    for name in names:
        if before[name] != after[name]:
            change = f"{name} would change from {before[name]} to {after[name]}"
            raise SettingsError(f"{change} under running robots; restart")
    robot, successor = old.robot, new.robot
    if bool(robot.action_normalization.statistics) != bool(successor.action_normalization.statistics):
        change = f"from {robot.action_normalization.method} to {successor.action_normalization.method}"
        raise SettingsError(f"the actions' normalisation would change {change}, so their units may differ; restart")
    _check_same_units("action", robot.labels, robot.action_normalization, successor.action_normalization)


def _check_same_units(kind: str, labels: list[str], old: Normalization, new: Normalization) -> None:
    """A folder names no units, so they show only in the size of its statistics, and another zero in their place."""
    if not (old.statistics and new.statistics and (moved := np.flatnonzero(old.varies & new.varies)).size):
        return
    before, after = old.span[:, moved], new.span[:, moved]
    growth = np.log(abs(after).max(0) / abs(before).max(0))
    is_apart = (after[0] > before[1]) | (before[0] > after[1])
    if abs(growth).max() > np.log(_ONE_VALUE_RATIO) or abs(np.median(growth)) > np.log(_TYPICAL_RATIO):
        worst = abs(growth).argmax()
    elif is_apart.mean() > 0.5:
        worst = is_apart.argmax()
    else:
        return
    spans = ["{:.3g} to {:.3g}".format(*span[:, worst]) for span in (before, after)]
    raise SettingsError(
        f"the new {kind} statistics seem to be in other units: {labels[moved[worst]]} spanned {spans[0]}, "
        f"and would span {spans[1]}; if that is right, stop the robots and restart"
    )


def _seen_by_robots(settings: PolicySettings) -> dict[str, Any]:
    seen = {name: getattr(settings, name) for name in _FIXED_WHILE_SERVING}
    seen["domain_name"] = settings.as_json().get("domain_name")  # which not every family has
    robot = settings.robot
    seen |= {f"cameras.{name}": getattr(robot.cameras, name) for name in ("rows", "view_size", "picture_size", "turn")}
    seen["state.width"] = robot.state_width
    seen["columns"] = [column.name for column in robot.columns]
    for column in robot.columns:
        seen |= {f"{name} of {column.name}": value for name, value in vars(column).items() if name != "flip"}
    return seen
