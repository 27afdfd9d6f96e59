"""An observation in, a chunk of actions out, in steps small enough for a scheduler to reorder and batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from evenstep_policy import droid
from evenstep_policy.canvas import Canvas, choose_canvas, resize
from evenstep_policy.captions import action_caption
from evenstep_policy.checkpoint.config import FRAMES_PER_LATENT, ModelConfig
from evenstep_policy.denoising import Denoiser, Row, Trajectory, guided_branches
from evenstep_policy.errors import CheckpointError, InvalidInput, NonFiniteOutput, SettingsError
from evenstep_policy.graphs import Geometry, Graphs, Shape
from evenstep_policy.layout import Layout, media_time, patchify, row_segment, video_segment
from evenstep_policy.observation import ActionChunk, Observation
from evenstep_policy.prompts import PromptCache
from evenstep_policy.sampler import UniPC
from evenstep_policy.settings import DOMAIN_IDS, MAX_PROMPT_BYTES, MAX_SEED, PolicySettings, Sampling, check_number
from evenstep_policy.tokenizer import Tokenizer, Tokens

_AS_SET = Sampling()


@dataclass(eq=False)
class Job:
    """One request, between `prepare` and `finish`."""

    seed: int
    caption: str
    tokens: Tokens
    canvas: NDArray[Any] | None  # None once it is encoded
    trajectory: Trajectory
    start_pose: NDArray[Any] | None

    @property
    def done(self) -> bool:
        return self.trajectory.done

    @property
    def prompt_tokens(self) -> int:
        return len(self.tokens)

    @property
    def prompt_cached(self) -> bool:
        return all(branch.cached for branch in self.trajectory.branches)

    @property
    def forward_passes(self) -> int:
        return len(self.trajectory.timesteps_run)


@dataclass(frozen=True)
class Step:
    """One call of one graph, and the jobs that it advances."""

    shape: Shape
    jobs: list[Job]
    rows: list[Row] = field(default_factory=list)


def policy_canvas(settings: PolicySettings) -> Canvas:
    return choose_canvas(settings.resolution, settings.image_height, settings.image_width)


def policy_layout(config: ModelConfig, settings: PolicySettings) -> Layout:
    """The present picture and state are clean; the video that follows and the actions are generated together."""
    if not config.action_gen:
        raise CheckpointError("this checkpoint has no action weights, so it is not a policy")
    width = droid.ROW_WIDTHS[settings.action_space]
    if DOMAIN_IDS[settings.domain_name] >= config.num_embodiment_domains or width > config.action_dim:
        raise SettingsError(f"this checkpoint has no weights for {settings.domain_name} in {settings.action_space}")
    fps, chunk = settings.conditioning_fps, settings.action_chunk_size
    clean_frames = [True] + [False] * (chunk // FRAMES_PER_LATENT)
    video = video_segment(config, clean_frames, *policy_canvas(settings).latent_size, fps)
    ticks = torch.arange(1 - settings.history_length, chunk + 1)  # 0 is the moment of the picture
    return Layout((video, row_segment("action", media_time(config, ticks, fps), ticks > 0, width, config.action_dim)))


def policy_geometry(config: ModelConfig, settings: PolicySettings) -> Geometry:
    canvas = policy_canvas(settings)
    return Geometry(canvas.height, canvas.width, policy_layout(config, settings).tokens)


class Policy:
    """Any thread may call `prepare`. The other methods belong to the one thread that owns the device."""

    def __init__(
        self, config: ModelConfig, settings: PolicySettings, tokenizer: Tokenizer, graphs: Graphs, cache: PromptCache
    ) -> None:
        self.config, self.settings, self.tokenizer, self.graphs, self.cache = config, settings, tokenizer, graphs, cache
        self.canvas = policy_canvas(settings)
        self.layout = policy_layout(config, settings)
        self._denoiser = Denoiser(config, self.layout, graphs, cache)
        self._unconditional = tokenizer.encode("")
        self.job_bytes = self.layout.free.nbytes + 3 * self.canvas.height * self.canvas.width  # held while it waits

    def infer(self, observation: Observation, seed: int, sampling: Sampling = _AS_SET) -> ActionChunk:
        job = self.prepare(observation, seed, sampling)
        while not job.done:
            self.step([job])
        return self.finish(job)

    def prepare(self, observation: Observation, seed: int, sampling: Sampling = _AS_SET) -> Job:
        """Checks the request, and does all the work that needs no device."""
        settings = self.settings
        check_number("seed", seed, 0, MAX_SEED, whole=True)
        picture = droid.composite(observation)
        rows, start_pose = droid.clean_rows(observation, settings), droid.starting_pose(observation, settings)
        caption = action_caption(_checked_prompt(observation.prompt), droid.VIEW_DESCRIPTION, settings, self.canvas)
        tokens = self.tokenizer.encode(caption)
        solver = UniPC(int(sampling.num_steps or settings.num_steps), sampling.shift or settings.shift)
        guidance = settings.guidance if sampling.guidance is None else sampling.guidance
        low, high = settings.guidance_interval or (-np.inf, np.inf)
        scales = [guidance if low < timestep < high else 1.0 for timestep in solver.timesteps]
        branches = guided_branches(tokens, self._unconditional, scales)
        trajectory = Trajectory(self._noise(int(seed), rows), branches, solver, DOMAIN_IDS[settings.domain_name])
        self._commit(trajectory, droid.committed_rows(observation, settings, start_pose), solver.first_sigma)
        canvas = self.canvas.paint(resize(picture, settings.image_height, settings.image_width))
        return Job(int(seed), caption, tokens, canvas, trajectory, start_pose)

    def next_step(self, jobs: Sequence[Job]) -> Step:
        """What `step` would do: advance the first job, and with it any others that can share its denoise call."""
        first, denoiser = jobs[0], self._denoiser
        if first.canvas is not None:
            return Step(Shape("encode"), [first])
        if unfilled := denoiser.unfilled(first.trajectory):
            return Step(denoiser.prefill_shape(unfilled[0]), [first], [(first.trajectory, unfilled[0])])
        ready = {job.trajectory: job for job in jobs if job.canvas is None and not denoiser.unfilled(job.trajectory)}
        rows = denoiser.choose_rows([(each, branch) for each in ready for branch in each.waiting(each.step)])
        return Step(denoiser.denoise_shape(rows), list(dict.fromkeys(ready[each] for each, _ in rows)), rows)

    @torch.no_grad()
    def step(self, jobs: Sequence[Job]) -> Step:
        """One call of one graph. None of `jobs` may be done."""
        step = self.next_step(jobs)
        if step.shape.graph == "encode":
            self._encode(jobs[0])
        elif step.shape.graph == "prefill":
            self._denoiser.prefill(step.rows[0][1])
        else:
            self._denoiser.denoise(step.rows)
        return step

    def shared_shape(self, jobs: Sequence[Job]) -> Shape | None:
        """The one call that would hold the next denoise pass of all `jobs`, if the plan has one."""
        trajectories = [job.trajectory for job in jobs]
        rows = [(each, branch) for each in trajectories for branch in each.waiting(each.step)]
        return self._denoiser.denoise_shape(rows) if len(self._denoiser.choose_rows(rows)) == len(rows) else None

    def remaining_shapes(self, job: Job) -> list[Shape]:
        """The calls that `job` still needs if it shares none."""
        return [Shape("encode")] * (job.canvas is not None) + self._denoiser.remaining_shapes(job.trajectory)

    def finish(self, job: Job) -> ActionChunk:
        """Waits for the device."""
        settings = self.settings
        block = self.layout.split(job.trajectory.state)["action"].cpu().numpy()
        rows = block[settings.history_length :, : droid.ROW_WIDTHS[settings.action_space]]
        if not np.isfinite(rows).all() or not np.isfinite(actions := droid.to_actions(rows, job.start_pose)).all():
            raise NonFiniteOutput("the model produced NaN or infinity")
        return ActionChunk(actions, settings.action_space, settings.conditioning_fps, job.seed)

    def _noise(self, seed: int, clean_rows: NDArray[Any]) -> torch.Tensor:
        """The first state, but for the picture. Both draws start from the seed, as on NVIDIA's server."""
        frames = self.settings.action_chunk_size // FRAMES_PER_LATENT + 1
        shapes = (self.config.latent_channel, frames, *self.canvas.latent_size), self.layout.shapes["action"]
        video, actions = (np.random.RandomState(seed).standard_normal(shape).astype(np.float32) for shape in shapes)
        count, width = clean_rows.shape
        actions[:count, :width], actions[:, width:] = clean_rows, 0
        return torch.cat([patchify(torch.from_numpy(video)).flatten(), torch.from_numpy(actions).flatten()])

    def _commit(self, trajectory: Trajectory, rows: NDArray[Any], sigma: float) -> None:
        if len(rows):
            width = self.config.action_dim
            values = torch.from_numpy(np.pad(rows, ((0, 0), (0, width - rows.shape[1])))).float().flatten()
            trajectory.pin(len(trajectory.state) - self.settings.action_chunk_size * width, values, sigma)

    def _encode(self, job: Job) -> None:
        assert job.canvas is not None
        feed = {"canvas": self.graphs.upload(torch.from_numpy(job.canvas)[None])}
        height, width = self.canvas.latent_size
        first_frame = patchify(self.graphs.run(Shape("encode"), feed)["latent"][0, :, None, :height, :width])
        job.trajectory.upload(self.graphs)
        self.layout.split(job.trajectory.state)["video"][: len(first_frame)] = first_frame
        job.canvas = None


def _checked_prompt(prompt: str) -> str:
    try:
        size = len(prompt.encode())
    except UnicodeError:
        raise InvalidInput("prompt", "got text that is not valid Unicode, need UTF-8") from None
    if size > MAX_PROMPT_BYTES:
        raise InvalidInput("prompt", f"got {size} bytes, need at most {MAX_PROMPT_BYTES}")
    return prompt
