"""`evenstep serve` from launch to ready on the null GPU, with default flags beside `--backend torch-uncompiled`.

    tests/null_gpu/python -m benchmarks.cold_start

Each backend starts with empty caches, and then again with what that start left. The model has Edge's width.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path
from statistics import median

from evenstep_policy.cosmos3.checkpoint.synthetic import synthetic_checkpoint
from scripts.gpu_parts.weights import write_checkpoint
from tests.null_gpu.card import ON_NULL_GPU
from tests.support.server import Server

BACKENDS = {"default": [], "torch-uncompiled": ["--backend", "torch-uncompiled"]}
GOALS = {"first start": 2.5, "restart": 1.5}


def start(checkpoint, flags, caches):
    """Seconds until the server is ready, and its log."""
    folders = {"TRITON_CACHE_DIR": str(caches / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor")}
    started = time.perf_counter()
    with Server("--checkpoint", checkpoint, *flags, cache_dir=caches / "engines", env=folders, timeout=900) as server:
        seconds = time.perf_counter() - started
        assert "FALLING BACK" not in server.log, server.log
        return seconds, server.log


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not ON_NULL_GPU:
        parser.error("run it with tests/null_gpu/python")
    times = {kind: {name: [] for name in BACKENDS} for kind in GOALS}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_checkpoint(synthetic_checkpoint("edge", arguments.layers), checkpoint := folder / "edge")
        for turn in range(arguments.rounds):
            for name in list(BACKENDS)[:: -1 if turn % 2 else 1]:
                for kind in GOALS:
                    seconds, log = start(checkpoint, BACKENDS[name], folder / f"{name}-{turn}")
                    times[kind][name].append(seconds)
                    backend, phases = re.search(r"\(edge\): ([\w-]+)", log)[1], re.search("by phase: (.*)", log)[1]
                    print(f"{kind} of {backend}: {seconds:.1f} s ({phases})", flush=True)
        written = [path for path in folder.glob("*/inductor/**/*") if path.is_file()]
    for kind, goal in GOALS.items():
        ours, plain = (median(seconds) for seconds in times[kind].values())
        print(f"{kind}: {ours:.1f} s beside {plain:.1f} s, {ours / plain:.2f}x (goal: at most {goal}x)")
    print(f"Inductor's cache holds {len(written)} files" if written else "Inductor's cache stayed empty")


if __name__ == "__main__":
    main()
