"""Scripted lives of a chunk runner: those of tests/data/runner/scenarios.toml, random ones, and Python's player."""

import json
import tomllib
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import numpy as np

from evenstep_client import ChunkRunner, PolicyError
from evenstep_client.protocol.droid import EEF_POS, EEF_QUAT, JOINTS
from evenstep_client.protocol.messages import ALL_BLANK, COMMITTED, PREVIOUS, STATE
from evenstep_policy.pi05.settings import ASSUMED_RATE_WARNING

FILE = Path(__file__).parents[1] / "data/runner/scenarios.toml"
LIMITS = ("lowest", "highest", "max_velocity", "max_jump")
SENT = ("commit", "previous", "guide")
METHODS = ("skip", "replan", "stop", "resume", "reset")


@dataclass
class Answer:
    delay: int
    error: list | None  # the code's name and the reason
    rows: np.ndarray | None
    space: str
    rate_hz: float
    columns: list
    blank: bool
    guess: bool = False


@dataclass
class Step:
    seconds: float
    methods: list
    pose: list


@dataclass
class Outcome:
    """Of one step. Rows are flattened, and `ahead` is None where it is not to be checked."""

    flags: set
    action: list = field(default_factory=list)
    ahead: list | None = field(default_factory=list)
    commit: list = field(default_factory=list)
    previous: list = field(default_factory=list)
    guide: list = field(default_factory=list)  # the delay and the horizon


@dataclass
class Scenario:
    name: str
    space: str
    options: dict
    answers: list
    steps: list
    expected: list | None = None


def stored_scenarios():
    content = tomllib.loads(FILE.read_text())
    assert content["version"] == 1
    return [_read_scenario(**each) for each in content["scenario"]]


def _read_scenario(name, answers, ticks, space="absolute", options=None):
    scenario = Scenario(name, space, options or {}, [_read_answer(**{"space": space} | a) for a in answers], [], [])
    seconds, pose = 0.0, []
    for line in ticks.strip().splitlines():
        before, action, after = line.split("|")
        before, after = (dict(word.partition("=")[::2] for word in part.split()) for part in (before, after))
        repeats = next((int(word[1:]) for word in before if word[0] == "x"), 1)
        assert before.keys() <= {*METHODS, "pose", "wait", f"x{repeats}"}, line
        pose = _numbers(before["pose"]) if "pose" in before else pose
        ahead = _numbers(after.pop("ahead")) if "ahead" in after else None
        sent = [_numbers(after.pop(name, "")) for name in SENT]
        for _ in range(repeats):
            seconds += float(before.get("wait", 0))
            scenario.steps.append(Step(seconds, [word for word in before if word in METHODS], pose))
            scenario.expected.append(Outcome(set(after), _numbers(action), ahead, *sent))
    return scenario


def _read_answer(space, delay=0, error=None, first=(), step=0, count=0, rate_hz=10, columns=(), blank=False, **more):
    rows = None if error else np.add(first, np.arange(count)[:, None] * np.array(step)).astype(np.float32)
    return Answer(delay, error, rows, space, rate_hz, list(columns), blank, **more)


def _numbers(text):
    return [float(word) for word in text.strip().split(",") if word not in ("", "-")]


def random_scenario(seed, length=250):
    """Everything at once, with no expected values."""
    random = np.random.default_rng(seed)
    space = ["joint_pos", "midtrain", "absolute", "absolute", "relative"][seed % 5]
    width = 8 if seed % 5 < 2 else int(random.integers(1, 5))

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def layout():
        start = int(random.integers(min(width, 3)))
        named = pick({}, {"name": "Gripper"}, {"name": "quat"}) if space == "absolute" else {}
        return pick(
            [], *[[{**named, "start": start, "width": 3 - start if space == "midtrain" else width - start}]] * 3
        )

    def limited(columns):
        spans = {"lowest": (-1.5, -0.5), "highest": (0.5, 1.5), "max_velocity": (0.5, 4), "max_jump": (0.05, 0.6)}
        spans = {name: span for name, span in spans.items() if pick(True, False)}
        return [each | {k: random.uniform(*v, each["width"]).tolist() for k, v in spans.items()} for each in columns]

    usual = layout()

    def answer():
        failures = [["UNAVAILABLE", "UNAVAILABLE"]] * 3 + [["INVALID_ARGUMENT", "INVALID_INPUT"]]
        rows = random.normal(0, 0.7, width) + random.normal(0, 0.1, (pick(1, 5, 16, 32, 32), width)).cumsum(0)
        delay, error = pick(0, 1, 2, 3, 5, 9, 9, 17, 30), pick(*failures, *[None] * 20)
        columns = limited(pick(*[usual] * 30, [each | {"unit": "degree"} for each in usual]))
        return Answer(delay, error, rows.astype(np.float32), space, 15, columns, random.random() < 0.05)

    options = {"blend_ticks": pick(0, 1, 4, 9), "replan_ticks": pick(None, None, 1, 10), "commit": pick(True, False)}
    options |= {
        "max_age_ticks": pick(None, 12, 75),
        "hold_after_ticks": pick(None, None, 15),
        "limits": limited(layout()),
        "guide": not options["commit"] and seed % 3 > 0,
    }
    steps, seconds, pose = [], 0.0, pick([], *[random.normal(0, 0.7, width).tolist()] * 3)
    hurry = pick(0, 100)
    for tick in range(length):
        seconds += 0.031 if hurry - 20 <= tick < hurry else pick(*[1 / 15] * 60, 0.31, 0.31, 3.01)
        pose = (pose + random.normal(0, pick(0, 0, 0.2), len(pose))).tolist()
        chances = zip(METHODS, (0.03, 0.04, 0.02, 0.15, 0.01), strict=True)
        steps.append(Step(seconds, [name for name, chance in chances if random.random() < chance], pose))
    return Scenario(f"seed {seed}", space, options, [answer() for _ in range(length)], steps)


def placed(columns):
    """With the `start` and `width` that a scenario may leave out."""
    return [{"start": 0, "width": max(len(each.get(name, ())) for name in LIMITS)} | each for each in columns]


class _Server(Executor):
    """Both the runner's policy and its executor."""

    def __init__(self, answers):
        self.answers, self.waiting, self.tick, self.requests = iter(answers), [], 0, {}

    def infer(self, observation):
        raise AssertionError("the executor answers")

    def submit(self, function, observation):
        future = Future()
        future.set_running_or_notify_cancel()
        self.requests[self.tick] = observation
        if answer := next(self.answers, None):
            self.waiting.append((self.tick + answer.delay, future, answer))
        self.deliver()
        return future

    def deliver(self):
        for _, future, answer in (each for each in self.waiting if each[0] <= self.tick and not each[1].done()):
            if answer.error:
                future.set_exception(PolicyError(grpc.StatusCode[answer.error[0]], "scripted", answer.error[1]))
            else:
                reply = {"actions": answer.rows, "action_space": answer.space, "rate_hz": answer.rate_hz}
                reply["warnings"] = f"of something else; {ALL_BLANK}: scripted" if answer.blank else ""
                reply["warnings"] += ASSUMED_RATE_WARNING * answer.guess
                future.set_result(reply | {"policy_id": "p", "columns": json.dumps(placed(answer.columns))})


def play_in_python(scenario):
    server, outcomes, seconds = _Server(scenario.answers), [], 0.0
    options = scenario.options | {"limits": {"columns": scenario.options.get("limits", [])}}
    runner = ChunkRunner(server, executor=server, concurrent=True, clock=lambda: seconds, **options)
    for server.tick, step in enumerate(scenario.steps):
        seconds = step.seconds
        server.deliver()
        for name in step.methods:
            runner.skip(2) if name == "skip" else getattr(runner, name)()
        outcomes.append(_step(runner, _observation(scenario.space, step.pose)))
    for tick, request in server.requests.items():
        outcomes[tick].flags.add("ask")
        outcomes[tick].commit = np.ravel(request.get(COMMITTED, []))
        outcomes[tick].previous = np.ravel(request.get(PREVIOUS, []))
        outcomes[tick].guide = [request[key] for key in ("inference_delay", "execution_horizon") if key in request]
    return outcomes


def _observation(space, pose):
    droid = {"joint_pos": {JOINTS: pose[:7]}, "midtrain": {EEF_POS: pose[:3], EEF_QUAT: pose[3:7]}}
    return droid.get(space, {STATE: pose}) if pose else {}


def _step(runner, observation):
    try:
        tick = runner.step(observation)
    except (PolicyError, ValueError):
        return Outcome({"fatal"})
    flags = {"new": tick.new_chunk, "hold": tick.holding, "error": tick.error is not None}
    flags |= {"needs_resume": tick.needs_resume, "stopped": tick.stopped, "warned": tick.warnings}
    action = [] if tick.action is None else tick.action
    return Outcome({name for name, holds in flags.items() if holds}, action, tick.ahead.ravel())


def assert_same(outcomes, expected, name):
    """Python computes in float32, and C++ in double."""
    for tick, (got, wanted) in enumerate(zip(outcomes, expected, strict=True), 1):
        where = f"{name}, tick {tick}: got {got}, expected {wanted}"
        assert got.flags == wanted.flags, where
        for part in ("action", *SENT, *(() if wanted.ahead is None else ("ahead",))):
            ours, theirs = getattr(got, part), getattr(wanted, part)
            assert len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=1e-6, atol=1e-5), where
