"""The conformance cases: observations with the answers of NVIDIA's own policy server."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from evenstep_policy.observation import Observation

ROOT = Path(__file__).parents[2]
CONFORMANCE = ROOT / "tests/data/conformance"
TINY_EDGE, TINY_NANO = (CONFORMANCE / "checkpoints" / name for name in ("tiny-edge", "tiny-nano"))
# Material that may not be redistributed. Tests that need it skip where it is absent.
REAL_FRAMES, PUBLISHED_CONFIGS = (ROOT.parent / "shared" / name for name in ("real-frames", "published-configs"))
TOLERANCE = 5e-5


@dataclass(frozen=True)
class Case:
    name: str
    checkpoint: Path
    seed: int
    settings: dict
    expected: dict
    stored_observation: dict
    images: Path

    @property
    def observation(self):
        """An OpenPI-style dict."""
        return {key: self._load(key, value) for key, value in self.stored_observation.items()}

    @property
    def typed_observation(self):
        """The same for `Policy`, without the client's input layer."""
        values = {key.removeprefix("observation/"): value for key, value in self.observation.items()}
        images = {name: value for name, value in values.items() if "image_" in name}
        state = {
            name: np.atleast_2d(values[name]) for name in ("joint_position", "eef_pos", "eef_quat") if name in values
        }
        if "gripper_position" in values:
            state["gripper_position"] = values["gripper_position"].reshape(-1, 1)
        return Observation(values["prompt"], values.get("image"), images, state)

    @property
    def flags(self):
        """The settings as command-line flags."""
        words = []
        for name, value in self.settings.items():
            words += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, list) else [value])]
        return words

    def _load(self, key, value):
        if "image" in key:
            return np.array(Image.open(self.images / value).convert("RGB"))
        return value if key == "prompt" else np.array(value, np.float32)


@cache
def load_cases():
    cases = []
    for folder, images in ((CONFORMANCE, CONFORMANCE / "images"), (REAL_FRAMES, REAL_FRAMES)):
        for entry in json.loads((folder / "cases.json").read_text()) if folder.exists() else []:
            checkpoint = CONFORMANCE / "checkpoints" / entry["checkpoint"]
            parts = (entry[key] for key in ("seed", "settings", "expected", "observation"))
            cases.append(Case(entry["name"], checkpoint, *parts, images))
    return cases


def case(name):
    return next(each for each in load_cases() if each.name == name)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
