"""The one thread that owns the device, and the order in which it works."""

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
from evenstep_service.failures import BudgetExpired, NotReady

if TYPE_CHECKING:
    from evenstep_policy.policy import Job, Policy

T = TypeVar("T")


@dataclass(eq=False)
class Work:
    """One prepared request. Cancelling `result` drops it before its next step."""

    policy: "Policy"  # the one that prepared the job, so that a request never straddles two policies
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
        self._closed = False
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

    def close(self, timeout: float | None = None) -> bool:
        """Fails whatever is unfinished. False if a step or a chore is still running after `timeout` seconds."""
        with self._changed:
            self._closed = True
            for result in [work.result for work in self._queue] + [result for _, result in self._chores]:
                _fail(result, NotReady("the server is shutting down"))
            self._changed.notify()
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise NotReady("the server is shutting down")

    def _run(self) -> None:
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        with self._changed:
            self._drop_unwanted()
            if self._closed:
                return False
            work = self._queue[0] if self._queue else None
            if work is None and not self._chores:
                self._changed.wait()
                return True
        if work is not None:
            _advance(work)
        else:
            _run_chore(*self._chores.popleft())
        return True

    def _drop_unwanted(self) -> None:
        now = time.monotonic()
        for work in self._queue:
            if work.deadline <= now:
                _fail(work.result, BudgetExpired())
        self._queue = [work for work in self._queue if not work.result.done()]


def _advance(work: Work) -> None:
    try:
        started = time.monotonic()
        step = work.policy.step([work.job])
        stepped = time.monotonic()
        work.seconds[step.shape.graph] += stepped - started
        if not work.job.done:
            return
        chunk = work.policy.finish(work.job)
        work.seconds["finish"] = time.monotonic() - stepped
    except Exception as error:
        _fail(work.result, error)
    else:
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
