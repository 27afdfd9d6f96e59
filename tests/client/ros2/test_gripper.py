"""With stand-ins for rclpy's ActionClient and control_msgs, which no wheel holds."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from evenstep_ros.gripper import Gripper
from evenstep_ros.parameters import Parameters
from evenstep_ros.wiring import Wiring
from tests.support.ros import FINGER, droid_info, shipped_parameters


class Controller:
    def __init__(self, **keys):
        self.goals, self.faults, self.is_ready, self.accepts = [], [], True, True
        given = {f"columns.gripper_position.{key}": value for key, value in (keys | {"position_topic": ""}).items()}
        wiring = Wiring.of(Parameters.read(shipped_parameters() | given), droid_info())
        action = SimpleNamespace(Goal=lambda: SimpleNamespace(command=SimpleNamespace()))
        self.gripper = Gripper(self, action, wiring.outputs[1], wiring.joints[7], self.faults.append)

    def server_is_ready(self):
        return self.is_ready

    def send_goal_async(self, goal):
        self.goals.append(vars(goal.command))
        (future := Future()).set_result(SimpleNamespace(accepted=self.accepts))
        return future


@pytest.mark.parametrize(
    ("keys", "goal"),
    [
        ({"gripper_action": "/hand", "max_effort": 20}, {"position": 0.01, "max_effort": 20.0}),
        ({"parallel_gripper_action": "/hand"}, {"name": [FINGER], "position": [0.01]}),
    ],
)
def test_a_goal_has_its_actions_fields(keys, goal):
    (controller := Controller(**keys)).gripper.move_to(0.01)
    assert (controller.goals, controller.faults) == ([goal], [])


def test_jitter_makes_no_goal_but_a_drift_and_a_new_start_do():
    controller = Controller(parallel_gripper_action="/hand")
    for position in (0.01, 0.0103, 0.0098, 0.0105):
        controller.gripper.move_to(position)
    controller.gripper.forget()
    controller.gripper.move_to(0.0105)
    assert [each["position"] for each in controller.goals] == [[0.01], [0.0105], [0.0105]]


@pytest.mark.parametrize(
    ("broken", "fault"), [("is_ready", "nothing serves /hand"), ("accepts", "/hand rejected a goal")]
)
def test_a_gripper_that_will_not_move_is_a_fault(broken, fault):
    setattr(controller := Controller(parallel_gripper_action="/hand"), broken, False)
    controller.gripper.move_to(0.01)
    assert controller.faults == [f"parallel_gripper_action: {fault}"]
