"""Three calls a request, of which the last two batch. It caches no prompt, and all its steps are one call."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from evenstep_policy.errors import InvalidInput
from evenstep_policy.graphs import Shape
from evenstep_policy.observation import ActionChunk
from evenstep_policy.policy import Policy, Shown, Step
from evenstep_policy.robots.adapter import RobotAdapter
from evenstep_policy.settings import AS_SET
from tests.support.toy_family.settings import CHUNK, WIDTH

LONGEST = 64


@dataclass(eq=False)
class ToyJob:
    seed: int
    prompt_tokens: int
    stages: list
    tensors: dict
    prompt_cached, forward_passes = False, 2

    @property
    def done(self):
        return not self.stages


class ToyPolicy(Policy):
    batched, job_bytes, max_prompt_tokens = ("prefill", "denoise"), 1000, LONGEST

    def __init__(self, settings, graphs):
        self.settings, self.robot, self._graphs = settings, RobotAdapter(settings), graphs

    def prepare(self, observation, seed, sampling=AS_SET, actions_only=False):
        tokens = [1, *observation.prompt.encode()]
        if len(tokens) > LONGEST:
            raise InvalidInput("prompt", f"got {len(tokens)} tokens, need at most {LONGEST}")
        tensors = {
            "image": torch.tensor(self.robot.image(observation)),
            "tokens": F.pad(torch.tensor(tokens), (0, LONGEST - len(tokens))),
            "length": torch.tensor(len(tokens)),
            "noise": torch.randn((CHUNK, WIDTH), generator=torch.Generator().manual_seed(seed)),
        }
        return ToyJob(seed, len(tokens), ["encode", "prefill", "denoise"], tensors)

    def next_step(self, jobs):
        stage = jobs[0].stages[0]
        most = self._graphs.plan.max_rows if stage in self.batched else 1
        jobs = [job for job in jobs if job.stages[0] == stage][:most]
        return Step(self._shape(stage, len(jobs), max(job.prompt_tokens for job in jobs)), jobs)

    def step(self, jobs):
        step = self.next_step(jobs)
        feed = {
            name: torch.stack([job.tensors[name] for job in step.jobs])
            for name in self._graphs.specs[step.shape.name].inputs(step.shape)
        }
        if "tokens" in feed:
            feed["tokens"] = feed["tokens"][:, : step.shape.capacity].contiguous()
        result = self._graphs.run(step.shape, {name: self._graphs.upload(each) for name, each in feed.items()})
        for row, job in enumerate(step.jobs):
            job.tensors |= {name: each[row].cpu() for name, each in result.items()}
            del job.stages[0]
        return step

    def shared_shape(self, jobs):
        return Shape("denoise", len(jobs)) if len(jobs) <= self._graphs.plan.max_rows else None

    def remaining_shapes(self, job):
        return [self._shape(stage, 1, job.prompt_tokens) for stage in job.stages]

    def finish(self, job):
        actions = self.robot.actions(job.tensors["actions"].numpy() * self.settings.toy_gain, None)
        return ActionChunk(actions, self.settings.action_space, self.settings.conditioning_fps, job.seed)

    def usual_shapes(self, prompt):
        return [self._shape(stage, 1, 1 + len(prompt.encode())) for stage in ("encode", "prefill", "denoise")]

    def shown(self, observation):
        return Shown(self.robot.image(observation), observation.prompt, self.robot.clean_rows(observation))

    def _shape(self, stage, rows, length):
        return Shape(stage, rows, self._graphs.plan.capacity(length) if stage == "prefill" else 0)
