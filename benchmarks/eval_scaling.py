"""Prints the CPU time and the peak memory of `eval` at 4 episodes and then at 40, after a run that warms up.

python -m benchmarks.eval_scaling
"""

import resource
import tempfile
import time
from pathlib import Path

from tests.support.commands import json_of
from tests.support.datasets import scripted_episode, write_dataset

if __name__ == "__main__":
    episode = scripted_episode(0)
    with tempfile.TemporaryDirectory() as folder:
        few, many = (write_dataset(Path(folder, str(count)), [episode] * count) for count in (4, 40))
        for dataset in (few, few, many):
            started = time.process_time()
            result = json_of("eval", "--checkpoint", "demo", "--backend", "torch", "--dataset", dataset, "--stride", 10)
            seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"{result['episodes']} episodes, {result['frames']} frames: {seconds:.2f} CPU s, peak {peak:.0f} MiB")
