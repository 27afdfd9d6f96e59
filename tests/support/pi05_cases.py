"""π0.5's tiny folders, and its cases as a client sends them. LeRobot's environment can import this."""

import json
import shutil

import numpy as np
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.cases import CONFORMANCE

FOLDER = CONFORMANCE / "pi05"
SO101, LIBERO = (FOLDER / "checkpoints" / f"tiny-pi05-{name}" for name in ("so101", "libero"))
ENTRIES = {entry["name"]: entry for entry in json.loads((FOLDER / "cases.json").read_text())}
LOW, HIGH = -0.1 * np.arange(1, 33), 0.2 * np.arange(1, 33)  # the quantiles of an `openpi_folder`


def request_of(observation):
    images = {key: _picture(value) for key, value in observation.items() if ".images." in key}
    state = np.array(observation["observation.state"], np.float32)
    return {"prompt": observation["task"], "observation.state": state} | images


def _picture(stored):
    stored = {"file": stored} if isinstance(stored, str) else stored
    pixels = np.array(Image.open(CONFORMANCE / "images" / stored["file"]).convert("RGB"))
    top, left, height, width = stored.get("crop", (0, 0, *pixels.shape[:2]))
    return np.ascontiguousarray(pixels[top : top + height, left : left + width])


def openpi_folder(folder, name):
    """As openpi's converter writes it: no prefix, and of two tied tensors only the head."""
    horizon, asset = {"pi05_droid": (15, "droid"), "pi05_libero": (10, "physical-intelligence/libero")}[name]
    shutil.copytree(SO101 / "tokenizer", folder / "tokenizer", copy_function=shutil.copyfile)
    tensors = {key.removeprefix("model."): each for key, each in load_file(SO101 / "model.safetensors").items()}
    table = tensors.pop("paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight")
    save_file(tensors | {"paligemma_with_expert.paligemma.lm_head.weight": table}, folder / "model.safetensors")
    noted = {"action_dim": 32, "action_horizon": horizon, "paligemma_variant": "gemma_2b"}
    (folder / "config.json").write_text(json.dumps(noted | {"action_expert_variant": "gemma_300m"}))
    units = {"mean": [0] * 32, "std": [1] * 32, "q01": LOW.tolist(), "q99": HIGH.tolist()}
    (assets := folder / "assets" / asset).mkdir(parents=True)
    (assets / "norm_stats.json").write_text(json.dumps({"norm_stats": {"state": units, "actions": units}}))
    return folder
