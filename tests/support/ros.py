"""Stand-ins for ROS's messages, and a DROID server's description. tests/integrations has the real ones."""

import copy
from types import SimpleNamespace

import numpy as np
import yaml

from tests.support.cases import ROOT

CAMERAS = ("wrist_image_left", "exterior_image_1_left", "exterior_image_2_left")
ARM = [f"panda_joint{number}" for number in range(1, 8)]
FINGER = "panda_finger_joint1"
_NO_LIMITS = {"lowest": [], "highest": [], "max_velocity": [], "max_jump": []}
_ARM_LIMITS = _NO_LIMITS | {"max_velocity": [2.0] * 7}
_INFO = {
    "policy_id": "abc",
    "settings": {"action_space": "joint_pos", "rate_hz": 15.0},
    "robot": {
        "cameras": [{"name": name} for name in CAMERAS],
        "columns": [
            {"name": "joint_position", "start": 0, "width": 7, "unit": "radian", **_ARM_LIMITS},
            {"name": "gripper_position", "start": 7, "width": 1, "unit": "fraction", **_NO_LIMITS},
        ],
        "state_rows": 1,
    },
}


def droid_info():
    return copy.deepcopy(_INFO)


def shipped_parameters():
    """config/droid.yaml, under the flat names that ROS gives."""

    def flat(values, prefix=""):
        for key, value in values.items():
            yield from flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]

    return dict(flat(yaml.safe_load((ROOT / "clients/ros2/config/droid.yaml").read_text())["/**"]["ros__parameters"]))


def message(seconds, **fields):
    sec, nanosec = divmod(round(seconds * 1e9), 10**9)
    return SimpleNamespace(header=SimpleNamespace(stamp=SimpleNamespace(sec=sec, nanosec=nanosec)), **fields)


def image(seconds, pixels, encoding="rgb8", padding=0):
    rows = np.pad(pixels.reshape(len(pixels), -1), [(0, 0), (0, padding)], constant_values=255)
    height, width = pixels.shape[:2]
    return message(seconds, height=height, width=width, encoding=encoding, step=rows.shape[1], data=rows.tobytes())


def joint_state(seconds, positions):
    return message(seconds, name=list(positions), position=list(positions.values()))
