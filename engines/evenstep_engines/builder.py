"""Builds engines in a subprocess, which keeps the exporter's memory and its hold on the GIL away from serving."""

import errno
import gc
import logging
import os
import pickle
import re
import resource
import shutil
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
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from evenstep_engines.errors import EngineError
from evenstep_policy.errors import EvenstepError

if TYPE_CHECKING:
    from evenstep_engines.backends.base import GraphSpec

logger = logging.getLogger(__name__)

_NICENESS = 3
_RETIRE_AFTER_BYTES = 2 * 2**30  # the allocator keeps what a build peaked at, and only exiting gives it back
_FULL_BELOW_BYTES = 2**16
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written")  # numpy's `tofile` gives no errno


class BuildError(EngineError):
    """An engine could not be built."""


class _Reply(NamedTuple):
    problem: str | None
    disk_errno: int | None
    peak_bytes: int


class Builder:
    """One process for many engines, started on the first. It ends when this process does, however that is."""

    def __init__(self, stack: ExitStack, retire_after_bytes: int = _RETIRE_AFTER_BYTES) -> None:
        self._stack, self._retire_after_bytes = stack.enter_context(ExitStack()), retire_after_bytes
        self._worker: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None

    def build(self, backend: str, spec: "GraphSpec", folder: Path) -> None:
        """Raises OSError if the disk cannot take the engine, because no other backend would fare better."""
        self._worker = self._worker or self._stack.enter_context(_worker())
        process, log = self._worker
        reply = _ask(process, (backend, spec, folder))
        if reply.problem is not None:
            log.seek(0)
            logger.debug("the builder's output:\n%s", log.read().decode(errors="replace"))
        if reply.problem is not None or reply.peak_bytes > self._retire_after_bytes:
            self._worker = None
            self._stack.close()
        if reply.problem is None:
            return
        # Native code may report a full disk as any error at all, or crash on it.
        if code := reply.disk_errno or (shutil.disk_usage(folder).free < _FULL_BELOW_BYTES and errno.ENOSPC):
            raise OSError(code, os.strerror(code))
        raise BuildError(f"cannot build the {spec.graph} engine for {backend}: {reply.problem}")


def _ask(process: subprocess.Popen[bytes], order: tuple[Any, ...]) -> _Reply:
    assert process.stdin and process.stdout
    try:
        process.stdin.write(pickle.dumps(order))
        process.stdin.flush()
        return _Reply(*pickle.load(process.stdout))
    except (EOFError, BrokenPipeError):
        killed = process.wait() == -signal.SIGKILL
        problem = "the builder was killed, perhaps for lack of memory" if killed else "the builder crashed"
        return _Reply(problem, None, 0)


@contextmanager
def _worker() -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    # -P keeps the working directory off the path; the path itself lets a checkout that was never installed build.
    command, path = [sys.executable, "-P", "-m", __name__], os.pathsep.join(sys.path)
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=os.environ | {"PYTHONPATH": path}
        )
        try:
            _rank_below_serving(process.pid)
            yield process, log
        finally:
            process.kill()
            with suppress(BrokenPipeError):
                process.communicate()


def _rank_below_serving(pid: int) -> None:
    """When memory runs out the kernel should end the build, not the policy that is serving."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
    with suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")


def _serve_builds() -> None:
    gc.set_threshold(1_000_000)  # tracing makes millions of small objects, and the default rescans them constantly
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # exporters print
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    orders: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_read_orders, args=(orders,), daemon=True).start()
    while True:
        replies.write(pickle.dumps(tuple(_build(*orders.get()))))  # the parent cannot name a class of __main__
        gc.collect()  # the last graph's weights sit in reference cycles


def _build(backend: str, spec: "GraphSpec", folder: Path) -> _Reply:
    from evenstep_engines.backends import get_backend  # imports torch

    try:
        get_backend(backend).build(spec, folder)
    except Exception as error:
        with suppress(OSError):  # the log may be on the disk that is full
            traceback.print_exc()
        return _Reply(_first_cause(error), _disk_errno(error), _peak_bytes())
    return _Reply(None, None, _peak_bytes())


def _disk_errno(error: BaseException | None) -> int | None:
    while error is not None:
        if isinstance(error, OSError) and (error.errno in _NO_ROOM or _SHORT_WRITE.search(str(error))):
            return error.errno or errno.ENOSPC
        error = error.__cause__ or error.__context__
    return None


def _peak_bytes() -> int:
    with suppress(OSError):  # preferred, because on Linux getrusage starts from the parent's peak
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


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
