"""Poses as 4x4 matrices, and as the model's rows."""

import numpy as np

from evenstep_policy.robots.base import Array


def pose_matrices(rotations: Array, positions: Array) -> Array:
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = rotations, positions
    return poses


def pose_rows(poses: Array) -> Array:
    """[N, 4, 4] -> [N, 9]: the position, then the first two columns of the rotation."""
    return np.concatenate([poses[:, :3, 3], poses[:, :3, 0], poses[:, :3, 1]], 1)


def row_poses(rows: Array) -> Array:
    """The inverse of `pose_rows`. The model's columns are only roughly orthonormal, so take the nearest rotation."""
    first, second = rows[:, 3:6], rows[:, 6:9]
    left, _, right = np.linalg.svd(np.stack([first, second, np.cross(first, second)], -1))
    left[:, :, -1] *= np.sign(np.linalg.det(left @ right))[:, None]
    return pose_matrices(left @ right, rows[:, :3])
