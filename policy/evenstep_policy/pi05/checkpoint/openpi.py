"""A folder of openpi's PyTorch model, converted or trained, with its `norm_stats.json`.

openpi keeps a policy's conventions in a named config in its code, and no file repeats the name. Configs with the same
files differ in what a row means: `pi05_droid` gives velocities, and `pi05_droid_jointpos_polaris` positions.
"""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from evenstep_policy.checkpoint import files
from evenstep_policy.checkpoint.base import Opening
from evenstep_policy.errors import CheckpointError, InvalidInput, SettingsError
from evenstep_policy.json_files import object_at, read_json, require_values
from evenstep_policy.pi05.checkpoint.base import Pi05Checkpoint
from evenstep_policy.pi05.checkpoint.lerobot import read_model
from evenstep_policy.pi05.settings import Pi05Settings, Recipe, resolve_settings
from evenstep_policy.robots.choice import StoredRobot
from evenstep_policy.robots.normalization import read_statistics


class Config(NamedTuple):
    """One of openpi's configs. Its clients send each camera and each part of the state as `observation/NAME`."""

    statistics: str  # the file
    chunk: int
    rate_hz: int
    cameras: tuple[str, ...]
    state: Mapping[str, int]  # each part's width; empty if the model is not shown the state
    columns: Mapping[str, int]


_DROID = Config(
    statistics="assets/droid/norm_stats.json",
    chunk=15,
    rate_hz=15,
    cameras=("exterior_image_1_left", "wrist_image_left"),
    state={"joint_position": 7, "gripper_position": 1},
    columns={"joint_velocity": 7, "gripper_position": 1},
)
CONFIGS = {
    "pi05_droid": _DROID,
    "pi05_droid_finetune": _DROID._replace(chunk=16),
    "pi05_libero": Config(
        statistics="assets/physical-intelligence/libero/norm_stats.json",
        chunk=10,
        rate_hz=20,
        cameras=("image", "wrist_image"),
        state={},
        columns={"motion": 3, "rotation": 3, "gripper": 1},
    ),
}
LAYOUT = files.FolderLayout(
    "openpi",
    lambda has: any(has(each.statistics) for each in CONFIGS.values()),
    [],
    [*files.FLAT_CONFIGS, "assets/*"],
    ["tokenizer/*"],
)
_TOKENIZER, _MAX_TOKENS, _NUM_STEPS = "google/paligemma-3b-pt-224", 200, 10
_RANGE_EPS = 1e-6  # which openpi adds to the range between the quantiles
# The converter drops a LoRA variant's adapters without a word.
_VARIANTS = {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"}
_COPY_ASSETS = "copy the JAX checkpoint's assets folder into it"


@dataclass(frozen=True)
class OpenPiCheckpoint(Pi05Checkpoint):
    """Its `robot` and `recipe` are complete only once `--openpi-config` names a config."""

    horizon: Any  # what the converter noted, if it made the folder
    statistics: Mapping[str, dict[str, Any]]  # by file

    def resolve_settings(self, overrides: Mapping[str, Any]) -> Pi05Settings:
        if (name := overrides.get("openpi_config")) not in CONFIGS:
            got = f"got {name!r:.60}" if name else f"{self.name} is openpi's, and its files do not say what a row means"
            raise SettingsError(f"--openpi-config: {got}; need its training config, one of {', '.join(CONFIGS)}")
        if overrides.get("old_preprocessing"):
            raise SettingsError("--old-preprocessing: it is for LeRobot's folders; leave it out")
        config = CONFIGS[name]
        if self.horizon not in (None, config.chunk):
            problem = f"{name} has {config.chunk} rows, and {self.name} an action_horizon of {self.horizon!r:.20}"
            raise SettingsError(f"--openpi-config: {problem}, so it is from another config")
        if config.statistics not in self.statistics:
            raise CheckpointError(f"{self.name} has no {config.statistics}, which {name} needs; {_COPY_ASSETS}")
        recipe = replace(self.recipe, chunk=config.chunk, state_parts=tuple(config.state.items()))
        stored = self.robot._replace(content=self._describe(name, config))
        settings = resolve_settings(stored, recipe, self.num_steps, overrides)
        keys = {f"observation/{each}": each for each in (*config.cameras, *config.state)}
        return replace(settings, robot=replace(settings.robot, openpi_keys=keys))

    def _describe(self, name: str, config: Config) -> dict[str, Any]:
        size, state = [self.config.image_side] * 2, {"rows": 0}
        if width := sum(config.state.values()):
            state = {"rows": 1, "width": width} | self._units(config, "state", width)
        return {
            "name": name,
            "domain": 0,
            "cameras": {"rows": [[each] for each in config.cameras], "picture_size": size, "resize": "letterbox"},
            "columns": [{"name": column, "width": width} for column, width in config.columns.items()],
            "state": state,
            "actions": {"absolute": False} | self._units(config, "actions", sum(config.columns.values())),
            "settings": {"action_chunk_size": config.chunk, "conditioning_fps": config.rate_hz},
        }

    def _units(self, config: Config, key: str, width: int) -> dict[str, Any]:
        """Statistics may be padded to the model's width."""
        path = self.robot.folder / config.statistics
        found = object_at(path, object_at(path, self.statistics[config.statistics], "norm_stats"), key)
        cut = {name: row[:width] for name, row in found.items() if isinstance(row, list)}
        try:
            low, high = read_statistics(key, "quantile", cut, width).statistics
        except InvalidInput as error:
            raise CheckpointError(f"{path}: {error}") from None
        statistics = {"q01": list(low), "q99": [each + _RANGE_EPS for each in high]}
        return {"normalization": "quantile", "statistics": statistics}


def is_openpi(folder: Path) -> bool:
    if files.LEROBOT.matches(has := files.within(folder)):
        return False
    with suppress(CheckpointError):
        return {"action_horizon", "paligemma_variant"} <= read_json(folder / "config.json").keys()
    return has("params/_METADATA") or any(folder.glob("assets/**/norm_stats.json"))


def open_openpi(opening: Opening) -> OpenPiCheckpoint:
    name, folder, has = opening.name, opening.folder, files.within(opening.folder)
    if has("params") and not has(files.MODEL):
        paths = shlex.join(["--checkpoint_dir", str(folder), "--output_path", f"{folder}_pytorch"])
        command = f"uv run examples/convert_jax_model_to_pytorch.py --config_name CONFIG {paths}"
        raise CheckpointError(f"{name} is a JAX checkpoint; in openpi, convert it with: {command}; then {_COPY_ASSETS}")
    values = read_json(folder / "config.json") if has("config.json") else {}
    require_values(folder / "config.json", values, _VARIANTS)
    config, weights = read_model(opening, uses_peft=False)
    found = {each.statistics: read_json(folder / each.statistics) for each in CONFIGS.values() if has(each.statistics)}
    recipe, tokenizer = Recipe(0, config.image_side, _MAX_TOKENS), folder / "tokenizer"
    common = name, folder, config, weights, StoredRobot(None, folder), recipe, _NUM_STEPS
    return OpenPiCheckpoint(*common, tokenizer if has("tokenizer") else _TOKENIZER, values.get("action_horizon"), found)
