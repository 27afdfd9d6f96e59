"""Memory for messages, taken when a message announces its size and before its bytes are read. All ports share it."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from evenstep_service.errors import ServingError
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.allocator import return_freed_memory

OWN_BYTES = 2 * 2**20  # each connection's own room, whatever the others hold; a raw composite image takes half
_ROBOT_BYTES = 10 * 2**20  # three raw 720p views are 8.3 MB
_BULK_SHARE = 0.75
_HUGE_BYTES = 32 * 2**20
_BOOKKEEPING_BYTES = 1024  # so that empty messages are not free
# While others need its room, a message in transit must keep up this rate, and may pause for this long.
_MIN_BYTES_PER_SECOND = 2**20
_STALL_SECONDS = 3.0


def let_go(failure: ServingError) -> None:
    """Its tracebacks hold the refused message in a cycle, which would last until some later garbage collection."""
    error: BaseException | None = failure
    while error is not None and failure.code != "INTERNAL":  # other requests may have yet to log that one
        error.__traceback__ = None
        error = error.__context__


class _Lane(Enum):
    """By all that a connection holds, so that many small messages at once are bulk too."""

    OWN = auto()
    ROBOT = auto()
    BULK = auto()


@dataclass(eq=False)
class Sender:
    """One connection. `drop` closes it."""

    drop: Callable[[], None]
    held: int = 0


@dataclass(eq=False)
class Reservation:
    """One message's room, from its first byte until `release` or the end of a `with` block."""

    _intake: "Intake"
    sender: Sender
    size: int
    lane: _Lane
    due: float = math.inf  # time.monotonic() at which it counts as stalled
    granted: Callable[[], None] | None = None  # set while it waits

    def moved(self, count: int) -> None:
        self.due = min(self.due + count / _MIN_BYTES_PER_SECOND, time.monotonic() + _STALL_SECONDS)

    def settle(self) -> None:
        """From here on it waits for the server, which is no fault of its sender."""
        self.due = math.inf
        if self.size > _HUGE_BYTES:  # its copies will not fit the holes that its pieces have left in the heap
            return_freed_memory()

    def release(self) -> None:
        self._intake.release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Intake:
    """Use it from one event loop.

    A message gets all its room at once and an empty lane takes anything, so two never wait for each other.
    """

    def __init__(self, max_bytes: int, metrics: Metrics) -> None:
        self._limits = {_Lane.ROBOT: max_bytes, _Lane.BULK: _BULK_SHARE * max_bytes}
        self._metrics = metrics
        self._reservations: set[Reservation] = set()
        self._bytes = Counter(dict.fromkeys(_Lane, 0))
        self._waiting: dict[_Lane, deque[Reservation]] = {lane: deque() for lane in self._limits}
        self._watch: asyncio.TimerHandle | None = None
        metrics.message_bytes.set_function(self._bytes.total)

    def take(self, sender: Sender, size: int) -> Reservation:
        """Raises `ServingError` if there is no room."""
        reservation = self._reservation(sender, size)
        if not self._admit(reservation):
            problem = f"the queue is full, with no room for a message of {size} bytes; try again or elsewhere"
            raise ServingError("QUEUE_FULL", problem)
        return reservation

    def take_or_wait(self, sender: Sender, size: int, granted: Callable[[], None]) -> Reservation:
        """If the reservation comes back with `granted` set, read no more until that is called."""
        reservation = self._reservation(sender, size)
        if not self._admit(reservation):
            reservation.granted = granted
            self._waiting[reservation.lane].append(reservation)
            self._keep_watch()
        return reservation

    def charge_reply(self, sender: Sender, size: int) -> Reservation:
        """For a reply until its client has read it. It exists already, so those who left theirs unread make way."""
        reservation = self._reservation(sender, size)
        if not self._fits(reservation):
            self._drop_stalled()
        self._grant(reservation)
        reservation.due += size / _MIN_BYTES_PER_SECOND
        return reservation

    def shrink(self, reservation: Reservation, size: int) -> None:
        """For a message that turns out smaller than the room that it took."""
        if reservation in self._reservations:
            self._count(reservation, size + _BOOKKEEPING_BYTES - reservation.size)
            reservation.size = size + _BOOKKEEPING_BYTES
            self._wake()

    def release(self, reservation: Reservation) -> None:
        if reservation.granted is not None:
            reservation.granted = None
            self._waiting[reservation.lane].remove(reservation)
        elif reservation in self._reservations:
            self._reservations.remove(reservation)
            self._count(reservation, -reservation.size)
        self._wake()

    def _reservation(self, sender: Sender, size: int) -> Reservation:
        size += _BOOKKEEPING_BYTES
        held = sender.held + size
        lane = _Lane.OWN if held <= OWN_BYTES else _Lane.ROBOT if held <= _ROBOT_BYTES else _Lane.BULK
        return Reservation(self, sender, size, lane)

    def _admit(self, reservation: Reservation) -> bool:
        if not self._fits(reservation):
            self._drop_stalled()
        if self._waiting.get(reservation.lane) or not self._fits(reservation):
            return False
        self._grant(reservation)
        return True

    def _fits(self, reservation: Reservation) -> bool:
        if reservation.lane is _Lane.OWN or not self._bytes[reservation.lane]:
            return True
        return self._bytes[_Lane.ROBOT] + self._bytes[_Lane.BULK] + reservation.size <= self._limits[reservation.lane]

    def _grant(self, reservation: Reservation) -> None:
        self._reservations.add(reservation)
        self._count(reservation, reservation.size)
        reservation.due = time.monotonic() + _STALL_SECONDS

    def _count(self, reservation: Reservation, size: int) -> None:
        self._bytes[reservation.lane] += size
        reservation.sender.held += size

    def _wake(self) -> None:
        for waiting in self._waiting.values():
            while waiting and self._fits(waiting[0]):
                reservation = waiting.popleft()
                self._grant(reservation)
                granted, reservation.granted = reservation.granted, None
                assert granted is not None
                asyncio.get_running_loop().call_soon(granted)

    def _drop_stalled(self) -> None:
        now = time.monotonic()
        stalled = [
            reservation
            for reservation in self._reservations
            if reservation.lane is not _Lane.OWN and reservation.due < now
        ]
        for sender in {reservation.sender for reservation in stalled}:
            self._metrics.stalled_connections.inc()
            sender.drop()
        for reservation in stalled:
            self.release(reservation)

    def _keep_watch(self) -> None:
        def look() -> None:
            self._watch = None
            if any(self._waiting.values()):
                self._drop_stalled()
                self._keep_watch()

        if self._watch is None:
            self._watch = asyncio.get_running_loop().call_later(_STALL_SECONDS / 3, look)
