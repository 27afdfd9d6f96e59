"""Calls functions in another process, where a crash, a hang or a ruined CUDA context costs only that call."""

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
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

_NICENESS = 3


class CallFailed(Exception):
    """Says in one line what became of a call. `status` is the exit status, if the process ended by itself."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Worker:
    """A process that starts with the first call, and anew after a failure or `close`. It ends when this one does."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., T], *arguments: Any, seconds: float | None = None) -> T:
        """Returns the function's result, or raises `CallFailed`. All that goes either way is pickled."""
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        result: Any = None
        try:
            # Twice, so that the imports that unpickling makes, and their errors, belong to the call.
            process.stdin.write(pickle.dumps(pickle.dumps((function, arguments))))
            process.stdin.flush()
            has_replied = wait([process.stdout.fileno()], seconds)
            problem, result = pickle.load(process.stdout) if has_replied else (f"it took more than {seconds} s", None)
        except (EOFError, BrokenPipeError):
            ending = "was killed, perhaps for lack of memory" if process.wait() == -signal.SIGKILL else "crashed"
            problem = f"its process {ending}"
        if problem is None:
            return result
        failure = CallFailed(problem, process.returncode)
        self.close()
        raise failure

    def close(self) -> None:
        """Ends the process, and returns once it has given up its memory."""
        if self._process is None:
            return
        process, self._process = self._process, None
        process.kill()
        with suppress(BrokenPipeError):
            process.communicate()
        with self._log:
            self._log.seek(0)
            logger.debug("the worker's output:\n%s", self._log.read().decode(errors="replace"))

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        # -P keeps the working directory off the path; the path itself lets a checkout that was never installed run.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        with suppress(OSError):  # when memory runs out, the kernel should end the worker and not a server
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
        with suppress(OSError):  # a policy that is serving needs the cores more
            os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
        return process


def _serve_calls() -> NoReturn:
    gc.set_threshold(1_000_000)  # tracing makes millions of small objects, and the default rescans them constantly
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # exporters and compilers print
    calls: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_calls, args=(calls,), daemon=True).start()
    while True:
        replies.write(pickle.dumps(_answer(calls.get())))
        replies.flush()
        gc.collect()  # a graph's weights sit in reference cycles


def _read_calls(calls: SimpleQueue[bytes]) -> None:
    try:
        with os.fdopen(os.dup(0), "rb") as parent:
            while True:
                calls.put(pickle.load(parent))  # only ever from our own parent
    finally:
        os._exit(1)  # the parent has gone, so nobody wants the result, even in the middle of a call


def _answer(call: bytes) -> tuple[str | None, Any]:
    try:
        function, arguments = pickle.loads(call)
        return None, function(*arguments)
    except Exception as error:
        traceback.print_exc()
        return " ".join(f"{type(error).__name__}: {error}".split())[:500], None


if __name__ == "__main__":
    _serve_calls()
