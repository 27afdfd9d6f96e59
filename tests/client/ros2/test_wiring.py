import numpy as np
import pytest
import yaml

from evenstep_ros.parameters import Parameters
from evenstep_ros.wiring import Output, Wiring
from tests.support.cases import ROOT
from tests.support.recorder import OBSERVATION, recording
from tests.support.ros import ARM, FINGER, droid_info, shipped_parameters

JOINTS, GRIPPER = "columns.joint_position", "columns.gripper_position"


def wire(changes=None, info=None):
    given = {name: value for name, value in (shipped_parameters() | (changes or {})).items() if value is not None}
    return Wiring.of(Parameters.read(given), info or droid_info())


def test_the_shipped_file_wires_droid():
    wiring = wire({"use_sim_time": True, "qos_overrides./clock.subscription.depth": 1})
    assert [each.name for each in wiring.joints] == [*ARM, FINGER]
    assert [(each.is_trajectory, each.indices) for each in wiring.outputs] == [(True, tuple(range(7))), (False, (7,))]
    rows = np.array([[-3.0] * 7 + [closed] for closed in (-0.2, 0, 0.25, 1, 1.3)])
    assert np.allclose(wiring.to_ros(rows), [[-3] * 7 + [metres] for metres in (0.04, 0.04, 0.03, 0, 0)])
    assert np.allclose(wiring.to_policy(wiring.to_ros(rows))[1:4], rows[1:4])


def test_the_shipped_controllers_take_those_commands_and_go_on_from_the_last():
    wiring, controllers = wire(), yaml.safe_load((ROOT / "clients/ros2/config/controllers.yaml").read_text())
    arm, hand = (controllers[each.topic.split("/")[1]]["ros__parameters"] for each in wiring.outputs)
    assert arm["joints"] + hand["joints"] == [each.name for each in wiring.joints]
    assert arm["interpolate_from_desired_state"] is arm["open_loop_control"] is True
    assert f'default="{" ".join(controllers)}"' in (ROOT / "clients/ros2/launch/policy.launch.xml").read_text()


def test_a_camera_may_be_left_unwired_only_if_it_is_optional():
    info = droid_info()
    info["robot"]["cameras"].append(extra := {"name": "top", "optional": True})
    assert wire(info=info) == wire({"cameras.top": "/top"}, info)
    extra["optional"] = False
    with pytest.raises(ValueError, match="cameras: got .*top"):
        wire(info=info)


def test_top_speeds_are_in_ross_units():
    info = droid_info()
    assert [each.top_speed for each in wire().joints[6:]] == [2, np.inf]
    info["robot"]["columns"][0]["max_velocity"], info["robot"]["columns"][1]["max_velocity"] = [], [5.0]
    assert [each.top_speed for each in wire(info=info).joints[6:]] == pytest.approx([2 * np.pi, 0.2])


def test_columns_with_one_topic_share_a_trajectory_and_their_names_may_have_dots():
    info = droid_info()
    info["settings"]["action_space"] = "absolute"
    info["robot"]["columns"] = [
        {"name": "lift.pos", "width": 1, "unit": "metre"},
        {"name": "jaw.pos", "width": 1, "unit": "percent"},
    ]
    changes = {name: None for name in shipped_parameters() if name.startswith("columns.")}
    changes |= {"columns.jaw.pos.joints": "jaw", "columns.jaw.pos.range": [-1, 3], "columns.lift.pos.joints": ["lift"]}
    changes |= {f"columns.{name}.pos.trajectory_topic": "arm" for name in ("jaw", "lift")}
    wiring = wire(changes, info)
    assert wiring.outputs == (Output("arm", "trajectory_topic", 0, (0, 1)),)
    assert np.allclose(wiring.to_ros(np.array([[0.5, 25]])), [[0.5, 0]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cameras.wrist_image_left": None}, "cameras: got exterior.*; need the server's wrist_image_left"),
        ({"cameras.top": "/top"}, "cameras: got .*top; need"),
        ({"cameras.wrist_image_left": "/exterior_camera_1/image_raw"}, "cameras: got the topic .* for two"),
        ({"columns.base.joints": ["x"]}, "columns: got .*base; need the server's joint_position, gripper_position"),
        ({f"{JOINTS}.joints": ARM[:6]}, "joints: got 6 names, need 7"),
        ({f"{JOINTS}.joints": None}, "joints: got None, need a list of names"),
        ({f"{GRIPPER}.joints": ARM[:1]}, "got the joint panda_joint1 for two"),
        ({f"{JOINTS}.range": [0.0, 1.0]}, "range: the column is in radians already"),
        *(({f"{GRIPPER}.range": ends}, "range: got") for ends in (None, [1, 1], [0, np.nan], "0, 1", [0, 1, 2])),
        ({f"{GRIPPER}.trajectory_topic": "/hand"}, "need exactly one of trajectory_topic, position_topic"),
        ({f"{GRIPPER}.position_topic": None, f"{GRIPPER}.gripper_action": "/hand"}, "max_effort: got None"),
        ({f"{GRIPPER}.max_effort": 20.0}, "only a gripper_action takes it"),
        ({f"{JOINTS}.trajectory_topic": None, f"{JOINTS}.parallel_gripper_action": "/hand"}, "got 7 joints for"),
        ({f"{GRIPPER}.position_topic": "/arm_controller/joint_trajectory"}, "got the topic .* for two"),
        ({f"{JOINTS}.topic": "/arm"}, "there is no such parameter; a column has"),
        ({"pinned_policy_id": "other"}, "pinned_policy_id: got other, and the server has abc"),
        ({"max_input_age": 1.0}, "did you mean max_input_age_s"),
        ({"token": "secret"}, "^token: any node could read it here"),
        ({"on_limit": "ignore"}, "on_limit: got 'ignore'"),
        *(({"max_input_age_s": value}, "max_input_age_s: got") for value in (0, -1.0, np.nan, np.inf, "1", True)),
        ({"blend_ticks": 1.5}, "need a whole number"),
        ({"tls": "false"}, "need true or false"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        wire(changes)


@pytest.mark.parametrize(
    ("space", "unit", "message"),
    [
        ("midtrain", "metre", "end-effector poses; need absolute joint targets"),
        ("relative", "radian", "motions; need absolute joint targets"),
        ("unknown", "radian", "--absolute-actions"),
        ("absolute", "degree", "joint_position is in degrees; need radians or metres"),
        ("absolute", "", "joint_position has no unit"),
    ],
)
def test_rows_that_a_ros_controller_would_misread_are_refused(space, unit, message):
    info = droid_info()
    info["settings"]["action_space"], info["robot"]["columns"][0]["unit"] = space, unit
    with pytest.raises(ValueError, match=message):
        wire(info=info)


def test_a_state_that_is_not_the_joints_is_refused():
    info = droid_info()
    info["robot"] |= {"width": 8, "state_width": 9}
    with pytest.raises(ValueError, match="state has 9 values of its own"):
        wire(info=info)


def test_requests_name_the_policy_of_the_parameter():
    with recording() as server, Parameters.read({"address": server.address, "policy": "default"}).client() as client:
        client.infer(OBSERVATION)
    assert server.requests[0].policy == "default" and Parameters.read({"policy": 7}).policy == "7"
