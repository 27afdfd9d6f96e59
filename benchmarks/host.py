"""The host's work for a request on the null GPU, whose kernels take no time, beside another checkout's.

    git clone . /tmp/released && git -C /tmp/released checkout 0258285
    OMP_NUM_THREADS=1 tests/null_gpu/python -m benchmarks.host --beside /tmp/released

Each checkout has a process, and they take turns. Times are the CPU time of all its threads, which other programs
disturb least. A replayed CUDA graph costs the host the same whatever it holds, so the model is tiny and not compiled.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
CHECKPOINT = ROOT / "tests/data/conformance/checkpoints/tiny-edge"
# As DROID's flags, which every release has: 266 tokens, and 30 unguided steps.
LIBERO = {
    "resolution": "256", "image_height": 256, "image_width": 512, "action_chunk_size": 16, "history_length": 0,
    "use_state": False, "num_steps": 30, "guidance": 1.0,
}  # fmt: skip
CASES = ("DROID, a client's seed", "DROID, the server's seed", "LIBERO, a client's seed")
REQUESTS_A_TURN = 5


def load(settings, cache):
    from evenstep_engines.options import EngineOptions

    try:
        from evenstep_engines.startup import launch as starting
        from evenstep_engines.startup.policy import load_policy
        from evenstep_service.runtime.allocator import keep_freed_memory

        backend = "torch-uncompiled"
    except ImportError:  # as 0258285 has them
        from evenstep_service.allocator import keep_freed_memory

        from evenstep_engines import launch as starting
        from evenstep_engines.startup import load_policy

        backend, blocks = "torch", import_module("evenstep_engines.backends.torch.blocks")
        blocks._compiled_block = lambda: lambda layer, *tensors: layer(*tensors)  # it has no uncompiled backend

    keep_freed_memory()  # as in a server
    starting.judge = lambda *_, **__: {}  # the gate would compare zeros with zeros, for minutes
    options = EngineOptions(backend, cache_dir=cache, max_rows=2, prompt_buckets=(256,))
    return load_policy(CHECKPOINT, settings, options, warm=False).policy


def requests(cache):
    """A function for each case, which makes one request and returns its passes."""
    import numpy as np

    from evenstep_policy.observation import Observation
    from evenstep_policy.robots.built_in import DROID

    random = np.random.default_rng(0)
    state = {"joint_position": np.zeros((1, 7)), "gripper_position": np.zeros((1, 1))}
    images = zip(DROID.cameras.names, random.integers(0, 256, (3, 360, 640, 3), np.uint8), strict=True)
    views = Observation("lift it", None, dict(images), state)
    tiled = Observation("lift it", random.integers(0, 256, (256, 512, 3), np.uint8), state=state)

    def case(policy, observation, drawn_ahead):
        seeds = [int(random.integers(2**31))]

        def request():
            job = policy.prepare(observation, seeds.pop())
            seeds.append(int(random.integers(2**31)))
            if drawn_ahead:
                policy.expect_seed(seeds[0])
            while not job.done:
                policy.step([job])
            policy.finish(job)
            return job.forward_passes

        return request

    droid, libero = load({}, cache), load(LIBERO, cache)
    made = case(droid, views, False), case(droid, views, True), case(libero, tiled, False)
    return dict(zip(CASES, made, strict=True))


def answer():
    """Reads the name of a case, and writes what one of its requests cost."""
    with tempfile.TemporaryDirectory() as cache:
        cases = requests(Path(cache))
        for line in sys.stdin:
            request = cases[line.strip()]
            passes, started = request(), time.process_time()
            for _ in range(REQUESTS_A_TURN):
                request()
            print(json.dumps([(time.process_time() - started) / REQUESTS_A_TURN, passes]), flush=True)


def start(checkout):
    folders = [str(checkout / name) for name in ("policy", "engines", "service", "clients")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*folders, os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, "-P", __file__, "--answer"]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(process, name):
    print(name, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--beside", type=Path, help="another checkout")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--answer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not os.environ.get("NULL_GPU"):
        parser.error("run it with tests/null_gpu/python")
    if arguments.answer:
        return answer()
    with ExitStack() as stack:
        sides = [stack.enter_context(start(path)) for path in (ROOT, arguments.beside) if path]
        for name in CASES:
            turns = [[ask(side, name) for side in sides] for _ in range(arguments.rounds + 1)][1:]
            ms, passes = [1000 * median(each for each, _ in side) for side in zip(*turns, strict=True)], turns[0][0][1]
            line = f"{name}: {ms[0]:.1f} ms, {ms[0] / passes:.2f} for each of {passes} passes"
            if arguments.beside:
                line += f"; beside {ms[1]:.1f} ms, {ms[1] / passes:.2f}; ratio {ms[0] / ms[1]:.2f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
