"""Bounds the memory of messages on the OpenPI and HTTP ports: those larger than a robot's take turns."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from evenstep_service.config.options import ServingOptions
from evenstep_service.errors import ServingError
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.allocator import return_freed_memory

_ROBOT_BYTES = 10 * 2**20  # three raw 720p views are 8.3 MB
_HUGE_BYTES = 32 * 2**20
# While others wait for its turn, a sender must keep up this rate, taken over this long.
_MIN_BYTES_PER_SECOND = 2**20
_STALL_SECONDS = 3.0


def let_go(failure: ServingError) -> None:
    """Drops a failure's tracebacks, which would hold the refused message until some later garbage collection."""
    error: BaseException | None = failure
    while error is not None and failure.code != "INTERNAL":  # other requests may have yet to log that one
        error.__traceback__ = None
        error = error.__context__


def trim_heap_for(size: int) -> None:
    """Frees the holes that a huge message's pieces have left in the heap, since its copies will not fit them."""
    if size > _HUGE_BYTES:
        return_freed_memory()


def count_turns(options: ServingOptions) -> int:
    """How many of the largest messages fit in `--max-queued-bytes`, or else one."""
    return max(1, options.max_queued_bytes // options.max_message_bytes)


class Intake:
    """The turns that both ports share. Use it from one event loop."""

    def __init__(self, options: ServingOptions, metrics: Metrics) -> None:
        self.turns = asyncio.Semaphore(count_turns(options))
        self.waiting, self.metrics = 0, metrics


class Sender:
    """Counts what one connection has sent since its last answer. `drop` closes the connection."""

    def __init__(self, intake: Intake, drop: Callable[[], None]) -> None:
        self._intake, self._drop = intake, drop
        self._bytes, self._announced, self._is_answering = 0, 0, False
        self._watch: asyncio.TimerHandle | None = None  # set while it has a turn

    @property
    def needs_turn(self) -> bool:
        """Whether reading must stop until `take_turn` has returned."""
        return max(self._bytes, self._announced) > _ROBOT_BYTES and self._watch is None

    def announce(self, size: int) -> None:
        """Notes the size that a message states at its start, so that a large one waits before it is read."""
        if not self._bytes:
            self._announced = size

    def count(self, size: int) -> None:
        self._bytes += size
        self._intake.metrics.message_bytes.inc(size)

    async def take_turn(self) -> None:
        self._intake.waiting += 1
        try:
            await self._intake.turns.acquire()
        finally:
            self._intake.waiting -= 1
        self._keep_watch()

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Surrounds the work on a whole message, and then releases it. That time is not held against the sender."""
        trim_heap_for(self._bytes)
        self._is_answering = True
        try:
            yield
        finally:
            self._is_answering = False
            self.release()

    def release(self) -> None:
        self.count(-self._bytes)
        self._announced = 0
        if self._watch is not None:
            self._watch.cancel()
            self._watch = None
            self._intake.turns.release()

    def _keep_watch(self) -> None:
        due = self._bytes + _MIN_BYTES_PER_SECOND * _STALL_SECONDS
        self._watch = asyncio.get_running_loop().call_later(_STALL_SECONDS, self._drop_if_stalled, due)

    def _drop_if_stalled(self, due_bytes: float) -> None:
        if self._bytes < due_bytes and self._intake.waiting and not self._is_answering:
            self._intake.metrics.stalled_connections.inc()
            self._drop()
        else:
            self._keep_watch()
