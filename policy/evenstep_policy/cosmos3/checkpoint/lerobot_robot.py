"""The robot and the settings that a LeRobot folder describes.

As in LeRobot, cameras, caption and sampling come from `config.json`, and normalisation from the saved processors.
"""

import re
from pathlib import Path
from typing import Any

from evenstep_policy.checkpoint import files
from evenstep_policy.checkpoint.weights import TensorFiles
from evenstep_policy.cosmos3.checkpoint.config import object_at, require_values
from evenstep_policy.errors import CheckpointError
from evenstep_policy.json_files import read_json
from evenstep_policy.robots.base import WHOLE_STATE
from evenstep_policy.robots.choice import StoredRobot
from evenstep_policy.robots.normalization import METHODS

_STATE, _ACTION = "observation.state", "action"
_RENAMER = "rename_observations_processor"
_NORMALIZERS = {files.PREPROCESSOR: "normalizer_processor", files.POSTPROCESSOR: "unnormalizer_processor"}
_STEPS = (
    _RENAMER, "to_batch_processor", "device_processor", "cosmos3_idle_frame_processor",
    "cosmos3_video_canvas_processor", "cosmos3_prompt_processor", "cosmos3_tokenizer_processor",
)  # fmt: skip
_OPTIONAL_STEPS = ("relative_actions_processor", "absolute_actions_processor")  # harmless unless enabled
_METHODS = {
    "IDENTITY": "none", "MEAN_STD": "meanstd", "MIN_MAX": "minmax", "QUANTILES": "quantile", "QUANTILE10": "quantile10",
}  # fmt: skip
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
    steps = _steps(before)
    renames = object_at(before, steps.get(_RENAMER, {}), "config.rename_map")
    require_values(
        before, object_at(before, steps[_NORMALIZERS[before.name]], "config.norm_map"), {"VISUAL": "IDENTITY"}
    )
    cameras, width = _cameras(path, config, renames), _width(path, config)
    state = _units(before, steps, _STATE, "STATE") if config["use_state"] else {}
    if config["use_state"] and _STATE in (*renames, *renames.values()):
        raise CheckpointError(f"{before}: rename_map renames {_STATE}, and only cameras may be renamed")
    actions = _units(after, _steps(after), _ACTION, "ACTION")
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
        "columns": _columns(labels, width),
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


def _steps(path: Path) -> dict[str, dict[str, Any]]:
    listed, normalizer = read_json(path).get("steps"), _NORMALIZERS[path.name]
    if not isinstance(listed, list) or not all(isinstance(step, dict) for step in listed):
        raise CheckpointError(f"{path}: steps is {listed!r:.60}, need a list of objects")
    steps: dict[str, dict[str, Any]] = {}
    for step in listed:
        name = str(step.get("registry_name") or step.get("class"))
        is_off = name in _OPTIONAL_STEPS and not object_at(path, step, "config").get("enabled")
        if name not in (*_STEPS, normalizer) and not is_off:
            raise CheckpointError(f"{path}: the step {name!r:.100} may change the answer, and is not supported")
        if name in steps and name in (_RENAMER, normalizer):
            raise CheckpointError(f"{path}: the step {name} is there twice, which is not supported")
        steps[name] = step
    if normalizer not in steps:
        raise CheckpointError(f"{path} has no {normalizer} step, so nothing says how training normalised")
    return steps


def _cameras(path: Path, config: dict[str, Any], renames: dict[str, Any]) -> list[str]:
    """Under the names that the robot sends, which `rename_map` turns into the policy's."""
    features = object_at(path, config, "input_features")
    keys = [key for key, feature in features.items() if isinstance(feature, dict) and feature.get("type") == "VISUAL"]
    if not 1 <= len(keys) <= 3:
        raise CheckpointError(f"{path}: input_features has {len(keys)} cameras, need 1 to 3")
    sent = []
    for key in keys:
        if len(sources := [source for source, target in renames.items() if target == key] or [key]) > 1:
            raise CheckpointError(f"{path.with_name(files.PREPROCESSOR)}: rename_map turns two keys into {key}")
        sent.append(re.sub(r"^observation\.(images\.)?", "", sources[0]))
    return sent


def _width(path: Path, config: dict[str, Any]) -> int:
    shape = object_at(path, config, f"output_features.{_ACTION}").get("shape")
    if not (isinstance(shape, list) and len(shape) == 1 and type(shape[0]) is int):
        raise CheckpointError(f"{path}: the shape of output_features.action is {shape!r:.60}, need one number")
    return int(shape[0])


def _columns(labels: list[str], width: int) -> list[dict[str, Any]]:
    """Names change no answer, so those that cannot name a column are passed over."""
    if len(set(labels) - {WHOLE_STATE}) == width and all(re.fullmatch(r"\w[\w.-]{0,63}", each) for each in labels):
        return [{"name": label, "width": 1} for label in labels]
    return [{"name": WHOLE_STATE, "width": width}]


def _units(path: Path, steps: dict[str, dict[str, Any]], key: str, kind: str) -> dict[str, Any]:
    step = steps[_NORMALIZERS[path.name]]
    options = object_at(path, step, "config")
    require_values(path, options, {"eps": 1e-8, "normalize_observation_keys": None})
    mode = str(object_at(path, options, "norm_map").get(kind, "IDENTITY"))
    if mode not in _METHODS:
        raise CheckpointError(f"{path}: norm_map has {mode!r:.40} for {kind}, need one of {', '.join(_METHODS)}")
    if (method := _METHODS[mode]) == "none":
        return {"normalization": method}
    if key not in object_at(path, options, "features"):
        raise CheckpointError(f"{path}: {kind} is normalised by {mode}, but features has no {key}")
    file = step.get("state_file")
    saved = TensorFiles([path.parent / Path(str(file)).name] if file else [], str)
    # LeRobot would pass the values through unchanged, and an arm would get the model's units.
    if missing := [name for name in METHODS[method] if f"{key}.{name}" not in saved.headers]:
        raise CheckpointError(f"{path}: {mode} needs the statistic {key}.{missing[0]}, which its state_file lacks")
    statistics = {name: saved.read(f"{key}.{name}").flatten().tolist() for name in METHODS[method]}
    return {"normalization": method, "statistics": statistics}
