"""A request's denoise time with and without pruning, at Edge's width on one CPU thread."""

import argparse
import time
from dataclasses import replace
from statistics import median

import numpy as np
import torch

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.cosmos3.checkpoint.synthetic import synthetic_checkpoint, tiny_checkpoint
from evenstep_policy.observation import Observation
from evenstep_service.config.flags import PRESETS


def denoise_seconds(policy):
    """The thread's CPU time, which other programs on the machine disturb less than the wall clock."""
    observation = Observation(
        "Put the marker in the cup.", np.zeros((540, 640, 3), np.uint8), state=policy.robot.resting_state()
    )
    job, total = policy.prepare(observation, 0, actions_only=True), 0.0
    while not job.done:
        started = time.thread_time()
        is_denoise = policy.step([job]).shape.graph == "denoise"
        total += is_denoise * (time.thread_time() - started)
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    small = tiny_checkpoint()  # for its encoder, which is not timed
    edge = replace(synthetic_checkpoint("edge", arguments.layers), vae=small.vae, vae_config=small.vae_config)
    policies = {
        name: load_policy(edge, {}, EngineOptions("torch", **options), warm=False).policy
        for name, options in {"dense": {}, "pruned": PRESETS["pruned"].options}.items()
    }
    seconds = {name: [] for name in policies}
    for turn in range(arguments.rounds):
        for name in list(policies)[:: -1 if turn % 2 else 1]:
            seconds[name].append(denoise_seconds(policies[name]))
            print(f"{name}: {seconds[name][-1]:.1f} s", flush=True)
    print(f"pruned over dense: {median(seconds['pruned']) / median(seconds['dense']):.2f}")


if __name__ == "__main__":
    main()
