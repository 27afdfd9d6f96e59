"""How long a request needs, whether it can be on time, and which requests may share a call. No threads and no clock."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median
from typing import TYPE_CHECKING, Any

from evenstep_client.protocol.messages import Request
from evenstep_policy.observation import ActionChunk
from evenstep_service.runtime.priority.robots import Connection

if TYPE_CHECKING:
    from evenstep_engines.backends.base import Engine
    from evenstep_engines.backends.cuda import CallTimer
    from evenstep_policy.graphs import Shape
    from evenstep_policy.policy import Job, Policy

_RECENT_CALLS = 5
_TRUST_AFTER_REFUSAL = 0.8
# Under overload the next request is always one that barely fits, so without slack most would finish just too late.
_SLACK_RATIO, _SLACK_SECONDS = 1.1, 0.005


class Estimates:
    """Starts from `seconds`, and follows the latest calls. Only the device's thread may use it."""

    def __init__(
        self, seconds: Mapping["Shape", float], measured: bool = False, timer: "CallTimer | None" = None
    ) -> None:
        self._measured, self._trust = measured, 1.0
        self._initial, self._current, self._timer = seconds, dict(seconds), timer
        self._recent: dict[Shape, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_CALLS))

    def record(self, shape: "Shape", host_seconds: float) -> None:
        """Learns from a call. A GPU runs behind the host, so there it uses whichever calls have finished."""
        for each, seconds in self._timer.take_finished() if self._timer else [(shape, host_seconds)]:
            self._recent[each].append(seconds)
            self._current[each] = median([self._initial.get(each, seconds), *self._recent[each]])

    def backlog(self) -> float:
        """Seconds until the device has done what it was already given, taking the running call for half done."""
        calls = self._timer.unfinished() if self._timer else []
        return self.expected(calls) - self.expected(calls[:1]) / 2

    def expected(self, shapes: Iterable["Shape"]) -> float:
        return sum(self._current.get(shape, 0.0) for shape in shapes)

    def favours_sharing(self, shared: "Shape", apart: Iterable["Shape"]) -> bool:
        """Says whether one call beats several. Without a cost table it says yes, as a warm-up is too rough."""
        return not self._measured or self._initial[shared] < sum(self._initial[shape] for shape in apart)

    def at_best(self, shapes: Iterable["Shape"]) -> float:
        seconds = sum(min(self._current.get(shape, 0.0), self._initial.get(shape, 0.0)) for shape in shapes)
        return seconds * self._trust

    def lower_trust(self) -> None:
        """Lowers `at_best`, so that one slow timing cannot make an idle server refuse a feasible deadline for ever."""
        self._trust *= _TRUST_AFTER_REFUSAL


@dataclass(eq=False)
class ScheduledRequest:
    """One prepared request. Cancelling `result` drops it before its next step. Times are time.monotonic()'s."""

    request: Request
    policy: "Policy"  # the one that prepared the job, so that a request never straddles two policies
    engine: "Engine"
    estimates: Estimates
    job: "Job"
    result: Future["ScheduledRequest"]  # gives this request back once it has its `chunk`
    connection: Connection
    arrived: float
    deadline: float = math.inf  # only ever a client's own
    stream: object = None  # the same for all requests of one stream
    robot_id: Hashable = None  # the same for all requests of one robot; None unless it is default-sized
    warnings: dict[str, str] = field(default_factory=dict)  # about the observation, by kind
    started: bool = False
    started_as_robot: bool = False
    ran_as_bulk: bool = False  # at any step so far
    waited_for_bulk: bool = False
    passed_by: set[Hashable] = field(default_factory=set)  # the ids of robots served while it waited
    shared_call: bool = False  # with another request, at any step so far
    remaining: Counter["Shape"] | None = None  # None once a step has outdated it
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by stage
    chunk: ActionChunk = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # Orders those whose turn it could be. A generous timeout is as good as none.
        self.due = min(self.arrived + self.policy.settings.chunk_seconds, self.deadline)

    @property
    def is_robot(self) -> bool:
        return self.robot_id is not None and not self.connection.is_crowded

    def remaining_shapes(self) -> Counter["Shape"]:
        """Counts its calls by shape, since every turn asks for every request's time, and there may be thousands."""
        if self.remaining is None:
            self.remaining = Counter(self.policy.remaining_shapes(self.job))
        return self.remaining

    def remaining_seconds(self) -> float:
        return sum(calls * self.estimates.expected([shape]) for shape, calls in self.remaining_shapes().items())


def fail(result: Future[Any], error: Exception) -> None:
    with suppress(InvalidStateError):  # already cancelled or answered
        result.set_exception(error)


def is_hopeless(work: ScheduledRequest, now: float, alone: bool) -> bool:
    if work.deadline == math.inf:
        return False
    if alone:  # nobody loses by trying, and estimates that have grown too high could otherwise never come down
        return now + work.estimates.at_best(work.remaining_shapes().elements()) > work.deadline
    needed = work.remaining_seconds()
    return now + work.estimates.backlog() + (needed if work.started else _with_slack(needed)) > work.deadline


def next_group(line: Sequence[ScheduledRequest], now: float) -> list[ScheduledRequest]:
    """The requests for the next `Policy.step`: the first in line, and those after it that may share its calls."""
    first, *others = line
    group = [first]
    for work in others:
        if not _may_share([*group, work], now):
            break
        group.append(work)
    # A request joins the shared calls once it has been through the stages that are not batched.
    for work in group if len(group) > 1 else ():
        if first.policy.next_step([work.job]).shape.graph not in first.policy.batched:
            return [work]
    for work in group:
        work.shared_call |= len(group) > 1
    return group


def _may_share(group: Sequence[ScheduledRequest], now: float) -> bool:
    policy = group[0].policy
    jobs = [work.job for work in group]
    if group[-1].policy is not policy or (shared := policy.shared_shape(jobs)) is None:
        return False
    apart = (shape for part in (jobs[:-1], jobs[-1:]) if (shape := policy.shared_shape(part)))
    if not group[0].estimates.favours_sharing(shared, apart):
        return False
    # They end together, at the latest when they would have one after the other.
    deadline = min(work.deadline for work in group)
    if deadline == math.inf:
        return True
    return now + group[0].estimates.backlog() + _with_slack(sum(work.remaining_seconds() for work in group)) <= deadline


def _with_slack(seconds: float) -> float:
    return seconds * _SLACK_RATIO + _SLACK_SECONDS
