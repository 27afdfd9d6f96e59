import json

import grpc
import numpy as np
import pytest
from scipy.interpolate import CubicHermiteSpline

from evenstep_client import PolicyError
from evenstep_client.protocol.messages import ALL_BLANK
from evenstep_policy.pi05.settings import ASSUMED_RATE_WARNING
from evenstep_ros.driver import Driver
from evenstep_ros.parameters import Parameters
from evenstep_ros.trajectory import Trajectory
from evenstep_sim.controllers import TickExecutor
from tests.support.ros import ARM, CAMERAS, FINGER, droid_info, image, joint_state, shipped_parameters

STEP = 0.01  # radians a tick


class Rig:
    """A driver between an arm that obeys and a server, two ticks away, whose rows turn every joint steadily."""

    def __init__(self, info=None, **parameters):
        self.now, self.position, self.cameras, self.failure, self.asked = 100.0, 0.0, CAMERAS, None, []
        self._executor, self.step, self.stated = TickExecutor(2), STEP, {}
        given = Parameters.read(shipped_parameters() | {"task": "forward"} | parameters)
        self.driver = Driver(given, self, info or droid_info(), self._executor)
        self.run(5)

    def infer(self, observation, **options):
        self.asked.append(observation | options)
        if self.failure:
            raise self.failure
        step = self.step if observation["task"] == "forward" else -self.step
        rows = observation["observation.state"][-1] + np.arange(1, 33)[:, None] * ([step] * 7 + [0])
        stated = {"policy_id": "abc", "columns": json.dumps(droid_info()["robot"]["columns"])} | self.stated
        return {"actions": rows, "warnings": "", "limit_violations": ""} | stated

    def run(self, ticks):
        """The move of each tick that sent something."""
        moves = []
        for _ in range(ticks):
            self.now += 1 / 15
            for camera in self.cameras:
                self.driver.inputs.add_image(camera, image(self.now, np.zeros((5, 6, 3), np.uint8)))
            self.driver.inputs.add_joint_state(
                joint_state(self.now, {FINGER: 0.01} | dict.fromkeys(ARM, self.position))
            )
            if (trajectory := self.driver.tick(self.now)) is not None:
                moves.append(trajectory.positions[0, 0] - self.position)
                self.position, self.trajectory = trajectory.positions[0, 0], trajectory
            self._executor.next_tick()
        return np.array(moves) / STEP

    def moving(self):
        assert self.driver.start(self.now) == ""
        assert self.run(12)[-5:] == pytest.approx([1] * 5, abs=1e-3)
        return self


BRAKING = [0.8, 0.6, 0.4, 0.2]


def test_it_asks_for_nothing_until_it_is_started():
    rig = Rig()
    assert (rig.run(50).size, rig.asked, rig.driver.status()[:2]) == (0, [], ("OK", "stopped"))
    assert "no task" in Rig(task=" ").driver.start(100)


def test_a_request_is_pinned_and_in_the_policys_units():
    rig = Rig().moving()
    first = rig.asked[0]
    assert (first["pinned_policy_id"], first["on_limit"]) == ("abc", None)
    assert first["observation.state"].tolist() == [[0] * 7 + [0.75]]
    assert rig.trajectory.positions[:, 7] == pytest.approx([0.01] * 7)
    assert rig.trajectory.velocities[:4, 0] == pytest.approx([15 * STEP] * 4, rel=1e-3)


@pytest.mark.parametrize(("option", "key"), [("commit", "committed_actions"), ("guide", "previous_actions")])
def test_the_planned_rows_are_sent_only_if_asked_for(option, key):
    plain, chosen = Rig().moving(), Rig(**{option: True}).moving()
    for rig in (plain, chosen):
        rig.run(20)
    assert key not in plain.asked[1]
    assert chosen.asked[1][key][0, 0] - chosen.asked[1]["observation.state"][0, 0] == pytest.approx(STEP, rel=1e-3)


def test_a_history_is_sent():
    info = droid_info()
    info["robot"]["state_rows"] = 3
    rig = Rig(info).moving()
    rig.run(40)
    assert np.diff(rig.asked[-1]["observation.state"][:, 0]) == pytest.approx([STEP] * 2, rel=1e-3)


def test_no_point_is_beyond_top_speed_and_the_servers_doubts_are_shown():
    rig = Rig()
    rig.step, rig.stated = 0.5, {"limit_violations": "too fast"}
    rig.driver.start(rig.now)
    assert rig.run(12) * STEP == pytest.approx([2 / 15] * 10, rel=1e-3)
    assert np.diff(rig.trajectory.positions[:, 0]).max() <= 2 / 15
    assert rig.driver.status()[:2] == ("WARN", "running: too fast")


@pytest.mark.parametrize(
    ("stated", "fault"), [({"warnings": ALL_BLANK}, ALL_BLANK), ({"columns": "[]"}, "columns: got none after")]
)
def test_blank_cameras_and_other_columns_stop_the_robot_until_the_next_start(stated, fault):
    rig = Rig().moving()
    rig.stated = stated
    rig.run(40)
    rig.stated = {}
    assert rig.run(40).size == 0
    assert rig.driver.status().level == "ERROR" and fault in rig.driver.status().message
    rig.moving()


def test_nothing_moves_at_a_rate_that_the_server_only_guessed():
    rig = Rig()
    rig.stated = {"warnings": ASSUMED_RATE_WARNING}
    assert rig.driver.start(rig.now) == "" and rig.run(20).size == 0
    assert rig.driver.status().level == "ERROR" and "--conditioning-fps" in rig.driver.status().message


def test_a_late_tick_and_the_early_one_after_it_are_no_fast_loop():
    rig = Rig().moving()
    for seconds in [0.06, -0.06] * 30:
        rig.now += seconds
        assert rig.run(1) == pytest.approx([1], abs=1e-3)


@pytest.mark.parametrize("stop", [Driver.stop, lambda driver: driver.set_task("")])
def test_a_stop_brakes_and_ends_the_commands(stop):
    rig = Rig().moving()
    stop(rig.driver)
    assert rig.run(50) == pytest.approx(BRAKING, abs=1e-3)
    assert (len(rig.asked), rig.driver.status()[:2]) == (1, ("OK", "stopped"))


@pytest.mark.parametrize("pause", [2, 30])
def test_a_start_after_a_stop_goes_on_without_a_jump(pause):
    rig = Rig().moving()
    rig.driver.stop()
    rig.run(pause)
    for _ in range(5 if pause > 4 else 1):
        rig.position += 0.1 * (pause > 4)  # moved by hand once it is at rest
        rig.run(1)
    rig.driver.start(rig.now)
    moves = rig.run(30)
    assert len(moves) > 25 and moves.min() > 0 and moves.max() < 2


def test_a_new_task_is_asked_at_once_and_the_same_one_is_not():
    rig = Rig().moving()
    rig.driver.set_task("forward\n")
    rig.run(3)
    assert len(rig.asked) == 1
    rig.driver.set_task("back")
    moves = rig.run(10)
    assert len(moves) == 10 and moves[-1] == pytest.approx(-1, abs=1e-3)


def test_a_silent_camera_stops_the_robot_and_its_return_starts_nothing():
    rig = Rig().moving()
    rig.cameras = CAMERAS[:2]
    assert rig.run(20) == pytest.approx([1] * 4 + BRAKING, abs=1e-3)
    assert "exterior_image_2_left" in rig.driver.start(rig.now)
    rig.cameras = CAMERAS
    assert rig.run(20).size == 0
    assert rig.driver.status().level == "ERROR"
    assert rig.driver.status().message.startswith("stopped: camera exterior_image_2_left: the newest is")
    assert rig.moving().driver.status()[:2] == ("OK", "running")


@pytest.mark.parametrize("ago", [-0.01, 0, 0.01, 0.1])
def test_a_second_publisher_is_a_fault_and_never_the_pose(ago):
    rig = Rig().moving()
    rig.driver.inputs.add_joint_state(joint_state(rig.now - ago, {ARM[3]: -2.0}))
    assert rig.run(4) == pytest.approx(BRAKING, abs=1e-3)
    assert "joint panda_joint4: it jumped" in rig.driver.start(rig.now)
    assert rig.run(20).size == 0 and len(rig.asked) == 1
    assert rig.driver.status().level == "ERROR" and "second publisher" in rig.driver.status().message
    rig.moving()


def test_top_speed_with_stamps_in_bursts_and_a_gripper_that_snaps_shut_are_no_fault():
    rig = Rig()
    for seconds, position, finger in ((0.001, 0.1, 0.04), (0.002, 0.2, 0.0)):
        rig.driver.inputs.add_joint_state(joint_state(rig.now + seconds, {ARM[0]: position, FINGER: finger}))
    assert rig.driver.start(rig.now) == ""


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_long_outage_needs_a_new_start(has_moved):
    rig = Rig().moving() if has_moved else Rig()
    rig.failure = PolicyError(grpc.StatusCode.UNAVAILABLE, "gone", "UNAVAILABLE")
    rig.driver.start(rig.now)
    rig.run(40)
    assert rig.driver.status()[:2] == ("WARN", "running: UNAVAILABLE: gone")
    rig.run(80)
    rig.failure = None
    assert rig.run(20).size == 0
    assert rig.driver.status()[:2] == ("ERROR", "stopped: no new action for max_wait_s, 5 s: UNAVAILABLE: gone")


def test_a_refusal_brakes_the_robot_and_is_reported():
    rig = Rig().moving()
    rig.failure = PolicyError(grpc.StatusCode.INVALID_ARGUMENT, "prompt: too long", "INVALID_INPUT")
    assert rig.run(50)[-5:] == pytest.approx([1, *BRAKING], abs=1e-3)
    assert rig.driver.status()[:2] == ("ERROR", "stopped: INVALID_ARGUMENT: prompt: too long")


def test_the_rows_of_missed_ticks_are_skipped_since_the_controller_ran_them():
    rig = Rig().moving()
    rig.now += 2 / 15
    assert rig.run(2) == pytest.approx([3, 1], abs=1e-3)


def test_a_stop_during_missed_ticks_brakes_from_where_the_controller_has_come():
    rig = Rig().moving()
    rig.now += 4 / 15
    rig.driver.stop()
    assert rig.run(20) == pytest.approx([4 + BRAKING[0], *BRAKING[1:]], abs=1e-3)


def test_an_answer_that_came_during_missed_ticks_fades_from_where_the_controller_has_come():
    """The old plan's next row is 6 past the observation and the new one's 6 before it, and the fade goes a fifth."""
    rig = Rig().moving()
    rig.driver.set_task("back")
    rig.run(2)
    rig.now += 3 / 15
    assert rig.run(1) == pytest.approx([4 - 12 / 5], abs=1e-3)


def test_a_stop_with_no_braking_takes_the_rows_ahead_from_the_controller():
    rig = Rig(blend_ticks=0, lookahead_s=2).moving()
    rig.driver.stop()
    assert rig.run(20).tolist() == [0] and len(rig.trajectory.positions) == 1
    assert rig.driver.status()[:2] == ("OK", "stopped")


@pytest.mark.parametrize("seconds", [0.5, -50])
def test_after_a_stall_no_old_row_pulls_the_arm_back(seconds):
    rig = Rig().moving()
    rig.now += seconds
    assert rig.run(20).size == 0
    assert "between two ticks" in rig.driver.status().message


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_a_trajectory_ends_at_rest_and_its_spline_stays_between_the_rows(count):
    rows = np.random.default_rng(count).normal(size=(count + 1, 50)).cumsum(0)
    made = Trajectory.through(rows[0], rows[1:], 15)
    assert made.seconds[0] == 1 / 15 and not made.velocities[-1].any()
    assert (np.diff(made.seconds) > 0.999 / 15).all()
    for index in range(count - 1):
        pair = slice(index, index + 2)
        spline = CubicHermiteSpline(made.seconds[pair], made.positions[pair], made.velocities[pair])
        path = spline(np.linspace(*made.seconds[pair], 50))
        assert (path >= made.positions[pair].min(0) - 1e-9).all() and (path <= made.positions[pair].max(0) + 1e-9).all()
