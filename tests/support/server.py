"""A real `evenstep serve` process on free loopback ports."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

EVENSTEP = [sys.executable, "-m", "evenstep_service"]
FREE_PORTS = {"EVENSTEP_GRPC_PORT": "0", "EVENSTEP_OPENPI_PORT": "0", "EVENSTEP_METRICS_PORT": "0"}
QUICK_TORCH = ["--backend", "torch", "--max-rows", "2", "--prompt-buckets", "256"]  # no export, and few shapes to warm


def environment(extra=None):
    """This process's environment without the developer's own EVENSTEP_* settings."""
    return {name: value for name, value in os.environ.items() if not name.startswith("EVENSTEP_")} | (extra or {})


def run_evenstep(*arguments, env=None, timeout=300):
    command = [*EVENSTEP, *map(str, arguments)]
    variables = environment(FREE_PORTS | (env or {}))
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=timeout)


class Metrics(dict):
    """One scrape: {(sample name, frozenset of label pairs): value}."""

    def total(self, name, **labels):
        """The sum over the series that have these labels. A metric that is absent is an error, not zero."""
        values = [value for (sample, pairs), value in self.items() if sample == name and set(labels.items()) <= pairs]
        assert values, f"no series {name} {labels}"
        return sum(values)


class Server:
    """`with Server("--checkpoint", path, cache_dir=cache) as server:` enters once ready, or once listening."""

    def __init__(self, *flags, cache_dir=None, env=None, command=EVENSTEP, wait_ready=True, timeout=300):
        self._flags = [*map(str, flags), *(["--cache-dir", str(cache_dir)] if cache_dir else [])]
        self._command, self._env, self._wait_ready, self._timeout = command, env or {}, wait_ready, timeout

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="evenstep-server-")
        self._log_path, self._final_log = Path(self._folder.name, "log"), None
        defaults = FREE_PORTS | {"EVENSTEP_CACHE_DIR": self._folder.name}
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*map(str, self._command), "serve", *self._flags],
                env=environment(defaults | self._env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            self.grpc_address = self.wait_for_log(r"gRPC on (\S+:\d+)")[1]
            self.openpi_address = self.wait_for_log(r"OpenPI on wss?://(\S+:\d+)")[1]
            self.metrics_address = self.wait_for_log(r"metrics on http://(\S+:\d+)/metrics")[1]
            if self._wait_ready:
                self.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # the group is this server and its engine builders
        self.process.wait()
        self._final_log = self.log
        self._folder.cleanup()

    @property
    def log(self):
        return self._log_path.read_text(errors="replace") if self._final_log is None else self._final_log

    def wait_until_ready(self):
        self.wait_for_log(r"INFO ready")

    def wait_for_log(self, pattern):
        deadline = time.monotonic() + self._timeout
        while True:
            exited = self.process.poll() is not None
            if found := re.search(pattern, self.log):
                return found
            assert not exited, f"the server exited with {self.process.returncode}:\n{self.log}"
            assert time.monotonic() < deadline, f"no {pattern!r} after {self._timeout} s:\n{self.log}"
            time.sleep(0.02)

    def get(self, path):
        """(status, text) from the metrics port."""
        connection = HTTPConnection(self.metrics_address, timeout=30)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def metrics(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return Metrics({(sample.name, frozenset(sample.labels.items())): sample.value for sample in samples})
