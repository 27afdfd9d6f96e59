"""Turns chunks that arrive now and then into one action for every tick of a control loop."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evenstep_client._blend import Seam, brake
from evenstep_client._caller import Caller, Policy, checked_chunk, may_pass, snapshot
from evenstep_client._errors import PolicyError
from evenstep_client._guards import Pace, check_cameras, check_range, cut_motions
from evenstep_client._limits import Column, layout_of, measured_pose, read_columns, row_limits, stated_columns
from evenstep_client.protocol.messages import COMMITTED, PREVIOUS, RATE_GUESSED, TARGET_SPACES
from evenstep_client.protocol.openpi import prompt_key
from evenstep_client.protocol.proto import ACTION_SPACES

_Observation = Mapping[str, Any] | Callable[[], Mapping[str, Any]]

_log = logging.getLogger("evenstep_client")

_REMEMBERED_DELAYS = 8
_SPARE_TICKS = 2  # for an answer that is slower than any remembered
_MAX_RETRY_PAUSE_TICKS = 8
_MAX_NOTICED_PROMPTS = 3  # between two answers, or a prompt that never stays the same would never be answered
_USUAL_SPACE, _USUAL_RATE_HZ = "joint_pos", 15.0  # DROID's, for where neither the caller nor the server says
_NO_PLAN: NDArray[Any] = np.empty((0, 0), np.float32)


@dataclass(frozen=True)
class Tick:
    """What the robot should do now."""

    action: NDArray[Any] | None  # float32, one row of a chunk; None means do not move
    holding: bool  # there is no new row: `action` repeats the last target, or is None where that may not be repeated
    new_chunk: bool  # this is the first row taken from a chunk
    error: Exception | None  # why the last request failed, is overdue or was not used, or why the loop is held
    needs_resume: bool = False  # an outage outlasted `hold_after_ticks`, and nothing moves until `resume()`
    # float32 [n, width]: the rows planned to follow `action`, one a tick. A new chunk may replace them at any step.
    ahead: NDArray[Any] = field(default_factory=_NO_PLAN.copy, compare=False)
    stopped: bool = False  # `stop()` was called; the last row has been handed out once `holding` is true too
    action_space: str = _USUAL_SPACE  # this and the rate are the replies' once `action` has been a row
    rate_hz: float = _USUAL_RATE_HZ
    warnings: str = ""  # of the last reply
    limit_violations: str = ""  # that the server found in the model's last chunk; the rows handed out have none


class _Moment(NamedTuple):
    tick: int
    seconds: float


@dataclass
class _Request:
    call: Future[Any]
    observation: Mapping[str, Any]
    sent: _Moment
    executed: int  # rows handed out before its observation
    wanted: bool = True


class ChunkRunner:
    """Call `step` once a tick, from one thread, and execute the action that it returns.

    `policy` is anything whose `infer(observation)` returns rows, bare or as a dict's `actions`. Targets are blended,
    and the last is held when the plan runs out. Relative and unknown rows are motions: each is handed out at most
    once, unblended, and `action` is None when the plan runs out.

    No row is beyond the limits that replies state, or `limits`. The runner holds, with the cause in `Tick.error`, while
    every camera is blank, and while `step` is called faster than the policy's rate by `clock`.

    `blend_ticks` is the length of the fade from one chunk to the next.
    `replan_ticks` asks again after that many rows, rather than only as the chunk nears its end. `commit`
    sends the rows that will run during the wait, for the answer to continue. `guide` is guided real-time chunking,
    which instead draws the answer toward those rows, and ever less toward those of the fade. `action_space` and
    `rate_hz` are what every reply must be; left out, the episode's first chunk decides, unless its rate is a guess.

    Nothing is used that is more than `max_age_ticks` late, counted in calls of `step` or by `clock`; None accepts any
    age. After `hold_after_ticks` without a new row, nothing moves until `resume()`. `reconnect` makes a policy to
    replace one whose connection is lost or silent. `executor` runs the requests in place of a background thread, which
    lets a simulator decide the tick at which each one finishes; time is then only ticks, unless there is a `clock`.
    `concurrent` says that `policy` can take a call while another is unanswered, as is assumed of evenstep's own only.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        blend_ticks: int = 4,
        replan_ticks: int | None = None,
        max_age_ticks: int | None = 75,  # 5 s at 15 Hz, which leaves room for a small policy on a CPU
        commit: bool = False,
        action_space: str | None = None,
        executor: Executor | None = None,
        rate_hz: float | None = None,
        limits: Mapping[str, Any] | None = None,
        hold_after_ticks: int | None = None,
        reconnect: Callable[[], Policy] | None = None,
        clock: Callable[[], float] | None = None,
        concurrent: bool | None = None,
        guide: bool = False,
    ) -> None:
        if commit and guide:
            raise ValueError("guide: got it and commit, need only one of the two")
        _check_ticks("blend_ticks", blend_ticks, 0)
        optional = {"replan_ticks": replan_ticks, "max_age_ticks": max_age_ticks, "hold_after_ticks": hold_after_ticks}
        for name, ticks in optional.items():
            if ticks is not None:
                _check_ticks(name, ticks, 1)
        _check_kind(
            _USUAL_SPACE if action_space is None else action_space, _USUAL_RATE_HZ if rate_hz is None else rate_hz
        )
        self._blend_ticks, self._replan_ticks, self._commit, self._guide = blend_ticks, replan_ticks, commit, guide
        self._max_age_ticks, self._hold_after_ticks = max_age_ticks or math.inf, hold_after_ticks or math.inf
        self._given_space, self._given_rate_hz, self._given_columns = action_space, rate_hz, read_columns(limits)
        self._space, self._rate_hz = action_space or _USUAL_SPACE, rate_hz or _USUAL_RATE_HZ
        self._caller = Caller(policy, reconnect, executor, concurrent)
        is_real_time = executor is None or type(executor) is ThreadPoolExecutor
        self._clock = clock or (time.monotonic if is_real_time else lambda: 0.0)
        self._is_paced = clock is not None or max_age_ticks is not None  # None is how a simulator turns real time off
        self._now = _Moment(0, self._clock())
        self._delays: deque[int] = deque(maxlen=_REMEMBERED_DELAYS)  # in ticks
        self._request: _Request | None = None
        self._warned = ""
        self.reset()

    def reset(self) -> None:
        """Starts an episode: forgets the plan and any answer still to come. Also call it after moving the robot."""
        self._forget_request()
        self._plan = _NO_PLAN  # rows not handed out yet
        self._observed, self._executed_before = self._now, 0  # of the plan's observation
        self._last: NDArray[Any] | None = None
        self._moved = self._now  # when `_last` was first handed out
        self._moving = self._may_hold = self._needs_resume = self._new_chunk = False
        self._stopped = self._outdated = False  # outdated: the plan is to be replaced as soon as may be
        self._prompt: Any = None  # of the last request, until `replan`
        self._error: Exception | None = None
        self._chunk_size = self._executed = self._retry_tick = self._noticed_prompts = 0
        self._retry_pause = 1
        self._pace = Pace()
        self._columns: list[Column] = []  # the last chunk's, and the caller's
        self._limits = row_limits([], 0, self._rate_hz)
        self._held: NDArray[Any] | None = None  # the pose at the first tick without a new row
        self._layout = self._warnings = self._violations = ""

    def replan(self) -> None:
        """For a new sentence: the next step asks again, and the robot follows the old plan until that answer comes.

        An answer still to come is never used. `step` does this itself when it is given a dict with another prompt.
        """
        self._forget_request()
        self._outdated, self._prompt, self._retry_tick, self._retry_pause = True, None, 0, 1

    def stop(self) -> None:
        """Slows to rest along the plan over `blend_ticks`, and asks for nothing until `resume()` or `reset()`.

        Keep calling `step`. Motions end at once, since they are never faded. This is not an emergency stop.
        """
        if self._stopped:
            return
        self.replan()
        self._stopped, self._new_chunk = True, False
        if self._last is not None and self._moving and self._space in TARGET_SPACES:
            self._plan = brake(self._last, self._plan, self._blend_ticks, self._limits.layout)
            self._plan = np.where(self._limits.turns, self._last, self._plan) if len(self._plan) else _NO_PLAN
        else:
            self._plan = _NO_PLAN

    def resume(self) -> None:
        """Ends a `stop()`, or a hold that `Tick.needs_resume` reports, and goes on from wherever the robot is seen."""
        if self._needs_resume or self._stopped:
            self._needs_resume = self._stopped = self._may_hold = False
            self._moved = _Moment(self._now.tick, self._clock())

    def skip(self, rows: int) -> None:
        """Counts the first `rows` of the last `Tick.ahead` as executed: a controller ran them while `step` was late."""
        _check_ticks("rows", rows, 0)
        if self._moving and (rows := min(rows, len(self._plan))):
            self._last, self._plan = self._plan[rows - 1], self._plan[rows:]
            self._executed, self._moved = self._executed + rows, _Moment(self._now.tick, self._clock())

    def step(self, observation: _Observation) -> Tick:
        """This tick's action. Never waits for the server.

        `observation` may be a function, which is called only on ticks that send a request, or begin or end a hold.
        A failure that asking again cannot cure is raised, and then no row is used up.
        """
        before, self._now = self._now, _Moment(self._now.tick + 1, self._clock())
        self._drop_what_is_old(before)
        self._notice_prompt(observation)
        self._collect(observation)
        if self._is_paced and self._last is not None:  # a loop may poll for its first row
            self._pace.add_step(self._now.seconds - before.seconds, self._rate_hz)
        if too_fast := self._pace.error(self._rate_hz):
            self._drop_plan()
        elif self._should_ask():
            self._ask(observation)
            self._collect(observation)
        new_chunk, self._new_chunk = self._new_chunk, False
        self._moving = len(self._plan) > 0
        if self._moving:
            self._last, self._plan, self._moved = self._plan[0], self._plan[1:], self._now
            self._executed += 1
            self._may_hold = self._space in TARGET_SPACES  # a repeated motion would not stop
            self._held = None
        else:
            self._note_hold(observation)
        action = self._last.copy() if self._last is not None and (self._moving or self._may_hold) else None
        ahead = self._plan.copy() if self._last is None else self._plan.reshape(-1, len(self._last)).copy()
        state = (too_fast or self._error, self._needs_resume, ahead, self._stopped, self._space, self._rate_hz)
        return Tick(action, not self._moving, new_chunk, *state, self._warnings, self._violations)

    def _drop_plan(self) -> None:
        self._plan, self._moving, self._new_chunk = _NO_PLAN, False, False

    def _note_hold(self, observation: _Observation) -> None:
        """A stopped runner calls no function: its cameras may be why it was stopped."""
        if self._may_hold and self._held is None and not (self._stopped and callable(observation)):
            self._held = self._pose(observation)

    def _pose(self, observation: _Observation) -> NDArray[Any]:
        seen = observation() if callable(observation) else observation
        return measured_pose(seen, self._columns, self._limits)

    def _notice_prompt(self, observation: _Observation) -> None:
        if callable(observation) or self._prompt is None or self._noticed_prompts >= _MAX_NOTICED_PROMPTS:
            return
        if not np.array_equal(observation.get(prompt_key(observation), ""), self._prompt):
            self._noticed_prompts += 1
            self.replan()

    def _age(self, since: _Moment) -> int:
        """In ticks: calls of `step`, or the time that has passed if that is more."""
        by_clock = (self._now.seconds - since.seconds) * self._rate_hz
        return max(self._now.tick - since.tick, int(by_clock))

    def _drop_what_is_old(self, previous_step: _Moment) -> None:
        if self._last is None:
            return
        if self._max_age_ticks < math.inf:
            # After a pause, anything may have moved the robot, so even its last target could be a jump.
            paused = self._age(previous_step) > min(max(self._chunk_size, self._rate_hz), self._max_age_ticks)
            lateness = self._age(self._observed) - (self._executed - self._executed_before)
            if paused or (len(self._plan) and lateness > self._max_age_ticks):
                self._drop_plan()
                self._may_hold = self._may_hold and not paused
        if not len(self._plan) and not self._stopped and self._age(self._moved) > self._hold_after_ticks:
            self._needs_resume = True
            self._forget_request()

    def _forget_request(self) -> None:
        if self._request is not None:
            self._request.wanted = False
            self._caller.cancel()
            if self._request.call.cancel():
                self._request = None

    def _should_ask(self) -> bool:
        if self._stopped or self._needs_resume or self._now.tick < self._retry_tick:
            return False
        if self._request is not None:
            if self._request.wanted or not self._caller.leave(self._request.call):
                return False
            self._request = None
        if self._outdated:
            return True
        if self._replan_ticks is not None and self._chunk_size - len(self._plan) >= self._replan_ticks:
            return True
        # Rows executed during a wait are cut from its answer, so asking before half way only shortens the next plan.
        return len(self._plan) <= min(self._hand_over_ticks(), self._chunk_size // 2)

    def _hand_over_ticks(self) -> int:
        """From a request until its answer has surely been faded in."""
        fade = self._blend_ticks if self._space in TARGET_SPACES else 0
        return max(self._delays, default=0) + _SPARE_TICKS + fade

    def _ask(self, observation: _Observation) -> None:
        try:
            if not self._caller.is_connected():
                return
        except Exception as error:
            return self._fail(error)
        request = snapshot(observation() if callable(observation) else observation)
        # An outdated plan would draw the answer towards the old task.
        rows = _NO_PLAN if self._outdated else self._plan[: self._hand_over_ticks()].copy()
        delay = min(max(self._delays, default=0), len(rows))  # ticks spent holding use up no row
        if self._commit and delay:
            request |= {COMMITTED: rows[:delay], "committed_action_space": self._space}
        if self._guide and len(rows):
            request |= {PREVIOUS: rows, "committed_action_space": self._space}
            request |= {"inference_delay": delay, "execution_horizon": len(rows)}
        self._prompt = request.get(prompt_key(request))
        self._request = _Request(self._caller.start(dict(request)), request, self._now, self._executed)

    def _collect(self, observation: _Observation) -> None:
        request = self._request
        if request is None:
            return
        if not request.call.done():
            if (age := self._age(request.sent)) > self._max_age_ticks:
                self._error = self._too_old(f"no answer has come {age} ticks after its observation")
                if self._caller.give_up(request.call):
                    self._request = None
            return
        self._request = None
        if not request.wanted:
            with suppress(Exception):  # only so that a lost connection is noticed
                self._caller.result(request.call)
            return
        try:
            self._adopt(self._caller.result(request.call), request, observation)
        except Exception as error:
            self._fail(error)
        else:
            self._delays.append(self._now.tick - request.sent.tick)
            self._error, self._retry_pause, self._outdated, self._noticed_prompts = None, 1, False, 0

    def _fail(self, error: Exception) -> None:
        self._error, self._retry_tick = error, self._now.tick + self._retry_pause
        self._retry_pause = min(2 * self._retry_pause, _MAX_RETRY_PAUSE_TICKS)
        if not may_pass(error):
            raise error

    def _too_old(self, what: str) -> TimeoutError:
        advice = "For a server this slow, raise it or pass None"
        return TimeoutError(f"{what}; max_age_ticks is {self._max_age_ticks}. {advice}")

    def _adopt(self, reply: Mapping[str, Any], request: _Request, observation: _Observation) -> None:
        chunk, space, rate_hz = self._read(reply)
        self._space, self._rate_hz = space, rate_hz
        if (age := self._age(request.sent)) > self._max_age_ticks:
            raise self._too_old(f"dropped an answer that came {age} ticks after its observation")
        self._note_doubts(reply)
        try:
            check_cameras(reply, request.observation)
        except PolicyError:
            self._drop_plan()
            raise
        columns = [*stated_columns(reply), *self._given_columns]
        self._limits, self._columns = row_limits(columns, chunk.shape[1], rate_hz, space), columns
        # Ticks spent still skip nothing: a motion dropped for them would leave the robot short of where the rest begin.
        skip = self._executed - request.executed
        if skip < len(chunk) and space in TARGET_SPACES:
            plan = self._join(Seam(chunk, skip, self._limits, self._blend_ticks), request, observation)
        else:
            plan = cut_motions(chunk[skip:], self._limits)
        check_range(plan, self._limits)
        self._layout = layout_of(stated_columns(reply))
        self._plan, self._chunk_size, self._new_chunk = plan, len(chunk), len(plan) > 0
        self._observed, self._executed_before = request.sent, request.executed

    def _note_doubts(self, reply: Mapping[str, Any]) -> None:
        """The caller never sees the reply."""
        violations, self._warnings = str(reply.get("limit_violations") or ""), str(reply.get("warnings") or "")
        if self._warnings and self._warnings != self._warned:
            self._warned = self._warnings
            _log.warning("the server warns: %s", self._warnings)
        if violations and not self._violations:
            _log.warning("the policy's actions are kept within the robot's limits: %s", violations)
        self._violations = violations

    def _join(self, seam: Seam, request: _Request, observation: _Observation) -> NDArray[Any]:
        if self._last is not None and self._moving:
            return seam.from_plan(self._last, self._plan)
        seen = pose = self._pose(request.observation)
        if request.sent != self._now and not np.isnan(seen).all():  # it may have been moved during the wait
            pose = self._pose(observation)
            pose = np.where(np.isnan(pose), seen, pose)
        if self._last is None:
            return seam.from_start(seen, pose)
        self._note_hold(observation)
        return seam.from_rest(self._last, pose, self._held)

    def _read(self, reply: Mapping[str, Any]) -> tuple[NDArray[Any], str, float]:
        """The rows, their action space and their rate. Raises unless they can go on with this episode."""
        space = reply.get("action_space", self._given_space or _USUAL_SPACE)
        rate_hz = reply.get("rate_hz", self._given_rate_hz or _USUAL_RATE_HZ)
        _check_kind(space, rate_hz)
        chunk = checked_chunk(reply, space)
        if self._given_space not in (None, space):
            raise ValueError(f"action_space: got {space} rows, but the runner was made for {self._given_space}")
        if self._given_rate_hz is None and RATE_GUESSED in (warnings := str(reply.get("warnings"))):
            raise ValueError(f"rate_hz: {warnings}, or give the runner rate_hz if that guess is right")
        if not math.isclose(rate_hz, self._given_rate_hz or rate_hz, rel_tol=1e-3):
            raise ValueError(f"rate_hz: got {rate_hz:g}, but the runner was made for {self._given_rate_hz:g}")
        if self._last is not None and (space, chunk.shape[1]) != (self._space, len(self._last)):
            was = f"{len(self._last)} {self._space} values"
            raise ValueError(f"actions: got rows of {chunk.shape[1]} {space} values after {was}; call reset() first")
        if self._last is not None and rate_hz != self._rate_hz:
            raise ValueError(f"rate_hz: got {rate_hz:g} after {self._rate_hz:g}; call reset() first")
        if self._last is not None and self._layout not in ("", layout := layout_of(stated_columns(reply))):
            raise ValueError(f"columns: got {layout or 'none'} after {self._layout}; call reset() first")
        return chunk, space, rate_hz


def _check_ticks(name: str, value: Any, lowest: int) -> None:
    if not isinstance(value, int | np.integer) or value < lowest:
        raise ValueError(f"{name}: got {value!r}, need a whole number, at least {lowest}")


def _check_kind(space: str, rate_hz: float) -> None:
    if space not in ACTION_SPACES:
        raise ValueError(f"action_space: got {space!r}, need one of {', '.join(ACTION_SPACES)}")
    if not isinstance(rate_hz, int | float | np.number) or not 0 < rate_hz < math.inf:
        raise ValueError(f"rate_hz: got {rate_hz!r}, need a number above 0")
