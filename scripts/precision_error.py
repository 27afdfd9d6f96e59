"""Prints how far each precision's actions are from eager float32's, on the tiny checkpoints and the CPU."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.observation import Observation

DATA = Path(__file__).resolve().parents[1] / "tests/data/conformance"
SETTINGS = {"resolution": "128x96", "image_height": 96, "image_width": 128}
RUNS = ("torch:bf16", "torch:fp16", "torch:fp8", "onnxruntime:fp8")


def observations(file_name: str, prompts: list[str], seed: int) -> list[Observation]:
    image, random = np.array(Image.open(DATA / "images" / file_name).convert("RGB")), np.random.default_rng(seed)
    return [
        Observation(
            prompt,
            image,
            state={"joint_position": random.uniform(-1, 1, (1, 7)), "gripper_position": random.random((1, 1))},
        )
        for prompt in prompts
    ]


def actions(checkpoint: str, run: str, cache: Path | None) -> np.ndarray:
    """[observation, tick, 8]. No image, prompt, state or seed here is one that calibration saw."""
    calibration = observations("wide.png", ["Wipe the table.", "Open the drawer.", "stack the cups", ""], seed=0)
    held_out = observations("scene.png", ["pick up the banana", "place the red block in the bowl"] * 4, seed=1)
    backend, precision = run.split(":")
    options = EngineOptions(backend, precision, cache)
    loaded = load_policy(DATA / "checkpoints" / checkpoint, SETTINGS, options, warm=False, calibration=calibration)
    return np.stack([loaded.policy.infer(each, seed).actions for seed, each in enumerate(held_out)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=RUNS, metavar="BACKEND:PRECISION")
    parser.add_argument("--checkpoints", nargs="+", default=["tiny-edge", "tiny-nano"])
    parser.add_argument("--cache-dir", type=Path)
    arguments = parser.parse_args()
    for checkpoint in arguments.checkpoints:
        exact = actions(checkpoint, "torch:fp32", arguments.cache_dir)
        for run in arguments.runs:
            error = actions(checkpoint, run, arguments.cache_dir) - exact
            relative = np.linalg.norm(error, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2))
            print(f"{checkpoint} {run}: relative L2 mean {relative.mean():.2%}, worst {relative.max():.2%}", flush=True)


if __name__ == "__main__":
    main()
