"""The node, as colcon builds it, over real DDS. tests/integrations/bridges.py runs this."""

import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import rclpy
from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.parameter import Parameter
from rclpy.parameter_client import AsyncParameterClient

from evenstep_sim import DEMO_CHECKPOINT
from evenstep_sim.env import MAX_TICKS
from tests.integrations.inside_ros2.robot import ARM, TOPICS, Robot
from tests.support.cases import ROOT
from tests.support.guest import TOKEN, serve_with_tls_and_token
from tests.support.isolation import require_no_route
from tests.support.server import environment

ACTION = {"position_topic": "''", "parallel_gripper_action": "/hand"}


@pytest.fixture(scope="module", autouse=True)
def dds():
    require_no_route()
    subprocess.run(["ip", "link", "set", "lo", "multicast", "on"], check=True)
    rclpy.init()
    yield
    rclpy.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_with_tls_and_token(DEMO_CHECKPOINT, tmp_path_factory.mktemp("tls")) as server:
        yield server


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("workspace")
    command = [Path(sys.executable).with_name("colcon"), "build", "--paths", ROOT / "clients/ros2"]
    subprocess.run(command, cwd=workspace, check=True)
    return workspace / "install/evenstep_ros"


def run_node(installed, server, token=TOKEN, **parameters):
    """The program and parameter file that the launch file names. `launch` itself is not among the wheels."""
    launch = ElementTree.parse(installed / "share/evenstep_ros/launch/policy.launch.xml")
    node, default = launch.find("node").attrib, launch.find("arg[@name='parameters']").get("default")
    file = default.replace("$(find-pkg-share evenstep_ros)", str(installed / "share/evenstep_ros"))
    command = [installed / "lib" / node["pkg"] / node["exec"], "--ros-args", "--params-file", file]
    for name, value in ({"address": server.grpc_address, "tls_ca": server.ca} | parameters).items():
        command += ["-p", f"{name}:={value}"]
    (packages,) = installed.glob("lib/python*/site-packages")
    variables = environment({"EVENSTEP_TOKEN": token, "PYTHONPATH": str(packages)})
    return subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def robot(installed, server):
    compressed = {"cameras.exterior_image_2_left": TOPICS[2]}
    node = run_node(installed, server, use_sim_time="true", diagnostics_period_s=0, timeout_s=120, **compressed)
    try:
        yield (robot := Robot(server, node))
        robot.destroy_node()
    finally:
        node.send_signal(signal.SIGINT)
        print(log := node.communicate(timeout=60)[1])
    assert (node.returncode, "Traceback" in log, TOKEN in log) == (0, False, False)


def targets(trajectories):
    return np.array([each.points[0].positions for each in trajectories])


def assert_silent(robot, ticks=20):
    before = len(robot.trajectories), len(robot.gripper_commands), robot.values["requests"]
    for _ in range(ticks):
        robot.tick()
    assert (len(robot.trajectories), len(robot.gripper_commands), robot.values["requests"]) == before


def get_going(robot, seed):
    robot.begin(seed)
    before = len(robot.trajectories)
    robot.tick_until(lambda: len(robot.trajectories) >= before + 8)


def test_nothing_moves_before_a_task_and_a_start(robot):
    robot.env.reset(seed=0)
    robot.tick_until(lambda: robot.values["inputs"] == "ok")
    answer = robot.call("start")
    assert (answer.success, answer.message) == (False, "there is no task; publish one, or set the parameter task")
    robot.say("Move to the red block")
    assert_silent(robot)
    assert robot.trajectories == []


@pytest.mark.parametrize("seed", range(5))
def test_an_episode_with_bgr8_images_and_shuffled_joints(robot, seed):
    robot.begin(seed)
    print(robot.env.target, robot.tick_until(lambda: robot.success, MAX_TICKS), "ticks")
    last = robot.trajectories[-1]
    assert (last.joint_names, len(last.points), list(last.points[-1].velocities)) == (ARM, 7, [0] * 7)
    assert 0 <= robot.gripper_commands[-1].data[0] <= 0.04


def test_a_new_task_turns_the_arm_to_another_block(robot):
    get_going(robot, seed=5)
    asked, before = int(robot.values["requests"]), len(robot.trajectories)
    robot.env.target = "red" if robot.env.target != "red" else "blue"
    robot.say(f"Move to the {robot.env.target} block")
    robot.tick_until(lambda: int(robot.values["requests"]) == asked + 1, 5)  # the old chunk has 20 rows to go
    ticks = robot.tick_until(lambda: robot.success, MAX_TICKS)
    assert len(robot.trajectories) - before >= ticks  # it never stood still


def test_a_silent_camera_stops_the_commands_until_the_next_start(robot):
    get_going(robot, seed=6)
    robot.silent.add(TOPICS[1])
    # 0.3 s for the image to grow old, and 4 ticks of braking
    assert robot.tick_until(lambda: robot.values["state"] == "stopped") <= 5 + 4
    assert robot.status.level == DiagnosticStatus.ERROR
    assert "camera exterior_image_1_left: the newest is" in robot.status.message
    assert_silent(robot)
    assert "exterior_image_1_left" in robot.call("start").message
    robot.silent.clear()
    assert_silent(robot)
    assert robot.call("start").success
    robot.tick_until(lambda: robot.success, MAX_TICKS)


def test_stop_brakes_and_then_sends_nothing(robot):
    get_going(robot, seed=7)
    assert robot.call("stop").success
    robot.tick_until(lambda: robot.values["state"] == "stopped")
    steps = np.linalg.norm(np.diff(targets(robot.trajectories[-5:]), axis=0), axis=1)
    assert (np.diff(steps) < 0).all() and 0 < steps[-1] < steps[0] / 2
    assert robot.status.level == DiagnosticStatus.OK
    assert_silent(robot)


def test_a_parameter_cannot_seem_to_change(robot):
    client = AsyncParameterClient(robot, "evenstep")
    robot.until(client.services_are_ready, "the parameter services")
    future = client.set_parameters([Parameter("address", value="127.0.0.1:9")])
    robot.until(future.done, "the answer")
    assert not future.result().results[0].successful


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cameras.top": "/top"}, "need the server's wrist_image_left, exterior_image_1_left, exterior_image_2_left"),
        ({"cameras.wrist_image_left": "/no such topic"}, "Invalid topic name"),
        (
            {f"columns.gripper_position.{key}": value for key, value in ACTION.items()},
            "this ROS has no control_msgs/action/ParallelGripperCommand",
        ),
        ({"token": "wrong"}, "UNAUTHENTICATED"),
    ],
)
def test_a_wrong_setup_ends_the_node_with_one_line(installed, server, changes, message):
    node = run_node(installed, server, **changes)
    log = node.communicate(timeout=120)[1]
    assert (node.returncode, message in log, "Traceback" in log) == (1, True, False), log
