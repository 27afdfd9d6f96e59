"""What goes into a policy and what comes out, in the robot's own units."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class Observation:
    """Either `image` or a view from each camera, by the names in the robot's description."""

    prompt: str
    image: NDArray[Any] | None = None  # uint8 RGB [H, W, 3]: the robot's views, already tiled
    images: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # uint8 RGB [H, W, 3] by camera
    # Time is on axis 0, oldest first and the present last.
    state: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # [T, width] by column, or all of them as "state"
    committed_actions: NDArray[Any] | None = None  # [rows, width] as in `ActionChunk`, which will begin with them
    committed_action_space: str | None = None  # None is the policy's own


@dataclass(frozen=True)
class ActionChunk:
    """One row a tick."""

    actions: NDArray[Any]  # float32 [chunk, width], in the columns of the robot's description
    action_space: str  # as `RobotSpec.action_space`
    rate_hz: float
    seed: int
    warnings: tuple[str, ...] = ()
    other_samples: tuple[NDArray[Any], ...] = ()  # like `actions`, for the seeds that follow

    @property
    def samples(self) -> tuple[NDArray[Any], ...]:
        return self.actions, *self.other_samples
