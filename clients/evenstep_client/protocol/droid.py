"""What the wire has for DROID alone: OpenPI's keys, their fields in the proto, and its two action spaces."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from evenstep_client.v1 import policy_pb2 as pb

WRIST = "observation/wrist_image_left"
EXTERIOR_0, EXTERIOR_1, EXTERIOR_2 = (f"observation/exterior_image_{number}_left" for number in range(3))
JOINTS = "observation/joint_position"
GRIPPER = "observation/gripper_position"
EEF_POS = "observation/eef_pos"
EEF_QUAT = "observation/eef_quat"
VIEW_FIELDS = {WRIST: "wrist", EXTERIOR_1: "exterior_1", EXTERIOR_2: "exterior_2"}  # of CameraViews
STATE_FIELDS = {  # of RobotState
    JOINTS: "joint_positions_rad",
    GRIPPER: "gripper_closed_fraction",
    EEF_POS: "end_effector_pose.position",
    EEF_QUAT: "end_effector_pose.orientation",
}
WIDTH = 8  # of a row of actions


class RowLayout(NamedTuple):
    """What an action space says about a row, even where a server states no columns. Most say nothing."""

    measured: tuple[tuple[str, int, int], ...] = ()  # the key, start and width of each part that a robot reports
    quaternion: slice | None = None  # the column that is a rotation, as x, y, z, w
    faded: slice = slice(None)  # the rest is a gripper, and half closed is what neither of two plans wanted


SPACES = {
    "joint_pos": RowLayout(((JOINTS, 0, 7),), None, slice(-1)),
    "midtrain": RowLayout(((EEF_POS, 0, 3), (EEF_QUAT, 3, 4)), slice(3, 7), slice(-1)),
}


def row_layout(space: str) -> RowLayout:
    return SPACES.get(space, RowLayout())


def is_joint(space: str, index: int) -> bool:
    """Whether a row's value travels in `joint_positions_rad`. A breach of its limits names no column."""
    return space == "joint_pos" and index < WIDTH - 1


def usual_key(key: str, sent: Collection[str]) -> str:
    """Renumbers the key of an exterior view, for a client that counts them from 0."""
    return {EXTERIOR_0: EXTERIOR_1, EXTERIOR_1: EXTERIOR_2}.get(key, key) if EXTERIOR_0 in sent else key


def write_part(message: pb.RobotState | pb.Action, key: str, values: Sequence[float]) -> None:
    if key == JOINTS:
        message.joint_positions_rad.extend(values)
    elif key == GRIPPER:
        (message.gripper_closed_fraction,) = values
    elif key == EEF_POS:
        position = message.end_effector_pose.position
        position.x_m, position.y_m, position.z_m = values
    else:
        turn = message.end_effector_pose.orientation
        turn.x, turn.y, turn.z, turn.w = values


def read_state(state: pb.RobotState) -> dict[str, Sequence[float]]:
    """Gives each part by its key, with no values for one that is unset."""
    gripper = [state.gripper_closed_fraction] if state.HasField("gripper_closed_fraction") else []
    position, turn = _read_pose(state.end_effector_pose)
    return {JOINTS: state.joint_positions_rad, GRIPPER: gripper, EEF_POS: position, EEF_QUAT: turn}


def write_actions(actions: Any, rows: list[list[float]], space: str) -> None:
    for *target, gripper in rows:
        if space == "joint_pos":
            actions.add(joint_positions_rad=target, gripper_closed_fraction=gripper)
        else:
            write_part(action := actions.add(gripper_closed_fraction=gripper), EEF_POS, target[:3])
            write_part(action, EEF_QUAT, target[3:])


def read_action(action: pb.Action, space: str) -> list[float]:
    if space == "joint_pos":
        return [*action.joint_positions_rad[:], action.gripper_closed_fraction]  # a slice is quicker than iterating
    position, turn = _read_pose(action.end_effector_pose)
    return [*position, *turn, action.gripper_closed_fraction]


def _read_pose(pose: pb.Pose) -> tuple[list[float], list[float]]:
    at, turn = pose.position, pose.orientation
    return (
        [at.x_m, at.y_m, at.z_m] if pose.HasField("position") else [],
        [turn.x, turn.y, turn.z, turn.w] if pose.HasField("orientation") else [],
    )
