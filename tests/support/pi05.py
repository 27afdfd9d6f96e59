"""π0.5's conformance cases: observations with the answers of LeRobot's own policy."""

import json
import shutil
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.observation import Observation
from evenstep_policy.settings import Sampling
from tests.support.cases import CONFORMANCE

FOLDER = CONFORMANCE / "pi05"
SO101, LIBERO = (FOLDER / "checkpoints" / f"tiny-pi05-{name}" for name in ("so101", "libero"))
OPTIONAL_WRIST = {"robot": {"cameras": {"optional": ["wrist"]}}}


@dataclass(frozen=True)
class Case:
    name: str
    folder: str
    seed: int
    settings: dict
    observation: dict
    expected: dict
    rtc: dict | None = None

    @property
    def checkpoint(self):
        return FOLDER / "checkpoints" / self.folder

    @property
    def sampling(self):
        return Sampling(self.settings.get("num_inference_steps", 10))

    @property
    def request(self):
        """As a client sends it."""
        images = {key: _picture(value) for key, value in self.observation.items() if ".images." in key}
        state = np.array(self.observation["observation.state"], np.float32)
        return {"prompt": self.observation["task"], "observation.state": state} | images

    @property
    def typed_observation(self):
        request = self.request
        images = {key.rpartition(".")[2]: value for key, value in request.items() if ".images." in key}
        return Observation(request["prompt"], None, images, {"state": request["observation.state"][None]})


CASES = {entry["name"]: Case(**entry) for entry in json.loads((FOLDER / "cases.json").read_text())}


def _picture(stored):
    stored = {"file": stored} if isinstance(stored, str) else stored
    pixels = np.array(Image.open(CONFORMANCE / "images" / stored["file"]).convert("RGB"))
    top, left, height, width = stored.get("crop", (0, 0, *pixels.shape[:2]))
    return np.ascontiguousarray(pixels[top : top + height, left : left + width])


def load(folder, cache_dir, settings=None, backend="torch", **options):
    return load_policy(folder, settings or {}, EngineOptions(backend, cache_dir=cache_dir, **options), warm=False)


@cache
def shared_policy(folder, cache_dir, backend="torch"):
    """One for all tests of a process. The SO-101's first camera is optional, as one case needs."""
    settings = OPTIONAL_WRIST if folder == SO101 else {}
    if backend != "torch":  # exporting ten steps takes minutes; with these, some cases run on each denoise engine
        settings = settings | {"num_steps": 3 if folder == SO101 else 1}
    return load(folder, cache_dir, settings, backend, max_rows=2).policy


def copy_of(folder, target):
    return shutil.copytree(folder, target, copy_function=shutil.copyfile)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def step_config(content, name):
    return next(step for step in content["steps"] if step["registry_name"].startswith(name))["config"]
