"""What a world model is asked, and what it answers. Importing this does not import torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import NDArray

from evenstep_policy.errors import InvalidInput
from evenstep_policy.settings import MAX_SEED, SAMPLING_RANGES
from evenstep_policy.values import check_choice, check_number

CONTROLS = ("edge", "blur", "depth", "seg", "wsm")  # in the order of their tokens
_MAX_COUNT = 100_000


class Clip(Protocol):
    """A video that is decoded only as it is read. Frames are uint8 RGB [height, width, 3]."""

    @property
    def size(self) -> tuple[int, int]:
        """(height, width)"""

    @property
    def fps(self) -> float | None: ...

    @property
    def frame_count(self) -> int:
        """As counted without decoding, so `frames` may end a little sooner or later."""

    @property
    def is_cut_off(self) -> bool:
        """Whether `frames` is known to raise in place of the last frame that was counted."""

    def frames(self, start: int = 0) -> Iterator[NDArray[Any]]:
        """From frame `start` on, which counts from the end if it is negative."""


@dataclass(frozen=True)
class Task:
    prompt: str
    seed: int
    negative_prompt: str = ""
    image: Clip | None = None  # of one frame
    video: Clip | None = None
    controls: Mapping[str, Clip | None] = field(default_factory=dict)  # None: compute it from `video`
    actions: NDArray[Any] | None = None  # [rows, width]
    sound: bool = False
    infers_actions: bool = False  # inverse dynamics
    predicts_actions: bool = False  # the policy mode
    options: Mapping[str, Any] = field(default_factory=dict)  # fields of `Settings`; the mode decides the others

    def __post_init__(self) -> None:
        check_number("seed", self.seed, 0, MAX_SEED, whole=True)
        for name, value in self.options.items():
            if name in _RANGES:
                check_number(name, value, *_RANGES[name])
            elif name.endswith("_interval") and not value[0] <= value[1]:
                raise InvalidInput(name, f"got {value}, need the lower timestep first")
        check_choice("negative_format", self.options.get("negative_format", "none"), ("none", "same", "inverse"))
        if self.options.get("system_text") and self.options.get("system_prompt") is False:
            raise InvalidInput("system_text", "cannot be combined with a system_prompt that is switched off")


@dataclass(frozen=True)
class Settings:
    """The defaults are those of text to video."""

    width: int = 1280
    height: int = 720
    frames: int = 189
    fps: float = 24.0
    num_steps: int = 35
    guidance: float = 6.0
    guidance_interval: tuple[float, float] | None = None  # inclusive, unlike the policy's
    shift: float = 10.0
    step_cache_threshold: float = 0.0  # 0 computes every step
    num_outputs: int = 1
    start_frame: int = 0  # of every input video
    resolution: str = "720"  # a tier
    aspect_ratio: str = ""  # as captions name it, such as "16,9"; empty unless it was asked for
    sound_duration: float | None = None  # seconds; None is the video's

    describe_format: bool = False
    describe_duration: bool | None = None  # None follows `describe_format`
    describe_resolution: bool | None = None
    negative_format: str = "inverse"
    system_prompt: bool = False
    system_text: str = ""  # empty is the mode's own

    clean_latent_frames: tuple[int, ...] = (0, 1)
    from_end: bool = False

    control_guidance: float = 1.5
    control_guidance_interval: tuple[float, float] | None = None  # inclusive
    # One for each control, in the order of their tokens, adding up to 1. A task's option maps kinds to any weights.
    control_weights: tuple[float, ...] = ()
    edge_threshold: str = "medium"
    blur_strength: str = "medium"
    chunk_frames: int = 93
    overlap_frames: int = 1
    source_frames: int = 0
    describe_controls: bool = True
    share_positions: bool = True
    show_controls: bool = False
    show_source: bool = False

    domain_name: str = ""
    action_width: int = 0
    action_chunk_size: int = 16
    action_offset: int = 1
    action_fps: float | None = None  # None is `fps`
    robot_units: bool = False
    view: str = "ego_view"

    chunks: int = 1  # in each output, and `frames` long. It is no option: the mode works it out


# name: (lowest, highest, whole numbers only)
_RANGES: dict[str, tuple[float, float, bool]] = {
    **dict.fromkeys(("width", "height"), (16, _MAX_COUNT, True)),
    **dict.fromkeys(("frames", "action_width", "action_chunk_size"), (1, _MAX_COUNT, True)),
    **SAMPLING_RANGES,
    "control_guidance": SAMPLING_RANGES["guidance"],
    "chunk_frames": (2, _MAX_COUNT, True),
    **dict.fromkeys(("overlap_frames", "source_frames"), (0, _MAX_COUNT, True)),
    **dict.fromkeys(("fps", "action_fps"), (1, 240, False)),
    "start_frame": (0, 100 * _MAX_COUNT, True),
    "step_cache_threshold": (0, 10, False),
    "num_outputs": (1, 16, True),
    "sound_duration": (0.01, 600, False),
    "action_offset": (0, 1, True),
}


@dataclass(frozen=True)
class Limits:
    max_pixels: int  # in one frame
    max_frames: int

    def check_size(self, width: int, height: int, field: str = "width and height") -> None:
        if width * height > self.max_pixels:
            raise InvalidInput(field, f"got {width}x{height}, need at most {self.max_pixels} pixels a frame")


@dataclass(frozen=True)
class Output:
    """The next segment of a result. Video and actions go on along their first axis, and the others their second."""

    video: NDArray[Any] | None = None  # uint8 [frames, height, width, 3]
    sound: NDArray[Any] | None = None  # float32 [channels, samples]
    actions: NDArray[Any] | None = None  # float32 [rows, width]
    latents: NDArray[Any] | None = None  # float32 [channels, latent frames, height / 16, width / 16]
    index: int = 0  # which of `num_outputs` it belongs to; each is finished before the next begins
