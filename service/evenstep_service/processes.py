"""Ends the child processes that commands start."""

import os
import signal
import subprocess
from contextlib import suppress
from typing import Any

_STOP_SECONDS = 20


def reap(process: subprocess.Popen[Any]) -> None:
    """For a child that leads its own session and has been told to stop. Its engine builders are in its group."""
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
