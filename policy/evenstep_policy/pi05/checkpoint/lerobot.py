"""A folder of LeRobot's `pi05` policy, whole or as a PEFT adapter.

As in LeRobot, the saved processors decide names, normalisation, relative actions and the tokenizer, whatever
`config.json` says of them.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from evenstep_policy.checkpoint import files, processors
from evenstep_policy.checkpoint.base import Opening
from evenstep_policy.checkpoint.lora import LoraWeights, find_peft_base
from evenstep_policy.checkpoint.processors import NORMALIZERS, RENAMER, STATE, Steps
from evenstep_policy.checkpoint.weights import AbsentWeights, TensorFiles, Weights, check_tensors, shard_paths
from evenstep_policy.errors import CheckpointError, InvalidInput
from evenstep_policy.json_files import object_at, read_json, require_values
from evenstep_policy.pi05.checkpoint import schema
from evenstep_policy.pi05.checkpoint.base import Pi05Checkpoint
from evenstep_policy.pi05.settings import Recipe
from evenstep_policy.robots.choice import StoredRobot
from evenstep_policy.settings import MAX_STEPS
from evenstep_policy.values import check_number

_TYPE, _MOST_CAMERAS = "pi05", 8
_FIXED = {"type": _TYPE, "use_visual_memory": False, "use_proprioceptive_memory": False, "n_obs_steps": 1}
_RELATIVE = ("relative_actions_processor", "delta_actions_processor")  # the second is LeRobot 0.5.1's name
_PROMPT, _TOKENIZER = "pi05_prepare_state_tokenizer_processor_step", "tokenizer_processor"
_ABSOLUTE = "absolute_actions_processor"
_ORDER = {
    files.PREPROCESSOR: (RENAMER, *_RELATIVE, NORMALIZERS[files.PREPROCESSOR], _PROMPT, _TOKENIZER),
    files.POSTPROCESSOR: (NORMALIZERS[files.POSTPROCESSOR], _ABSOLUTE),
}


def policy_type(folder: Path) -> str:
    try:
        return str(read_json(folder / "config.json").get("type"))
    except CheckpointError:
        return ""


def open_lerobot(opening: Opening) -> Pi05Checkpoint:
    name, folder = opening.name, opening.folder
    values = read_json(path := folder / "config.json")
    require_values(path, values, _FIXED)
    files.LEROBOT.require(name, files.within(folder))
    before, after = folder / files.PREPROCESSOR, folder / files.POSTPROCESSOR
    steps = _ordered_steps(before, _PROMPT, _TOKENIZER) | _ordered_steps(after)
    require_values(before, _options(before, steps, _PROMPT), {"include_state_in_prompt": True, "task_key": "task"})
    require_values(before, text := _options(before, steps, _TOKENIZER), {"padding_side": "right", "task_key": "task"})
    labels, chunk = processors.read_action_names(path, values), int(_number(path, values, "chunk_size", 50, 1024))
    relative = _relative(before, steps, width := len(labels))
    robot = _robot(path, values, steps, labels, relative) | {"settings": {"action_chunk_size": chunk}}

    config, weights = read_model(opening, bool(values.get("use_peft")))
    shortest, longest = _number(path, values, "min_period", 0.004, 1e6), _number(path, values, "max_period", 4.0, 1e6)
    require_values(path, values, {"image_resolution": [config.image_side] * 2, "max_action_dim": config.action_dim})
    if width > config.action_dim:
        raise CheckpointError(f"{path}: an action has {width} values, and the model gives 1 to {config.action_dim}")
    recipe = Recipe(chunk, config.image_side, int(_number(before, text, "max_length", 200, 2048)), relative)
    named = str(text.get("tokenizer_name"))
    tokenizer = own if (own := folder / "tokenizer").is_dir() or named == own.name else named
    num_steps = int(_number(path, values, "num_inference_steps", 10, MAX_STEPS))
    config = replace(config, periods=(shortest, longest))
    return Pi05Checkpoint(name, folder, config, weights, StoredRobot(robot, folder), recipe, num_steps, tokenizer)


def read_model(opening: Opening, uses_peft: bool) -> tuple[schema.Pi05Config, Weights]:
    """Without the weights, as in an outline of a Hub id, the dimensions are the published ones."""
    (_, base, has_weights, _), lora = find_peft_base(opening, _TYPE, uses_peft)
    if not has_weights:
        return schema.Pi05Config(), AbsentWeights()
    weights = TensorFiles(shard_paths(base, files.MODEL), schema.tensor_name)
    config = schema.config_of(base, weights.headers)
    wanted, unread = schema.all_shapes(config), ("paligemma.lm_head.",) if config.table == schema.TABLE else ()
    check_tensors(base, weights.headers, wanted, unread)
    if lora is None:
        return config, weights
    adapter = TensorFiles([opening.folder / files.ADAPTER], schema.tensor_name)
    return config, LoraWeights(weights, adapter, wanted, unread, *lora)


def _robot(
    path: Path, values: dict[str, Any], steps: Steps, labels: list[str], relative: tuple[bool, ...]
) -> dict[str, Any]:
    before, width = path.with_name(files.PREPROCESSOR), len(labels)
    renames = processors.read_renames(before, steps, with_state=True)
    robot = processors.read_robot(path, values, steps, with_state=True)
    # A fine-tune of the base model keeps that one's 32 in its config, so the statistics know better.
    sizes = [len(each) for each in robot["state"].get("statistics", {}).values()]
    sizes = sizes or object_at(path, values, "input_features").get(STATE, {}).get("shape") or [width]
    if relative and sizes[0] < width:
        raise CheckpointError(f"{before}: {width} actions cannot be relative to a state of {sizes[0]} values")
    robot["state"]["width"] = None if sizes[0] == width else sizes[0]
    robot["actions"]["absolute"] = all(_is_target(label, relative, index) for index, label in enumerate(labels)) or None
    return robot | {"domain": 0, "cameras": _cameras(path, values, renames)}


def _is_target(label: str, relative: tuple[bool, ...], index: int) -> bool:
    """LeRobot's robots call a goal position `MOTOR.pos`, and a wheel's speed `MOTOR.vel`, which must never be held.

    Under any other name, what is added to the state is a target, and so is the gripper beside it.
    """
    if not relative or re.search(r"(^|[._])vel", label.lower()):
        return label.endswith(".pos")
    return relative[index] or label.endswith(".pos") or "gripper" in label.lower()


def _cameras(path: Path, values: dict[str, Any], renames: dict[str, Any]) -> dict[str, Any]:
    sent, own = (processors.read_cameras(path, values, each, _MOST_CAMERAS) for each in (renames, {}))
    count = max((index for index, name in enumerate(sent, 1) if not name.startswith("empty_camera")), default=1)
    return {
        "rows": [[name] for name in sent[:count]],
        "picture_size": values.get("image_resolution", [224, 224]),
        "resize": "letterbox",
        "spare": sent[count:] or None,
        "aliases": {alias: name for alias, name in zip(own, sent, strict=True) if alias not in sent} or None,
    }


def _relative(path: Path, steps: Steps, width: int) -> tuple[bool, ...]:
    options = _options(path, steps, _RELATIVE[0]) or _options(path, steps, _RELATIVE[1])
    if bool(options.get("enabled")) != bool(_options(path, steps, _ABSOLUTE).get("enabled")):
        raise CheckpointError(f"{path} and {files.POSTPROCESSOR} disagree on whether actions are relative")
    if not options.get("enabled"):
        return ()
    excluded, names = options.get("exclude_joints") or [], options.get("action_names") or []
    if not isinstance(excluded, list) or not isinstance(names, list):
        raise CheckpointError(f"{path}: exclude_joints and action_names must be lists")
    names = [*(str(name).lower() for name in names), *[""] * width][:width]  # a value without a name is relative
    return tuple(not any(str(word).lower() in name for word in excluded if word) for name in names)


def _ordered_steps(path: Path, *required: str) -> Steps:
    order = _ORDER[path.name]
    steps = processors.read_steps(path, order)
    found, wanted = [name for name in steps if name in order], [name for name in order if name in (*steps, *required)]
    if found != wanted:
        raise CheckpointError(f"{path} has the steps {', '.join(found)}; need {', '.join(wanted)}, in that order")
    return steps


def _options(path: Path, steps: Steps, name: str) -> dict[str, Any]:
    return object_at(path, steps.get(name, {}), "config")


def _number(path: Path, values: dict[str, Any], name: str, default: float, highest: float) -> float:
    """Reads a positive number, which is whole if `default` is."""
    is_whole = isinstance(default, int)
    try:
        check_number(name, value := values.get(name, default), 1 if is_whole else 1e-9, highest, is_whole)
    except InvalidInput as error:
        raise CheckpointError(f"{path}: {error}") from None
    return float(value)
