"""Sampler, judged by finite differences of its positions, as a servo judges them."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import ruckig

from evenstep_client import Sampler, Tick
from tests.support.server import environment

RATE_HZ, MILLISECOND = 15, 0.001
ARM = {
    "name": "arm", "start": 0, "width": 2, "lowest": [-2, -1], "highest": [2, 1],
    "max_velocity": [2.175, 2.61], "max_acceleration": [7.5, 20], "max_jerk": [3750, 10000],
}  # fmt: skip
GRIPPER = {"name": "gripper", "start": 2, "width": 1, "lowest": [0], "highest": [1]}
RATES = ("max_velocity", "max_acceleration", "max_jerk")


def robot(gripper=GRIPPER, **changes):
    return {"absolute": True, "columns": [ARM | changes, gripper]}


def ticks_of(path, **fields):
    """Both joints follow `path`, the second at half size."""
    rows = np.column_stack([path, np.divide(path, 2), np.arange(len(path)) % 2]).astype(np.float32)
    return [Tick(row, False, False, None, ahead=rows[index + 1 :], **fields) for index, row in enumerate(rows)]


def run(sampler, ticks, seconds=MILLISECOND, rate_hz=RATE_HZ, lateness=None):
    """Position, velocity and acceleration, each [samples, 3]. None among the ticks is one that does not come."""
    points = []
    for index, tick in enumerate(ticks):
        if tick is not None:
            sampler.follow(tick)
        end = (index + 1) / rate_hz + (0 if lateness is None else lateness[index])
        points += [sampler.sample(seconds) for _ in range(round(end / seconds) - len(points))]
    return (np.array([getattr(point, name) for point in points]) for name in ("position", "velocity", "acceleration"))


def assert_within(arm, start, positions, seconds=MILLISECOND, fraction=0.95):
    joints = np.vstack([[start] * 3, positions])[:, :2]
    assert (arm["lowest"] <= joints).all() and (joints <= arm["highest"]).all()
    for order, key in enumerate(RATES, 1):
        peak = abs(np.diff(joints, order, axis=0)).max(0) / seconds**order
        assert (peak <= np.multiply(arm[key], fraction * (1 + 1e-4))).all(), key


def wave(seconds):
    return 0.4 * (1 - np.cos(2 * np.pi * np.minimum(seconds, 2) / 2))


@pytest.mark.parametrize("seconds", [0.001, 0.004, 1 / 60])
@pytest.mark.parametrize("rate_hz", [15, 30])
def test_a_smooth_path_is_followed_on_time(seconds, rate_hz):
    ticks = ticks_of(wave(np.arange(1, 3 * rate_hz) / rate_hz), rate_hz=rate_hz)
    positions, velocities, _ = run(Sampler(robot(), [0, 0, 0]), ticks, seconds, rate_hz)
    assert_within(ARM, [0, 0, 0], positions, seconds)
    assert abs(positions[:, 0] - wave(np.arange(1, len(positions) + 1) * seconds)).max() < 0.003
    means = (velocities[1:] + velocities[:-1]) / 2
    np.testing.assert_allclose(np.diff(positions, axis=0)[:, :2] / seconds, means[:, :2], atol=5 * seconds)


@pytest.mark.parametrize("start", [-3, 0.5])
def test_a_joint_uses_all_of_a_range_that_does_not_hold_zero(start):
    arm = ARM | {"lowest": [start, start / 2], "highest": [start + 0.8, start / 2 + 0.4]}
    ticks = ticks_of(start + wave(np.arange(1, 45) / RATE_HZ))
    positions, _, _ = run(Sampler(robot(**arm), [start, start / 2, 0]), ticks)
    assert_within(arm, [start, start / 2, 0], positions)
    assert abs(positions[:, 0] - start - wave(np.arange(1, len(positions) + 1) * MILLISECOND)).max() < 0.003


def test_ticks_that_jitter_do_not_shake_the_arm():
    path = np.minimum(np.arange(1, 46) / RATE_HZ, 3) - 1.5
    lateness = np.random.default_rng(0).uniform(-0.01, 0.01, len(path))
    _, velocities, _ = run(Sampler(robot(), [-1.5, -0.75, 0]), ticks_of(path), lateness=lateness)
    assert abs(velocities[700:2700, 0] - 1).max() < 0.06


def test_it_slows_in_time_for_the_end_of_a_plan():
    ticks = ticks_of(np.arange(1, 13) * 0.125)
    held = replace(ticks[-1], holding=True)
    positions, velocities, accelerations = run(Sampler(robot(), [0, 0, 0]), ticks + [held] * 8)
    assert_within(ARM, [0, 0, 0], positions)
    assert velocities[:, 0].max() > 1.8 and positions[:, 0].max() < 1.5 + 1e-6
    np.testing.assert_allclose([positions[-1, :2], velocities[-1, :2]], [[1.5, 0.75], [0, 0]], atol=1e-9)


@pytest.mark.parametrize(("ending", "late"), [(None, 0.5 / RATE_HZ), (Tick(None, True, False, None), 0)])
def test_it_brakes_without_a_tick_or_without_an_action(ending, late):
    ticks = ticks_of(np.arange(1, 30) / RATE_HZ)[:12]
    positions, velocities, accelerations = run(Sampler(robot(), [0, 0, 0]), ticks + [ending] * 15)
    assert_within(ARM, [0, 0, 0], positions)
    assert positions[-1, 0] == pytest.approx(0.8 + late + 1 / (2 * 0.95 * 7.5), abs=0.003)
    assert not velocities[1000:].any() and not accelerations[1000:].any()


def test_when_ruckig_finds_no_solution_the_last_course_brakes(monkeypatch):
    sampler, ticks = Sampler(robot(), [0, 0, 0]), ticks_of(np.arange(1, 30) / RATE_HZ)
    before, _, _ = run(sampler, ticks[:12])
    monkeypatch.setattr(ruckig.Ruckig, "calculate", lambda *_: ruckig.Result.ErrorExecutionTimeCalculation)
    after, velocities, _ = run(sampler, ticks[12:])
    assert_within(ARM, [0, 0, 0], np.vstack([before, after]))
    assert velocities[0, 0] > 0.99 and not velocities[200:].any()


def test_ticks_may_come_from_another_thread():
    sampler, positions, deadline = Sampler(robot(), [0, 0, 0]), [], time.monotonic() + 60

    def follow():
        for tick in ticks_of(np.random.default_rng(0).uniform(-2, 2, 40)):
            sampler.follow(tick)
            wanted = len(positions) + 20
            while len(positions) < wanted and time.monotonic() < deadline:
                time.sleep(0)

    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(follow)
        while not following.done():
            positions.append(sampler.sample(MILLISECOND).position)
            time.sleep(0)
    following.result()
    assert_within(ARM, [0, 0, 0], positions)
    assert np.ptp(positions, axis=0).all()


def test_a_gripper_passes_through_unless_it_has_every_limit():
    positions, velocities, _ = run(Sampler(robot(), [0, 0, 0.5]), [None, *ticks_of(np.zeros(2))])
    assert (positions[[0, 66, 67, 132, 133], 2].tolist(), velocities.any()) == ([0.5, 0.5, 0, 0, 1], False)
    limited = robot(GRIPPER | dict.fromkeys(RATES, [1]))
    for pass_through, moves in [(None, False), (["gripper"], True)]:
        positions, _, _ = run(Sampler(limited, [0, 0, 0], pass_through=pass_through), ticks_of(np.zeros(2)))
        assert (positions[-1, 2] > 0.01) == moves


def test_a_gripper_that_passes_through_stays_in_its_range():
    sampler = Sampler(robot(), [0, 0, 0.5])
    sampler.follow(Tick(np.float32([0, 0, 1.3]), False, True, None))
    assert sampler.sample(MILLISECOND).position[2] == 1


def wild_run(seed):
    """Rows that jump, shake, race and leave the range, in ticks that come late or not at all."""
    random = np.random.default_rng(seed)
    arm = ARM | {
        key: np.multiply(ARM[key], 10 ** random.uniform(low, 0.5, 2))
        for key, low in zip(RATES, (-0.5, -0.7, -2.5), strict=True)
    }
    start, ticks = [random.choice([-2, 0.3, 2]), random.choice([-1, 0, 1]), 0], []
    while len(ticks) < 45:
        steps = random.choice([0, 0.02, 0.14, 0.5]) * random.choice([-1, 1]) + random.normal(
            0, random.choice([0, 0.01, 0.3]), 20
        )
        plan = ticks_of(random.choice([-2.2, -1.5, 0, 1.9, 2]) + np.cumsum(steps))[: random.integers(1, 21)]
        ticks += plan + [random.choice([None, Tick(None, True, False, None)])] * random.choice([0, 0, 1, 5])
    goal = random.choice([-2, 0.5, 2])
    ticks += ticks_of([goal]) * 600
    sampler = Sampler({"columns": [arm, GRIPPER]}, start, limit_fraction=1)
    positions, _, _ = run(sampler, ticks[:-590], lateness=random.uniform(-0.03, 0.03, len(ticks)))
    assert_within(arm, start, positions, fraction=1)
    positions, _, _ = run(sampler, ticks[-300:], 1 / RATE_HZ)
    np.testing.assert_allclose(positions[-1, :2], [goal, goal / 2], atol=1e-6)


@pytest.mark.parametrize("seed", range(25))
def test_no_rows_take_it_beyond_its_limits_or_leave_it_stuck(seed):
    wild_run(seed)


@pytest.mark.parametrize(
    ("description", "options", "message"),
    [
        (robot(max_jerk=[], max_acceleration=None), {}, "^robot: the column arm has no max_acceleration, max_jerk;"),
        (robot(highest=[2, np.inf]), {}, "^robot: the column arm has no highest;"),
        (robot(GRIPPER | {"name": "hand"}), {}, "^robot: the column hand has no max_velocity.* pass_through"),
        (
            robot(GRIPPER | {"name": "gripper_xyz", "width": 3, "lowest": [], "highest": []}),
            {"position": [0] * 5},
            "^robot: the column gripper_xyz has no lowest",
        ),
        (robot(name="eef_quat"), {}, "^robot: cannot sample the column eef_quat, which is a quaternion"),
        (robot() | {"absolute": False}, {}, "^robot: cannot sample relative rows"),
        (robot() | {"absolute": None}, {}, "^robot: cannot sample unknown rows.*actions.absolute"),
        ({"columns": []}, {}, "^robot: got no columns"),
        (robot(GRIPPER | {"start": 1}), {}, "^robot: got 1 as the start of the column gripper, need 2"),
        (robot(max_jerk=[1, 0]), {}, "max_jerk, need numbers above 0"),
        (robot(), {"pass_through": ["claw"]}, "^pass_through: got .* arm, gripper"),
        (robot(), {"limit_fraction": 1.5}, "^limit_fraction: got 1.5"),
        (robot(), {"position": [0, 0]}, r"^position: got shape \(2,\), need 3"),
        (robot(), {"position": [0, 57, 0]}, "^position: got 57 as value 2, need -1 to 1"),
        (robot(), {"position": [0, np.nan, 0]}, "^position: got NaN"),
    ],
)
def test_a_robot_that_cannot_be_sampled_is_refused(description, options, message):
    with pytest.raises(ValueError, match=message):
        Sampler(description, **{"position": [0, 0, 0]} | options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *[
            ({"action_space": each}, f"^action_space: cannot sample {each} ")
            for each in ("relative", "unknown", "midtrain")
        ],
        ({"action": np.zeros(8)}, r"^action: got shape \(8,\), need 3"),
        ({"ahead": np.full((2, 3), np.nan)}, "^ahead: got NaN"),
    ],
)
def test_a_tick_that_cannot_be_sampled_is_refused_and_moves_nothing(changes, message):
    sampler = Sampler(robot(), [0, 0, 0])
    with pytest.raises(ValueError, match=message):
        sampler.follow(replace(ticks_of([1])[0], **changes))
    assert not sampler.sample(1).position.any()


@pytest.mark.parametrize("seconds", [-0.001, np.nan, np.inf])
def test_time_only_goes_forward(seconds):
    with pytest.raises(ValueError, match="^seconds: "):
        Sampler(robot(), [0, 0, 0]).sample(seconds)


@pytest.mark.slow
def test_the_client_imports_without_ruckig_and_says_what_to_install():
    program = "import sys; sys.modules['ruckig'] = None; from evenstep_client import Sampler; Sampler({}, [])"
    ran = subprocess.run([sys.executable, "-c", program], env=environment(), capture_output=True, text=True)
    assert ran.stderr.endswith("Sampler needs Ruckig, the extra `sampler`: pip install ruckig\n")
