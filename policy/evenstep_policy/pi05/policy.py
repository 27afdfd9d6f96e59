"""π0.5's policy, in three calls: the pictures, the prefix, and all of the expert's steps.

The text sees the pictures and holds the state, so nothing is kept from one request to the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from evenstep_policy.draws import Draws, Guide
from evenstep_policy.errors import InvalidInput
from evenstep_policy.graphs import Graphs, Shape, Tensors
from evenstep_policy.observation import ActionChunk, Observation
from evenstep_policy.pi05.checkpoint.schema import Pi05Config
from evenstep_policy.pi05.model.expert import step_times, time_features
from evenstep_policy.pi05.model.prefix import PICTURE
from evenstep_policy.pi05.robot import Pi05Adapter
from evenstep_policy.pi05.settings import Pi05Settings
from evenstep_policy.pi05.tokenizer import Tokenizer
from evenstep_policy.policy import Policy, Shown, Step
from evenstep_policy.robots.base import Array
from evenstep_policy.settings import AS_SET, Sampling, checked_prompt

ONE_STEP = "step"  # the variant of `denoise` for a request with another number of steps than the policy's


class Pull(NamedTuple):
    """What the actions are drawn toward, as `Denoiser` explains."""

    target: Tensor  # [1, chunk, action_dim], in the model's units
    weights: Tensor  # [1, steps, chunk]


@dataclass(eq=False)
class Pi05Job:
    seed: int
    tokens: tuple[int, ...]
    length: int  # of the prefix: the pictures' tokens and the text's
    num_steps: int
    origin: Array | None  # see `RobotAdapter.origin`
    guide: Pull | None
    pictures: Tensor | None  # None once they are encoded
    samples: list[Tensor]  # each [1, chunk, action_dim]; they start as noise on the host, and end in order
    seen: Tensor | None = None  # the pictures' tokens, until the prefix has read them
    prefix: Tensors = field(default_factory=dict)  # its keys, values and length, as `denoise` takes them
    forward_passes: int = 0
    prompt_cached = False

    @property
    def unfinished(self) -> range:
        return range(self.forward_passes // self.num_steps, len(self.samples))

    @property
    def done(self) -> bool:
        return not self.unfinished

    @property
    def prompt_tokens(self) -> int:
        return len(self.tokens)


class Pi05Policy(Policy[Pi05Job]):
    settings: Pi05Settings
    robot: Pi05Adapter
    noise_shape: tuple[int, int]
    batched = ("denoise",)  # the expert waits for its weights, while one prefix keeps a GPU busy

    def __init__(self, config: Pi05Config, settings: Pi05Settings, tokenizer: Tokenizer, graphs: Graphs) -> None:
        self.config, self.settings, self.tokenizer, self.graphs = config, settings, tokenizer, graphs
        self.robot, self.max_prompt_tokens = Pi05Adapter(settings), settings.recipe.max_tokens
        self.noise_shape = chunk = (settings.recipe.chunk, config.action_dim)
        self.job_bytes = 4 * (3 * len(settings.robot.cameras.slots) * config.image_side**2 + chunk[0] * chunk[1])
        self._no_guide = Pull(*map(graphs.upload, self._pinning(np.zeros((0, 0)), settings.num_steps)))

    def prepare(
        self, observation: Observation, seed: int, sampling: Sampling = AS_SET, actions_only: bool = False
    ) -> Pi05Job:
        if sampling.shift is not None or sampling.guidance not in (None, 1):
            raise InvalidInput("guidance" if sampling.shift is None else "shift", "pi05 has none; leave it out")
        robot, num_steps = self.robot, int(sampling.num_steps or self.settings.num_steps)
        pictures, tokens, origin = robot.pictures(observation), self._tokens(observation), robot.origin(observation)
        committed = robot.committed_rows(observation, origin)
        draws = self.draws(observation, seed, sampling, origin)
        guide = self._pinning(committed, num_steps) if len(committed) else draws.guide and _pull(draws.guide, num_steps)
        length = len(pictures) * self.config.picture_tokens + len(tokens)
        return Pi05Job(int(seed), tokens, length, num_steps, origin, guide, pictures, self._noise(draws))

    def next_step(self, jobs: Sequence[Pi05Job]) -> Step:
        group, shape = [jobs[0]], self.remaining_shapes(jobs[0])[0]
        for job in jobs[1:] if shape.graph == "denoise" else ():
            if job.prefix and (shared := self.shared_shape([*group, job])):
                group, shape = [*group, job], shared
        return Step(shape, group)

    @torch.no_grad()
    def step(self, jobs: Sequence[Pi05Job]) -> Step:
        step, job = self.next_step(jobs), jobs[0]
        if job.pictures is not None:
            job.seen = self.graphs.run(step.shape, {"pictures": self.graphs.upload(job.pictures)})["seen"]
            job.pictures = None
        elif job.seen is not None:
            self._prefill(job, job.seen.flatten(0, 1), step.shape)
        else:
            self._denoise([each for each in jobs if each in step.jobs], step.shape)
        return step

    def shared_shape(self, jobs: Sequence[Pi05Job]) -> Shape | None:
        plan, length = self.graphs.plan, max(job.length for job in jobs)
        rows = sum(len(job.unfinished) for job in jobs)
        if any(job.num_steps != self.settings.num_steps for job in jobs):
            return Shape("denoise", 1, plan.capacity(length), ONE_STEP) if rows == 1 else None
        return Shape("denoise", rows, plan.capacity(length)) if rows <= plan.rows_per_call(length) else None

    def remaining_shapes(self, job: Pi05Job) -> list[Shape]:
        capacity, most = self.graphs.plan.capacity(job.length), self.graphs.plan.rows_per_call(job.length)
        shapes = [] if job.pictures is None else [Shape("encode", len(job.pictures))]
        shapes += [] if job.prefix or job.done else [Shape("prefill", 1, capacity)]
        if job.num_steps != self.settings.num_steps:
            passes = len(job.samples) * job.num_steps - job.forward_passes
            return shapes + [Shape("denoise", 1, capacity, ONE_STEP)] * passes
        return shapes + [Shape("denoise", min(most, left), capacity) for left in range(len(job.unfinished), 0, -most)]

    def finish(self, job: Pi05Job) -> ActionChunk:
        rows = np.concatenate([each.cpu().numpy() for each in job.samples])
        return self.chunk_of(rows[:, : self.settings.action_chunk_size], job.origin, job.seed)

    def usual_shapes(self, prompt: str) -> list[Shape]:
        views = dict.fromkeys(self.robot.spec.cameras.names, np.zeros((2, 2, 3), np.uint8))
        return self.remaining_shapes(self.prepare(Observation(prompt, None, views, self.robot.resting_state()), 0))

    def shown(self, observation: Observation) -> Shown:
        image = torch.cat(list(self.robot.pictures(observation)), 1).round().clamp(0, 255).byte().numpy()
        return Shown(image, self.robot.text(observation), self.robot.clean_rows(observation))

    @property
    def format_advice(self) -> str:
        if self.settings.old_preprocessing:
            return "the policy was trained with LeRobot 0.5 or later; leave out --old-preprocessing"
        return "the policy was trained with a LeRobot before 0.5; pass --old-preprocessing"

    def with_other_format(self) -> "Pi05Policy | None":
        if self.settings.openpi_config:
            return None
        other = replace(self.settings, old_preprocessing=not self.settings.old_preprocessing)
        return Pi05Policy(self.config, other, self.tokenizer, self.graphs)

    def _tokens(self, observation: Observation) -> tuple[int, ...]:
        """Refuses what training would have cut, since the state comes last."""
        checked_prompt(observation.prompt)
        text, encode = self.robot.text(observation), self.tokenizer.encode
        # Where the text has no state, openpi encodes its closing newline apart.
        tokens = encode(text) if self.settings.use_state else encode(text[:-1]) + encode(text[-1])[1:]
        if len(tokens) > self.max_prompt_tokens:
            problem = f"got {len(tokens)} tokens with the state, need at most {self.max_prompt_tokens}"
            raise InvalidInput("prompt", f"{problem}; shorten the task, since cutting it would lose the state")
        return tokens

    def _noise(self, draws: Draws) -> list[Tensor]:
        if draws.noise is not None:
            return [each[None].clone() for each in draws.noise]  # a view's offset would be a new input to compile for
        drawn = (np.random.RandomState(seed).standard_normal((1, *self.noise_shape)) for seed in draws.seeds)
        return [torch.from_numpy(each).float() for each in drawn]

    def _pinning(self, committed: Array, num_steps: int) -> Pull:
        """Pins the first rows to `committed`, in the model's units. The unused columns go to 0, as in training."""
        target, weights = torch.zeros(1, *self.noise_shape), torch.zeros(1, num_steps, self.noise_shape[0])
        target[0, : len(committed), : committed.shape[1]] = torch.from_numpy(committed)
        weights[0, :, : len(committed)] = 1 / torch.tensor(step_times(num_steps))[:, None]
        return Pull(target, weights)

    def _prefill(self, job: Pi05Job, seen: Tensor, shape: Shape) -> None:
        upload, tokens = self.graphs.upload, np.zeros((1, shape.capacity), np.int64)
        tokens[0, : len(seen)], tokens[0, len(seen) : job.length] = PICTURE, job.tokens
        length = {"valid_length": upload(torch.tensor([job.length]))}
        feed = {"tokens": upload(torch.from_numpy(tokens)), "seen": _padded(seen[None], shape.capacity)}
        job.prefix, job.seen = {**self.graphs.run(shape, feed | length), **length}, None
        job.samples = list(map(upload, job.samples))
        job.guide = job.guide and Pull(*map(upload, job.guide))

    def _denoise(self, jobs: Sequence[Pi05Job], shape: Shape) -> None:
        chosen = [(job, sample) for job in jobs for sample in job.unfinished][: shape.rows]
        rows = [self._row(job, sample, shape) for job, sample in chosen]
        feed = rows[0] if len(rows) == 1 else {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        for (job, sample), actions in zip(chosen, self.graphs.run(shape, feed)["denoised"].split(1), strict=True):
            job.samples[sample] = actions
            job.forward_passes += 1 if shape.variant else job.num_steps
            if job.done:
                job.prefix = {}

    def _row(self, job: Pi05Job, sample: int, shape: Shape) -> Tensors:
        target, weights = job.guide or self._no_guide
        row = {**job.prefix, "actions": job.samples[sample], "guide": target, "guide_weights": weights}
        row |= {name: _padded(row[name], shape.capacity) for name in ("keys", "values")}
        if shape.variant:
            taken = job.forward_passes % job.num_steps
            time, index = step_times(job.num_steps)[taken], taken if job.guide else 0
            step = {"time": torch.tensor([time]), "step_size": torch.tensor([1 / job.num_steps])}
            step["time_features"] = time_features(self.config, [time])
            row |= {name: self.graphs.upload(each) for name, each in step.items()}
            row["guide_weights"] = weights[:, index : index + 1].clone()  # a view would move with the step
        return row


def _pull(guide: Guide, num_steps: int) -> Pull:
    gains = torch.tensor([guide.gain(time, 1 / num_steps) for time in step_times(num_steps)], dtype=torch.float32)
    return Pull(guide.target[None], (gains[:, None] * guide.weights.T)[None])


def _padded(tokens: Tensor, capacity: int) -> Tensor:
    missing = capacity - tokens.shape[-2]
    return F.pad(tokens, (0, 0, 0, missing)) if missing else tokens
