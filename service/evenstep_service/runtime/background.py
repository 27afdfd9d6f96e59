"""Long work beside the robots': it has a thread of its own, and takes turns on the device."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from evenstep_service.runtime.scheduler import Scheduler

if TYPE_CHECKING:
    from evenstep_engines.backends.base import Engine

T = TypeVar("T")

_THREAD_NAME = "background"
_STOP_CHECK_SECONDS = 0.05
_RECENT_TURNS = 4


def has_background_work() -> bool:
    return any(thread.name == _THREAD_NAME for thread in threading.enumerate())


def start_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """Runs `work` on a daemon thread. An executor's would hold up shutdown until the work is done."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)
        except BaseException as error:  # such as sys.exit in a guardrail; passed on as it is, it would end the loop
            result.set_exception(RuntimeError(repr(error)))

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    return asyncio.wrap_future(result)


async def in_thread(work: Callable[[], T], stop: Callable[[], None] = lambda: None) -> T:
    """Awaits `work` on a thread. If cancelled, it calls `stop` and waits, so that nothing is freed under the thread."""
    result = start_thread(work)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        stop()
        with suppress(Exception, asyncio.CancelledError):
            await result
        raise


async def first_of(*waits: Awaitable[T]) -> T:
    """Returns or raises what the first to end does, and cancels the others. In a tie the earlier argument wins."""
    tasks = [asyncio.ensure_future(each) for each in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()


class DeviceTurns:
    """A rollout's way to the device. Each turn is a step of bulk work."""

    def __init__(self, scheduler: Scheduler, engine: "Engine") -> None:
        self._scheduler, self._engine = scheduler, engine
        self._stopped = False
        self._waiting: Future[Any] | None = None
        self._recent_seconds: deque[float] = deque(maxlen=_RECENT_TURNS)

    def take(self, work: Callable[[], T]) -> T:
        def to_its_end() -> T:
            started, result = time.monotonic(), work()
            self._engine.synchronize()  # or a GPU could queue several passes ahead of a robot's
            self._recent_seconds.append(time.monotonic() - started)
            return result

        self._waiting = turn = self._ask(to_its_end)
        if self._stopped:  # in between
            turn.cancel()
        try:
            return turn.result()
        except CancelledError:
            raise
        except Exception:
            self._scheduler.check_device(self._engine)
            raise
        finally:
            self._waiting = None

    def stop(self) -> None:
        """Makes the next `take`, or the one that is waiting, raise. Any thread may call it."""
        self._stopped = True
        if (turn := self._waiting) is not None:
            turn.cancel()

    def _ask(self, work: Callable[[], T]) -> Future[T]:
        if self._stopped:
            raise CancelledError
        return self._scheduler.call_as_bulk(work)


class JobTurns(DeviceTurns):
    """A world-model job's way to the device: only while `is_idle` is set, and only for as long as robots can spare.

    `pass_seconds` is the most that a denoise pass should take, or None to go ahead whatever that costs the robots.
    `on_wait` is told how long a pass may take and how long they can spare, each time that the job has to stop for them.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        engine: "Engine",
        is_idle: threading.Event,
        pass_seconds: float | None,
        on_wait: Callable[[float, float], None],
    ) -> None:
        super().__init__(scheduler, engine)
        self._is_idle, self._pass_seconds, self._on_wait = is_idle, pass_seconds, on_wait
        self._recent_passes: deque[float] = deque(maxlen=_RECENT_TURNS)

    def trust_timings(self) -> None:
        """Notes the denoise pass that has just run, apart from the VAE's turns, which would hide it later."""
        if self._pass_seconds is not None:
            self._recent_passes.append(self._recent_seconds[-1])
            self._pass_seconds = max(self._recent_passes)

    def _ask(self, work: Callable[[], T]) -> Future[T]:
        has_told = False
        while not self._stopped:
            if not self._is_idle.wait(_STOP_CHECK_SECONDS):
                continue
            needed = -math.inf if self._pass_seconds is None else max([self._pass_seconds, *self._recent_seconds])
            if needed <= (spare := self._scheduler.robots_can_spare()):
                return self._scheduler.call_in_spare_time(work)
            if not has_told:
                self._on_wait(needed, spare)
                has_told = True
            time.sleep(_STOP_CHECK_SECONDS)
        raise CancelledError
