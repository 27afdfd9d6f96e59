"""The robot and the settings that a LeRobot folder describes.

As in LeRobot, cameras, caption and sampling come from `config.json`, and normalisation from the saved processors.
"""

from pathlib import Path
from typing import Any

from evenstep_policy.checkpoint import files
from evenstep_policy.checkpoint.processors import (
    ACTION,
    NORMALIZERS,
    STATE,
    named_columns,
    read_action_width,
    read_cameras,
    read_renames,
    read_steps,
    read_units,
)
from evenstep_policy.errors import CheckpointError
from evenstep_policy.json_files import object_at, require_values
from evenstep_policy.robots.choice import StoredRobot

_STEPS = [f"cosmos3_{name}_processor" for name in ("idle_frame", "video_canvas", "prompt", "tokenizer")]
_SETTINGS = {
    "chunk_size": "action_chunk_size",
    "domain_id": "domain_name",
    "fps": "conditioning_fps",
    "guidance_scale": "guidance",
    "num_inference_steps": "num_steps",
    "sampling_shift": "shift",
    "use_state": "use_state",
}


def stated_by_lerobot(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    """As `Checkpoint.stored_settings`. `config` is the content of `path`."""
    for key in (*_SETTINGS, "view_size", "view_description"):
        if config.get(key) is None:
            raise CheckpointError(f"{path}: {key} is missing; need a policy that LeRobot has trained on a data set")
    before, after = path.with_name(files.PREPROCESSOR), path.with_name(files.POSTPROCESSOR)
    steps = read_steps(before, _STEPS)
    renames = read_renames(before, steps, bool(config["use_state"]))
    require_values(
        before, object_at(before, steps[NORMALIZERS[before.name]], "config.norm_map"), {"VISUAL": "IDENTITY"}
    )
    cameras, width = read_cameras(path, config, renames), read_action_width(path, config)
    state = read_units(before, steps, STATE, "STATE") if config["use_state"] else {}
    actions = read_units(after, read_steps(after, _STEPS), ACTION, "ACTION")
    labels = config.get("action_feature_names")
    labels = [str(label) for label in labels] if isinstance(labels, list) and len(labels) == width else []
    robot = {
        "name": "lerobot",
        "domain": config["domain_id"],
        "cameras": {
            "rows": [cameras] if len(cameras) < 3 else [cameras[:1], cameras[1:]],
            "view_size": config["view_size"],
            "resize": "lerobot",
        },
        "caption": {"format": "json", "idle_frame": True, "view": str(config["view_description"]).strip()},
        "columns": named_columns(labels, width),
        "state": {"rows": int(bool(config["use_state"]))} | state,
        # LeRobot's robots name a motor's goal position `MOTOR.pos`. No other name tells a target from a motion.
        "actions": actions | {"absolute": True if labels and all(each.endswith(".pos") for each in labels) else None},
    }
    return {ours: config[theirs] for theirs, ours in _SETTINGS.items()} | {
        "guidance_interval": config.get("guidance_interval"),
        "history_length": int(bool(config["use_state"])),
        "prompt_format": "json",
        "action_normalization": actions["normalization"],
        "robot": StoredRobot(robot, path.parent),
    }
