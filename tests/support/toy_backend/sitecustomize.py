"""With this folder on its path, a builder process gets a backend that writes a few bytes and imports no torch."""

import os
import signal
import sys
import time
from types import ModuleType

ERRORS = {
    "error": RuntimeError("unsupported layer"),
    "out of memory": RuntimeError("Cuda Runtime (out of memory)"),
    "missing file": FileNotFoundError("no such file"),
    "missing package": ImportError("no exporter"),
}
SIGNALS = {"killed": signal.SIGKILL, "stopped": signal.SIGTERM}


class ToyBackend:
    def build(self, spec, folder):
        (folder / "pid").write_text(str(os.getpid()))
        if spec.ballast:
            assert len(b"x" * spec.ballast) == spec.ballast
        if spec.fault in ERRORS:
            raise ERRORS[spec.fault]
        if spec.fault in SIGNALS:
            os.kill(os.getpid(), SIGNALS[spec.fault])
        if spec.fault == "crash":
            os._exit(3)
        while spec.gate is not None and not spec.gate.exists():
            time.sleep(0.01)
        try:
            (folder / "engine.bin").write_bytes(bytes(range(256)) * 64)
        except OSError as error:
            raise RuntimeError("the export failed") from error  # as exporters wrap it


class TwoStepBackend(ToyBackend):
    def export(self, spec, folder):
        self.build(spec, folder)

    def compile(self, spec, folder, cache_folder):
        exporter = (folder / "pid").read_text()
        (folder / "pids").write_text(f"{exporter} {os.getpid()} {os.path.exists(f'/proc/{exporter}')}")


backends = sys.modules["evenstep_engines.backends"] = ModuleType("evenstep_engines.backends")
backends.get_backend = lambda name: TwoStepBackend() if name == "two_steps" else ToyBackend()
