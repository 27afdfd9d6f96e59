"""Builds engines in a subprocess, which keeps the exporter's memory and its hold on the GIL away from serving."""

import gc
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from evenstep_engines.backends import get_backend
from evenstep_engines.backends.base import GraphSpec
from evenstep_policy.errors import EvenstepError

logger = logging.getLogger(__name__)


class BuildError(EvenstepError):
    """An engine could not be built or stored."""


class Builder:
    """One process for any number of engines, started on the first. It ends when this process does, however that is."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._worker: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None

    def build(self, backend: str, spec: GraphSpec, folder: Path) -> None:
        self._worker = self._worker or self._stack.enter_context(_worker())
        process, log = self._worker
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps((backend, spec, folder)))
            process.stdin.flush()
            problem = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError):
            killed = process.wait() == -signal.SIGKILL
            problem = "the builder was killed, perhaps for lack of memory" if killed else "the builder crashed"
        if problem is not None:
            log.seek(0)
            logger.debug("the builder's output:\n%s", log.read().decode(errors="replace"))
            raise BuildError(f"cannot build the {spec.graph} engine for {backend}: {problem}")


@contextmanager
def _worker() -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    # -P keeps the working directory off the path; the path itself lets a checkout that was never installed build.
    command, path = [sys.executable, "-P", "-m", __name__], os.pathsep.join(sys.path)
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=os.environ | {"PYTHONPATH": path}
        )
        try:
            yield process, log
        finally:
            process.kill()
            with suppress(BrokenPipeError):
                process.communicate()


def _serve_builds() -> None:
    gc.set_threshold(1_000_000)  # tracing makes millions of small objects, and the default rescans them constantly
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # exporters print
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    orders: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_read_orders, args=(orders,), daemon=True).start()
    while True:
        backend, spec, folder = orders.get()
        problem = None
        try:
            get_backend(backend).build(spec, folder)
        except Exception as error:
            traceback.print_exc()
            problem = _first_cause(error)
        replies.write(pickle.dumps(problem))
        gc.collect()  # the last graph's weights sit in reference cycles


def _read_orders(orders: SimpleQueue[Any]) -> None:
    try:
        while True:
            orders.put(pickle.load(sys.stdin.buffer))  # only ever from our own parent
    finally:
        os._exit(1)  # the parent has gone, so nobody wants the engine


def _first_cause(error: BaseException) -> str:
    while not isinstance(error, EvenstepError) and error.__cause__ is not None:
        error = error.__cause__
    text = str(error) if isinstance(error, EvenstepError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())[:500]


if __name__ == "__main__":
    _serve_builds()
