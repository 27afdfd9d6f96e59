"""Connects `Driver` to ROS's topics, services and clock."""

import math
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rcl_interfaces.msg import SetParametersResult
from rclpy.action import ActionClient
from rclpy.duration import Duration
from rclpy.exceptions import NameValidationException
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image, JointState
from std_msgs.msg import Float64MultiArray, String
from std_srvs.srv import Trigger
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

from evenstep_client import PolicyClient, PolicyError
from evenstep_ros.driver import Driver
from evenstep_ros.gripper import Gripper
from evenstep_ros.parameters import Parameters
from evenstep_ros.trajectory import Trajectory
from evenstep_ros.wiring import ACTION_TYPES, Output

_WAITING_LOG_S = 3


class Bridge:
    """Every callback runs on the one thread that spins the node. Only requests to the server run beside it."""

    def __init__(self, node: Node, parameters: Parameters, driver: Driver) -> None:
        self._node, self._driver, self._period_s = node, driver, parameters.diagnostics_period_s
        self._reported: tuple[float, Any] = (-math.inf, None)
        for camera, topic in parameters.cameras.items():
            kind = CompressedImage if topic.endswith("/compressed") else Image
            node.create_subscription(kind, topic, partial(driver.inputs.add_image, camera), qos_profile_sensor_data)
        for topic in parameters.joint_state_topics:
            node.create_subscription(JointState, topic, driver.inputs.add_joint_state, qos_profile_sensor_data)
        node.create_subscription(String, "~/task", lambda message: driver.set_task(message.data), 10)
        self._publishers = {
            each: node.create_publisher(JointTrajectory if each.is_trajectory else Float64MultiArray, each.topic, 1)
            for each in driver.wiring.outputs
            if each.kind not in ACTION_TYPES
        }
        self._grippers = {each: self._gripper(each) for each in driver.wiring.outputs if each.kind in ACTION_TYPES}
        self._diagnostics = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        node.create_service(Trigger, "~/start", self._start)
        node.create_service(Trigger, "~/stop", self._stop)
        node.create_timer(1 / driver.rate_hz, self._tick)

    def _gripper(self, output: Output) -> Gripper:
        name = ACTION_TYPES[output.kind]
        try:  # here, so that a robot with no such gripper needs no control_msgs
            action = getattr(import_module("control_msgs.action"), name)
        except (ImportError, AttributeError):
            raise ValueError(f"{output.kind}: this ROS has no control_msgs/action/{name}") from None
        client, joint = ActionClient(self._node, action, output.topic), self._driver.wiring.joints[output.indices[0]]
        return Gripper(client, action, output, joint, self._driver.stop)

    def _start(self, _: Any, response: Any) -> Any:
        refusal = ""
        for gripper in self._grippers.values():
            gripper.forget()
            refusal = refusal or gripper.problem()
        refusal = refusal or self._driver.start(self._node.get_clock().now().nanoseconds / 1e9)
        response.success, response.message = not refusal, refusal
        return response

    def _stop(self, _: Any, response: Any) -> Any:
        self._driver.stop()
        response.success = True
        return response

    def _tick(self) -> None:
        now = self._node.get_clock().now()
        if (trajectory := self._driver.tick(now.nanoseconds / 1e9)) is not None:
            for output, publisher in self._publishers.items():
                publisher.publish(self._command(output, trajectory, now))
            for output, gripper in self._grippers.items():
                gripper.move_to(float(trajectory.positions[0, output.indices[0]]))
        self._report(now)

    def _command(self, output: Output, trajectory: Trajectory, now: Any) -> Any:
        positions, velocities = (each[:, output.indices] for each in (trajectory.positions, trajectory.velocities))
        if not output.is_trajectory:
            return Float64MultiArray(data=positions[0].tolist())
        message = JointTrajectory(joint_names=[self._driver.wiring.joints[index].name for index in output.indices])
        message.header.stamp = now.to_msg()  # so that a controller drops one that comes too late
        message.points = [
            JointTrajectoryPoint(
                positions=position.tolist(),
                velocities=velocity.tolist(),
                time_from_start=Duration(nanoseconds=round(seconds * 1e9)).to_msg(),
            )
            for seconds, position, velocity in zip(trajectory.seconds.tolist(), positions, velocities, strict=True)
        ]
        return message

    def _report(self, now: Any) -> None:
        """Now and then, and at once when the state or level changes."""
        status, seconds = self._driver.status(), now.nanoseconds / 1e9
        (reported_at, reported), headline = self._reported, (status.level, status.values["state"])
        if headline == reported and abs(seconds - reported_at) < self._period_s:
            return
        self._reported = seconds, headline
        if headline != reported and status.level == "OK":
            self._node.get_logger().info(status.message)
        elif headline != reported:  # rclpy allows one severity for each line of code
            self._node.get_logger().warning(status.message)
        entry = DiagnosticStatus(
            level=getattr(DiagnosticStatus, status.level),
            name=f"{self._node.get_fully_qualified_name()}: policy",
            message=status.message,
            hardware_id="none",
            values=[KeyValue(key=key, value=value) for key, value in status.values.items()],
        )
        message = DiagnosticArray(status=[entry])
        message.header.stamp = now.to_msg()
        self._diagnostics.publish(message)


def _served(node: Node, client: PolicyClient) -> dict[str, Any]:
    """Waits for as long as the server takes to build its engines."""
    while rclpy.ok():
        try:
            client.wait_until_ready(_WAITING_LOG_S)
            return client.info()
        except PolicyError as error:
            if error.reason != "NOT_READY":
                raise
            node.get_logger().info(error.details(), throttle_duration_sec=30)
    raise ExternalShutdownException


def _refuse_changes(changes: list[Any]) -> Any:
    return SetParametersResult(successful=False, reason="parameters are read once; restart the node to change them")


def main() -> None:
    rclpy.init()
    node = Node("evenstep", automatically_declare_parameters_from_overrides=True)
    node.add_on_set_parameters_callback(_refuse_changes)
    with suppress(KeyboardInterrupt, ExternalShutdownException):
        try:
            parameters = Parameters.read({name: each.value for name, each in node.get_parameters_by_prefix("").items()})
            client = parameters.client()
            Bridge(node, parameters, Driver(parameters, client, _served(node, client)))
        except (ValueError, OSError, PolicyError, NameValidationException) as error:
            node.get_logger().fatal(str(error))
            sys.exit(1)
        with client:
            rclpy.spin(node)
    node.destroy_node()
    rclpy.try_shutdown()
