"""ChunkRunner with its defaults, on drawn robots whose policies, cameras and loops all go wrong."""

import json

import numpy as np
import pytest

from evenstep_client import ChunkRunner
from evenstep_client.protocol.messages import ALL_BLANK, IMAGE, STATE
from evenstep_sim.controllers import TickExecutor

ROWS = 24
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
UNITS = {"radian": 1.0, "degree": 57.3, "": 2048.0}
GRIP_NAMES = ["gripper", "Gripper.pos", "claw", "joint_6", "手"]


class Cell:
    """An arm that reaches each target, with fingers that stall on an object, and a policy that knows no limits."""

    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.space, self.rate_hz = ["absolute", "absolute", "relative"][seed % 3], float(random.choice([10, 15, 50]))
        unit, joints = str(random.choice(list(UNITS))), int(random.integers(1, 8))
        self.size = UNITS[unit]
        self.highest = np.append(random.uniform(0.5, 2, joints), 1) * self.size
        self.step = np.append(random.uniform(0.02, 0.2, joints), random.choice([0.1, np.inf])) * self.size
        self.jump = self.step * random.choice([1, 1.4])
        names = {str(random.choice(["arm", "state", "left"])): (0, joints), str(random.choice(GRIP_NAMES)): (joints, 1)}
        self.columns = [self._column(name, unit, *place) for name, place in names.items()]
        self.pose, self.stall = np.zeros(joints + 1), 0.3 * self.size
        self.pose[-1], self.is_blank, self.seconds, self.states_all = self.stall, False, 0.0, bool(seed % 2)
        self.network = TickExecutor(int(random.choice([0, 3, 10, 20, 40])))
        limits = None if self.states_all else {"columns": self.columns}
        self.runner = ChunkRunner(self, executor=self.network, clock=lambda: self.seconds, limits=limits)

    def _column(self, name, unit, start, width):
        limits = {"lowest": -self.highest, "highest": self.highest}
        if self.space == "absolute" and np.isfinite(self.step[start]):
            limits |= {"max_velocity": self.step * self.rate_hz, "max_jump": self.jump}
        place = {"name": name, "unit": unit, "start": start, "width": width}
        return place | {key: values[start : start + width].tolist() for key, values in limits.items()}

    def observe(self):
        return {STATE: self.pose, IMAGE: PIXELS * (not self.is_blank)}

    def infer(self, observation):
        spread = self.size * self.random.choice([0.01, 0.1, 3])
        rows = observation[STATE] + self.random.normal(0, spread, (ROWS, len(self.pose))).cumsum(0)
        is_blank = not observation[IMAGE].any()
        rows[:, -1] = self.size if is_blank else 0  # so an answer to blank images shows as an opening grip
        reply = {"actions": rows, "action_space": self.space, "rate_hz": self.rate_hz}
        stated = {"policy_id": "p", "columns": json.dumps(self.columns), "warnings": ALL_BLANK * is_blank}
        return reply | stated if self.states_all else reply

    def tick(self, pace=1):
        self.seconds += 1 / self.rate_hz / pace
        self.network.next_tick()
        tick = self.runner.step(self.observe)
        if tick.action is not None and self.space == "absolute":
            self.pose = np.append(tick.action[:-1], max(tick.action[-1], self.stall))
        return tick


@pytest.mark.parametrize("seed", range(48))
def test_no_row_is_beyond_the_limits_and_no_grip_reopens(seed):
    cell, reasons, rows = Cell(seed), set(), 0
    previous, reach, hurry = cell.pose, cell.jump, cell.random.choice([1.5, 2, 60])
    for count in range(600):
        cell.is_blank, is_hurried = 150 <= count < 290, 420 <= count < 470
        tick = cell.tick(hurry if is_hurried else cell.random.uniform(0.8, 1.05))
        reasons.add(getattr(tick.error, "reason", None))
        assert tick.holding or not 428 <= count < 470
        if tick.action is None:
            continue
        rows += not tick.holding
        plan = np.vstack([tick.action, tick.ahead]).astype(np.float64)
        assert (abs(plan) <= cell.highest).all()
        assert (plan[:, -1] <= previous[-1]).all()
        if cell.space == "absolute":
            assert (abs(plan[0] - previous) <= reach).all() and (abs(np.diff(plan, axis=0)) <= cell.step).all()
        previous, reach = plan[0], cell.step
    assert rows > 60 and reasons == {None, "CAMERAS_BLANK", "LOOP_TOO_FAST"}


class Steady:
    def __init__(self, **reply):
        self.reply = {"actions": np.zeros((ROWS, 8))} | reply

    def infer(self, observation):
        return self.reply


@pytest.mark.parametrize(
    ("images", "holds"),
    [
        ([PIXELS // 64], True),
        ([np.full_like(PIXELS, (0, 135, 0)), np.ones((1, 3, 6, 8))], True),
        ([PIXELS * 0, PIXELS], False),
        ([PIXELS.transpose(2, 0, 1) / 255], False),
        ([], False),
    ],
)
def test_for_another_policy_the_runner_looks_at_the_images_itself(images, holds):
    tick = ChunkRunner(Steady(), executor=TickExecutor(0)).step({str(at): each for at, each in enumerate(images)})
    assert (tick.holding, tick.error is not None) == (holds, holds)


@pytest.mark.parametrize(("max_age_ticks", "holds"), [(75, True), (None, False)])
def test_a_simulator_that_turned_real_time_off_may_run_at_any_speed(monkeypatch, max_age_ticks, holds):
    seconds = iter(np.arange(1000) / 1000)
    monkeypatch.setattr("evenstep_client._caller._in_background", TickExecutor(0).submit)
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: next(seconds))
        runner = ChunkRunner(Steady(), max_age_ticks=max_age_ticks)
    assert [runner.step({}) for _ in range(100)][-1].holding == holds


def test_a_tick_carries_the_replys_doubts(caplog):
    runner = ChunkRunner(Steady(warnings="odd", limit_violations="too far"), executor=TickExecutor(0), replan_ticks=1)
    assert {(tick.warnings, tick.limit_violations) for tick in map(runner.step, [{}] * 5)} == {("odd", "too far")}
    assert len(caplog.messages) == 2
