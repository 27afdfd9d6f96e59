"""The real cache and builder process around a toy backend. `main` fetches one engine, in a process of its own."""

import logging
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

from evenstep_engines.cache.build_process import Builder
from evenstep_engines.cache.engines import EngineCache
from evenstep_engines.errors import CacheError
from evenstep_engines.observer import Observer

TOY_BACKEND = Path(__file__).with_name("toy_backend")
IDENTITY = {
    "graph": "encode",
    "backend": "toy",
    "geometry": [96, 128],
    "weights": "first",
    "precision": "bf16",
    "backend_version": "toy 1",
}


class Events(Observer):
    def __init__(self):
        self.seen = []

    def built(self, graph, seconds):
        self.seen.append("built")

    def rebuilt(self, graph, reason):
        self.seen.append(reason)


def toy_spec(source="robot", gate=None, fault=None, ballast=0):
    checkpoint = SimpleNamespace(name=source)
    return SimpleNamespace(
        graph="encode", name="encode", checkpoint=checkpoint, gate=gate, fault=fault, ballast=ballast
    )


def fetch(folder, spec=None, may_build=True, identity=IDENTITY, retry_failed=False, tensors=None, **changes):
    """The entry, and what the observer was told."""
    events = Events()
    with ExitStack() as stack:
        cache = EngineCache(folder, events, may_build, retry_failed)
        entry = cache.fetch(spec or toy_spec(), identity | changes, Builder(stack), tensors)
    return entry, events.seen


def flip_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def main(folder, gate=None):
    sys.path.insert(0, str(TOY_BACKEND))
    logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(message)s")
    try:
        entry, _ = fetch(Path(folder), toy_spec(gate=gate and Path(gate)))
    except CacheError as error:
        sys.exit(f"CacheError: {error}")
    print("fresh" if entry.fresh else "cached")
