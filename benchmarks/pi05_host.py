"""Measures the host's CPU time for a π0.5 request in one process, at full size, on the null GPU. The goal is 5 ms.

tests/null_gpu/python -m benchmarks.pi05_host [--requests 50] [--layers N]
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from evenstep_service.runtime.allocator import keep_freed_memory
from scripts.gpu_parts.pi05 import observations
from tests.null_gpu.full_pi05 import load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50)
    parser.add_argument("--layers", type=int, help="fewer than the published model's, for a quick trial")
    arguments = parser.parse_args()
    keep_freed_memory()  # as in a server
    with tempfile.TemporaryDirectory() as folder:
        policy = load(Path(folder), arguments.layers).policy
    seconds = defaultdict(list)

    def timed(stage, work, *given):
        started = time.process_time()  # of all threads
        result = work(*given)
        seconds[stage].append(time.process_time() - started)
        return result

    def request(observation, seed):
        job = timed("prepare", policy.prepare, observation, seed)
        for stage in ("encode", "prefill", "denoise"):
            timed(stage, policy.step, [job])
        timed("finish", policy.finish, job)

    for seed, observation in enumerate(observations(arguments.requests)):
        timed("request", request, observation, seed)
    for stage, samples in seconds.items():
        first, *later = (1000 * each for each in samples)
        print(f"{stage:8} first {first:5.2f}, then median {statistics.median(later):5.2f}, most {max(later):5.2f} ms")


if __name__ == "__main__":
    main()
