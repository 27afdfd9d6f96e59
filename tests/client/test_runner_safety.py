"""What ChunkRunner never hands out: a row beyond the limits, from an old plan, or from another kind of policy."""

import json
import threading
import time
from concurrent.futures import Executor, Future

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from evenstep_client import ChunkRunner, PolicyClient
from evenstep_client.protocol.droid import EEF_POS, EEF_QUAT, JOINTS
from evenstep_client.protocol.messages import STATE
from tests.support.openpi_runner import openpi_server, step_until
from tests.support.recorder import ACTIONS, OBSERVATION, recording

RATE_HZ, ROWS = 15, 32
SPEED = np.array([2.0] * 4 + [2.6] * 3)
STEP = SPEED / RATE_HZ
ARM = {"lowest": [-1.0] * 7, "highest": [1.0] * 7, "max_velocity": SPEED.tolist()}
COLUMNS = [{"name": "arm", "start": 0, "width": 7, **ARM}, {"name": "hand", "start": 7, "width": 1}]


class World(Executor):
    """An arm that reaches each target, a clock, and a server whose chunks keep within ARM as a clamping one's do.

    The last value of a row, which has no limits, is the number of its request plus its own index in hundredths.
    """

    def __init__(self, space="joint_pos", key=JOINTS, states_limits=True, seed=0, **options):
        self.random, self.key = np.random.default_rng(seed), key
        self.extras = {"action_space": space, "rate_hz": RATE_HZ}
        if states_limits:
            self.extras |= {"policy_id": "p", "columns": json.dumps(COLUMNS)}
        self.pose, self.seconds, self.delay, self.down, self.pace = np.zeros(7), 0.0, 0, False, 1.0
        self.pending, self.sent = [], []
        self.runner = ChunkRunner(self, executor=self, **{"clock": lambda: self.seconds} | options)

    def observe(self):
        return {self.key: np.append(self.pose, 0) if self.key == STATE else self.pose}

    def infer(self, observation):
        rows, goal = [observation[self.key][:7]], self.random.uniform(-1, 1, 7)
        for _ in range(ROWS):
            rows.append(rows[-1] + (goal - rows[-1]).clip(-STEP, STEP) * self.pace * 0.99999)
        actions = np.column_stack([rows[1:], len(self.sent) + np.arange(ROWS) / 100]).astype(np.float32)
        self.sent.append((self.seconds, actions))
        return {"actions": actions, **self.extras}

    def submit(self, function, observation):
        future = Future()
        future.set_running_or_notify_cancel()
        self.pending.append([self.delay, future, None if self.down else function(observation)])
        self.deliver()
        return future

    def deliver(self):
        for entry in [each for each in self.pending if each[0] <= 0]:
            self.pending = [each for each in self.pending if each is not entry]
            _, future, reply = entry
            future.set_exception(ConnectionError("lost")) if reply is None else future.set_result(reply)

    def step(self):
        """The tick, and how far it moved the arm. An arm that was pushed stays there until it gets a new row."""
        self.seconds += 1 / RATE_HZ
        for entry in self.pending:
            entry[0] -= 1
        self.deliver()
        before, tick = self.pose, self.runner.step(self.observe)
        if not tick.holding:
            self.pose = tick.action[:7].astype(float)
        return tick, abs(self.pose - before)

    def run(self, count):
        return [self.step()[0] for _ in range(count)]


@pytest.mark.parametrize("seed", range(60))
def test_no_row_is_beyond_the_limits_or_from_an_old_plan(seed):
    random = np.random.default_rng(seed)
    space, key = [("joint_pos", JOINTS), ("absolute", STATE), ("absolute", f"{STATE}.arm")][seed % 3]
    stated, max_age = bool(random.integers(2)), int(random.choice([20, 75]))
    options = {"blend_ticks": int(random.choice([0, 1, 4, 9])), "replan_ticks": random.choice([None, 1, 10])}
    world = World(space, key, stated, seed, limits=None if stated else {"columns": COLUMNS}, max_age_ticks=max_age,
                  commit=bool(random.integers(2)), **options)  # fmt: skip
    still, rows = True, 0
    for _ in range(500):
        world.delay = int(random.choice([0, 2, 8, 14, 25, 90], p=[0.2, 0.3, 0.2, 0.15, 0.1, 0.05]))
        world.down ^= random.random() < (0.05 if world.down else 0.01)
        pause = random.choice([0.3, 1.0, 3.0, 30.0]) if random.random() < 0.02 else 0
        world.seconds += pause
        pushed = (still or pause >= 3) and random.random() < 0.2
        if pushed:
            world.pose = (world.pose + random.choice([-0.5, 0, 0.5], 7)).clip(-1, 1)
        tick, moved = world.step()
        still = tick.holding
        assert not (pause >= 3 and tick.holding and tick.action is not None)
        if tick.holding:
            continue
        rows += 1
        assert (abs(tick.action[:7]) <= 1).all()
        # Less than a tick's travel from its held target, an arm counts as trailing it and not as moved.
        assert (moved <= STEP).all()
        if space == "joint_pos":  # its last value is never faded
            request, index = divmod(round(float(tick.action[7]) * 100), 100)
            assert (world.seconds - world.sent[request][0]) * RATE_HZ - index <= max_age + 1
            assert pause < 3 or tick.new_chunk
    assert rows > 50


def test_rows_within_the_limits_are_the_servers_own_after_a_fade():
    world = World(blend_ticks=4)
    world.pace, world.delay = 0.5, 3
    actions = np.array([tick.action for tick in world.run(57)[3:]])
    np.testing.assert_array_equal(actions[:19], world.sent[0][1][:19])
    index = round(float(actions[-6, 7]) * 100) - 100
    np.testing.assert_array_equal(actions[-6], world.sent[1][1][index])


@pytest.mark.parametrize("blend_ticks", [0, 4])
@pytest.mark.parametrize("during_the_wait", [False, True])
@pytest.mark.parametrize(("space", "key"), [("joint_pos", JOINTS), ("absolute", STATE)])
def test_with_no_limits_a_resumption_does_not_jump(space, key, during_the_wait, blend_ticks):
    world = World(space, key, states_limits=False, blend_ticks=blend_ticks)
    world.pace, world.delay = 0, 3
    world.run(5)
    world.down = True
    world.run(50)
    world.down = False
    while during_the_wait and len(world.sent) < 2:
        world.step()
    world.pose = world.pose + 0.5
    steps = [world.step() for _ in range(40)]
    assert not steps[-1][0].holding and max(moved.max() for _, moved in steps) < 0.07


def test_a_hand_that_was_turned_resumes_from_where_it_is():
    world = World("midtrain", states_limits=False)
    quaternion = Rotation.identity().as_quat()
    world.observe = lambda: {EEF_POS: world.pose[:3], EEF_QUAT: quaternion}
    world.infer = lambda _: {"actions": np.tile([0, 0, 0, 0, 0, 0, 1, 0], (ROWS, 1)), **world.extras}
    world.run(1)
    world.seconds += 10
    quaternion, world.pose = -Rotation.from_rotvec([1, 0, 0]).as_quat(), np.full(7, 0.3)
    rows = np.array([tick.action for tick in world.run(17)])
    angles = Rotation.from_quat(rows[:, 3:7]).magnitude()
    assert abs(np.diff([1, *angles])).max() < 0.12 and abs(np.diff([0.3, *rows[:, 0]])).max() < 0.04
    assert angles[-1] < 1e-3


@pytest.mark.parametrize("space", ["joint_pos", "relative"])
def test_a_paused_loop_drops_its_plan_and_its_held_target(space):
    world = World(space)
    world.run(3)
    world.seconds, world.delay = world.seconds + 3, 2
    assert [tick.action is None for tick in world.run(3)] == [True, True, False]
    assert len(world.sent) == 2


def test_simulated_time_never_reads_the_clock(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", None)
        ticks = World(clock=None).run(50)
    assert not any(tick.holding for tick in ticks)


def test_a_request_is_overdue_by_the_clock_too():
    world = World()
    world.delay = 3
    world.run(1)
    world.seconds += 6
    overdue, _, dropped = world.run(3)
    assert "no answer has come" in str(overdue.error)
    assert "dropped an answer" in str(dropped.error) and dropped.action is None


def test_a_long_outage_holds_until_resume():
    world = World(hold_after_ticks=10)
    world.run(1)
    world.down = True
    assert [tick.needs_resume for tick in world.run(45)] == [False] * 41 + [True] * 4
    world.down, world.delay = False, 1
    assert all(tick.holding and tick.needs_resume for tick in world.run(50))
    world.pose = -world.pose
    world.runner.resume()
    (waiting, _), (moving, moved) = world.step(), world.step()
    assert (waiting.action, moving.holding, moving.needs_resume) == (None, False, False)
    assert (moved <= STEP).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_space": "midtrain"}, "^action_space: got joint_pos rows, but"),
        ({"rate_hz": 5}, "^rate_hz: got 15, but"),
        ({"limits": {"max_velocity": [1] * 9}}, "^limits: got them for 9 values"),
        ({"limits": {"max_speed": [1] * 7}}, "^limits: got the key 'max_speed'"),
        ({"limits": {"max_velocity": [0] * 7}}, "^limits: .* above 0"),
    ],
)
def test_what_the_caller_asked_for_is_checked(options, message):
    with pytest.raises(ValueError, match=message):
        World(**options).run(1)


def test_the_rate_changes_only_between_episodes():
    world = World()
    world.run(1)
    world.extras["rate_hz"] = 5
    with pytest.raises(ValueError, match="^rate_hz: got 5 after 15"):
        world.run(ROWS)
    world.runner.reset()
    assert world.run(1)[0].new_chunk


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("failure", [None, "the queue is full", {"type": "error", "message": "the queue is full"}])
def test_over_openpi_a_failure_is_reported_and_a_bare_array_follows(failure, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with openpi_server([failure, ACTIONS]) as connect:
        runner = ChunkRunner(connect(), reconnect=connect, max_age_ticks=None)
        error = step_until(runner, lambda tick: tick.error).error
        assert failure is None or "the queue is full" in str(error)
        np.testing.assert_array_equal(step_until(runner, lambda tick: not tick.holding).action, ACTIONS[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_silent_openpi_server_is_left_for_a_new_connection(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    thaw = threading.Event()
    with openpi_server([thaw, ACTIONS]) as connect:
        runner = ChunkRunner(connect(), reconnect=connect, max_age_ticks=200, clock=lambda: 0)
        assert isinstance(step_until(runner, lambda tick: tick.error).error, TimeoutError)
        step_until(runner, lambda tick: not tick.holding)
        thaw.set()


def test_a_silent_grpc_call_is_given_up_but_only_one_is_left_behind():
    calls = []

    class Never(Executor):
        def submit(self, function, observation):
            calls.append(Future())
            calls[-1].set_running_or_notify_cancel()
            return calls[-1]

    with recording() as server, PolicyClient(server.address) as client:
        runner = ChunkRunner(client, executor=Never())
        errors = [runner.step(OBSERVATION).error for _ in range(400)]
    assert [error is not None for error in errors] == [False] * 76 + [True] * 324
    assert len(calls) == 2
