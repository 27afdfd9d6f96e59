"""How a request's CPU time grows at ten times the prompt, with the default plan. Unlike the wall clock of
`bench --parts scaling`, that holds on a busy machine.

    OMP_NUM_THREADS=1 python -m benchmarks.growth
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_service.bench.workload import open_workload
from evenstep_service.config.source import PolicySource
from evenstep_service.runtime.allocator import keep_freed_memory
from tests.support.cases import TINY_EDGE

ROUNDS = 3


def main(cache):
    keep_freed_memory()
    options = EngineOptions("torch", cache_dir=cache)
    workload = open_workload(PolicySource(str(TINY_EDGE), None, {}, options), None).for_cosmos3("growth")
    policy, usual = load_policy(TINY_EDGE, {}, options, warm=False).policy, workload.observations[0]
    long = replace(usual, prompt=workload.task_of(10 * workload.tokens(usual.prompt), "Lift"))

    def seconds(observation, seed):
        started = time.process_time()
        policy.infer(observation, seed)
        return time.process_time() - started

    policy.infer(usual, 0)
    rounds = []
    for seed in range(10, 10 * ROUNDS + 1, 10):
        policy.cache.clear()
        rounds.append([seconds(each, seed + 2 * turn) for turn, each in enumerate((usual, long, usual, long))])
    new, new_long, cached, cached_long = map(median, zip(*rounds, strict=True))
    print(f"{workload.tokens(usual.prompt)} to {workload.tokens(long.prompt)} tokens")
    print(f"cached: {cached:.2f} to {cached_long:.2f} s, {cached_long / cached:.2f}x")
    print(f"new: {new:.2f} to {new_long:.2f} s, {new_long / new:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
