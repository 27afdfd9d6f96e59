"""Whose turn it is on the device. No threads and no clock: the scheduler supplies both.

A robot waits for at most one step of bulk work, plus one request of each other robot.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from evenstep_service.errors import ServingError, out_of_time
from evenstep_service.runtime.batching import ScheduledRequest, fail, is_hopeless, next_group
from evenstep_service.runtime.priority.robots import MAX_ROBOT_PROMPT_CALLS

_BULK_SHARE = 0.1  # at most, of a device that robots never leave idle
_MAX_BULK_CONNECTIONS = 4  # that take turns step by step; each one's requests hold their state on the device
_ROBOT_MEMORY_SECONDS = 10  # how long after its last request a robot still counts as being served


class Turn(NamedTuple):
    group: Sequence[ScheduledRequest]  # for one `Policy.step`; empty for a device task
    is_bulk: bool


class Order:
    def __init__(self) -> None:
        self.queue: list[ScheduledRequest] = []
        self._unseen: list[ScheduledRequest] = []  # by the device's thread, which alone may size them
        self._bulk_due = -math.inf
        self._was_tasks_turn = False
        self._slack: deque[tuple[float, float]] = deque()  # (when, seconds) of recent robots, both rising

    def add(self, work: ScheduledRequest) -> None:
        """Queues a request, in the place of its stream's waiting one, or a robot that sends often would starve."""
        same_stream = [] if work.stream is None else [old for old in self.queue if old.stream is work.stream]
        for old in same_stream:
            if not old.started:
                self.queue.remove(old)
                if not old.result.done():
                    work.due = min(work.due, old.due)
                    work.passed_by, work.waited_for_bulk = old.passed_by, old.waited_for_bulk
                    fail(old.result, ServingError("SUPERSEDED", "a newer observation took its place"))
        if work.connection.bulk_served_at == -math.inf:
            work.connection.bulk_served_at = work.arrived
        self.queue.append(work)
        self._unseen.append(work)

    def drop_unwanted(self, now: float) -> None:
        """Drops what is cancelled or cannot be on time. Call it before each `choose`."""
        self._size_up(now)
        wanted = [work for work in self.queue if not work.result.done()]
        for work in wanted:
            if is_hopeless(work, now, alone=len(wanted) == 1):
                fail(work.result, out_of_time())
                if len(wanted) == 1 and now < work.deadline:
                    work.estimates.lower_trust()
        self.queue = [work for work in wanted if not work.result.done()]

    def choose(self, now: float, has_bulk_task: bool = False) -> Turn:
        """Says whose turn it is. It needs a request or a bulk task, and `note` must follow the turn."""
        robots, bulk = self._runnable()
        may_interrupt = now >= self._bulk_due and not any(work.waited_for_bulk for work in robots)
        if robots and not (may_interrupt and (bulk or has_bulk_task)):
            turn = Turn(next_group(_robots_in_line(robots), now), is_bulk=False)
        elif not bulk or (has_bulk_task and not self._was_tasks_turn):
            turn = Turn((), is_bulk=True)
        else:
            turn = Turn(next_group(_bulk_in_line(bulk), now), is_bulk=True)
        for work in turn.group:
            work.started = True
            work.started_as_robot |= not turn.is_bulk
            work.ran_as_bulk |= turn.is_bulk
        return turn

    def note(self, turn: Turn, started: float, ended: float) -> None:
        """Records a turn, for which everyone who is in the queue by now has waited."""
        if turn.is_bulk:
            self._bulk_due, self._was_tasks_turn = started + (ended - started) / _BULK_SHARE, not turn.group
            for work in turn.group:
                work.connection.bulk_served_at = ended
            self.note_interruption()
            return
        served = {work.robot_id for work in turn.group}
        for work in self._heads():
            if work.robot_id is not None:
                work.passed_by |= served - {work.robot_id}

    def note_interruption(self) -> None:
        """Records a device task, as the one step of bulk work that those in the queue can be asked to wait for."""
        for work in self._heads():
            work.waited_for_bulk = True

    def robots_can_spare(self, now: float) -> float:
        """The longest pause that the robots being served could all sit through, in seconds."""
        while self._slack and self._slack[0][0] < now - _ROBOT_MEMORY_SECONDS:
            self._slack.popleft()
        return self._slack[0][1] if self._slack else math.inf

    def _size_up(self, now: float) -> None:
        unseen, self._unseen = self._unseen, []
        for work in unseen:
            if work.robot_id is not None and work.policy.prompt_calls(work.job) > MAX_ROBOT_PROMPT_CALLS:
                work.robot_id = None
        for work in unseen:
            # One that not even an idle server could answer in time is not being served.
            if work.is_robot and work.arrived + (needed := work.remaining_seconds()) <= work.deadline:
                patience = min(work.deadline - work.arrived, work.policy.settings.chunk_seconds)
                self._remember_slack(now, patience - needed * max(1, len(self._runnable()[0])))

    def _remember_slack(self, now: float, seconds: float) -> None:
        self.robots_can_spare(now)  # which forgets the old ones
        while self._slack and self._slack[-1][1] >= seconds:
            self._slack.pop()
        self._slack.append((now, seconds))

    def _heads(self) -> list[ScheduledRequest]:
        """A stream's requests run strictly in the order in which they came, whatever becomes of those in between."""
        heads: dict[object, ScheduledRequest] = {}
        for work in self.queue:
            heads.setdefault(work if work.stream is None else work.stream, work)
        return list(heads.values())

    def _runnable(self) -> tuple[list[ScheduledRequest], list[ScheduledRequest]]:
        """Robots' requests, and bulk work."""
        robots: list[ScheduledRequest] = []
        bulk: list[ScheduledRequest] = []
        for work in self._heads():
            (robots if work.is_robot else bulk).append(work)
        return robots, bulk


def _robots_in_line(robots: list[ScheduledRequest]) -> list[ScheduledRequest]:
    """The one due first goes first, unless it has already had a request served while another waited."""
    had_a_turn = set().union(*(work.passed_by for work in robots))
    allowed = [work for work in robots if work.started_as_robot or work.robot_id not in had_a_turn]
    # Two that gave up during a shared call, and asked again, have each passed the other.
    return sorted(allowed or robots[:1], key=lambda work: work.due)


def _bulk_in_line(bulk: list[ScheduledRequest]) -> list[ScheduledRequest]:
    """Connections take turns, so that a batch cannot shut out a client that only asks for a few more steps."""
    started = [work for work in bulk if work.started]
    is_full = len({work.connection for work in started}) >= _MAX_BULK_CONNECTIONS
    return sorted(started if is_full else bulk, key=lambda work: (work.connection.bulk_served_at, work.due))
