"""Steps 100 simulators together. Usage: python examples/many_environments.py [HOST:PORT]"""

import os
import sys

import gymnasium
import numpy as np

from evenstep_client import PolicyClient

ENVIRONMENTS, CHUNKS, ROWS = 100, 2, 8  # ROWS of each chunk are executed
address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
restart = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
simulators = gymnasium.make_vec("evenstep_sim.env:evenstep/Reach-v0", ENVIRONMENTS, "sync", vector_kwargs=restart)
observations, info = simulators.reset(seed=0)  # a dict of arrays [100, ...], and 100 prompts
print(f"at the start, median distance {np.median(info['distance_m']):.2f} m")

with PolicyClient(address, token=os.environ.get("EVENSTEP_TOKEN"), timeout=600) as client:
    client.wait_until_ready(timeout=600)
    for _ in range(CHUNKS):
        actions = client.infer_batch(observations)["actions"]  # [100, chunk, width]
        for rows in actions.swapaxes(0, 1)[:ROWS]:
            observations, _, succeeded, out_of_time, info = simulators.step(rows)
            if (succeeded | out_of_time).any():  # that one has started again, and its old chunk must not go on
                break
        print(f"actions {actions.shape}, median distance {np.median(info['distance_m']):.2f} m")
