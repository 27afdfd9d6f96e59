"""What a policy is asked to do, resolved once from the family's defaults, `checkpoint.json` and the user's flags."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from evenstep_policy.errors import InvalidInput, SettingsError

MAX_STEPS = 100
MAX_PROMPT_TOKENS = 4098
MAX_PROMPT_BYTES = 256 * 1024
MAX_SEED = 2**32 - 1

DOMAIN_IDS = {
    "no_action": 0, "av": 1, "camera_pose": 2, "hand_pose": 3, "pusht": 4, "libero": 5, "umi": 6,
    "bridge_orig_lerobot": 7, "droid_lerobot": 8, "robomind-franka": 8, "embodiment_b": 9, "robomind-franka-dual": 12,
    "robomind-ur": 13, "agibotworld": 15, "embodiment_c_gripper": 15, "embodiment_c_gripper_ext": 15, "xdof_yam": 16,
    "molmoact2_yam": 16, "abc_yam": 16, "robotwin": 17, "fractal": 20, "drawanything": 21, "behavior1k_lerobot": 22,
    "maniparena": 23,
}  # fmt: skip
_ACTION_SPACES = {"joint_pos": "joint_pos", "jointpos": "joint_pos", "midtrain": "midtrain", "abs_ik": "midtrain"}
# Edge's are the flags of NVIDIA's documented launch command.
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "edge": {"prompt_format": "json", "guidance_interval": (960, 1001)},
    "nano": {"prompt_format": "plain", "guidance_interval": None},
}


def setting(default: Any, description: str) -> Any:
    """A dataclass field from which the command line derives a flag."""
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True)
class PolicySettings:
    """Everything besides the weights and the tokenizer that decides an answer."""

    num_steps: int = setting(4, "Denoising steps.")
    shift: float = setting(5.0, "Shift of the noise schedule.")
    guidance: float = setting(3.0, "Classifier-free guidance scale; 1 turns guidance off.")
    guidance_interval: tuple[float, float] | None = setting(
        None, "Guide only at timesteps strictly between LOW and HIGH; 'none' guides at every step."
    )
    prompt_format: str = setting("plain", "The caption format that the model was trained on: json or plain.")
    action_chunk_size: int = setting(32, "Actions in one reply; a multiple of 4.")
    conditioning_fps: float = setting(15.0, "Actions a second; a whole number.")
    image_height: int = setting(540, "Height in pixels to which the picture is resized.")
    image_width: int = setting(640, "Width in pixels to which the picture is resized.")
    resolution: str = setting("480", "Canvas tier (256, 480, 704 or 720), or a canvas as WIDTHxHEIGHT.")
    domain_name: str = setting("droid_lerobot", "The robot whose action weights are used.")
    action_space: str = setting("joint_pos", "joint_pos (joint angles) or midtrain (end-effector poses).")
    use_state: bool = setting(True, "Show the model the robot's current state.")
    history_length: int = setting(1, "Rows of state that the model sees, the current one included.")

    @property
    def chunk_seconds(self) -> float:
        return self.action_chunk_size / self.conditioning_fps


@dataclass(frozen=True)
class Sampling:
    """One request's departures from the settings. None keeps the setting."""

    num_steps: int | None = None
    guidance: float | None = None
    shift: float | None = None

    def __post_init__(self) -> None:
        for name in ("num_steps", "guidance", "shift"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), *_RANGES[name])


# name: (lowest, highest, whole numbers only)
_RANGES: dict[str, tuple[float, float, bool]] = {
    "num_steps": (1, MAX_STEPS, True),
    "shift": (0.01, 100, False),
    "guidance": (0, 100, False),
    "action_chunk_size": (4, 1024, True),
    "conditioning_fps": (1, 1000, True),
    "image_height": (16, 4096, True),
    "image_width": (16, 4096, True),
    "history_length": (0, 1024, True),
}


def check_number(name: str, value: Any, low: float, high: float, whole: bool = False) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not low <= value <= high or (whole and value != math.floor(value)):
        raise InvalidInput(name, f"got {value!r:.40}, need a {'whole ' * whole}number from {low} to {high}")


def resolve_settings(family: str, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> PolicySettings:
    """`overrides` beat the checkpoint's `stored` settings, which beat the family's defaults."""
    values = {each.name: each.default for each in fields(PolicySettings)}
    if unknown := sorted(set(overrides) - set(values)):
        raise SettingsError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(values)}")
    values |= _FAMILY_DEFAULTS[family]
    values |= {name: value for name, value in stored.items() if name in values}
    try:
        return _checked(values | dict(overrides))
    except InvalidInput as error:
        origin = " (from checkpoint.json)" if error.field in stored and error.field not in overrides else ""
        raise SettingsError(f"{error.field}{origin}: {error.problem}") from None


def _checked(values: dict[str, Any]) -> PolicySettings:
    for name, (low, high, whole) in _RANGES.items():
        check_number(name, values[name], low, high, whole)
        values[name] = int(values[name]) if whole and name != "conditioning_fps" else float(values[name])
    choices = {"prompt_format": ("json", "plain"), "domain_name": DOMAIN_IDS, "action_space": _ACTION_SPACES}
    for name, allowed in choices.items():
        if not isinstance(values[name], str) or values[name] not in allowed:
            raise InvalidInput(name, f"got {values[name]!r}, need one of {', '.join(allowed)}")
    if not isinstance(values["use_state"], bool):
        raise InvalidInput("use_state", f"got {values['use_state']!r}, need true or false")
    if values["action_chunk_size"] % 4:
        raise InvalidInput("action_chunk_size", f"got {values['action_chunk_size']}, need a multiple of 4")
    if values["history_length"] < values["use_state"]:
        raise InvalidInput("history_length", "got 0, need at least 1 while use_state is on")
    values["action_space"] = _ACTION_SPACES[values["action_space"]]
    values["resolution"] = str(values["resolution"])
    values["guidance_interval"] = _interval(values["guidance_interval"])
    return PolicySettings(**values)


def _interval(value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise InvalidInput("guidance_interval", f"got {value!r}, need two timesteps, such as 960 1001")
    for edge in value:
        check_number("guidance_interval", edge, -1e6, 1e6)
    if value[0] >= value[1]:
        raise InvalidInput("guidance_interval", f"got {value!r}, need the lower timestep first")
    return float(value[0]), float(value[1])
