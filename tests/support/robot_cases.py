"""Other robots' conformance cases: the answers of NVIDIA's HTTP servers, and of LeRobot's own policy."""

import json

import numpy as np
from PIL import Image

from tests.support.cases import CONFORMANCE

ROBOTS = CONFORMANCE / "robots"
HTTP_CASES, LEROBOT_CASES = (
    {case["name"]: case for case in json.loads((ROBOTS / file).read_text())}
    for file in ("cases.json", "lerobot-cases.json")
)
_METHODS = {"IDENTITY": "none", "MEAN_STD": "meanstd", "MIN_MAX": "minmax", "QUANTILES": "quantile"}


def image(name):
    return np.array(Image.open(CONFORMANCE / "images" / name).convert("RGB"))


def lerobot_observation(case):
    """With LeRobot's keys."""
    return {key: image(value) if ".images." in key else value for key, value in case["observation"].items()}


def lerobot_description(case):
    """The case's config as a user would write it for `--robot`. Its weights are those of `case["checkpoint"]`."""
    config, statistics = case["config"], case["statistics"]
    cameras = [key.rpartition(".")[2] for key in config["input_features"] if ".images." in key]

    def units(kind, key):
        method = _METHODS[config["normalization_mapping"][kind]]
        return {"normalization": method, "statistics": None if method == "none" else statistics[key]}

    return {
        "domain": config["domain_id"],
        "cameras": {
            "rows": [cameras] if len(cameras) < 3 else [cameras[:1], cameras[1:]],
            "view_size": config["view_size"],
            "resize": "lerobot",
        },
        "caption": {"format": "json", "idle_frame": True, "view": config["view_description"]},
        "columns": [{"name": "state", "width": config["output_features"]["action"]["shape"][0]}],
        "state": {"rows": int(config["use_state"])} | units("STATE", "observation.state"),
        "actions": units("ACTION", "action"),
        "settings": {
            "action_chunk_size": config["chunk_size"],
            "conditioning_fps": config["fps"],
            "num_steps": config["num_inference_steps"],
            "guidance": config["guidance_scale"],
            "guidance_interval": config["guidance_interval"],
            "shift": config["sampling_shift"],
        },
    }


def two_arms():
    """A robot that nothing in the source knows."""
    arm = {"width": 6, "unit": "degree", "limits": [-170, 170], "max_velocity": 90}
    hand = {"width": 1, "unit": "percent", "limits": [0, 100]}
    statistics = {"min": ([-150] * 6 + [0]) * 2, "max": ([150] * 6 + [100]) * 2}
    return {
        "version": 1,
        "name": "two-arms",
        "domain": 12,
        "cameras": {"rows": [["head"], ["left_wrist", "right_wrist"]], "view_size": [64, 96], "resize": "lerobot"},
        "caption": {"format": "json", "idle_frame": True, "view": "The head camera is above both wrist cameras."},
        "columns": [
            part | {"name": f"{side}_{name}"}
            for side in ("left", "right")
            for name, part in (("arm", arm), ("gripper", hand))
        ],
        "state": {"rows": 1, "normalization": "minmax", "statistics": statistics},
        "actions": {"normalization": "minmax", "statistics": statistics, "absolute": True},
        "settings": {"action_chunk_size": 8, "conditioning_fps": 10, "num_steps": 2, "guidance": 1},
    }
