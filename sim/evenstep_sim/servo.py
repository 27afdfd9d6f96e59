"""An arm that takes a set-point every millisecond of simulated time, through an episode in which much goes wrong."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from evenstep_client import ChunkRunner, Sampler, Tick
from evenstep_sim import panda
from evenstep_sim.controllers import Policy, TickExecutor
from evenstep_sim.env import MAX_TICKS, ReachEnv
from evenstep_sim.panda import Array
from evenstep_sim.scene import COLOURS, RATE_HZ, random_sentence

SERVO_HZ = 1000
_STOP_TICKS, _STALL_TICKS, _OUTAGE_TICKS = 15, 8, 45
_MOVING_TICKS = (5, 25)  # before a trouble: the arm is on its way, and at times so is its next request


@dataclass(frozen=True)
class Trial:
    success: bool
    joints: Array  # [samples, 7]
    sentence_ticks: int  # from the change of sentence to the first row of its answer
    fade_ticks: int  # from that row to the first that is the server's own
    stop_speed: float  # of the fastest joint when `stop` was called, in rad/s
    stop_seconds: float  # from then until every joint was at rest for good
    idle_ticks: int  # without a new row, in the wait for the new sentence's answer
    row_errors: Array  # [ticks]: how far the furthest joint was from each new row at the end of its tick, in radians

    @property
    def peaks(self) -> Array:
        """The highest speed, acceleration and jerk by finite differences, each as a fraction of the Panda's limit."""
        rates = (np.diff(self.joints, order, axis=0) * SERVO_HZ**order for order in (1, 2, 3))
        return np.array([abs(rate / limit).max() for rate, limit in zip(rates, panda.RATE_LIMITS, strict=True)])


def run_trial(policy: Policy, robot: Mapping[str, Any], seed: int, delay_ms: float) -> Trial:
    """A new sentence, a stop, an outage with another sentence in it, and a stall of the runner's loop, in that order.

    It succeeds if the arm then reaches the last sentence's block in the usual time. `robot` is `info()["robot"]`.
    """
    cell = _Cell(policy, robot, seed, delay_ms)
    cell.get_moving()
    cell.change_sentence()
    rows_before = len(cell.row_errors)
    sentence_ticks = cell.run_until(lambda tick: tick.new_chunk)
    idle_ticks = sentence_ticks + 1 - (len(cell.row_errors) - rows_before)
    own_rows = cell.answer[:, :7]  # of the last call, which is the new sentence's
    fade_ticks = 0
    while not (cell.last_row[:7] == own_rows).all(1).any() and fade_ticks < len(own_rows):
        cell.step()
        fade_ticks += 1

    cell.runner.stop()
    stopped_at, stop_speed = len(cell.joints), abs(cell.joints[-1] - cell.joints[-2]).max() * SERVO_HZ
    cell.run(_STOP_TICKS)
    moves = abs(np.diff(cell.joints[stopped_at - 1 :], axis=0)).max(1) > 1e-9
    stop_seconds = len(np.trim_zeros(moves, "b")) / SERVO_HZ
    cell.runner.resume()
    cell.get_moving()

    cell.is_down = True
    cell.change_sentence()
    cell.run(_OUTAGE_TICKS)
    cell.is_down = False
    cell.get_moving()
    for _ in range(_STALL_TICKS):
        cell.serve()
    success = cell.run_until(lambda _: cell.success) < MAX_TICKS
    joints, errors = np.array(cell.joints), np.array(cell.row_errors)
    return Trial(success, joints, sentence_ticks, fade_ticks, stop_speed, stop_seconds, idle_ticks, errors)


class _Cell:
    """The arm, its runner and sampler, and the network to the policy. The joints are exactly at each set-point."""

    def __init__(self, policy: Policy, robot: Mapping[str, Any], seed: int, delay_ms: float) -> None:
        self._policy, self._env, self._random = policy, ReachEnv(), np.random.default_rng([seed, 3])
        self._env.reset(seed=seed)
        self._network, self._ticks = TickExecutor(math.ceil(delay_ms * RATE_HZ / 1000)), 0
        self.last_row = np.append(self._env.joints, self._env.gripper)
        self._sampler = Sampler(robot, self.last_row)
        self.runner = ChunkRunner(self, executor=self._network, concurrent=True)
        self.joints = [self._env.joints] * 3  # at rest, so that the start shows in the differences
        self.row_errors: list[float] = []
        self.is_down = self.success = False

    def infer(self, observation: dict[str, Any]) -> Mapping[str, Any]:
        if self.is_down:
            raise ConnectionError("a simulated outage")
        reply = self._policy.infer(observation | {"seed": int(self._random.integers(2**31))})
        self.answer: Array = reply["actions"]
        return reply

    def change_sentence(self) -> None:
        self._env.target = str(self._random.choice([each for each in COLOURS if each != self._env.target]))
        self._env.prompt = random_sentence(self._random, self._env.target)
        self.runner.replan()

    def get_moving(self) -> None:
        self.run_until(lambda tick: tick.new_chunk)
        self.run(int(self._random.integers(*_MOVING_TICKS)))

    def run(self, ticks: int) -> None:
        for _ in range(ticks):
            self.step()

    def run_until(self, condition: Callable[[Tick], bool]) -> int:
        """The number of ticks before the one that met it, or MAX_TICKS if none did."""
        return next((count for count in range(MAX_TICKS) if condition(self.step())), MAX_TICKS)

    def step(self) -> Tick:
        tick = self.runner.step(self._env.observe)
        self._sampler.follow(tick)
        self.serve()
        if tick.action is not None and not tick.holding:
            self.last_row = tick.action
            self.row_errors.append(abs(tick.action[:7] - self.joints[-1]).max())
        return tick

    def serve(self) -> None:
        """Takes one tick's set-points."""
        before, self._ticks = self._ticks, self._ticks + 1
        for _ in range(self._ticks * SERVO_HZ // RATE_HZ - before * SERVO_HZ // RATE_HZ):
            position = self._sampler.sample(1 / SERVO_HZ).position
            self.joints.append(position[:7])
        self._env.joints = position[:7]  # so that `advance` only judges, and adds no speed limit of its own
        self.success, _ = self._env.advance(position)
        self._network.next_tick()
