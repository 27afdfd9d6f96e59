"""π0.5 at its published sizes with seeded random weights: right for timing and memory, useless for a robot."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.checkpoint.files import MODEL
from evenstep_policy.cosmos3.checkpoint.synthetic import RandomWeights
from evenstep_policy.observation import Observation
from evenstep_policy.pi05.checkpoint import Pi05Checkpoint
from evenstep_policy.pi05.checkpoint.schema import Pi05Config, all_shapes
from evenstep_policy.robots.base import Cameras, Caption, Column, RobotSpec
from evenstep_policy.robots.normalization import Normalization
from scripts.gpu_parts.weights import CONFORMANCE, HeldWeights

TINY = CONFORMANCE / "pi05/checkpoints/tiny-pi05-so101"  # its robot and its toy tokenizer serve for every size
SETTINGS = {"conditioning_fps": 30}
# Ready-made, because reading a description needs pydantic, which a machine for `make gpu-check` may lack.
_CAMERAS = Cameras((("wrist",), ("front",)), None, "letterbox", picture_size=(224, 224))
_UNITS = Normalization("minmax", ((-50.0,) * 6, (50.0,) * 6))
ROBOT = RobotSpec("arm", "0", _CAMERAS, Caption(), (Column("state", 6),), 1, _UNITS, _UNITS)
_TASKS = ("pick up the banana and put it in the red bowl", "stack the blue block", "open the drawer and wipe the table")


@dataclass(frozen=True)
class SmallNorms(RandomWeights):
    """Gemma adds 1 to a norm's weight, and an adaptive norm's is a matrix, so neither may be all ones."""

    def read(self, name: str) -> torch.Tensor:
        if "norm" in name and "vision" not in name:
            drawn = name.replace("norm", "")
            return RandomWeights({drawn: self.shapes[name]}, self.seed).read(drawn)
        return super().read(name)


class _Held(HeldWeights, SmallNorms):
    pass


def sized(layers: int | None = None, vocabulary: int | None = None) -> Pi05Config:
    """The published widths, with this many layers in each of the three transformers."""
    config = Pi05Config(vocabulary=vocabulary or Pi05Config.vocabulary)
    stacks = {name: getattr(config, name) for name in ("vision", "language", "expert") if layers}
    return replace(config, **{name: replace(stack, num_hidden_layers=layers) for name, stack in stacks.items()})


def synthetic(config: Pi05Config, weights: type[RandomWeights] = SmallNorms) -> Pi05Checkpoint:
    tiny = open_checkpoint(TINY)
    assert isinstance(tiny, Pi05Checkpoint)
    return replace(tiny, config=config, weights=weights(all_shapes(config), 0))


def write_folder(folder: Path, config: Pi05Config) -> Path:
    """Writes a LeRobot folder, with the tensors that a policy reads under LeRobot's names."""
    shutil.copytree(TINY, folder, ignore=shutil.ignore_patterns(MODEL), copy_function=shutil.copyfile)
    tensors = _Held(all_shapes(config), 0).tensors
    towers = {name: "paligemma_with_expert." * name.startswith(("paligemma", "gemma")) for name in tensors}
    save_file({f"model.{towers[name]}{name}": tensor for name, tensor in tensors.items()}, folder / MODEL)
    return folder


def observations(count: int) -> list[Observation]:
    """Two 640x480 cameras, with a state and a task that change. Every tenth task takes the second bucket."""
    random = np.random.default_rng(0)
    views = {name: random.integers(0, 256, (480, 640, 3), np.uint8) for name in ("wrist", "front")}
    tasks = [" then ".join([_TASKS[index % 3]] * (8 if index % 10 == 9 else 1)) for index in range(count)]
    return [Observation(task, None, views, {"state": random.uniform(-50, 50, (1, 6))}) for task in tasks]
