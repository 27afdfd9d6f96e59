"""A new sentence, a stop, and the rows ahead."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from evenstep_client import ChunkRunner, PolicyClient
from tests.support.openpi_runner import openpi_server, step_until
from tests.support.recorder import ACTIONS, OBSERVATION, Recorder, recording
from tests.support.runner_rig import Mover, Rig, executed

SPEEDS = {"up": 1, "down": -1, "still": 0}


class Listener(Rig):
    """Its sentence gives the direction. A row's last value, which is never faded, is the speed that it planned."""

    def __init__(self, delay, key="prompt", as_dict=False, **options):
        super().__init__(delay, **{"concurrent": True} | options)
        self.key, self.sentence = key, "up"
        if as_dict:
            step = self.runner.step
            self.runner.step = lambda look: step(look())

    def look(self):
        return super().look() | {self.key: [self.sentence] if self.key == "task" else self.sentence}

    def infer(self, observation):
        super().infer(observation)
        speed = SPEEDS[np.ravel(observation[self.key])[0].split()[0]]
        return {"actions": [[observation["at"] + speed * row] * 7 + [speed] for row in range(1, 33)]}

    def say(self, sentence):
        self.sentence = sentence
        self.runner.replan()


def planned(ticks):
    return [int(tick.action[7]) for tick in ticks]


@pytest.mark.parametrize("commit", [False, True])
@pytest.mark.parametrize("delay", [0, 3, 7])
def test_a_new_sentence_takes_one_round_trip_and_the_fade_whenever_it_comes(delay, commit):
    for wait in range(1, 40):
        rig = Listener(delay, commit=commit)
        last = rig.run(delay + wait)[-1]
        at, old = rig.position, last.ahead[:delay, 0].tolist()  # fewer than `delay` rows near the plan's end
        rig.say("down")
        ticks = rig.run(delay + 6)
        assert planned(ticks) == [1] * delay + [-1] * 6
        assert executed(ticks[:delay]) == old
        assert executed(ticks)[-2:] == [at - len(old) - 5, at - len(old) - 6]
        assert [tick.new_chunk for tick in ticks].count(True) == 1
        assert "committed_actions" not in next(each for each in rig.asked if each["prompt"] == "down")


def test_a_policy_that_takes_one_call_at_a_time_finishes_the_old_one_first():
    rig = Listener(5, concurrent=None)
    rig.run(2)
    rig.say("down")
    assert planned(rig.run(10)[8:]) == [-1, -1]
    assert [tick for tick, *_ in rig.due] == [5, 10]


def test_at_most_three_calls_are_left_behind():
    rig = Listener(20)
    for _ in range(10):
        rig.say("down")
        rig.run(1)
    rig.run(11)
    assert [tick - 20 for tick, *_ in rig.due] == [0, 1, 2, 3, 20]


def test_a_new_sentence_is_asked_for_until_it_is_answered():
    rig = Listener(1)
    rig.run(2)
    rig.say("down")
    rig.failure = ConnectionError()
    assert planned(rig.run(2)) == [1, 1]
    rig.failure = None
    assert planned(rig.run(2)) == [1, -1]


@pytest.mark.parametrize("key", ["prompt", "task"])
@pytest.mark.parametrize("told", [False, True])
def test_another_prompt_in_a_dict_is_noticed(key, told):
    rig = Listener(3, key, as_dict=True)
    rig.run(5)
    for sentence in ["down", "up", "still", "down", "up"]:
        rig.sentence = sentence
        if told:
            rig.runner.replan()
        assert planned(rig.run(4))[-1] == SPEEDS[sentence]
    assert len(rig.due) == 6


def test_a_prompt_that_changes_at_every_tick_is_still_answered():
    rig, ticks = Listener(4, as_dict=True), []
    for count in range(100):
        rig.sentence = f"up {count}"
        ticks += rig.run(1)
    assert not any(tick.holding for tick in ticks[7:])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_over_openpi_a_new_sentence_takes_a_second_connection(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    thaw = threading.Event()
    replies = [thaw, ACTIONS]
    with openpi_server(replies) as connect:
        runner = ChunkRunner(connect(), reconnect=connect, max_age_ticks=None)
        step_until(runner, lambda _: len(replies) == 1)
        runner.replan()
        np.testing.assert_array_equal(step_until(runner, lambda tick: not tick.holding).action, ACTIONS[0])
        thaw.set()


def test_two_connections_take_turns_and_never_have_two_calls():
    class Connection:
        def infer(self, observation):
            return rig.infer(observation)

    rig = Listener(4)
    rig.runner = ChunkRunner(Connection(), executor=rig, reconnect=Connection, replan_ticks=1)
    for sentence in ["down", "up"] * 5:
        rig.say(sentence)
        assert planned(rig.run(15)[-1:]) == [SPEEDS[sentence]]
    calls = {}
    for due, _, function, _ in rig.due:
        if function is not Connection:
            calls.setdefault(function.args[0].__self__, []).append(due)
    assert len(calls) == 2 and all(min(np.diff(each)) >= 4 for each in calls.values())


def test_the_rows_ahead_are_those_that_follow():
    rig = Rig(3)
    ticks = rig.run(20)
    assert ticks[0].ahead.shape == (0, 0)
    np.testing.assert_array_equal(ticks[3].ahead[:16], [tick.action for tick in ticks[4:]], strict=True)
    ticks[-1].ahead[:] = 0
    rig.failure = ConnectionError()
    ticks = rig.run(30)
    assert executed(ticks) == list(range(118, 133)) and ticks[-1].ahead.shape == (0, 8)


def test_a_stop_slows_along_the_plan_and_asks_for_nothing_until_resume():
    rig = Rig(3, replan_ticks=1, hold_after_ticks=10)
    rig.run(13)
    asked, ticks = len(rig.due), []
    for _ in range(100):
        rig.runner.stop()
        ticks += rig.run(1)
    assert executed(ticks) == pytest.approx([110.8, 111.4, 111.8, 112])
    assert all(tick.stopped and tick.action[7] == 110 and not tick.needs_resume for tick in ticks)
    assert (len(rig.due), ticks[-1].action[0], ticks[-1].error) == (asked, 112, None)
    rig.runner.resume()
    ticks = rig.run(4)
    assert [tick.action is None for tick in ticks] == [True] * 3 + [False] and not ticks[0].stopped
    assert executed(ticks) == pytest.approx([112.2])


@pytest.mark.parametrize(("rows", "end"), [(0, None), (31, 132), (32, 132)])
def test_a_stop_goes_no_further_than_the_plan(rows, end):
    rig = Rig(40)
    rig.run(40 + rows)
    rig.runner.stop()
    last = rig.run(60)[-1]
    assert last.holding and (last.action is None if end is None else last.action[0] == end)


def test_a_stop_turns_the_hand_along_its_arc():
    turns = Rotation.from_rotvec(np.arange(32)[:, None] * [0, 0, 0.5]).as_quat() * (-1) ** np.arange(32)[:, None]
    rig = Rig(0, action_space="midtrain")
    rig.reply = {"actions": np.pad(turns, [(0, 0), (3, 1)])}
    rig.run(1)
    rig.runner.stop()
    angles = Rotation.from_quat([tick.action[3:7] for tick in rig.run(4)]).magnitude()
    np.testing.assert_allclose(angles, [0.4, 0.7, 0.9, 1], atol=1e-6)


@pytest.mark.parametrize("space", ["relative", "unknown"])
def test_motions_stop_at_once(space):
    rig = Mover(2, space)
    rig.run(5)
    rig.runner.stop()
    assert all(tick.action is None and not len(tick.ahead) and tick.action_space == space for tick in rig.run(20))
    rig.runner.reset()
    assert rig.run(3)[-1].new_chunk


@pytest.mark.parametrize("change", ["replan", "stop", "reset", "overdue"])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_server_sees_an_unwanted_request_cancelled(change, is_wrapped, monkeypatch):
    arrived, ended = threading.Event(), threading.Event()

    def never_answer_the_first(self, request, context, answer=Recorder.Infer):
        if not arrived.is_set():
            context.add_callback(ended.set)
            arrived.set()
            ended.wait(60)
        return answer(self, request, context)

    monkeypatch.setattr(Recorder, "Infer", never_answer_the_first)
    with recording() as server, PolicyClient(server.address) as client:
        seconds = [0]
        runner = ChunkRunner(
            SimpleNamespace(infer=client.infer) if is_wrapped else client,
            concurrent=True,
            clock=lambda: seconds[0],
            max_age_ticks=10**6,
        )
        runner.step(OBSERVATION)
        assert arrived.wait(30) and not ended.is_set()
        if change == "overdue":
            seconds[0] = 10**6
            runner.step(OBSERVATION)
        else:
            getattr(runner, change)()
        assert ended.wait(30)
        runner.resume()
        assert step_until(runner, lambda tick: tick.new_chunk).error is None
