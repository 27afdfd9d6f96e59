"""The robots of NVIDIA's published recipes. No torch is imported, and DROID needs no pydantic."""

from dataclasses import replace
from typing import Any

from evenstep_policy.robots.base import Cameras, Caption, Column, RobotSpec
from evenstep_policy.robots.description import describe_robot

_VIEWS = ("wrist_image_left", "exterior_image_1_left", "exterior_image_2_left")
_JOINTS, _GRIPPER = Column("joint_position", 7, "radian"), Column("gripper_position", 1, "fraction", flip=True)
_POSE = (Column("eef_pos", 3, "metre"), Column("eef_quat", 4))
DROID = RobotSpec(
    name="droid",
    domain="droid_lerobot",
    cameras=Cameras((_VIEWS[:1], _VIEWS[1:]), None, "droid", picture_size=(540, 640), resolution="480"),
    caption=Caption(
        view="The top row is from the wrist-mounted camera. The bottom row contains two horizontally concatenated "
        "third-person perspective views of the scene from opposite sides, with the robot visible."
    ),
    columns=(_JOINTS, _GRIPPER),  # 1 is closed
    state_rows=1,
    absolute=True,
    openpi_keys={f"observation/{name}": name for name in (*_VIEWS, *(c.name for c in (_JOINTS, _GRIPPER, *_POSE)))},
    named_space="joint_pos",
    usual_arm="panda",
)
# By action space. In midtrain a reply holds poses, and the model's own rows are the motions between them.
DROIDS = {"joint_pos": DROID, "midtrain": replace(DROID, columns=(*_POSE, _GRIPPER), named_space="midtrain")}
DROID_DOMAINS = (DROID.domain, "8")  # not robomind-franka, which has that number and other rows

_SIMULATION = {"conditioning_fps": 20, "num_steps": 30, "guidance": 1.0, "guidance_interval": None, "shift": 5.0}
_HAND = [{"name": "motion", "width": 3}, {"name": "rotation", "width": 6}, {"name": "gripper", "width": 1}]

# In the form of a user's own description.
BUILT_IN: dict[str, dict[str, Any]] = {
    "droid": {key: value for key, value in describe_robot(DROID).items() if key != "name"},
    "libero": {
        "domain": "libero",
        "cameras": {"rows": [["agentview", "wrist"]], "view_size": [256, 256], "resize": "pillow"},
        "caption": {
            "format": "json",
            "idle_frame": True,
            "view": "The left half shows the third-person view; the right half shows the wrist-mounted camera.",
        },
        "columns": _HAND,
        "actions": {"normalization": "quantile_rot", "absolute": False},
        "settings": _SIMULATION | {"action_chunk_size": 16},
    },
    "robocasa": {
        "domain": "robocasa",
        "cameras": {"rows": [["left", "wrist"]], "view_size": [256, 256], "resize": "pillow"},
        "caption": {
            "format": "json",
            "idle_frame": True,
            "view": "The left half is a third-person view of the scene. "
            "The right half is from the wrist-mounted camera.",
        },
        "columns": [{"name": "base", "width": 4}, {"name": "mode", "width": 1}, *_HAND],
        "state": {"rows": 1, "normalization": "none"},
        "actions": {"normalization": "none", "absolute": False},
        "settings": _SIMULATION | {"action_chunk_size": 32},
    },
}


def is_droid(robot: RobotSpec) -> bool:
    """Whether it is the built-in DROID, which a policy's settings describe, rather than a robot from a description."""
    return robot.action_space in DROIDS
