"""The robots of NVIDIA's published recipes, in the form of a user's own description."""

from typing import Any

DROID: dict[str, Any] = {
    "domain": "droid_lerobot",
    "cameras": {
        "rows": [["wrist_image_left"], ["exterior_image_1_left", "exterior_image_2_left"]],
        "resize": "droid",
        "picture_size": [540, 640],
        "resolution": "480",
    },
    "caption": {
        "view": "The top row is from the wrist-mounted camera. The bottom row contains two horizontally concatenated "
        "third-person perspective views of the scene from opposite sides, with the robot visible."
    },
    "columns": [
        {"name": "joint_position", "width": 7, "unit": "radian"},
        {"name": "gripper_position", "width": 1, "unit": "fraction", "flip": True},  # 1 is closed
    ],
    "state": {"rows": 1},
    "actions": {"normalization": "none", "absolute": True},
}
DROID_DOMAINS = (DROID["domain"], "8")  # not robomind-franka, which has that number and other rows
# What a reply holds in DROID's other action space. The model's own rows are motions between these poses.
DROID_POSE_COLUMNS = [
    {"name": "eef_pos", "width": 3, "unit": "metre"},
    {"name": "eef_quat", "width": 4},
    DROID["columns"][-1],
]

_SIMULATION = {"conditioning_fps": 20, "num_steps": 30, "guidance": 1.0, "guidance_interval": None, "shift": 5.0}
_HAND = [{"name": "motion", "width": 3}, {"name": "rotation", "width": 6}, {"name": "gripper", "width": 1}]

BUILT_IN: dict[str, dict[str, Any]] = {
    "droid": DROID,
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
