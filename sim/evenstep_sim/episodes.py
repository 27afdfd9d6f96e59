"""One robot's attempt at one scene, and what was measured on the way."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NamedTuple

import numpy as np

from evenstep_sim.connection import is_one_off
from evenstep_sim.controllers import Policy, TickExecutor, make_controller
from evenstep_sim.env import ReachEnv
from evenstep_sim.panda import Array
from evenstep_sim.scene import RATE_HZ, Scene

_SEAM_TICKS = 5  # longer than ChunkRunner's fade, which would otherwise hide a jump by starting it gently


@dataclass(frozen=True)
class Conditions:
    controller: str = "runner"
    delay_ms: float = 0
    realtime: bool = False
    prompt: str | None = None  # None draws a sentence for each scene


class Call(NamedTuple):
    latency_ms: float  # by the wall clock, without the injected delay
    prompt_tokens: int | None
    is_first: bool  # of its episode; later calls find the sentence in the server's cache


@dataclass
class Episode:
    seed: int
    prompt: str
    scene: Scene
    success: bool = False
    poses: list[Array] = field(default_factory=list)  # after each tick: 7 joints and the gripper
    calls: list[Call] = field(default_factory=list)
    failed_requests: int = 0
    idle_ticks: int = 0  # without a new row, after the first chunk came
    seam_jump_rad: float = 0  # the most that a joint's target moved in one tick, just after a change of chunk
    seams: list[int] = field(default_factory=list)  # where in `poses` each chunk after the first begins

    @property
    def seconds(self) -> float:
        return len(self.poses) / RATE_HZ

    def seam_jerks(self) -> list[float]:
        """Gives the largest jerk of any joint at each change of chunk, in rad/s³, by third differences of the poses."""
        jerks = np.abs(np.diff(np.array(self.poses)[:, :7], 3, axis=0)).max(1) * RATE_HZ**3  # [i] ends at pose i + 3
        return [float(jerks[max(seam - 3, 0) : seam + _SEAM_TICKS].max()) for seam in self.seams]


class Stopped(Exception):
    pass


def run_episode(policy: Policy, seed: int, conditions: Conditions, stop: Event | None = None) -> Episode:
    """Runs the scene, sentence and noise that `seed` decides. Raises if the server is lost or `stop` is set."""
    env, stop = ReachEnv(), stop or Event()
    env.reset(seed=seed, options={"prompt": conditions.prompt})
    episode = Episode(seed, env.prompt, env.scene)
    executor: Executor
    if conditions.realtime:
        executor, next_tick = ThreadPoolExecutor(1), _metronome()
    else:
        executor = TickExecutor(math.ceil(conditions.delay_ms * RATE_HZ / 1000))
        next_tick = executor.next_tick
    measured = _Measured(policy, episode, conditions.delay_ms / 1000 if conditions.realtime else 0, stop)
    controller = make_controller(conditions.controller, measured, executor)
    previous, since_seam = None, _SEAM_TICKS
    with executor:
        while not stop.is_set():
            tick = controller.step(env.observe)
            if tick.error is not None and not is_one_off(tick.error):
                raise tick.error
            if previous is not None and tick.action is not None:
                episode.idle_ticks += tick.holding
                if tick.new_chunk:
                    episode.seams.append(len(episode.poses))
                since_seam = 0 if tick.new_chunk else since_seam + 1
                if since_seam < _SEAM_TICKS:
                    episode.seam_jump_rad = max(episode.seam_jump_rad, float(abs(tick.action - previous)[:7].max()))
            previous = tick.action
            action = np.append(env.joints, env.gripper) if tick.action is None else tick.action
            episode.success, out_of_time = env.advance(action)
            episode.poses.append(np.append(env.joints, env.gripper))
            if episode.success or out_of_time:
                return episode
            next_tick()
    raise Stopped


def _metronome() -> Callable[[], None]:
    due = time.monotonic()

    def next_tick() -> None:
        nonlocal due
        due = max(due + 1 / RATE_HZ, time.monotonic())  # a late tick is not made up for with a burst
        time.sleep(max(due - time.monotonic(), 0))

    return next_tick


class _Measured:
    """Seeds each request, and notes it in the episode."""

    def __init__(self, policy: Policy, episode: Episode, delay_seconds: float, stop: Event) -> None:
        self._policy, self._episode, self._delay_seconds, self._stop = policy, episode, delay_seconds, stop
        self._random = np.random.default_rng([episode.seed, 2])  # apart from the scene's and the trainer's streams

    def infer(self, observation: dict[str, Any]) -> Mapping[str, Any]:
        started, calls = time.perf_counter(), self._episode.calls
        try:
            reply = self._policy.infer(observation | {"seed": int(self._random.integers(2**31))})
        except Exception:
            self._episode.failed_requests += 1
            raise
        calls.append(Call((time.perf_counter() - started) * 1000, reply.get("prompt_tokens"), not calls))
        self._stop.wait(self._delay_seconds)
        return reply
