"""Draws eight chunks for one observation, and takes the best. Usage: python examples/best_of_n.py [HOST:PORT]"""

import os
import sys

import gymnasium
import numpy as np

from evenstep_client import PolicyClient

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
observation, _ = gymnasium.make("evenstep_sim.env:evenstep/Reach-v0").reset(seed=0)


def roughness(chunk):
    """The mean change of the joints' steps, in radians. Put your own critic here."""
    return np.abs(np.diff(chunk[:, :7], 2, axis=0)).mean()


with PolicyClient(address, token=os.environ.get("EVENSTEP_TOKEN"), timeout=60) as client:
    client.wait_until_ready(timeout=600)
    result = client.infer(observation, num_samples=8, seed=0)

samples = result["samples"]  # [8, chunk, width]
allowed = [index for index, violations in enumerate(result["sample_limit_violations"]) if not violations]
if not allowed:
    sys.exit("every sample is beyond the robot's limits")
best = min(allowed, key=lambda index: roughness(samples[index]))
print(f"samples: {samples.shape}, largest spread {result['spread'][:, :7].max():.3f} rad")
print(f"best: sample {best}, roughness {roughness(samples[best]):.4f} (the first has {roughness(samples[0]):.4f})")
