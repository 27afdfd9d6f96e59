"""The one thread that owns the device. It chooses again after every step, which is when work can be dropped."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from evenstep_policy.errors import NonFiniteOutput
from evenstep_policy.observation import ActionChunk
from evenstep_service.errors import ServingError, shutting_down
from evenstep_service.runtime.batching import ScheduledRequest, fail
from evenstep_service.runtime.priority.order import Order

if TYPE_CHECKING:
    from evenstep_engines.backends.base import Engine

logger = logging.getLogger(__name__)

T = TypeVar("T")
_DeviceTask = tuple[Callable[[], Any], Future[Any]]

_TASK_SHARE = 0.1  # of the time of a device that is never idle; with none, a swap under full load would never end
_ANSWERED: Future[Any] = Future()
_ANSWERED.set_result(None)


class Scheduler:
    """`on_call` is told each step's seconds, and its rows if its stage is batched."""

    def __init__(self, on_call: Callable[[float, int | None], None]) -> None:
        self._on_call = on_call
        self._changed = threading.Condition()
        self._order = Order()
        self._tasks: deque[_DeviceTask] = deque()
        self._bulk_tasks: deque[_DeviceTask] = deque()
        self._spare_time: deque[_DeviceTask] = deque()
        self._next_task_due = 0.0
        self._closed: ServingError | None = None
        self.device_lost: Future[None] = Future()
        self.device_lost.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._thread = threading.Thread(target=self._run, name="device", daemon=True)
        self._thread.start()

    def submit(self, work: ScheduledRequest) -> None:
        with self._changed:
            self._refuse_if_closed()
            self._order.add(work)
            self._changed.notify()

    def robots_can_spare(self) -> float:
        """The longest pause that the robots being served could all sit through, in seconds."""
        with self._changed:
            return self._order.robots_can_spare(time.monotonic())

    def call_when_idle(self, task: Callable[[], T]) -> Future[T]:
        """Runs `task` on the device's thread. Warm-up belongs there: math libraries keep their state per thread."""
        return self._add_task(self._tasks, task)

    def call_as_bulk(self, task: Callable[[], T]) -> Future[T]:
        """Likewise, as one step of bulk work."""
        return self._add_task(self._bulk_tasks, task)

    def call_in_spare_time(self, task: Callable[[], T]) -> Future[T]:
        """Likewise, but never while a request is waiting, however long that takes."""
        return self._add_task(self._spare_time, task)

    def _add_task(self, tasks: deque[_DeviceTask], task: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()
        with self._changed:
            self._refuse_if_closed()
            tasks.append((task, result))
            self._changed.notify()
        return result

    def check_device(self, engine: "Engine") -> None:
        """Exits if the device is lost. Call it after an error in a device task."""
        self.call_when_idle(lambda: self._check_device(engine))

    def close(self, timeout: float | None = None) -> bool:
        """Fails whatever is unfinished. Returns False if the device is still busy after `timeout` seconds."""
        self._fail_everything(shutting_down())
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _fail_everything(self, failure: ServingError) -> None:
        with self._changed:
            self._closed = failure
            tasks = self._tasks + self._bulk_tasks + self._spare_time
            for result in [work.result for work in self._order.queue] + [result for _, result in tasks]:
                fail(result, failure)
            self._changed.notify()

    def _refuse_if_closed(self) -> None:
        if self._closed is not None:
            raise self._closed.with_traceback(None)

    def _run(self) -> None:
        try:
            while self._take_turn():
                pass
        except BaseException:  # without this thread every request would hang, behind a healthy-looking server
            self._give_up("the scheduler has failed")

    def _take_turn(self) -> bool:
        with self._changed:
            if self._closed is not None:
                return False
            now = time.monotonic()
            order, turn = self._order, None
            order.drop_unwanted(now)
            has_work = order.queue or self._bulk_tasks
            if self._tasks and (not has_work or now >= self._next_task_due):
                tasks = self._tasks
            elif has_work:
                tasks, turn = self._bulk_tasks, order.choose(now, bool(self._bulk_tasks))
            elif self._spare_time:
                tasks = self._spare_time
            else:
                self._changed.wait()
                return True
            task = None if turn and turn.group else tasks.popleft()
        if task is not None:
            _run_task(*task)
        elif turn is not None:
            self._advance(turn.group, turn.is_bulk)
        ended = time.monotonic()
        if tasks is self._tasks:
            self._next_task_due = now + (ended - now) / _TASK_SHARE
        with self._changed:
            if turn is None:
                order.note_interruption()
            else:
                order.note(turn, now, ended)
        return True

    def _advance(self, group: Sequence[ScheduledRequest], is_bulk: bool) -> None:
        first, started = group[0], time.monotonic()
        try:
            shape = first.policy.step([work.job for work in group]).shape
            # Otherwise a GPU would queue many bulk steps ahead of a robot's, or its time would count for `finish`.
            if is_bulk or any(work.job.done for work in group):
                first.engine.synchronize()
        except Exception as error:
            self._check_device(first.engine)
            for work in group:
                fail(work.result, error)
            return
        seconds = time.monotonic() - started
        first.estimates.record(shape, seconds)
        self._on_call(seconds, shape.rows if shape.graph in first.policy.batched else None)
        for work in group:
            work.seconds[shape.graph] += seconds
            work.remaining = None
            if work.job.done:
                _finish(work)

    def _check_device(self, engine: "Engine") -> None:
        """An error that poisons a CUDA context comes back from every later call; others, such as no memory, do not."""
        try:
            engine.synchronize()
        except Exception:
            self._give_up("the device has failed")

    def _give_up(self, cause: str) -> None:
        logger.critical("%s; exiting", cause, exc_info=True)
        self._fail_everything(
            ServingError("DEVICE_LOST", f"{cause} and this server is exiting; use another, or try again")
        )
        self.device_lost.set_result(None)


def _finish(work: ScheduledRequest) -> None:
    started = time.monotonic()
    try:
        work.chunk = work.policy.finish(work.job)
    except NonFiniteOutput:  # the check of the actions refuses these, once the request has been recorded
        settings = work.policy.settings
        actions = np.full((settings.action_chunk_size, work.policy.robot.spec.width), np.nan, np.float32)
        work.chunk = ActionChunk(actions, settings.action_space, settings.conditioning_fps, work.job.seed)
    except Exception as error:
        fail(work.result, error)
        return
    work.seconds["finish"] = time.monotonic() - started
    # The request lets go of its future first, or the two would keep device memory until the next garbage collection.
    result, work.result = work.result, _ANSWERED
    with suppress(InvalidStateError):  # cancelled during the step
        result.set_result(work)


def _run_task(task: Callable[[], T], result: Future[T]) -> None:
    if result.done() or not result.set_running_or_notify_cancel():
        return
    try:
        result.set_result(task())
    except Exception as error:
        fail(result, error)
