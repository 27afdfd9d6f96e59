"""With this folder on its path, a builder process gets a backend that writes a few bytes and imports no torch."""

import os
import sys
import time
from types import ModuleType


class ToyBackend:
    def build(self, spec, folder):
        (folder / "pid").write_text(str(os.getpid()))
        if spec.ballast:
            assert len(b"x" * spec.ballast) == spec.ballast
        if spec.fault == "error":
            raise RuntimeError("unsupported layer")
        if spec.fault == "crash":
            os._exit(3)
        while spec.gate is not None and not spec.gate.exists():
            time.sleep(0.01)
        try:
            (folder / "engine.bin").write_bytes(bytes(range(256)) * 64)
        except OSError as error:
            raise RuntimeError("the export failed") from error  # as exporters wrap it


backends = sys.modules["evenstep_engines.backends"] = ModuleType("evenstep_engines.backends")
backends.get_backend = lambda name: ToyBackend()
