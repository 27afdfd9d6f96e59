"""π0.5's conformance cases: observations with the answers of LeRobot's own policy."""

import json
import shutil
from dataclasses import dataclass
from functools import cache

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.observation import Observation
from evenstep_policy.settings import Sampling
from tests.support.pi05_cases import ENTRIES, FOLDER, SO101, request_of
from tests.support.pi05_cases import LIBERO as LIBERO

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
        return request_of(self.observation)

    @property
    def typed_observation(self):
        request = self.request
        images = {key.rpartition(".")[2]: value for key, value in request.items() if ".images." in key}
        return Observation(request["prompt"], None, images, {"state": request["observation.state"][None]})


CASES = {name: Case(**entry) for name, entry in ENTRIES.items()}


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
