"""A robot as data: its cameras, its caption, and the columns of its state and its actions. No torch is imported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep_policy.robots.normalization import Normalization

Array = NDArray[Any]
Size = tuple[int, int]  # height and width in pixels
Values = tuple[float, ...]  # one for each element of a column

WHOLE_STATE = "state"  # names all columns side by side, as LeRobot's `observation.state` does
RATES = ("max_velocity", "max_acceleration", "max_jerk", "max_jump")  # a column's limits that only targets have
SAMPLING = ("num_steps", "guidance", "guidance_interval", "shift")
DEFAULT_SETTINGS = ("action_chunk_size", "conditioning_fps", *SAMPLING)  # that a robot may state; flags override them


@dataclass(frozen=True)
class Cameras:
    """The first row's views have `view_size`. A later row shares that row's width, and keeps the aspect ratio."""

    rows: tuple[tuple[str, ...], ...]  # top to bottom, each left to right
    view_size: Size | None  # None keeps the first view's own
    resize: str  # the filter that training used: droid, pillow, lerobot, or letterbox for views that stay apart
    picture_size: Size | None = None  # to which the tiled image is resized
    resolution: str | None = None  # None goes by the image's shorter side
    turn: Mapping[str, str] = field(default_factory=dict)  # by camera: rotate180, or flip for upside down
    # The rest is for a model that sees each view apart.
    optional: tuple[str, ...] | None = None  # those of `rows` that an observation may lack
    spare: tuple[str, ...] | None = None  # further slots, which training left empty
    aliases: Mapping[str, str] | None = None  # another name that a robot may send: the camera's own

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for row in self.rows for name in row)

    @property
    def slots(self) -> tuple[str, ...]:
        """Every camera that the model is shown if it is sent."""
        return (*self.names, *(self.spare or ()))

    def tile_sizes(self, view: Size) -> list[list[Size]]:
        across = len(self.rows[0])
        height, width = view[0] * across, view[1] * across
        return [
            [(height // len(row), width // len(row) + width % len(row) * (name == row[-1])) for name in row]
            for row in self.rows
        ]

    @property
    def size(self) -> Size:
        """Of the image that goes onto the canvas."""
        if self.picture_size is not None:
            return self.picture_size
        assert self.view_size is not None
        return sum(row[0][0] for row in self.tile_sizes(self.view_size)), self.view_size[1] * len(self.rows[0])


@dataclass(frozen=True)
class Caption:
    format: str | None = None  # json or plain; None leaves it to the checkpoint and the flags
    view: str = ""  # says where each camera is in the image
    idle_frame: bool = False
    style: str = "training"  # or http: NVIDIA's HTTP servers word captions otherwise than training did


@dataclass(frozen=True)
class Column:
    """Adjacent values of a row that mean one thing. Limits are in `unit`, and its rates are per second."""

    name: str
    width: int
    unit: str = ""
    flip: bool = False  # the model sees 1 - value
    limits: tuple[Values, Values] | None = None  # lowest, highest
    max_velocity: Values | None = None
    max_acceleration: Values | None = None
    max_jerk: Values | None = None
    max_jump: Values | None = None  # from the measured state to the first action; None allows one tick's travel

    @property
    def labels(self) -> list[str]:
        """One for each value. Text for people counts them from 1."""
        return [self.name] if self.width == 1 else [f"{self.name} {index + 1}" for index in range(self.width)]

    @property
    def in_unit(self) -> str:
        """Words to follow a number."""
        words = {"": "", "fraction": ", from 0 to 1", "percent": ", in percent"}
        return words.get(self.unit, f", in {self.unit}s")

    @property
    def is_quaternion(self) -> bool:
        """A rotation, which its negative is too. A description says so with the name, as the clients read it."""
        return "quat" in self.name.lower() and self.width == 4


@dataclass(frozen=True)
class RobotSpec:
    """The state has the same columns as an action, unless it has a `state_width`."""

    name: str
    domain: str  # a name, or a number in digits
    cameras: Cameras
    caption: Caption
    columns: tuple[Column, ...]
    state_rows: int = 0  # time steps of state that the model sees, the present last
    state_normalization: Normalization = Normalization()
    action_normalization: Normalization = Normalization()
    absolute: bool | None = None  # whether an action is a target rather than a motion; None where nothing says
    settings: Mapping[str, Any] = field(default_factory=dict)  # defaults for sampling, chunk and rate
    state_width: int | None = None  # of a state that is only sent whole
    # No file says the rest. It is for a built-in robot whose clients were written for another server.
    openpi_keys: Mapping[str, str] = field(default_factory=dict)  # each key that they send: its camera or column
    named_space: str | None = None  # their name for its action space
    usual_arm: str | None = None  # whose limits hold wherever no others are given

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def slices(self) -> dict[str, slice]:
        return {column.name: part for column, part in column_parts(self.columns)}

    @property
    def labels(self) -> list[str]:
        return [label for column in self.columns for label in column.labels]

    @property
    def state_labels(self) -> list[str]:
        return Column(WHOLE_STATE, self.state_width).labels if self.state_width else self.labels

    @property
    def layout(self) -> str:
        """A row, in words."""
        parts = (f"{each.name} ({each.width}{each.in_unit})" for each in self.columns)
        return f"{self.width} values: {', '.join(parts)}"

    @property
    def action_space(self) -> str:
        """Only absolute actions may be held, blended or clamped: repeating a motion keeps the arm moving."""
        return self.named_space or {True: "absolute", False: "relative", None: "unknown"}[self.absolute]


def column_parts(columns: Sequence[Column]) -> list[tuple[Column, slice]]:
    """Each column with its place in a row."""
    ends = np.cumsum([column.width for column in columns]).tolist()
    return [(column, slice(end - column.width, end)) for column, end in zip(columns, ends, strict=True)]


def with_nearest_signs(columns: Sequence[Column], rows: Array, reference: Array) -> Array:
    """Copies `rows` as float64, with each quaternion turned to its reference's side: q and -q are one rotation."""
    rows = np.broadcast_to(rows, reference.shape).astype(np.float64)
    for column, part in column_parts(columns):
        if column.is_quaternion:
            rows[(rows[:, part] * reference[:, part]).sum(1) < 0, part] *= -1
    return rows
