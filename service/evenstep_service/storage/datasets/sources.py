"""Where a row's values lie in a dataset, and how NVIDIA's loaders turn what is stored into what they train on."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from evenstep_policy.robots.base import Array


class Conversion(NamedTuple):
    stored: int  # values in a frame
    width: int  # of the result
    rows: Callable[[Array], Array]


class Source(NamedTuple):
    """The feature behind some adjacent values of a row."""

    key: str
    part: range | None = None  # of the feature's values; None is all
    conversion: Conversion | None = None
    ahead: int = 0  # frames

    def __str__(self) -> str:
        """As --dataset-features names it."""
        return self.key if self.part is None else f"{self.key}[{self.part.start}:{self.part.stop}]"

    def rows(self, values: Mapping[str, Array]) -> Array:
        rows = values[self.key] if self.part is None else values[self.key][:, self.part]
        rows = rows[np.minimum(np.arange(len(rows)) + self.ahead, len(rows) - 1)]
        return self.conversion.rows(rows) if self.conversion else rows


def _two_columns(rotations: Rotation) -> Array:
    matrices = rotations.as_matrix()
    return np.hstack([matrices[:, :, 0], matrices[:, :, 1]])


def _hand_action(rows: Array) -> Array:
    """Converts rows that end in a rotation vector and the gripper."""
    return np.hstack([rows[:, :-4], _two_columns(Rotation.from_rotvec(rows[:, -4:-1])), rows[:, -1:]])


def _robocasa_state(rows: Array) -> Array:
    """Gives zeros for the base and the mode, the hand's pose on the base, and the gap between the fingers."""
    hand = [rows[:, 7:10], _two_columns(Rotation.from_quat(rows[:, 10:14])), rows[:, 14:15] - rows[:, 15:16]]
    return np.hstack([np.zeros((len(rows), 5)), *hand])


POSE = "observation.state.cartesian_position"  # DROID's: x, y and z, then roll, pitch and yaw about fixed axes
POSE_COLUMNS = {
    "eef_pos": Conversion(6, 3, lambda rows: rows[:, :3]),
    "eef_quat": Conversion(6, 4, lambda rows: Rotation.from_euler("xyz", rows[:, 3:]).as_quat()),
}
# By built-in robot, for the datasets that its recipe trains on.
CONVERSIONS = {
    ("libero", "action"): Conversion(7, 10, _hand_action),
    ("robocasa", "action"): Conversion(12, 15, _hand_action),
    ("robocasa", "state"): Conversion(16, 15, _robocasa_state),
}
CAMERAS = {
    ("libero", "agentview"): "image",
    ("libero", "wrist"): "wrist_image",
    ("robocasa", "left"): "robot0_agentview_left",
    ("robocasa", "wrist"): "robot0_eye_in_hand",
}
