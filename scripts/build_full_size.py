"""Builds TensorRT engines for a published shape with seeded random weights, and prints the time and peak memory."""

import argparse
import resource
import tempfile
from pathlib import Path

from evenstep_engines.events import Observer
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup import build_engines
from evenstep_policy.checkpoint.synthetic import PUBLISHED, synthetic_checkpoint


class PrintTimes(Observer):
    def built(self, graph: str, seconds: float) -> None:
        print(f"{graph}: built in {seconds:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=PUBLISHED)
    checkpoint = synthetic_checkpoint(parser.parse_args().shape)
    with tempfile.TemporaryDirectory() as folder:
        for entry in build_engines(checkpoint, {}, EngineOptions("tensorrt", cache_dir=Path(folder)), PrintTimes()):
            print(f"{entry.graph}: {entry.size_bytes / 2**20:.0f} MiB")
    builder = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"builder: {builder.ru_utime + builder.ru_stime:.0f} CPU s, peak memory {builder.ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    main()
