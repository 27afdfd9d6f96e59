"""Bounds the requests inside the server, in count and in bytes. Bulk work cannot take the robots' room."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from evenstep_service.errors import ServingError

_ROBOTS_BYTES = 0.5  # of the bound: what robots may hold however much bulk work does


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
    """Use it from one event loop."""

    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self._max_requests, self._max_bytes = max_requests, max_bytes
        self._robots, self._bulk = _Lane(), _Lane()
        self.empty = threading.Event()  # any thread may wait for this
        self.empty.set()

    @property
    def requests(self) -> int:
        return self._robots.requests + self._bulk.requests

    @property
    def bytes(self) -> int:
        return self._robots.bytes + self._bulk.bytes

    @asynccontextmanager
    async def hold(self, requests: int, size: int, wait: bool, is_robot: bool = False) -> AsyncIterator[QueueSlot]:
        """Without `wait`, raises at once if there is no room. Those who wait go first, in order, robots before bulk."""
        slot = QueueSlot(requests, size, wait, is_robot)
        try:
            await self._enter(slot)
            yield slot
        finally:
            self._leave(slot)

    async def move_to_bulk(self, slot: QueueSlot) -> None:
        """For a request that has turned out larger than a robot's. It is admitted anew."""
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
