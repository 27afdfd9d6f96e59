"""What DROID needs beyond its description: the keys and hints of its own clients, and its action space of poses."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from evenstep_policy.errors import InvalidInput
from evenstep_policy.observation import Observation
from evenstep_policy.robots.adapter import COMMITTED, OUT_OF_REACH, TILED, RobotAdapter
from evenstep_policy.robots.base import WHOLE_STATE, Array, Column
from evenstep_policy.robots.built_in import BUILT_IN, DROID_DOMAINS
from evenstep_policy.settings import PolicySettings

_LARGEST_ACTION = 10  # radians or metres; more is a wrong unit
# name: (width, lowest, highest, what is needed). The bounds catch a wrong unit, not a bad pose.
_STATE = {
    "joint_position": (7, -2 * math.pi, 2 * math.pi, "7 joint angles in radians"),
    "gripper_position": (1, -0.5, 1.5, "one number from 0 (open) to 1 (closed)"),
    "eef_pos": (3, -10, 10, "x, y and z in metres"),
    "eef_quat": (4, -1.1, 1.1, "a unit quaternion: x, y, z, w"),
}


class DroidAdapter(RobotAdapter):
    """Its sizes, domain and history are settings, as they are flags of NVIDIA's server."""

    def __init__(self, settings: PolicySettings) -> None:
        super().__init__(settings)
        if (domain := self.spec.domain) not in DROID_DOMAINS:
            self.warnings = (
                f"the domain {domain} has no robot description, so cameras, state and actions follow DROID's "
                f"conventions and may be wrong for this robot; pass --robot {domain if domain in BUILT_IN else 'FILE'}",
            )

    def clean_rows(self, observation: Observation) -> Array:
        # The action limits start from the joints, even where the model is not shown them.
        if (joints := observation.state.get("joint_position")) is not None:
            _check_state("joint_position", joints)
        return super().clean_rows(observation)

    def state(self, observation: Observation, steps: int = 1) -> Array:
        given = observation.state
        if WHOLE_STATE in given:
            whole = super().state(observation, steps)
            for name, part in self.spec.slices.items():
                _check_state(name, whole[:, part], "observation.state")
            return whole
        return self._parts(given, self.spec.columns, steps)

    def _parts(self, given: Mapping[str, Array], columns: Sequence[Column], steps: int) -> Array:
        for name in (column.name for column in columns):
            if name not in given:
                raise InvalidInput(self._own_keys[name], f"missing; need {_STATE[name][-1]}")
            _check_state(name, given[name])
        return np.concatenate([self._recent(given, column.name, column.width, steps) for column in columns], 1)

    def _committed(self, observation: Observation, actions: Array, origin: Array | None) -> Array:
        space, own = observation.committed_action_space, self.settings.action_space
        if space not in (None, own):
            raise InvalidInput(COMMITTED, f"got {space} actions, and this policy's action space is {own}")
        if not (abs(actions) <= _LARGEST_ACTION).all():
            raise InvalidInput(COMMITTED, OUT_OF_REACH)
        return self._flip(actions)

    def _resting_row(self) -> Array:
        return np.array([0.0, -0.63, 0.0, -2.51, 0.0, 1.88, 0.0, 0.0])  # a Panda over a table

    def _missing_camera(self, missing: list[str], views: Mapping[str, Array]) -> InvalidInput:
        names = self.spec.cameras.names
        if views.keys() - set(names):
            return super()._missing_camera(missing, views)
        if len(missing) == len(names):
            return InvalidInput(TILED, f"missing; need it, or the three views {', '.join(map(self._key, names))}")
        if len(missing) == 1 and "exterior" in missing[0]:
            return InvalidInput(
                self._key(missing[0]),
                "missing; got a single exterior view, need two. Clients that send one (openpi's DROID example) also "
                "execute actions as joint velocities, and these are absolute positions: "
                "the arm would move at full speed",
            )
        return InvalidInput(self._key(missing[0]), f"missing; need the wrist view and two exterior views, or {TILED}")

    def _check_tiled(self, image: Array) -> None:
        """Any shape, as on NVIDIA's server."""


class DroidPoseAdapter(DroidAdapter):
    """The robot speaks in poses, and the model in motions from each pose to the next."""

    def __init__(self, settings: PolicySettings) -> None:
        super().__init__(settings)
        self.row_width = 10  # position, two columns of the rotation, gripper

    def clean_rows(self, observation: Observation) -> Array:
        if not (count := self.settings.history_length):
            return np.zeros((0, self.row_width))
        state = self._flip(self.state(observation, self.settings.state_rows))
        poses = _poses(state)
        history = np.concatenate([_pose_rows(np.linalg.inv(poses[:-1]) @ poses[1:]), state[1:, -1:]], 1)
        return np.concatenate([history, np.concatenate([_pose_rows(poses[-1:]), state[-1:, -1:]], 1)])[:count]

    def origin(self, observation: Observation) -> Array:
        """The 4x4 pose that the model's motions start from."""
        given = observation.state
        if WHOLE_STATE in given:
            return _poses(self.state(observation))[0]
        return _poses(self._parts(given, self.spec.columns[:2], 1))[0]

    def actions(self, rows: Array, origin: Array | None) -> Array:
        poses = [origin]
        for motion in _row_poses(rows[:, :-1].astype(np.float64)):
            poses.append(poses[-1] @ motion)
        reached = np.array(poses[1:])
        turns = Rotation.from_matrix(reached[:, :3, :3]).as_quat()
        return np.concatenate([reached[:, :3, 3], turns, 1 - rows[:, -1:]], 1).astype(np.float32)

    def _committed(self, observation: Observation, actions: Array, origin: Array | None) -> Array:
        assert origin is not None
        targets = super()._committed(observation, actions, origin)
        _check_state("eef_quat", targets[:, 3:7], COMMITTED)
        poses = np.concatenate([origin[None], _poses(targets)])
        return np.concatenate([_pose_rows(np.linalg.inv(poses[:-1]) @ poses[1:]), targets[:, -1:]], 1)

    def _resting_row(self) -> Array:
        return np.array([0.4, 0.0, 0.4, 1.0, 0.0, 0.0, 0.0, 0.0])


def _check_state(name: str, values: Array, key: str | None = None) -> None:
    key, (width, lowest, highest, need) = key or f"observation/{name}", _STATE[name]
    if values.shape[1:] != (width,):
        has_fingers = name == "joint_position" and values.shape[1:] in ((8,), (9,))
        hint = "; the gripper goes in gripper_position, as one number" if has_fingers else ""
        raise InvalidInput(key, f"got shape {values.shape[1:]} for each time step, need {need}{hint}")
    if not np.isfinite(values).all():
        raise InvalidInput(key, f"got NaN or infinity, need finite values: {need}")
    if (outside := values[(values < lowest) | (values > highest)]).size:
        hint = ", not degrees" if name == "joint_position" and abs(outside).max() <= 360 else ""
        raise InvalidInput(key, f"got {outside[0]:g}, need {need}{hint}")
    if name == "eef_quat" and (abs((lengths := np.linalg.norm(values, axis=1)) - 1) > 0.1).any():
        raise InvalidInput(key, f"got length {lengths[abs(lengths - 1).argmax()]:.3g}, need {need}")


def _poses(rows: Array) -> Array:
    """From rows that begin with a position and a quaternion."""
    return _pose_matrices(Rotation.from_quat(rows[:, 3:7]).as_matrix(), rows[:, :3])


def _pose_matrices(rotations: Array, positions: Array) -> Array:
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = rotations, positions
    return poses


def _pose_rows(poses: Array) -> Array:
    """[N, 4, 4] -> [N, 9]: the position, then the first two columns of the rotation."""
    return np.concatenate([poses[:, :3, 3], poses[:, :3, 0], poses[:, :3, 1]], 1)


def _row_poses(rows: Array) -> Array:
    """The inverse of `_pose_rows`. The model's columns are only roughly orthonormal, so take the nearest rotation."""
    first, second = rows[:, 3:6], rows[:, 6:9]
    left, _, right = np.linalg.svd(np.stack([first, second, np.cross(first, second)], -1))
    left[:, :, -1] *= np.sign(np.linalg.det(left @ right))[:, None]
    return _pose_matrices(left @ right, rows[:, :3])
