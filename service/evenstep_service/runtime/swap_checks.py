"""What a swap may not change, since running robots rely on it."""

from typing import Any

from evenstep_policy.errors import SettingsError
from evenstep_policy.settings import PolicySettings

# Robots read these once, and would misread the new policy's actions if they changed.
_FIXED_WHILE_SERVING = (
    "action_space",
    "conditioning_fps",
    "action_chunk_size",
    "domain_name",
    "history_length",
    "use_state",
)


def check_same_robot(old: PolicySettings, new: PolicySettings) -> None:
    """Statistics, captions and the resizing filter may change: they come with the weights, and no robot sees them."""
    before, after = _seen_by_robots(old), _seen_by_robots(new)
    for name in before:
        if before[name] != after[name]:
            change = f"{name} would change from {before[name]} to {after[name]}"
            raise SettingsError(f"{change} under running robots; restart")


def _seen_by_robots(settings: PolicySettings) -> dict[str, Any]:
    seen = {name: getattr(settings, name) for name in _FIXED_WHILE_SERVING}
    if (robot := settings.robot) is None:  # DROID, whose action spaces no other robot has
        return seen
    seen |= {f"cameras.{name}": getattr(robot.cameras, name) for name in ("rows", "view_size", "picture_size", "turn")}
    seen["columns"] = [column.name for column in robot.columns]
    for column in robot.columns:
        seen |= {f"{name} of {column.name}": value for name, value in vars(column).items() if name != "flip"}
    return seen
