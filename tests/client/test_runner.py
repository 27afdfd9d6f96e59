"""ChunkRunner, tick by tick, with delays counted in ticks."""

import threading
import time

import grpc
import numpy as np
import pytest
from scipy.spatial.transform import Rotation, Slerp

from evenstep_client import ChunkRunner, PolicyClient, PolicyError
from tests.support.recorder import ACTIONS, OBSERVATION, recording
from tests.support.runner_rig import Mover, Rig, executed, motions


@pytest.mark.parametrize("replan_ticks", [None, 1, 8])
@pytest.mark.parametrize("delay", [0, 3, 9, 15, 16])
def test_no_tick_is_idle_after_the_first_chunk(delay, replan_ticks):
    rig = Rig(delay, replan_ticks=replan_ticks)
    ticks = rig.run(200 + delay)
    assert all(tick.holding and tick.action is None for tick in ticks[:delay])
    assert executed(ticks) == list(range(101, 301))
    assert rig.looks == len(rig.due)  # the cameras are read only for a request
    assert sum(tick.new_chunk for tick in ticks) == len(rig.asked)


def test_replan_ticks_sets_how_often_it_looks():
    rig = Rig(3, replan_ticks=8)
    rig.run(35)
    assert [each["at"] for each in rig.asked] == [100, 108, 116, 124]


@pytest.mark.parametrize("delay", [20, 50])
def test_a_late_answer_skips_only_rows_that_were_executed(delay):
    ticks = Rig(delay, blend_ticks=0).run(300)[delay:]
    assert executed(ticks) == list(range(101, 101 + len(executed(ticks))))
    held = [(before, tick) for before, tick in zip(ticks, ticks[1:], strict=False) if tick.holding]
    assert held and all(np.array_equal(before.action, tick.action) for before, tick in held)


def test_the_lead_follows_the_delay():
    rig = Rig(1)
    rig.run(10)
    rig.delay = 12
    assert any(tick.holding for tick in rig.run(50))
    assert not any(tick.holding for tick in rig.run(200))


def test_a_seam_is_faded_except_for_the_gripper():
    rig = Rig(3)
    rig.run(10)
    rig.shift = 10
    ticks = rig.run(30)
    seam = [tick.new_chunk for tick in ticks].index(True)
    assert np.diff(executed(ticks))[seam - 1 : seam + 5].tolist() == [3, 3, 3, 3, 3, 1]
    assert ticks[seam].action[7] - ticks[seam - 1].action[7] == 11


@pytest.mark.parametrize("delay", [13, 14, 15, 16])
def test_the_fade_keeps_its_length_when_the_old_plan_ends_sooner(delay):
    rig = Rig(delay)
    rig.run(delay + 1)
    rig.shift = 10
    ticks = rig.run(40)
    seam = [tick.new_chunk for tick in ticks].index(True)
    assert np.diff(executed(ticks))[seam - 1 : seam + 5].tolist() == [3, 3, 3, 3, 3, 1]


@pytest.mark.parametrize("apart", [0, 1.0])
@pytest.mark.parametrize("delay", [14, 15, 16])
def test_a_turning_hand_closes_the_gap_evenly_when_the_old_plan_ends_sooner(delay, apart):
    turning = Rotation.from_rotvec(np.arange(48)[:, None] * [0, 0.06, 0.08]) * Rotation.from_rotvec([0.2, 0.5, 0])
    wanted = turning * Rotation.from_rotvec([apart, 0, 0])
    rig = Rig(delay, action_space="midtrain")
    rig.reply = {"actions": np.pad(turning[:32].as_quat(), [(0, 0), (3, 1)])}
    rig.run(delay + 1)
    rig.reply = {"actions": np.pad(-wanted[16:].as_quat(), [(0, 0), (3, 1)])}
    hand = Rotation.from_quat([tick.action[3:7] for tick in rig.run(20 + delay)[-5:]])
    gaps = (wanted[16 + delay : 21 + delay].inv() * hand).magnitude()
    np.testing.assert_allclose(gaps, apart * np.array([0.8, 0.6, 0.4, 0.2, 0]), atol=1e-5)


def test_a_fade_goes_no_further_than_either_plan():
    rig = Rig(15)
    rig.run(16)
    rig.reply = {"actions": np.tile(np.where(np.arange(32) < 16, 100.0, 132)[:, None], 8)}
    assert max(executed(rig.run(40))) == 132


def test_an_old_answer_is_dropped_reported_and_asked_for_again():
    rig = Rig(900)
    rig.run(1)
    rig.delay, rig.position = 2, 500.0
    ticks = rig.run(904)
    assert executed(ticks) == [501, 502]
    assert "came 900 ticks after its observation; max_age_ticks is 75" in str(ticks[899].error)
    assert ticks[-1].error is None


@pytest.mark.parametrize(("delay", "limit", "rows"), [(10, 10, [101]), (11, 10, []), (900, None, [101])])
def test_max_age_ticks_sets_the_oldest_answer_that_runs(delay, limit, rows):
    assert executed(Rig(delay, max_age_ticks=limit).run(delay + 1)) == rows


def test_a_plan_that_ran_out_is_padded_with_its_last_row():
    rig = Rig(40)
    rig.run(96)
    assert rig.position == 132
    assert executed(rig.run(5)) == pytest.approx([132.2, 132.8, 133.8, 135.2, 137])


def test_orientations_turn_the_short_way_at_an_even_rate():
    turns = Rotation.from_rotvec([[0, 0, 0.3], [1.5, 0.2, 0]])
    start, end = ([0, 0, 0, *quaternion, 0] for quaternion in turns.as_quat() * [[1], [-1]])
    rig = Rig(0, action_space="midtrain")
    rig.reply = {"actions": [start]}
    rig.run(1)
    rig.reply = {"actions": [end] * 32}
    quaternions = np.array([tick.action[3:7] for tick in rig.run(5)])
    np.testing.assert_allclose(np.linalg.norm(quaternions, axis=1), 1, atol=1e-6)
    wanted = Slerp([0, 5], turns)([1, 2, 3, 4, 5])
    assert (wanted.inv() * Rotation.from_quat(quaternions)).magnitude().max() < 1e-5


@pytest.mark.parametrize(("delay", "rows"), [(5, 5), (40, 16)])
def test_committed_rows_are_the_ones_that_will_run_and_are_never_padded(delay, rows):
    rig, plain = Rig(delay, commit=True), Rig(delay)
    rig.run(110)
    plain.run(110)
    first, second = rig.asked[:2]
    assert second["committed_actions"][:, 0].tolist() == [second["at"] + 1 + row for row in range(rows)]
    assert second["committed_action_space"] == "joint_pos"
    assert all(list(each) == ["at"] for each in [first, *plain.asked])


def test_it_holds_through_an_outage_and_recovers():
    rig = Rig(2, blend_ticks=0)
    rig.run(5)
    rig.failure = PolicyError(grpc.StatusCode.UNAVAILABLE, "gone", "UNAVAILABLE")
    last = rig.run(130)[-1]
    assert (last.holding, last.action[0], last.error) == (True, 132, rig.failure)
    assert len(rig.asked) < 20
    rig.failure = None
    ticks = rig.run(20)
    assert (executed(ticks)[:2], ticks[-1].error) == ([133, 134], None)


@pytest.mark.parametrize(
    "failure", [PolicyError(grpc.StatusCode.INVALID_ARGUMENT, "no", "INVALID_INPUT"), RuntimeError("no")]
)
def test_a_failure_that_will_not_pass_is_raised(failure):
    rig = Rig(2)
    rig.failure = failure
    with pytest.raises(type(failure), match="no"):
        rig.run(3)


@pytest.mark.parametrize(
    "reply",
    [
        {"action": ACTIONS},
        {"actions": ACTIONS[0]},
        {"actions": ACTIONS * np.nan},
        {"actions": ACTIONS[:, :7]},
        {"actions": ACTIONS, "action_space": "midtrain"},
    ],
)
def test_a_chunk_that_cannot_follow_is_never_executed(reply):
    rig = Rig(0)
    rig.run(1)
    rig.reply = reply
    with pytest.raises(ValueError, match="^actions: "):
        rig.run(40)


def test_reset_discards_the_answer_in_flight_and_waits_its_turn():
    rig = Rig(5)
    rig.run(2)
    rig.runner.reset()
    rig.position = 500.0
    assert executed(rig.run(10)) == [501, 502]
    assert [tick for tick, *_ in rig.due] == [5, 10]


def first_action(runner, observation):
    deadline = time.monotonic() + 60
    while (tick := runner.step(observation)).holding:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return tick.action


def test_step_returns_while_the_policy_works_on_its_own_copy():
    release = threading.Event()

    class Slow:
        def infer(self, observation):
            assert release.wait(60)
            return {"actions": [observation["buffer"]]}

    runner, buffer = ChunkRunner(Slow(), max_age_ticks=None), np.ones(8)
    assert runner.step({"buffer": buffer}).holding
    buffer[:] = 2
    release.set()
    assert first_action(runner, {"buffer": buffer}).tolist() == [1] * 8


def test_it_runs_over_the_grpc_client():
    with recording() as server, PolicyClient(server.address) as client:
        server.fail("RESOURCE_EXHAUSTED", "QUEUE_FULL", times=2)
        np.testing.assert_array_equal(first_action(ChunkRunner(client), OBSERVATION), ACTIONS[0], strict=True)


def test_absolute_rows_are_faded_in_every_column_and_held():
    rig = Rig(0, replan_ticks=1, blend_ticks=3)
    rig.reply = {"actions": np.zeros((4, 14)), "action_space": "absolute"}
    rig.run(1)
    rig.reply = rig.reply | {"actions": np.full((4, 14), 8.0)}
    (first,) = rig.run(1)
    rig.failure = ConnectionError()
    ticks = [first, *rig.run(5)]
    assert [tick.action.tolist() for tick in ticks] == [[level] * 14 for level in (2, 4, 6, 8, 8, 8)]
    assert [tick.holding for tick in ticks] == [False] * 4 + [True] * 2


@pytest.mark.parametrize("space", ["relative", "unknown"])
@pytest.mark.parametrize("delay", [0, 3, 8, 11, 30])
def test_motions_are_neither_repeated_nor_lost(delay, space):
    ticks = Mover(delay, space).run(200)
    assert len(executed(ticks)) > 32
    assert executed(ticks) == motions(0, len(executed(ticks))).tolist()
    assert all(tick.holding == (tick.action is None) for tick in ticks)
    assert any(tick.holding for tick in ticks[delay:]) == (delay > 8)


@pytest.mark.parametrize("space", ["relative", "unknown"])
def test_motions_that_disagree_are_not_blended(space):
    rig = Rig(0, replan_ticks=1)
    for level in (1.0, -5.0, 3.0):
        rig.reply = {"actions": np.full((4, 10), level), "action_space": space}
        assert rig.run(1)[0].action.tolist() == [level] * 10


def test_committed_motions_are_those_that_run_during_the_wait():
    rig = Mover(3, "relative", commit=True)
    ticks = rig.run(30)
    asked_at = rig.due[1][0] - 3
    assert rig.asked[1]["committed_action_space"] == "relative"
    assert rig.asked[1]["committed_actions"][:, 0].tolist() == executed(ticks[asked_at : asked_at + 3])


def test_a_servers_warning_is_logged_once(caplog):
    rig = Rig(0, replan_ticks=1)
    rig.reply = {"actions": ACTIONS, "warnings": "no description"}
    rig.run(5)
    assert (len(rig.asked), caplog.messages) == (5, ["the server warns: no description"])
