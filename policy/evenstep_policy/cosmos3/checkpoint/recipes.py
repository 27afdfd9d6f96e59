"""What NVIDIA's trainer was told, from the recipe, the config file and the overrides that `checkpoint.json` names."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from evenstep_policy.errors import CheckpointError
from evenstep_policy.fence import check_path

# Arguments of the data set, as text, which is how an override gives them. From cosmos-framework at 5eee9ed,
# and RoboCasa's at 875e363.
_DROID = {
    "_target_": "droid", "format_prompt_as_json": "true", "action_normalization": "none", "chunk_length": "32",
    "fps": "15", "action_space": "joint_pos", "use_state": "true", "resolution": "480", "viewpoint": "concat_view",
}  # fmt: skip
_LIBERO = {
    "_target_": "libero", "format_prompt_as_json": "true", "action_normalization": "quantile_rot", "chunk_length": "16",
    "fps": "20", "action_space": "frame_wise_relative", "image_size": "256", "camera_mode": "concat_view",
    "rotation_space": "6d", "resolution": "none",
}  # fmt: skip
_ROBOCASA = {
    "_target_": "robocasa", "format_prompt_as_json": "true", "action_normalization": "none", "chunk_length": "32",
    "fps": "20", "use_state": "true", "resolution": "none", "camera_set": "left_wrist", "use_base_action": "true",
    "base_encoding": "raw",
}  # fmt: skip
_RECIPES = {
    "action_policy_droid_nano": _DROID,
    "action_policy_libero_nano": _LIBERO,
    "action_policy_libero_all_nano": _LIBERO,
    "action_policy_robocasa_nano": _ROBOCASA,
}
# For each built-in robot: its domain, its recipe, and the arguments that its description depends on.
_ROBOTS = {
    "droid": ("droid_lerobot", _DROID, ("viewpoint",)),
    "libero": ("libero", _LIBERO, ("action_space", "image_size", "camera_mode", "rotation_space", "resolution")),
    "robocasa": ("robocasa", _ROBOCASA, ("camera_set", "use_base_action", "base_encoding", "use_state", "resolution")),
}
_LOADER = "dataloader_train"
_DATA_SET = re.compile(r"(?:^|\.)get_action_(\w+)_sft_dataset$")
_UNSETTLED = "${"  # starts an interpolation, which only the trainer can resolve


def settings_of_recipe(folder: Path, content: Mapping[str, Any]) -> dict[str, Any]:
    """As `Checkpoint.stored_settings`, with only what is settled. `robot` is a built-in name, or None for another."""
    given = _arguments(folder, content)
    settings: dict[str, Any] = {}
    if as_json := {"true": "json", "false": "plain"}.get(given.get("format_prompt_as_json", "")):
        settings["prompt_format"] = as_json
    if "action_normalization" in given:
        settings["action_normalization"] = given["action_normalization"]
    for theirs, ours in (("chunk_length", "action_chunk_size"), ("fps", "conditioning_fps")):
        if re.fullmatch(r"[0-9]+(\.[0-9]*)?", given.get(theirs, "")):
            number = float(given[theirs])
            settings[ours] = int(number) if number.is_integer() else number
    if (robot := given.get("_target_", "")) not in _ROBOTS:
        return settings | ({"robot": None} if robot else {})
    domain, recipe, fixed = _ROBOTS[robot]
    defaults = {} if robot == "robocasa" else recipe  # RoboCasa's loader has other defaults than its recipe
    fits = all(given.get(key, defaults.get(key)) == recipe[key] for key in fixed)
    settings |= {"domain_name": domain, "robot": robot if fits else None}
    if robot == "droid":
        settings |= {key: given[key] for key in ("action_space", "resolution") if given.get(key, "none") != "none"}
    if given.get("use_state") == "false":
        settings |= {"use_state": False, "history_length": 0}
    return settings


def _arguments(folder: Path, content: Mapping[str, Any]) -> dict[str, str]:
    """One on which two data sets disagree is left out."""
    found: dict[str, set[str]] = {key: {text} for key, text in _RECIPES.get(str(content.get("experiment")), {}).items()}
    if path := _config_file(folder, content.get("config_file")):
        found = {}
        for key, text in _leaves(_read_loader(path)):
            if key != "_target_":
                found.setdefault(key, set()).add(_plain(text))
            elif match := _DATA_SET.search(text):
                found.setdefault(key, set()).add(match[1])
    overrides = content.get("experiment_overrides")
    for override in overrides if isinstance(overrides, list) else []:
        keys, _, text = str(override).partition("=")
        if keys.lstrip("+~").startswith(f"{_LOADER}.") and not keys.endswith("_target_"):
            found[keys.rpartition(".")[2]] = {_UNSETTLED if keys.startswith("~") else _plain(text)}
    return {key: min(texts) for key, texts in found.items() if len(texts) == 1 and _UNSETTLED not in min(texts)}


def _config_file(folder: Path, name: Any) -> Path | None:
    """A copy in the folder, or the run's own, whose path is relative to wherever training was started."""
    if not isinstance(name, str) or not name.endswith((".yaml", ".yml")):
        return None
    places = (folder / Path(name).name, *(start / name for start in (folder, *folder.parents)))
    return next((path for path in places if os.path.isfile(path)), None)


def _read_loader(path: Path) -> Any:
    check_path(path)
    try:
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)  # builds only text, lists and dicts, whatever the tags
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise CheckpointError(f"cannot read the training config {path}: {' '.join(str(error).split()):.200}") from None
    return config.get(_LOADER) if isinstance(config, dict) else None


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    elif isinstance(value, dict):
        for name, each in value.items():
            if name != "tokenizer_config":
                yield from _leaves(each, name)


def _plain(text: str) -> str:
    text = text.strip().strip("'\"").lower()
    return "none" if text in ("", "null", "~") else text
