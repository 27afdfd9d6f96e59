"""The CPU time of one request for several samples, over that of as many requests, on π0.5 at its published widths."""

import argparse
import time
from statistics import median

import numpy as np
import torch

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.settings import Sampling
from scripts.gpu_parts.pi05 import SETTINGS, observations, sized, synthetic

VOCABULARY = 1024  # a lookup costs the same in any table, and the real one takes 2 GB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    checkpoint, count = synthetic(sized(arguments.layers, VOCABULARY)), arguments.samples
    policy = load_policy(checkpoint, SETTINGS, EngineOptions("torch", "fp32"), warm=False).policy
    (observation,) = observations(1)
    policy.infer(observation, 0)  # the first one also pages the weights in
    ways = {
        "samples": lambda: policy.infer(observation, 0, Sampling(num_samples=count)).samples,
        "requests": lambda: [policy.infer(observation, seed).actions for seed in range(count)],
    }
    seconds, answers = {name: [] for name in ways}, {}
    for turn in range(arguments.rounds):
        for name in list(ways)[:: -1 if turn % 2 else 1]:
            started = time.process_time()
            answers[name] = np.array(ways[name]())
            seconds[name].append(time.process_time() - started)
            print(f"{count} {name}: {seconds[name][-1]:.1f} s", flush=True)
    errors = np.linalg.norm(answers["samples"] - answers["requests"], axis=(1, 2))
    print(f"largest relative error: {(errors / np.linalg.norm(answers['requests'], axis=(1, 2))).max():.1e}")
    print(f"samples over requests: {median(seconds['samples']) / median(seconds['requests']):.2f}")


if __name__ == "__main__":
    main()
