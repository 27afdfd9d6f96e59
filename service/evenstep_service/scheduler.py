"""The one thread that owns the device, and the order in which it works."""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from evenstep_policy.observation import ActionChunk
from evenstep_service.failures import BudgetExpired, DeviceLost, NotReady

if TYPE_CHECKING:
    from evenstep_engines.backends.base import Engine
    from evenstep_policy.policy import Job, Policy

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CHORE_SHARE = 0.1  # of the time of a device that is never idle; with none, a swap under full load would never end


@dataclass(eq=False)
class Work:
    """One prepared request. Cancelling `result` drops it before its next step."""

    policy: "Policy"  # the one that prepared the job, so that a request never straddles two policies
    engine: "Engine"
    job: "Job"
    deadline: float = math.inf  # on the time.monotonic() clock
    result: Future[ActionChunk] = field(default_factory=Future)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by stage


class Scheduler:
    """First come, first served. It chooses again after every step, which is when work can be dropped."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[Work] = []
        self._chores: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._next_chore_due = 0.0
        self._closed: Exception | None = None
        self.device_lost: Future[None] = Future()
        self.device_lost.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._thread = threading.Thread(target=self._run, name="device", daemon=True)
        self._thread.start()

    def submit(self, work: Work) -> Future[ActionChunk]:
        with self._changed:
            self._refuse_if_closed()
            self._queue.append(work)
            self._changed.notify()
        return work.result

    def call_when_idle(self, chore: Callable[[], T]) -> Future[T]:
        """Runs `chore` on the device's thread. Warm-up belongs there: math libraries keep their state per thread."""
        result: Future[T] = Future()
        with self._changed:
            self._refuse_if_closed()
            self._chores.append((chore, result))
            self._changed.notify()
        return result

    def check_device(self, engine: "Engine") -> None:
        """After an error in a chore, which may have taken the device with it."""
        self.call_when_idle(lambda: self._check_device(engine))

    def close(self, timeout: float | None = None) -> bool:
        """Fails whatever is unfinished. False if a step or a chore is still running after `timeout` seconds."""
        self._fail_everything(NotReady("the server is shutting down"))
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _fail_everything(self, error: Exception) -> None:
        with self._changed:
            self._closed = error
            for result in [work.result for work in self._queue] + [result for _, result in self._chores]:
                _fail(result, error)
            self._changed.notify()

    def _refuse_if_closed(self) -> None:
        if self._closed is not None:
            raise self._closed.with_traceback(None)

    def _run(self) -> None:
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        with self._changed:
            self._drop_unwanted()
            if self._closed is not None:
                return False
            work = self._queue[0] if self._queue else None
            if work is None and not self._chores:
                self._changed.wait()
                return True
        started = time.monotonic()
        if self._chores and (work is None or started >= self._next_chore_due):
            _run_chore(*self._chores.popleft())
            self._next_chore_due = started + (time.monotonic() - started) / _CHORE_SHARE
        elif work is not None:
            try:
                _advance(work)
            except Exception as error:
                self._check_device(work.engine)
                _fail(work.result, error)
        return True

    def _check_device(self, engine: "Engine") -> None:
        """An error that poisons a CUDA context comes back from every later call; others, such as no memory, do not."""
        try:
            engine.synchronize()
        except Exception:
            logger.critical("the device has failed; exiting", exc_info=True)
            self.device_lost.set_result(None)
            self._fail_everything(DeviceLost())

    def _drop_unwanted(self) -> None:
        now = time.monotonic()
        for work in self._queue:
            if work.deadline <= now:
                _fail(work.result, BudgetExpired())
        self._queue = [work for work in self._queue if not work.result.done()]


def _advance(work: Work) -> None:
    started = time.monotonic()
    step = work.policy.step([work.job])
    stepped = time.monotonic()
    work.seconds[step.shape.graph] += stepped - started
    if work.job.done:
        chunk = work.policy.finish(work.job)
        work.seconds["finish"] = time.monotonic() - stepped
        with suppress(InvalidStateError):  # cancelled during the step
            work.result.set_result(chunk)


def _run_chore(chore: Callable[[], T], result: Future[T]) -> None:
    if result.done() or not result.set_running_or_notify_cancel():
        return
    try:
        result.set_result(chore())
    except Exception as error:
        _fail(result, error)


def _fail(result: Future[Any], error: Exception) -> None:
    with suppress(InvalidStateError):  # already cancelled or answered
        result.set_exception(error)
