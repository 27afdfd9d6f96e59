"""What a LeRobot folder of any policy says about its robot: cameras, action columns and normalisation."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evenstep_policy.checkpoint import files
from evenstep_policy.checkpoint.weights import TensorFiles
from evenstep_policy.errors import CheckpointError
from evenstep_policy.json_files import object_at, read_json, require_values
from evenstep_policy.robots.base import WHOLE_STATE
from evenstep_policy.robots.normalization import EXTREMES, METHODS

Steps = dict[str, dict[str, Any]]  # by name

STATE, ACTION = "observation.state", "action"
RENAMER = "rename_observations_processor"
NORMALIZERS = {files.PREPROCESSOR: "normalizer_processor", files.POSTPROCESSOR: "unnormalizer_processor"}
_COLUMN_NAME, _MAX_WIDTH = re.compile(r"\w[\w.-]{0,63}"), 256  # as in a description
_IDLE_STEPS = ("to_batch_processor", "device_processor")
_OPTIONAL_STEPS = ("relative_actions_processor", "absolute_actions_processor")  # harmless unless enabled
_METHODS = {
    "IDENTITY": "none", "MEAN_STD": "meanstd", "MIN_MAX": "minmax", "QUANTILES": "quantile", "QUANTILE10": "quantile10",
}  # fmt: skip


def read_steps(path: Path, understood: Sequence[str]) -> Steps:
    """Returns a processor's steps by name, and refuses those that are neither usual nor `understood`."""
    listed, normalizer = read_json(path).get("steps"), NORMALIZERS[path.name]
    if not isinstance(listed, list) or not all(isinstance(step, dict) for step in listed):
        raise CheckpointError(f"{path}: steps is {listed!r:.60}, need a list of objects")
    steps: Steps = {}
    for step in listed:
        name = str(step.get("registry_name") or step.get("class"))
        is_off = name in _OPTIONAL_STEPS and not object_at(path, step, "config").get("enabled")
        if name not in (*_IDLE_STEPS, RENAMER, *understood, normalizer) and not is_off:
            raise CheckpointError(f"{path}: the step {name!r:.100} may change the answer, and is not supported")
        if name in steps and name not in _IDLE_STEPS:
            raise CheckpointError(f"{path}: the step {name} is there twice, which is not supported")
        steps[name] = step
    if normalizer not in steps:
        raise CheckpointError(f"{path} has no {normalizer} step, so nothing says how training normalised")
    return steps


def read_renames(path: Path, steps: Steps, with_state: bool) -> dict[str, Any]:
    """Returns the `rename_map`. A state that it renames is still sent as `observation.state`, so that must be free."""
    renames = object_at(path, steps.get(RENAMER, {}), "config.rename_map")
    if with_state and renames.get(STATE, STATE) != STATE:
        problem = f"rename_map sets {STATE} aside, and a robot's would be taken for the state that training used"
        raise CheckpointError(f"{path}: {problem}; delete that entry, and send the trained state as {STATE}")
    return renames


def read_cameras(path: Path, config: dict[str, Any], renames: dict[str, Any], most: int = 3) -> list[str]:
    """Reads the cameras under the names that the robot sends, which `rename_map` turns into the policy's."""
    features = object_at(path, config, "input_features")
    keys = [key for key, feature in features.items() if isinstance(feature, dict) and feature.get("type") == "VISUAL"]
    if not 1 <= len(keys) <= most:
        raise CheckpointError(f"{path}: input_features has {len(keys)} cameras, need 1 to {most}")
    sent = []
    for key in keys:
        if len(sources := [source for source, target in renames.items() if target == key] or [key]) > 1:
            raise CheckpointError(f"{path.with_name(files.PREPROCESSOR)}: rename_map turns two keys into {key}")
        sent.append(re.sub(r"^observation\.(images?\.)?", "", sources[0]))
    return sent


def read_robot(path: Path, config: dict[str, Any], steps: Steps, with_state: bool) -> dict[str, Any]:
    """Describes all but the domain, the cameras and the caption. `steps` are those of both processors."""
    before, after = path.with_name(files.PREPROCESSOR), path.with_name(files.POSTPROCESSOR)
    modes = object_at(before, steps[NORMALIZERS[before.name]], "config.norm_map")
    require_values(before, modes, {"VISUAL": "IDENTITY"})
    labels = read_action_names(path, config)
    columns = [{"name": label, "width": 1} for label in labels]
    if len(set(labels) - {WHOLE_STATE}) < len(labels) or not all(map(_COLUMN_NAME.fullmatch, labels)):
        columns = [{"name": WHOLE_STATE, "width": len(labels)}]  # names change no answer, so these are passed over
    # LeRobot's robots name a motor's goal position `MOTOR.pos`. No other name tells a target from a motion.
    absolute = all(each.endswith(".pos") for each in labels) or None
    return {
        "name": "lerobot",
        "columns": columns,
        "state": {"rows": 1} | _read_units(before, steps, STATE, "STATE") if with_state else {"rows": 0},
        "actions": {"absolute": absolute} | _read_units(after, steps, ACTION, "ACTION"),
    }


def read_action_names(path: Path, config: dict[str, Any]) -> list[str]:
    """Gives a name for each value of an action. They are empty unless `config` names them all."""
    match object_at(path, config, f"output_features.{ACTION}").get("shape"):
        case [int(width)] if 1 <= width <= _MAX_WIDTH:
            labels = config.get("action_feature_names")
            return list(map(str, labels)) if isinstance(labels, list) and len(labels) == width else [""] * width
        case shape:
            need = f"need one number from 1 to {_MAX_WIDTH}"
            raise CheckpointError(f"{path}: the shape of output_features.action is {shape!r:.60}, {need}")


def _read_units(path: Path, steps: Steps, key: str, kind: str) -> dict[str, Any]:
    step = steps[NORMALIZERS[path.name]]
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
    names = [name for name in (*METHODS[method], *EXTREMES) if f"{key}.{name}" in saved.headers]
    statistics = {name: saved.read(f"{key}.{name}").flatten().tolist() for name in names}
    return {"normalization": method, "statistics": statistics}
