"""Builds TensorRT engines for a published shape with seeded random weights, and prints the time and peak memory."""

import argparse
import resource
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from evenstep_engines import store
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import build_engines
from evenstep_policy.cosmos3.checkpoint.synthetic import PUBLISHED, synthetic_checkpoint

_SAMPLE_SECONDS = 0.2
_GIB = 2**30


class Peaks(Observer):
    """Samples the sum over this process and all below it, and prints the peaks of each graph's build."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._peaks = folder, (0, 0, 0)
        threading.Thread(target=self._watch, daemon=True).start()

    def built(self, graph: str, seconds: float) -> None:
        (resident, private, disk), self._peaks = (peak / _GIB for peak in self._peaks), (0, 0, 0)
        print(
            f"{graph}: built in {seconds:.0f} s; peaks: {resident:.2f} GiB resident, "
            f"{private:.2f} GiB without mapped files, {disk:.2f} GiB of disk",
            flush=True,
        )

    def _watch(self) -> None:
        while not threading.Event().wait(_SAMPLE_SECONDS):
            resident = mapped = 0
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    memory = process.memory_info()
                    resident, mapped = resident + memory.rss, mapped + memory.shared
            disk = sum(map(store.size_bytes, store.drafts(self._folder / store.ENGINES_FOLDER)))
            peaks = self._peaks
            self._peaks = max(peaks[0], resident), max(peaks[1], resident - mapped), max(peaks[2], disk)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=PUBLISHED)
    checkpoint = synthetic_checkpoint(parser.parse_args().shape)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for entry in build_engines(checkpoint, {}, EngineOptions("tensorrt", cache_dir=folder), Peaks(folder)):
            print(f"{entry.graph}: {entry.size_bytes / 2**20:.0f} MiB")
    # The kernel's own count, which cannot miss a peak between two samples.
    builders = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = builders.ru_utime + builders.ru_stime
    print(f"builders: {seconds:.0f} CPU s; the largest peaked at {builders.ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
