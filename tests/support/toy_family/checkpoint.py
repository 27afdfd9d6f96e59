import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

from evenstep_policy.checkpoint import Checkpoint
from evenstep_policy.checkpoint.files import MODEL, FolderLayout
from evenstep_policy.checkpoint.weights import TensorFiles
from evenstep_policy.errors import SettingsError
from evenstep_policy.json_files import read_json
from evenstep_policy.robots.description import parse_robot
from tests.support.toy_family.settings import HIDDEN, SIDE, WIDTH, ToySettings

LAYOUTS = [FolderLayout("toy", lambda has: has("toy.json"), ["toy.json"], ["toy.json"], [])]
SHAPES = {"encode.weight": (HIDDEN, 3), "prefill.weight": (256, HIDDEN), "denoise.weight": (WIDTH, HIDDEN + WIDTH)}
ROBOT = {
    "domain": 0,
    "cameras": {"rows": [["top"]], "view_size": [SIDE, SIDE], "resize": "pillow"},
    "columns": [{"name": "motion", "width": WIDTH}],
    "actions": {"normalization": "none", "absolute": False},
}


@dataclass(frozen=True)
class ToyCheckpoint(Checkpoint):
    family = "toy"
    weights: TensorFiles

    def resolve_settings(self, overrides):
        if unknown := overrides.keys() - {"toy_gain", "robot"}:  # a replay passes the recorded robot
            raise SettingsError(f"{min(unknown)} does not apply to the toy")
        robot = parse_robot(read_json(self.folder / "toy.json"), self.folder, "toy")
        return ToySettings(robot, overrides.get("toy_gain", 1.0))

    def weights_of(self, graph):
        return self.weights, SHAPES


def recognises(folder):
    return (folder / "toy.json").exists()


def open_folder(opening):
    return ToyCheckpoint(opening.name, opening.folder, TensorFiles([opening.folder / MODEL], str))


def write_folder(folder):
    random = torch.Generator().manual_seed(0)
    save_file({name: torch.randn(shape, generator=random) / 2 for name, shape in SHAPES.items()}, folder / MODEL)
    (folder / "toy.json").write_text(json.dumps(ROBOT))
    return folder
