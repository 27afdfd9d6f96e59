"""Takes exchanges from the event loop without waiting, and writes them on a thread of its own."""

import errno
import logging
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from evenstep_client.protocol.messages import Request
from evenstep_client.v1.recording_pb2 import RecordedPolicy
from evenstep_policy.errors import SettingsError
from evenstep_policy.robots.base import RobotSpec
from evenstep_service.config.options import ServingOptions
from evenstep_service.observability.metrics import Metrics
from evenstep_service.observability.terminal import one_line
from evenstep_service.storage.recording.files import OverSizeCap, RotatingFiles
from evenstep_service.storage.recording.messages import Exchange, exchange_to_proto, policy_to_proto

if TYPE_CHECKING:
    from evenstep_engines.startup.policy import LoadedPolicy

logger = logging.getLogger(__name__)

MAX_WAITING_BYTES = 128 * 2**20
_EXCHANGE_BYTES = 32 * 1024  # its actions and Python objects; this also bounds the number waiting
_CLOSE_SECONDS = 5
_SECONDS_BETWEEN_WARNINGS = 60


class Recorder:
    def __init__(self, options: ServingOptions, metrics: Metrics) -> None:
        assert options.record is not None
        self._files = RotatingFiles(_writable(Path(options.record)), options.record_max_bytes)
        self._metrics = metrics
        self._policies: dict[str, tuple[RobotSpec, RecordedPolicy]] = {}  # the latest, by name
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._accepted_bytes = self._released_bytes = 0  # one thread writes each, so they need no lock
        self._next_warning = 0.0
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)  # a disk may hang for good
        self._thread.start()

    def record(self, name: str, loaded: "LoadedPolicy", robot: RobotSpec, on_limit: str, exchange: Exchange) -> None:
        """Call it from one thread. It does no I/O, and keeps no hold on `loaded`."""
        size = _EXCHANGE_BYTES + _held_bytes(exchange.request)
        if self._accepted_bytes - self._released_bytes + size > MAX_WAITING_BYTES:
            self._metrics.dropped_records.labels("queue_full").inc()
            return
        described, policy = self._policies.get(name) or (None, RecordedPolicy())
        if described is not robot or policy.info.policy_fingerprint != loaded.fingerprint:
            self._policies[name] = robot, (policy := policy_to_proto(name, loaded, robot, on_limit))
        self._accepted_bytes += size
        self._queue.put(partial(self._write, policy, exchange, time.time_ns(), size))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive():
            logger.warning("recording: the disk is too slow; leaving the last file unfinished")

    def _run(self) -> None:
        while write := self._queue.get():
            write()
            del write  # an idle recorder should not hold its last image
        try:
            self._files.close()
        except OSError as error:
            logger.warning("recording: cannot finish the last file: %s", one_line(str(error)))

    def _write(self, policy: RecordedPolicy, exchange: Exchange, answered_ns: int, size: int) -> None:
        try:
            request = exchange_to_proto(exchange, policy.info).SerializeToString()
            self._files.write(policy, request, answered_ns - round(exchange.timings_s["total"] * 1e9), answered_ns)
        except OverSizeCap:
            self._drop("size_cap", "--record-max-bytes leaves no room beside the files that are being written")
        except Exception as error:
            is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            self._drop("disk_full" if is_full else "write_error", str(error))
        else:
            self._metrics.recorded.inc()
        self._released_bytes += size

    def _drop(self, reason: str, cause: str) -> None:
        self._metrics.dropped_records.labels(reason).inc()
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            logger.warning("recording: dropping requests (%s): %s", reason, one_line(cause))


def _writable(folder: Path) -> Path:
    folder = folder.expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingsError(f"--record: cannot make {folder}: {error.strerror}; need a folder") from None
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise SettingsError(f"--record: cannot write to {folder}; need a folder that this user may write to")
    return folder


def _held_bytes(request: Request) -> int:
    """An array that is a view of a message keeps all of that message alive."""
    sizes = {}
    for value in (*vars(request).values(), *request.images.values(), *request.state.values()):
        owner: Any = value
        while isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        if isinstance(owner, memoryview):
            owner = owner.obj
        if isinstance(owner, np.ndarray | bytes | bytearray | str):
            sizes[id(owner)] = owner.nbytes if isinstance(owner, np.ndarray) else len(owner)
    return sum(sizes.values())
