"""Bounds the requests inside the server, in count and in bytes. Bulk work cannot take the robots' room."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from evenstep_client.protocol.images import MAX_IMAGE_PIXELS
from evenstep_service.errors import ServingError
from evenstep_service.runtime.priority.robots import MAX_ROBOT_PIXELS

_ROBOTS_BYTES = 0.5  # of the bound: what robots may hold however much bulk work does
_DECODED_BYTES, _RESIZING_BYTES = 3, 16  # of one pixel: as uint8 RGB, and as four float32 while its image is resized


@dataclass(eq=False)
class QueueSlot:
    requests: int
    size: int
    wait: bool
    is_robot: bool
    is_held: bool = False


@dataclass
class _Lane:
    requests: int = 0
    bytes: int = 0
    waiting: deque[tuple[QueueSlot, asyncio.Future[None]]] = field(default_factory=deque)


class Admission:
    """Use it from one event loop, but for `decoding`."""

    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self._max_requests, self._max_bytes = max_requests, max_bytes
        self._robots, self._bulk = _Lane(), _Lane()
        self._decoding_bytes, self._decoded = 0, threading.Condition()
        self._sample_bytes, self._sampled = 0, asyncio.Event()
        self.empty = threading.Event()  # no request waits, not even for its preparation or its rollout
        self.empty.set()

    @property
    def requests(self) -> int:
        return self._robots.requests + self._bulk.requests

    @property
    def bytes(self) -> int:
        return self._robots.bytes + self._bulk.bytes + self._decoding_bytes + self._sample_bytes

    @asynccontextmanager
    async def hold(self, requests: int, size: int, wait: bool, is_robot: bool = False) -> AsyncIterator[QueueSlot]:
        """Takes a slot, or without `wait` raises if none is free. Waiters go first, in order, robots before bulk."""
        slot = QueueSlot(requests, size, wait, is_robot)
        try:
            await self._enter(slot)
            yield slot
        finally:
            self._leave(slot)

    @contextmanager
    def decoding(self, pixels: Sequence[int]) -> Iterator[None]:
        """Counts the memory of one request's images while a worker thread decodes and resizes them.

        It blocks until they fit, or until no others are being decoded. A robot's are small, and never wait.
        """
        if sum(pixels) <= MAX_ROBOT_PIXELS:
            yield
            return
        # Decoding stops with an error after three of the largest images.
        size = _DECODED_BYTES * min(sum(pixels), 3 * MAX_IMAGE_PIXELS) + _RESIZING_BYTES * max(pixels)
        if size > self._max_bytes:
            got = f"got {sum(pixels) / 1e6:.1f} megapixels, which take about {size} bytes to decode"
            need = f"need smaller images, or a server whose --max-queued-bytes is above {self._max_bytes}"
            raise ServingError("INVALID_INPUT", f"{got}; {need}", "images")
        with self._decoded:
            self._decoded.wait_for(lambda: not self._decoding_bytes or self.bytes + size <= self._max_bytes)
            self._decoding_bytes += size
        try:
            yield
        finally:
            with self._decoded:
                self._decoding_bytes -= size
                self._decoded.notify_all()

    @asynccontextmanager
    async def sampling(self, size: int) -> AsyncIterator[None]:
        """Counts the memory of one request's samples after the first. It waits until they fit, or are the only ones."""
        if size > self._max_bytes:
            need = f"need fewer, or a server whose --max-queued-bytes is above {self._max_bytes}"
            raise ServingError("INVALID_INPUT", f"these samples take about {size} bytes; {need}", "num_samples")
        while self._sample_bytes and self.bytes + size > self._max_bytes:
            self._sampled.clear()
            await self._sampled.wait()
        self._sample_bytes += size
        try:
            yield
        finally:
            self._sample_bytes -= size
            self._sampled.set()

    async def move_to_bulk(self, slot: QueueSlot) -> None:
        """Admits anew a request that has turned out larger than a robot's."""
        self._leave(slot)
        slot.is_robot = False
        await self._enter(slot)

    async def _enter(self, slot: QueueSlot) -> None:
        lane = self._lane(slot)
        if not self._robots.waiting and not lane.waiting and self._fits(slot):
            self._set_held(slot, True)
        elif slot.wait:
            lane.waiting.append((slot, turn := asyncio.get_running_loop().create_future()))
            await turn
        else:
            raise ServingError("QUEUE_FULL", f"the queue is full with {self.requests} requests; try again or elsewhere")

    def _leave(self, slot: QueueSlot) -> None:
        if slot.is_held:
            self._set_held(slot, False)
        for lane in (self._robots, self._bulk):
            lane.waiting = deque(waiter for waiter in lane.waiting if not waiter[1].cancelled())
            while (
                lane.waiting and (lane is self._robots or not self._robots.waiting) and self._fits(lane.waiting[0][0])
            ):
                next_slot, turn = lane.waiting.popleft()
                self._set_held(next_slot, True)
                turn.set_result(None)

    def _fits(self, slot: QueueSlot) -> bool:
        if self._within_bounds(slot.requests, slot.size):
            return True
        if not slot.is_robot:  # the first needs room for only one request, or a large batch could never run
            has_room = not self.requests or self._within_bounds(1, slot.size // slot.requests)
            return has_room and not self._bulk.requests
        robots = self._robots
        most_bytes = max(self._max_bytes - self._bulk.bytes, self._max_bytes * _ROBOTS_BYTES)
        return not robots.requests or (robots.requests < self._max_requests and robots.bytes + slot.size <= most_bytes)

    def _within_bounds(self, requests: int, size: int) -> bool:
        return self.requests + requests <= self._max_requests and self.bytes + size <= self._max_bytes

    def _lane(self, slot: QueueSlot) -> _Lane:
        return self._robots if slot.is_robot else self._bulk

    def _set_held(self, slot: QueueSlot, is_held: bool) -> None:
        lane, sign = self._lane(slot), 1 if is_held else -1
        slot.is_held = is_held
        lane.requests += sign * slot.requests
        lane.bytes += sign * slot.size
        (self.empty.clear if self.requests else self.empty.set)()
