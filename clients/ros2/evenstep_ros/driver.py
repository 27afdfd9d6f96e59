"""All that the node decides: when the robot may move, and what it is sent. It imports nothing of ROS."""

import time
import uuid
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evenstep_client import ChunkRunner, PolicyClient, PolicyError, Tick
from evenstep_ros.inputs import BadInput, Inputs, Moment
from evenstep_ros.parameters import Parameters
from evenstep_ros.trajectory import Trajectory
from evenstep_ros.wiring import Wiring

_RATE_GUESSED = "rate_hz is a guess"  # the server's words, in a warning


class Status(NamedTuple):
    level: str  # OK, WARN or ERROR, as in DiagnosticStatus
    message: str
    values: dict[str, str]


class Driver:
    """Call everything from one thread, and `tick` at `rate_hz`. Times are seconds by ROS's clock.

    A fault stops the robot until the next `start`, so that a camera or server that comes back moves nothing by itself.
    """

    def __init__(
        self, parameters: Parameters, client: PolicyClient, info: Mapping[str, Any], executor: Executor | None = None
    ) -> None:
        self.wiring = Wiring.of(parameters, info)
        self.rate_hz: float = info["settings"]["rate_hz"]
        self.inputs = Inputs(
            list(parameters.cameras),
            [each.name for each in self.wiring.joints],
            parameters.max_input_age_s,
            parameters.max_input_skew_s,
            [ticks / self.rate_hz for ticks in range(info["robot"]["state_rows"] - 1, 0, -1)],
            {each.name: each.top_speed for each in self.wiring.joints},
        )
        self._parameters = parameters
        self._lookahead_ticks = max(round(parameters.lookahead_s * self.rate_hz), 1)
        self._policy = _Policy(client, info["policy_id"], parameters.on_limit or None)
        self._now = self._last_progress = 0.0
        self._runner = ChunkRunner(
            self._policy,
            blend_ticks=parameters.blend_ticks,
            replan_ticks=parameters.replan_ticks or None,
            commit=parameters.commit,
            guide=parameters.guide,
            action_space=info["settings"]["action_space"],
            rate_hz=self.rate_hz,
            executor=executor,
            clock=lambda: self._now,
            concurrent=True,
        )
        self._state = "stopped"  # or running, or stopping
        self._task = parameters.task.strip()
        self._episode_id = self._fault = self._input_problem = self._request_problem = ""
        self._sent: NDArray[Any] | None = None  # the rows of the last tick's trajectory, if it had one
        self._runs_ahead = any(each.is_trajectory for each in self.wiring.outputs)
        self._commands = 0

    def start(self, now: float) -> str:
        """Why it cannot, or an empty string."""
        if not self._task:
            return "there is no task; publish one, or set the parameter task"
        try:
            self.inputs.moment(now)
        except BadInput as error:
            return str(error)
        if self._state == "running":
            return ""
        self._last_progress = now
        if self._state == "stopping":
            self._runner.resume()
        else:
            self._now = now
            self._runner.reset()  # anything may have moved the robot
        self._state, self._episode_id, self._fault, self._request_problem = "running", uuid.uuid4().hex, "", ""
        return ""

    def stop(self, fault: str = "") -> None:
        """The next tick begins to brake, once it knows how far the controller has come."""
        if self._state == "running":
            self._state, self._fault = "stopping", fault

    def set_task(self, task: str) -> None:
        """An empty one stops the robot."""
        changed, self._task = task.strip() != self._task, task.strip()
        if not self._task:
            self.stop()
        elif changed:
            self._runner.replan()

    def tick(self, now: float) -> Trajectory | None:
        """What to send for every joint of `wiring`, if anything."""
        before, self._now = self._now, now
        moment = self._moment()
        if self._state == "stopped":
            return None
        if not 0 <= (ticks := (now - before) * self.rate_hz) <= self._lookahead_ticks + 1:
            # The controller has come to the end of its last trajectory, so there is nothing left to brake.
            self.stop(f"the node's clock moved by {now - before:.3f} s between two ticks")
            self._state, self._sent = "stopped", None
            return None
        if now - self._last_progress > self._parameters.max_wait_s:
            why = self._request_problem or "the server has not answered"
            self.stop(f"no new action for max_wait_s, {self._parameters.max_wait_s:g} s: {why}")
        running = self._catch_up(max(int(ticks + 1e-3) - 1, 0))
        tick = self._step(moment)
        # A controller holds its last target by itself, but rows that the plan has lost must be taken from it.
        if tick.action is None or (tick.holding and (running is None or len(running) == 1)):
            self._state, self._sent = "stopped" if tick.stopped else self._state, None
            return None
        self._sent = rows = self.wiring.to_ros(np.vstack([tick.action, tick.ahead[: self._lookahead_ticks]]))
        self._last_progress = now
        self._commands += 1
        return Trajectory.through((rows if running is None else running)[0], rows, self.rate_hz)

    def status(self) -> Status:
        values = {"state": self._state, "task": self._task, "episode_id": self._episode_id}
        values |= {"requests": str(self._policy.requests), "commands": str(self._commands)}
        values |= {"inputs": self._input_problem or "ok"} | self._policy.last_call
        if self._fault:
            return Status("ERROR", f"{self._state}: {self._fault}", values)
        warning = self._input_problem
        if self._state == "running":
            warning = self._request_problem or values["warnings"] or values["limit_violations"]
        return Status("WARN", f"{self._state}: {warning}", values) if warning else Status("OK", self._state, values)

    def _catch_up(self, missed_ticks: int) -> NDArray[Any] | None:
        """The row that the controller has reached, and those that it would run next.

        It went on through the ticks that this node missed, so a fade or a stop from an earlier row would pull it back.
        """
        if self._sent is None or not self._runs_ahead:
            return None if self._sent is None else self._sent[:1]
        self._runner.skip(ran := min(missed_ticks, len(self._sent) - 1))
        return self._sent[ran:]

    def _moment(self) -> Moment | None:
        try:
            moment, self._input_problem = self.inputs.moment(self._now), ""
        except BadInput as error:
            moment, self._input_problem = None, str(error)
            self.stop(str(error))
        return moment

    def _step(self, moment: Moment | None) -> Tick:
        if self._state == "stopping":
            self._runner.stop()
        try:
            tick = self._runner.step(lambda: self._observe(moment))
        except (PolicyError, ValueError) as error:  # asking again would not help
            self.stop(str(error))
            self._runner.stop()
            tick = self._runner.step({})
        self._request_problem = str(tick.error or "")
        if isinstance(tick.error, PolicyError) and tick.error.reason == "CAMERAS_BLANK":
            self.stop(self._request_problem)  # the runner alone would move again once they come back
        return tick

    def _observe(self, moment: Moment | None) -> dict[str, Any]:
        assert moment is not None, "a stopped runner does not observe"
        return {
            "task": self._task,
            "observation.state": self.wiring.to_policy(moment.positions),
            **{f"observation.images.{name}": image() for name, image in moment.pictures.items()},
            "robot_id": self._parameters.robot_id,
            "episode_id": self._episode_id,
            "capture_time": moment.seconds,
        }


class _Policy:
    """Keeps to the policy that the wiring was checked against, and notes what the runner does not pass on."""

    def __init__(self, client: PolicyClient, policy_id: str, on_limit: str | None) -> None:
        self._client, self._policy_id, self._on_limit = client, policy_id, on_limit
        self.requests = 0
        self.last_call = {"policy_id": policy_id, "round_trip_ms": "", "warnings": "", "limit_violations": ""}

    def infer(self, observation: dict[str, Any]) -> dict[str, Any]:
        self.requests += 1
        started = time.monotonic()
        reply = self._client.infer(observation, pinned_policy_id=self._policy_id, on_limit=self._on_limit)
        noted = {key: reply[key] for key in ("policy_id", "warnings", "limit_violations")}
        self.last_call = noted | {"round_trip_ms": f"{(time.monotonic() - started) * 1000:.0f}"}
        if _RATE_GUESSED in reply["warnings"]:  # the node ticks at that rate, and nobody has vouched for it
            raise ValueError(reply["warnings"])
        return reply
