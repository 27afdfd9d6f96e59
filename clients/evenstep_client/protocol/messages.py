"""Requests and replies as plain dataclasses, their limits, and the error for one that cannot be read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from evenstep_client.protocol import droid
from evenstep_client.protocol.labels import Labels

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
MAX_BATCH_SIZE = 64
MAX_STATE_ROWS = 4096
MAX_STATE_WIDTH = 256
MAX_NAMED_IMAGES = 16
MAX_NAMED_VALUES = 2 * MAX_STATE_WIDTH  # in one time step: room for a state both whole and by column
MAX_NAME_LENGTH = 64
MAX_NOISE_VALUES = 2**20


IMAGE = "observation/image"
COMMITTED = "committed_actions"
PREVIOUS = "previous_actions"
SCHEDULE = "prefix_attention_schedule"
GUIDE_NUMBERS = ("inference_delay", "execution_horizon", "max_guidance_weight")
PINNED = "pinned_policy_id"
POLICY = "policy"
DEFAULT_NAME = "default"  # of the policy of `--checkpoint`, and of a server too old to know names
# LeRobot's keys. A camera's or a column's name follows after a dot.
IMAGES = "observation.images"
STATE = "observation.state"
WHOLE_STATE = "state"  # the name of all columns side by side

ALL_BLANK = "every camera is blank"  # how a warning begins on which runners hold
RATE_GUESSED = "rate_hz is a guess"  # in a warning on which runners refuse, unless they were told the rate

TARGET_SPACES = (*droid.SPACES, "absolute")  # only these rows may be held, blended or clamped

ImageData = NDArray[Any] | bytes  # uint8 RGB [H, W, 3], possibly read-only; or a JPEG, PNG, WebP or BMP file
REASON_METADATA_KEY = "evenstep-reason"
POLICY_HEALTH = "policies/"  # with a name after it, that policy's service in gRPC health


@dataclass(frozen=True)
class Request:
    """What a client sent. `images` and `state` are by its keys: only the served robot can say what those mean.

    State arrays have time on axis 0, oldest first. Their lengths may differ: all end at the present.
    """

    prompt: str
    image: ImageData | None = None  # under the key observation/image
    images: Mapping[str, ImageData] = field(default_factory=dict)
    state: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # [T, width]
    seed: int | None = None
    time_budget_s: float | None = None
    num_steps: int | None = None
    guidance: float | None = None
    shift: float | None = None
    committed_actions: NDArray[Any] | None = None  # [rows, width], as in `Reply.actions`
    committed_action_space: str | None = None  # also of `previous_actions`
    on_limit: str | None = None  # a key of ON_LIMIT
    return_video: bool = False
    pinned_policy_id: str | None = None
    stacked_frames: int = 0  # if images and states came in stacks of one length; only the last images are here
    labels: Labels = Labels()
    num_samples: int | None = None
    noise: NDArray[Any] | None = None  # [chunk, model width], or one such block for each sample
    previous_actions: NDArray[Any] | None = None  # [rows, width], as in `Reply.actions`
    inference_delay: int | None = None
    execution_horizon: int | None = None
    prefix_attention_schedule: str | None = None  # a key of SCHEDULES
    max_guidance_weight: float | None = None
    policy: str | None = None  # a name; None asks for the default

    def all_images(self) -> dict[str, ImageData]:
        """Gives `image` and `images` together, by key."""
        return dict(self.images) if self.image is None else {IMAGE: self.image, **self.images}

    def for_one_chunk(self) -> "Request":
        """Gives itself, for a protocol whose answer has no place for further samples."""
        if (self.num_samples or 1) > 1:
            raise InputError("num_samples", "this protocol answers with one chunk; need gRPC or OpenPI's own path")
        return self

    def without_images(self) -> "Request":
        return replace(self, image=None, images={})


@dataclass(frozen=True)
class Violation:
    kind: str  # a key of LIMIT_KINDS
    action_index: int
    joint_index: int  # in the whole row, from 0; text for people counts from 1
    excess_rad: float  # in `unit` where there is a `column`
    column: str = ""  # empty for DROID's joints
    unit: str = ""

    @property
    def place(self) -> str:
        return f"value {self.joint_index + 1} ({self.column})" if self.column else f"joint {self.joint_index + 1}"

    def amount(self, digits: int = 3) -> str:
        return f"{self.excess_rad:.{digits}g} {self.unit if self.column else 'rad'}".rstrip()

    def __str__(self) -> str:
        return f"{self.kind} limit exceeded by {self.amount()} at action {self.action_index}, {self.place}"


class Sample(NamedTuple):
    """One chunk, and what the robot's limits made of it."""

    actions: NDArray[Any]
    violations: tuple[Violation, ...] = ()
    clamped: bool = False


@dataclass(frozen=True)
class Reply:
    actions: NDArray[Any]  # float32 [chunk, width], in the robot's columns and units
    action_space: str  # DROID's joint_pos or midtrain; another robot's absolute, relative or unknown
    rate_hz: float
    seed: int
    timings_s: dict[str, float] = field(default_factory=dict)  # keyed by the field names of StageTimings
    prompt_tokens: int = 0
    forward_passes: int = 0
    policy_fingerprint: str = ""
    request_id: str = ""
    violations: tuple[Violation, ...] = ()
    clamped: bool = False
    video: NDArray[Any] | None = None  # uint8 [chunk + 1, height, width, 3]
    warnings: tuple[str, ...] = ()
    policy_id: str = ""
    columns: tuple[Mapping[str, Any], ...] = ()  # keyed by the field names of Column
    samples: tuple[Sample, ...] = ()  # with `num_samples`; the first is `actions`
    spread: NDArray[Any] | None = None  # float32 [chunk, width], with `samples`
    policy: str = ""  # its name


class InputError(ValueError):
    """A request that cannot be read. `field` is an OpenPI key, such as `observation/image`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


def image_key(camera: str) -> str:
    return f"{IMAGES}.{camera}"


def state_key(column: str) -> str:
    return STATE if column == WHOLE_STATE else f"{STATE}.{column}"


def name_of(key: str) -> str:
    """Gives the camera's or the column's name that a key spells, as OpenPI or LeRobot writes it."""
    if key.startswith("observation/"):
        return key.partition("/")[2]
    return WHOLE_STATE if key == STATE else key.split(".", 2)[2]


def check_names(key: str, names: Sequence[str], most: int) -> None:
    """Checks cameras' or columns' names. They go into messages and logs, so this comes before any other check."""
    if len(names) > most:
        raise InputError(key, f"got {len(names)} names, need at most {most}")
    seen = set()
    for name in names:
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise InputError(key, f"got the name {name[:40]!r}, need 1 to {MAX_NAME_LENGTH} printable characters")
        if name in seen:
            raise InputError(key, f"got the name {name!r} twice, need each once")
        seen.add(name)


def read_pin(value: Any) -> str | None:
    """Checks a pinned policy id. An empty one would pin nothing, so it is refused."""
    if value is None or (isinstance(value, str) and 0 < len(value) <= MAX_NAME_LENGTH and value.isprintable()):
        return value
    got = repr(value[:40]) if isinstance(value, str) else type(value).__name__
    raise InputError(PINNED, f"got {got}, need the policy_id that a server reports")


def read_policy_name(value: Any) -> str | None:
    """Checks a policy's name, which goes into paths, labels and logs as it is."""
    if isinstance(value, bytes):
        value = value[: MAX_NAME_LENGTH + 1].decode(errors="replace")
    if value is None or (isinstance(value, str) and re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", value)):
        return value
    got = ascii(value[:80]) if isinstance(value, str) else type(value).__name__
    need = f"a name of 1 to {MAX_NAME_LENGTH} ASCII letters, digits, _ . or -, with a letter or a digit first"
    raise InputError(POLICY, f"got {got}, need {need}")


def check_state_width(width: int) -> None:
    if width > MAX_NAMED_VALUES:
        raise InputError(STATE, f"got {width} values or more for one time step, need at most {MAX_NAMED_VALUES} in all")
