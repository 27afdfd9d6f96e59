"""What goes into a policy and what comes out, in the robot's own units."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class Observation:
    """Either `image` or all three views. State arrays have time on axis 0, oldest first and the present last."""

    prompt: str
    image: NDArray[Any] | None = None  # uint8 RGB [H, W, 3]: the three views, already tiled
    wrist_image: NDArray[Any] | None = None  # uint8 RGB [H, W, 3]
    exterior_image_1: NDArray[Any] | None = None
    exterior_image_2: NDArray[Any] | None = None
    joint_position: NDArray[Any] | None = None  # [T, 7], radians
    gripper_position: NDArray[Any] | None = None  # [T], 0 open to 1 closed
    eef_pos: NDArray[Any] | None = None  # [T, 3], metres
    eef_quat: NDArray[Any] | None = None  # [T, 4], x y z w
    committed_actions: NDArray[Any] | None = None  # [rows, 8] as in `ActionChunk`, which will begin with them
    committed_action_space: str = "joint_pos"


@dataclass(frozen=True)
class ActionChunk:
    """Absolute targets, one row a tick."""

    # float32 [chunk, 8]. joint_pos: 7 angles in radians. midtrain: position in metres, then a quaternion (x y z w).
    # The last column is the gripper, 0 open to 1 closed.
    actions: NDArray[Any]
    action_space: str
    rate_hz: float
    seed: int
