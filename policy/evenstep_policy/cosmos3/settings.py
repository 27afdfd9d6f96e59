"""What a policy is asked to do, resolved once from the model's defaults, `checkpoint.json` and the user's flags."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.robots.base import DEFAULT_SETTINGS, RobotSpec
from evenstep_policy.robots.built_in import DROID, DROIDS, is_droid
from evenstep_policy.robots.choice import ROBOT_FLAGS, choose_robot, laid_over_droid
from evenstep_policy.robots.description import describe_robot
from evenstep_policy.robots.domains import domain_id
from evenstep_policy.settings import SAMPLING_RANGES, PolicySettings
from evenstep_policy.values import check_choice, check_number, setting

_ACTION_SPACES = {"joint_pos": "joint_pos", "jointpos": "joint_pos", "midtrain": "midtrain", "abs_ik": "midtrain"}
_TIER_SIDES = (256, 640, 960)  # the longest short side of an image on the tiers 256, 480 and 720
# Edge's are the flags of NVIDIA's documented launch command.
_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "edge": {"prompt_format": "json", "guidance_interval": (960, 1001)},
    "nano": {"prompt_format": "plain", "guidance_interval": None},
}


@dataclass(frozen=True)
class Cosmos3Settings(PolicySettings):
    num_steps: int = setting(4, "Denoising steps, 1 to 100. Usually 4, or 10 for pi05.")
    shift: float = setting(5.0, "Shift of the noise schedule, 0.01 to 100. Usually 5.")
    guidance: float = setting(3.0, "Classifier-free guidance scale, up to 100; 1 turns it off. Usually 3.")
    guidance_interval: tuple[float, float] | None = setting(
        None, "Guide only at timesteps strictly between LOW and HIGH; 'none' guides at every step. Edge's is 960 1001."
    )
    prompt_format: str = setting("plain", "How training wrote captions: json (Edge's) or plain (Nano's).")
    action_chunk_size: int = setting(32, "Actions in one reply: for Cosmos3 a multiple of 4, for pi05 its first few.")
    conditioning_fps: float = setting(15.0, "Actions a second, as in training: 15 for DROID. pi05 does not store it.")
    image_height: int = setting(540, "Height in pixels to which the image is resized. DROID's is 540.")
    image_width: int = setting(640, "Width in pixels to which the image is resized. DROID's is 640.")
    resolution: str = setting("480", "Canvas tier (256, 480, 704 or 720), or WIDTHxHEIGHT in multiples of 16.")
    domain_name: str = setting("droid_lerobot", "The domain whose action weights are used: a name or a number.")
    action_space: str = setting("joint_pos", "For DROID: joint_pos (joint angles) or midtrain (end-effector poses).")
    use_state: bool = setting(True, "Show the model the robot's current state.")
    history_length: int = setting(1, "Rows of state that the model sees, the current one included.")
    robot: RobotSpec = DROID

    def __post_init__(self) -> None:
        """Makes the description agree with the settings in effect. DROID's columns follow from the action space."""
        robot = self.robot if self.robot.action_space == self.action_space else DROIDS[self.action_space]
        caption = replace(robot.caption, format=self.prompt_format)
        robot = replace(robot, domain=self.domain_name, caption=caption, state_rows=self.history_length, settings={})
        object.__setattr__(self, "robot", robot)

    @property
    def domain_id(self) -> int:
        return domain_id(self.domain_name)

    def as_json(self) -> dict[str, Any]:
        """Gives what `resolve_settings` takes back. DROID's has no `robot`, as fingerprints were stored without it."""
        values = {name: getattr(self, name) for name in SETTING_NAMES if name != "robot"}
        return values if is_droid(self.robot) else values | {"robot": describe_robot(self.robot, with_extremes=False)}

    def description(self, robot: RobotSpec) -> dict[str, Any]:
        """Describes `robot`, which has the limits in effect, together with these settings, as `--robot` reads it."""
        cameras, size = robot.cameras, (self.image_height, self.image_width)
        if size != cameras.size:
            cameras = replace(cameras, picture_size=size)
        if cameras.resolution or min(size) > _TIER_SIDES[-1] or self.resolution != resolution_for(*size):
            cameras = replace(cameras, resolution=self.resolution)
        settings = {name: getattr(self, name) for name in DEFAULT_SETTINGS}
        return describe_robot(replace(robot, cameras=cameras, settings=settings))


SETTINGS = Cosmos3Settings
SETTING_NAMES = tuple(each.name for each in fields(Cosmos3Settings))


# name: (lowest, highest, whole numbers only)
_RANGES: dict[str, tuple[float, float, bool]] = {
    **SAMPLING_RANGES,
    "action_chunk_size": (4, 1024, True),
    "image_height": (16, 4096, True),
    "image_width": (16, 4096, True),
    "history_length": (0, 1024, True),
}


def resolution_for(height: int, width: int) -> str:
    """The tier on which training puts an image of this size."""
    for tier, side in zip(("256", "480", "720"), _TIER_SIDES, strict=True):
        if min(height, width) <= side:
            return tier
    raise InvalidInput("resolution", f"a {width}x{height} image is on no tier; need a side of at most {side} pixels")


def resolve_settings(model_name: str, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> Cosmos3Settings:
    """`overrides` beat the robot's description and the checkpoint's `stored` settings, which beat the model's."""
    values = {each.name: each.default for each in fields(Cosmos3Settings)}
    if unknown := sorted(set(overrides) - {*values, *ROBOT_FLAGS}):
        raise SettingsError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(values)}")
    robot = choose_robot(stored, overrides)
    try:
        values |= _MODEL_DEFAULTS[model_name] if robot is None else {"prompt_format": None}
        values |= {name: value for name, value in _stated(robot, stored, overrides).items() if name in values}
        settings = _checked(values | {"robot": robot or DROID})
        if robot is None and (laid := laid_over_droid(settings.description(settings.robot), stored, overrides)):
            values |= {name: value for name, value in laid.settings.items() if name not in overrides}
            settings = _checked(values | {"robot": replace(settings.robot, columns=laid.columns)})
        return settings
    except InvalidInput as error:
        origin = " (from checkpoint.json)" if error.field in stored and error.field not in overrides else ""
        raise SettingsError(f"{error.field}{origin}: {error.problem}") from None


def _stated(robot: RobotSpec | None, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    if robot is None:
        return {**stored, **overrides}
    trained = dict(robot.settings) | ({"prompt_format": robot.caption.format} if robot.caption.format else {})
    # `choose_robot` has added the checkpoint's to the robot's own. A guess would move the arm at another speed.
    if unsaid := [name for name in ("action_chunk_size", "conditioning_fps") if name not in {*trained, *overrides}]:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in unsaid)
        raise SettingsError(f"nothing says which {' and '.join(unsaid)} {robot.name} was trained with; pass {flags}")
    height, width = robot.cameras.size
    described = {
        "domain_name": robot.domain,
        "image_height": height,
        "image_width": width,
        "resolution": overrides.get("resolution") or robot.cameras.resolution or resolution_for(height, width),
        "use_state": robot.state_rows > 0,
        "history_length": robot.state_rows,
        "action_space": robot.action_space,
    }
    return {**stored, **trained, **described, **overrides}


def _checked(values: dict[str, Any]) -> Cosmos3Settings:
    robot: RobotSpec = values["robot"]
    if robot.cameras.resize == "letterbox" or robot.state_width:
        raise InvalidInput("robot", "Cosmos3 has neither letterbox nor state.width; need a description without them")
    for name, limits in _RANGES.items():
        values[name] = check_number(name, values[name], *limits)
    # NVIDIA's DROID server would cut off a fraction.
    rate = float(check_number("conditioning_fps", values["conditioning_fps"], 1, 1000, whole=is_droid(robot)))
    if type(values["domain_name"]) is int:
        values["domain_name"] = str(values["domain_name"])
    domain_id(values["domain_name"])
    if values["prompt_format"] is None:
        raise InvalidInput(
            "prompt_format", "nothing says how training wrote captions; pass --prompt-format json or plain"
        )
    spaces = _ACTION_SPACES if is_droid(robot) else {robot.action_space: robot.action_space}
    check_choice("prompt_format", values["prompt_format"], ("json", "plain"))
    check_choice("action_space", values["action_space"], spaces)
    if not isinstance(values["use_state"], bool):
        raise InvalidInput("use_state", f"got {values['use_state']!r}, need true or false")
    if values["action_chunk_size"] % 4:
        raise InvalidInput("action_chunk_size", f"got {values['action_chunk_size']}, need a multiple of 4")
    if values["history_length"] < values["use_state"]:
        raise InvalidInput("history_length", "got 0, need at least 1 while use_state is on")
    values["action_space"] = spaces[values["action_space"]]
    values["conditioning_fps"], values["resolution"] = rate, str(values["resolution"])
    values["guidance_interval"] = _interval(values["guidance_interval"])
    return Cosmos3Settings(**values)


def _interval(value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise InvalidInput("guidance_interval", f"got {value!r}, need two timesteps, such as 960 1001")
    low, high = (check_number("guidance_interval", edge, -1e6, 1e6) for edge in value)
    if low >= high:
        raise InvalidInput("guidance_interval", f"got {value!r}, need the lower timestep first")
    return low, high
