"""What a π0.5 policy is asked to do, from its folder, the robot's description and the flags. No torch is imported."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.robots.base import RobotSpec
from evenstep_policy.robots.choice import ROBOT_FLAGS, StoredRobot, choose_robot
from evenstep_policy.robots.description import describe_robot
from evenstep_policy.settings import SAMPLING_RANGES, PolicySettings
from evenstep_policy.values import check_number, setting

ASSUMED_RATE = 30.0  # LeRobot's default when it records
ASSUMED_RATE_WARNING = (  # runners look for the words "rate_hz is a guess"
    f"the checkpoint does not say at which rate it was trained, so rate_hz is a guess of {ASSUMED_RATE:g}; "
    "start the server with the dataset's fps as --conditioning-fps"
)
_DESCRIBED = ("action_chunk_size", "conditioning_fps", "num_steps")  # the settings that a description may state


@dataclass(frozen=True)
class Recipe:
    """What training fixed besides the weights and the robot. No flag overrides it."""

    chunk: int
    image_side: int
    max_tokens: int  # of text
    relative: tuple[bool, ...] = ()  # for each value of an action, whether the model gives it less the state's
    state_parts: tuple[tuple[str, int], ...] = ()  # names and widths, where clients do not send the state whole


@dataclass(frozen=True)
class Pi05Settings(PolicySettings):
    robot: RobotSpec
    recipe: Recipe
    action_chunk_size: int = setting(50, "Actions in one reply: the first of the model's chunk.")
    num_steps: int = setting(10, "Denoising steps.")
    conditioning_fps: float = setting(ASSUMED_RATE, "Actions a second.")
    old_preprocessing: bool = setting(False, "For pi05: it was trained with a LeRobot before 0.5.")
    openpi_config: str | None = setting(None, "For openpi's folders: the config's name, such as pi05_droid.")
    tokenizer: Path | None = setting(None, "For pi05: a tokenizer.json or its folder. Default: the checkpoint's.")
    rate_is_guessed: bool = False

    def __post_init__(self) -> None:
        robot, side = self.robot, self.recipe.image_side
        state = {"history_length": robot.state_rows, "use_state": robot.state_rows > 0}
        vars(self).update(state, image_height=side, image_width=side, action_space=robot.action_space)

    @property
    def warnings(self) -> tuple[str, ...]:
        """True of every answer."""
        return (ASSUMED_RATE_WARNING,) * self.rate_is_guessed

    def as_json(self) -> dict[str, Any]:
        """Leaves out what is unset, so that a new field changes no policy id. The tokenizer counts by its content."""
        chosen = {name: value for name in _FLAGS if name != "tokenizer" and (value := getattr(self, name))}
        recipe = {name: value for name, value in vars(self.recipe).items() if value}
        return chosen | {"recipe": recipe, "robot": describe_robot(self.robot, with_extremes=False)}

    def description(self, robot: RobotSpec) -> dict[str, Any]:
        """Leaves out a rate that was guessed, so that passing it as `--robot` does not make that a fact."""
        stated = [name for name in _DESCRIBED if name != "conditioning_fps" or not self.rate_is_guessed]
        return describe_robot(replace(robot, settings={name: getattr(self, name) for name in stated}))


SETTINGS = Pi05Settings
_FLAGS = [each.name for each in fields(Pi05Settings) if "help" in each.metadata]


def resolve_settings(stored: StoredRobot, recipe: Recipe, num_steps: int, overrides: Mapping[str, Any]) -> Pi05Settings:
    """`overrides` beat the robot's description, which beats the folder. A recording's `recipe` is passed over."""
    robot = choose_robot({"robot": stored}, overrides)
    assert robot is not None
    unknown = (overrides.keys() - {*_FLAGS, *ROBOT_FLAGS, "recipe"}) | (robot.settings.keys() - set(_DESCRIBED))
    if unknown:
        raise SettingsError(f"{min(unknown)}: it does not apply to pi05; leave it out")
    stated = {"action_chunk_size": recipe.chunk, "num_steps": num_steps, **robot.settings, **overrides}
    is_guess = "conditioning_fps" not in stated
    stated.setdefault("conditioning_fps", ASSUMED_RATE)
    values = {name: value for name, value in stated.items() if name in _FLAGS}
    ranges = {"action_chunk_size": (1, recipe.chunk, True), "conditioning_fps": (1, 1000, False), **SAMPLING_RANGES}
    try:
        values |= {name: check_number(name, values[name], *ranges[name]) for name in _DESCRIBED}
    except InvalidInput as error:
        raise SettingsError(str(error)) from None
    return Pi05Settings(replace(robot, settings={}), recipe, **values, rate_is_guessed=is_guess)
