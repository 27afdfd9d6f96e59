"""Turns a gripper's targets into goals for ros2_control's gripper controllers. It imports nothing of ROS."""

from collections.abc import Callable
from typing import Any

from evenstep_ros.wiring import Joint, Output

_SAME_SHARE = 0.01  # of the range. Each goal cancels the last, so the model's jitter should make none.


class Gripper:
    """`client` is an ActionClient of the type `action`. `fault` stops the robot, with a reason.

    A goal is never cancelled, since the controller would then loosen its grip. Nor is its result read: a gripper that
    holds something has stalled, which is reported as a failure.
    """

    def __init__(self, client: Any, action: Any, output: Output, joint: Joint, fault: Callable[[str], None]) -> None:
        self._client, self._action, self._output, self._joint, self._fault = client, action, output, joint, fault
        self._same = _SAME_SHARE * abs(joint.scale) * (joint.full or 0)
        self._sent: float | None = None

    def problem(self) -> str:
        return "" if self._client.server_is_ready() else f"{self._output.kind}: nothing serves {self._output.topic}"

    def forget(self) -> None:
        """Makes the next target a goal whatever it is, since something else may have moved the gripper."""
        self._sent = None

    def move_to(self, position: float) -> None:
        if problem := self.problem():
            self._fault(problem)
        elif self._sent is None or abs(position - self._sent) > self._same:
            goal, self._sent = self._action.Goal(), position
            if self._output.kind == "gripper_action":
                goal.command.position, goal.command.max_effort = position, self._output.max_effort
            else:
                goal.command.name, goal.command.position = [self._joint.name], [position]
            self._client.send_goal_async(goal).add_done_callback(self._check_accepted)

    def _check_accepted(self, future: Any) -> None:
        if not future.result().accepted:
            self._fault(f"{self._output.kind}: {self._output.topic} rejected a goal")
