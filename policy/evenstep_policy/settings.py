"""What a policy of any family is asked to do, and the limits of a request. No torch is imported."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from evenstep_policy.errors import InvalidInput
from evenstep_policy.robots.base import Array, RobotSpec
from evenstep_policy.robots.description import describe_robot
from evenstep_policy.values import check_number

MAX_STEPS = 100
MAX_SAMPLES = 32
MAX_PROMPT_TOKENS = 4098
MAX_PROMPT_BYTES = 256 * 1024
MAX_SEED = 2**32 - 1
# name: (lowest, highest, whole numbers only)
SAMPLING_RANGES = {"num_steps": (1, MAX_STEPS, True), "shift": (0.01, 100, False), "guidance": (0, 100, False)}
_DRAW_RANGES = {"num_samples": (1, MAX_SAMPLES, True), "max_guidance_weight": (0, 100, False)}


class PolicySettings(ABC):
    """Everything besides the weights and the tokenizer that decides an answer. Every family has the fields below.

    A family derives a frozen dataclass from this, and each of its `setting` fields becomes a flag.
    """

    robot: RobotSpec
    num_steps: int
    guidance: float = 1.0  # 1 is none
    action_chunk_size: int
    conditioning_fps: float  # actions a second
    action_space: str
    use_state: bool
    history_length: int  # rows of state that the model sees, the present one included if `use_state`
    image_height: int
    image_width: int
    rate_is_guessed = False  # nothing stated `conditioning_fps`

    @abstractmethod
    def as_json(self) -> dict[str, Any]:
        """Returns them as fingerprints and recordings have them. `Checkpoint.resolve_settings` takes that back."""

    @property
    def chunk_seconds(self) -> float:
        return self.action_chunk_size / self.conditioning_fps

    @property
    def state_rows(self) -> int:
        """States that an observation must hold. A history ends at the present, even if the model is not shown that."""
        return self.history_length and self.history_length + (not self.use_state)

    def description(self, robot: RobotSpec) -> dict[str, Any]:
        """Describes `robot`, which is their own with the limits in effect, as `--robot` reads it."""
        return describe_robot(robot)


@dataclass(frozen=True)
class Sampling:
    """One request's departures from the settings. None keeps the setting."""

    num_steps: int | None = None
    guidance: float | None = None
    shift: float | None = None
    num_samples: int | None = None
    noise: Array | None = None  # `Policy.noise_shape`, or one such block for each sample
    # Guided real-time chunking, as `ChunkGuidance` in the protocol has it.
    previous_actions: Array | None = None  # [rows, width], as in `ActionChunk`
    inference_delay: int | None = None
    execution_horizon: int | None = None
    prefix_attention_schedule: str | None = None  # linear, exp, ones or zeros
    max_guidance_weight: float | None = None

    def __post_init__(self) -> None:
        for name, limits in (SAMPLING_RANGES | _DRAW_RANGES).items():
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), *limits)


AS_SET = Sampling()


def checked_prompt(prompt: str) -> str:
    try:
        size = len(prompt.encode())
    except UnicodeError:
        raise InvalidInput("prompt", "got text that is not valid Unicode, need UTF-8") from None
    if size > MAX_PROMPT_BYTES:
        raise InvalidInput("prompt", f"got {size} bytes, need at most {MAX_PROMPT_BYTES}")
    return prompt
