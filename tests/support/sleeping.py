"""The real server around a policy that computes nothing: its steps sleep, or wait for a test."""

import asyncio
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.graphs import Shape
from evenstep_policy.observation import ActionChunk
from evenstep_policy.robots.built_in import DROID

POSE = [0.0, -0.5, 0.0, -2.2, 0.0, 1.8, 0.0]


@dataclass(eq=False)
class Job:
    name: str
    seed: int
    steps_left: int
    prompt_tokens = forward_passes = 0
    prompt_cached = True

    @property
    def done(self):
        return not self.steps_left


class SleepingPolicy:
    """`calls` lists the prompts in each step. A shared step takes as long as its jobs would have alone."""

    settings, job_bytes, cached_bytes = Cosmos3Settings(), 1000, 0
    noise_shape = 32, 64
    batched, modes, max_prompt_tokens = ("denoise",), ("policy", "rollout"), 4098
    robot = SimpleNamespace(spec=DROID, warnings=())  # the real adapter imports torch

    def __init__(self, steps, step_seconds, max_rows=1, sleep=time.sleep):
        self._steps, self._step_seconds, self._max_rows, self._sleep = steps, step_seconds, max_rows, sleep
        self.calls = []

    def prepare(self, observation, seed, sampling, actions_only=False):
        return Job(observation.prompt, seed, self._steps)

    def expect_seed(self, seed):
        pass

    def prompt_calls(self, job):
        return 0

    def shared_shape(self, jobs):
        return Shape("denoise", len(jobs)) if len(jobs) <= self._max_rows else None

    def next_step(self, jobs):
        return SimpleNamespace(shape=self.shared_shape(jobs))

    def remaining_shapes(self, job):
        return [Shape("denoise")] * job.steps_left

    def step(self, jobs):
        self.calls.append([job.name for job in jobs])
        if self._step_seconds:
            self._sleep(self._step_seconds * len(jobs))
        for job in jobs:
            job.steps_left -= 1
        return self.next_step(jobs)

    def finish(self, job):
        return ActionChunk(np.tile(np.float32([*POSE, 0]), (32, 1)), "joint_pos", 15.0, job.seed)

    def loaded(self, device="cpu", costs=None):
        graphs = SimpleNamespace(
            warmup_seconds={Shape("denoise", rows): rows * self._step_seconds for rows in range(1, self._max_rows + 1)},
            device=SimpleNamespace(type=device),
            timer=SimpleNamespace(take_finished=list, unfinished=list) if device == "cuda" else None,
            engine=SimpleNamespace(synchronize=lambda: None),
        )
        return SimpleNamespace(
            policy=self,
            graphs=graphs,
            verdicts={},
            **dict.fromkeys(("backend", "precision", "device_name"), "none"),
            checkpoint=SimpleNamespace(origin="sleeping", revision=None, model_name="edge"),
            costs=costs,
            fingerprint="sleeping",
            policy_id="asleep",
            close=lambda: None,
        )


def command(steps, step_seconds, max_rows=1):
    """For `Server(command=...)`; it takes `serve`'s flags."""
    return [sys.executable, "-P", __file__, steps, step_seconds, max_rows]  # -P: its neighbours must not shadow modules


def main():
    from evenstep_service.commands import main as evenstep
    from evenstep_service.runtime import loader

    policy = SleepingPolicy(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
    sys.argv[1:] = [*sys.argv[4:], "--checkpoint", "sleeping"]
    loader.load_source = lambda *_, **__: policy.loaded()
    evenstep()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


if __name__ == "__main__":
    main()
