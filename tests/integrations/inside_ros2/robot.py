"""The simulator as a ROS 2 node, with a camera driver's and an arm driver's awkward habits.

It owns the clock, and moves it on only when the policy node has ticked and the server has answered. So a slow machine
makes an episode take longer, but does not change it.
"""

import io
import time

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from PIL import Image as Pillow
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CompressedImage, Image, JointState
from std_msgs.msg import Float64MultiArray, Header, String
from std_srvs.srv import Trigger
from trajectory_msgs.msg import JointTrajectory

from evenstep_sim.cameras import VIEW_KEYS
from evenstep_sim.env import ReachEnv
from evenstep_sim.scene import RATE_HZ

PATIENCE_SECONDS = 120
TICK_NANOSECONDS = -(-(10**9) // RATE_HZ)  # rounded up, so that the node's timer is due at every tick
ARM = [f"panda_joint{number}" for number in range(1, 8)]
FINGER, FINGER_OPEN_METRES = "panda_finger_joint1", 0.04
TOPICS = ("/wrist_camera/image_raw", "/exterior_camera_1/image_raw", "/exterior_camera_2/image_raw/compressed")


def padded_bgr8(header, rgb):
    height, width, _ = rgb.shape
    rows = np.pad(rgb[..., ::-1].reshape(height, -1), [(0, 0), (0, 10)], constant_values=255)
    return Image(header=header, height=height, width=width, encoding="bgr8", step=rows.shape[1], data=rows.tobytes())


def png(header, rgb):
    file = io.BytesIO()
    Pillow.fromarray(rgb).save(file, "PNG")
    return CompressedImage(header=header, format="bgr8; png compressed bgr8", data=file.getvalue())


class Robot(Node):
    def __init__(self, server, policy_node):
        super().__init__("simulator")
        self.env, self._server, self._policy_node = ReachEnv(), server, policy_node
        self.silent, self.trajectories, self.gripper_commands, self.status = set(), [], [], None
        self._nanoseconds, self._reported_at, self._random = 100 * 10**9, 0, np.random.default_rng(0)
        self._requests_before, self._awaited = self._requests(), 0
        self._cameras = {
            topic: self.create_publisher(CompressedImage if "compressed" in topic else Image, topic, 5)
            for topic in TOPICS
        }
        self._joints = self.create_publisher(JointState, "/joint_states", qos_profile_sensor_data)
        self._clock_topic = self.create_publisher(Clock, "/clock", 1)
        self._task = self.create_publisher(String, "/evenstep/task", 1)
        self.create_subscription(JointTrajectory, "/arm_controller/joint_trajectory", self.trajectories.append, 10)
        self.create_subscription(Float64MultiArray, "/gripper_controller/commands", self.gripper_commands.append, 10)
        self.create_subscription(DiagnosticArray, "/diagnostics", self._note_status, 10)
        self._triggers = {name: self.create_client(Trigger, f"/evenstep/{name}") for name in ("start", "stop")}
        ours = [*self._cameras.values(), self._joints, self._task]
        self.until(lambda: all(each.get_subscription_count() for each in ours), "the node's subscriptions")
        self.until(lambda: all(each.get_publisher_count() for each in self.subscriptions), "the node's publishers")
        self.until(lambda: all(each.service_is_ready() for each in self._triggers.values()), "the node's services")
        self.until(self._is_heard, "the node's first report")

    @property
    def values(self):
        return {each.key: each.value for each in self.status.values}

    def until(self, condition, what):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert self._policy_node.poll() is None, "the node has exited"
            assert time.monotonic() < deadline, f"gave up waiting for {what}"
            rclpy.spin_once(self, timeout_sec=0.02)

    def call(self, service):
        future = self._triggers[service].call_async(Trigger.Request())
        self.until(future.done, service)
        return future.result()

    def say(self, task):
        self._task.publish(String(data=task))
        self.tick_until(lambda: self.values["task"] == task)

    def begin(self, seed, prompt=None):
        """A new scene, and the node running in it."""
        assert self.call("stop").success
        self.silent.clear()
        self.env.reset(seed=seed, options={"prompt": prompt})
        self.tick_until(lambda: self.values["state"] == "stopped" and self.values["inputs"] == "ok")
        self.env.reset(seed=seed, options={"prompt": prompt})  # it may have braked meanwhile
        self.say(self.env.prompt)
        for _ in range(8):  # until a reset's jump has left the node's inputs
            self.tick()
        assert (answer := self.call("start")).success, answer.message

    def tick_until(self, condition, most=100):
        """How many ticks it took."""
        for count in range(1, most + 1):
            self.tick()
            if condition():
                return count
        raise AssertionError(f"not after {most} ticks: {self.status}")

    def tick(self):
        """Publishes the present, and follows the first point of any new trajectory. Sets `success`."""
        self._nanoseconds += TICK_NANOSECONDS
        stamp, before = Time(nanoseconds=self._nanoseconds).to_msg(), len(self.trajectories)
        self._publish(Header(stamp=stamp))
        self._wait_for_the_node(stamp)
        self._wait_for_the_server()
        action = np.append(self.env.joints, self.env.gripper)
        if len(self.trajectories) > before:
            trajectory = self.trajectories[-1]
            action[[ARM.index(name) for name in trajectory.joint_names]] = trajectory.points[0].positions
        if self.gripper_commands:
            action[7] = 1 - self.gripper_commands[-1].data[0] / FINGER_OPEN_METRES
        self.success, _ = self.env.advance(action)

    def _is_heard(self):
        """A report is lost if the node has not yet found this subscriber, and the next needs another tick."""
        self._nanoseconds += TICK_NANOSECONDS
        self._clock_topic.publish(Clock(clock=Time(nanoseconds=self._nanoseconds).to_msg()))
        return self.status is not None

    def _wait_for_the_node(self, stamp):
        def has_ticked():
            self._clock_topic.publish(Clock(clock=stamp))  # again and again, since ROS takes it at best effort
            return self._reported_at == self._nanoseconds

        self.until(has_ticked, "the node's tick")
        sent = int(self.values["commands"])  # topics keep no order among each other
        self.until(lambda: len(self.trajectories) == len(self.gripper_commands) == sent, "the node's commands")

    def _wait_for_the_server(self):
        if (requests := int(self.values["requests"])) > self._awaited:
            expected = self._requests_before + requests
            self.until(lambda: self._requests() >= expected, "the server's answer")
            self._awaited = requests

    def _publish(self, header):
        seen = self.env.observe()
        for (topic, publisher), key in zip(self._cameras.items(), VIEW_KEYS, strict=True):
            if topic not in self.silent:
                publisher.publish((png if "compressed" in topic else padded_bgr8)(header, seen[key]))
        positions = dict(zip(ARM, self.env.joints.tolist(), strict=True)) | {"torso_lift": 0.3}
        names = [str(name) for name in self._random.permutation(list(positions))]
        self._joints.publish(JointState(header=header, name=names, position=[positions[name] for name in names]))
        finger = FINGER_OPEN_METRES * (1 - self.env.gripper)
        self._joints.publish(JointState(header=header, name=[FINGER], position=[finger]))

    def _note_status(self, message):
        self.status, self._reported_at = message.status[0], Time.from_msg(message.header.stamp).nanoseconds

    def _requests(self):
        return self._server.metrics().total("evenstep_requests_total")
