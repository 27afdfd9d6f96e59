"""Cosmos3's policy: it encodes the image, prefills a new prompt, and denoises video and actions together."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from evenstep_policy.cosmos3.canvas import Canvas, choose_canvas
from evenstep_policy.cosmos3.captions import robot_caption
from evenstep_policy.cosmos3.checkpoint.config import FRAMES_PER_LATENT, ModelConfig
from evenstep_policy.cosmos3.denoising import Branch, Denoiser, Row, Trajectory
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.cosmos3.kv_cache import PromptCache
from evenstep_policy.cosmos3.layout import Layout, media_time, patchify, row_segment, unpatchify, video_segment
from evenstep_policy.cosmos3.noise import Noise
from evenstep_policy.cosmos3.sampler import UniPC
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.cosmos3.tokenizer import Tokenizer, Tokens
from evenstep_policy.cosmos3.variants.denoiser import VariantDenoiser
from evenstep_policy.cosmos3.world.model import Codecs
from evenstep_policy.draws import Draws
from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.graphs import Graphs, Shape
from evenstep_policy.observation import ActionChunk, Observation
from evenstep_policy.policy import Policy, Shown, Step, Turn
from evenstep_policy.robots.registry import robot_for
from evenstep_policy.settings import AS_SET, Sampling, checked_prompt


class _Start(NamedTuple):
    """What the first state is made from, besides the image. Rows have the model's full width."""

    noise: Future[torch.Tensor]
    other_noise: list[torch.Tensor]  # of the samples after the first
    draws: Draws
    clean_rows: torch.Tensor
    committed_rows: torch.Tensor


@dataclass(eq=False)
class Cosmos3Job:
    """One request, between `prepare` and `finish`."""

    seed: int
    caption: str
    tokens: Tokens
    canvas: NDArray[Any] | None  # None once it is encoded
    samples: list[Trajectory]  # which share their branches, and so the prompt's keys and values
    origin: NDArray[Any] | None  # see `RobotAdapter.origin`
    start: _Start

    @property
    def trajectory(self) -> Trajectory:
        return self.samples[0]

    @property
    def done(self) -> bool:
        return all(each.done for each in self.samples)

    @property
    def prompt_tokens(self) -> int:
        return len(self.tokens)

    @property
    def prompt_cached(self) -> bool:
        return all(branch.cached for branch in self.trajectory.branches)

    @property
    def forward_passes(self) -> int:
        return sum(len(each.timesteps_run) for each in self.samples)


@dataclass(frozen=True)
class _Step(Step):
    rows: list[Row] = field(default_factory=list)


def policy_canvas(settings: Cosmos3Settings) -> Canvas:
    return choose_canvas(settings.resolution, settings.image_height, settings.image_width)


def policy_layout(config: ModelConfig, settings: Cosmos3Settings) -> Layout:
    """Lays out a request. The present image and state are clean; the video and the actions are generated together."""
    width, domains = robot_for(settings).row_width, config.num_embodiment_domains
    if settings.domain_id >= domains or width > config.action_dim:
        has = f"it has {domains} domains and up to {config.action_dim} columns"
        raise SettingsError(f"this checkpoint has no weights for {settings.domain_name} with {width} columns; {has}")
    fps, chunk = settings.conditioning_fps, settings.action_chunk_size
    clean_frames = [True] + [False] * (chunk // FRAMES_PER_LATENT)
    video = video_segment(config, clean_frames, *policy_canvas(settings).latent_size, fps)
    ticks = torch.arange(1 - settings.history_length, chunk + 1)  # 0 is the moment of the image
    return Layout((video, row_segment("action", media_time(config, ticks, fps), ticks > 0, width, config.action_dim)))


def policy_geometry(config: ModelConfig, settings: Cosmos3Settings) -> Geometry:
    canvas = policy_canvas(settings)
    return Geometry(canvas.height, canvas.width, policy_layout(config, settings).tokens)


class Cosmos3Policy(Policy[Cosmos3Job]):
    settings: Cosmos3Settings
    batched = ("denoise",)
    modes = ("policy", "rollout")

    def __init__(
        self,
        config: ModelConfig,
        settings: Cosmos3Settings,
        tokenizer: Tokenizer,
        graphs: Graphs,
        cache: PromptCache,
        codecs: Codecs | None = None,
    ) -> None:
        self.codecs = codecs
        self.config, self.settings, self.tokenizer, self.graphs, self.cache = config, settings, tokenizer, graphs, cache
        self.robot, self.canvas = robot_for(settings), policy_canvas(settings)
        self.layout = policy_layout(config, settings)
        kind = VariantDenoiser if graphs.plan.variants.names else Denoiser
        self._denoiser = kind(config, self.layout, graphs, cache)
        self.noise_shape: tuple[int, int] = settings.action_chunk_size, config.action_dim
        self._unconditional = tokenizer.encode("")
        frames = settings.action_chunk_size // FRAMES_PER_LATENT + 1
        video = (config.latent_channel, frames, *self.canvas.latent_size)
        self._noise = Noise(video, self.layout.shapes["action"], on_host=graphs.device.type == "cpu")
        state_bytes, canvas_bytes = self.layout.free.nbytes, 3 * self.canvas.height * self.canvas.width
        self.job_bytes = state_bytes + max(state_bytes, self._noise.drawn_bytes) + canvas_bytes  # held while it waits

    def prepare(
        self, observation: Observation, seed: int, sampling: Sampling = AS_SET, actions_only: bool = False
    ) -> Cosmos3Job:
        robot = self.robot
        image = robot.image(observation)
        rows, origin = robot.clean_rows(observation), robot.origin(observation)
        caption = self._caption(observation.prompt)
        tokens = self.tokenizer.encode(caption)
        committed = robot.committed_rows(observation, origin)
        draws = self.draws(observation, seed, sampling, origin)
        samples = self._samples(tokens, sampling, actions_only)
        canvas = self.canvas.paint(image)
        noise = self._noise.draw(int(seed)), [self._noise.draw_now(other) for other in draws.seeds[1:]]
        start = _Start(*noise, draws, self._widened(rows), self._widened(committed))
        return Cosmos3Job(int(seed), caption, tokens, canvas, samples, origin, start)

    def expect_seed(self, seed: int) -> None:
        self._noise.draw_ahead(seed)

    def usual_shapes(self, prompt: str) -> list[Shape]:
        """The calls of a request whose prompt is cached, as it is for all but the first of an episode."""
        samples = self._samples(self.tokenizer.encode(self._caption(prompt)), AS_SET, actions_only=True)
        shapes = self._denoiser.remaining_shapes(*samples)
        return [Shape("encode"), *(shape for shape in shapes if shape.graph != "prefill")]

    def next_step(self, jobs: Sequence[Cosmos3Job]) -> _Step:
        first, denoiser = jobs[0], self._denoiser
        if first.canvas is not None:
            return _Step(Shape("encode"), [first])
        if unfilled := denoiser.unfilled(first.trajectory):
            return _Step(denoiser.prefill_shapes(unfilled[0])[0], [first], [(first.trajectory, unfilled[0])])
        filled = (job for job in jobs if job.canvas is None and not denoiser.unfilled(job.trajectory))
        ready = {each: job for job in filled for each in job.samples}
        rows = denoiser.choose_rows(denoiser.ready_rows(ready))
        return _Step(denoiser.denoise_shape(rows), list(dict.fromkeys(ready[each] for each, _ in rows)), rows)

    @torch.no_grad()
    def step(self, jobs: Sequence[Cosmos3Job]) -> _Step:
        step = self.next_step(jobs)
        if step.shape.graph == "encode":
            self._encode(jobs[0])
        elif step.shape.graph == "prefill":
            self._denoiser.prefill(step.rows[0][1])
        else:
            self._denoiser.denoise(step.rows)
        return step

    def shared_shape(self, jobs: Sequence[Cosmos3Job]) -> Shape | None:
        rows = self._denoiser.ready_rows(each for job in jobs for each in job.samples)
        return self._denoiser.denoise_shape(rows) if len(self._denoiser.choose_rows(rows)) == len(rows) else None

    def remaining_shapes(self, job: Cosmos3Job) -> list[Shape]:
        shapes = self._denoiser.remaining_shapes(*job.samples)
        return shapes if job.canvas is None else [Shape("encode"), *shapes]

    def finish(self, job: Cosmos3Job) -> ActionChunk:
        rows = np.stack([self.layout.split(each.state)["action"].cpu().numpy() for each in job.samples])
        return self.chunk_of(rows[:, self.settings.history_length :], job.origin, job.seed)

    def prompt_calls(self, job: Cosmos3Job) -> int:
        return sum(len(self._denoiser.prefill_shapes(branch)) for branch in self._denoiser.unfilled(job.trajectory))

    def shown(self, observation: Observation) -> Shown:
        job = self.prepare(observation, seed=0)
        assert job.canvas is not None
        return Shown(job.canvas, job.caption, self.robot.clean_rows(observation))

    @property
    def format_advice(self) -> str:
        return "the policy was trained on the other caption format; change --prompt-format"

    def with_other_format(self) -> "Cosmos3Policy":
        other = replace(self.settings, prompt_format="plain" if self.settings.prompt_format == "json" else "json")
        return Cosmos3Policy(self.config, other, self.tokenizer, self.graphs, self.cache)

    @property
    def cached_bytes(self) -> int:
        return self.cache.nbytes

    def close(self) -> None:
        self.cache.close()
        if self.codecs:
            self.codecs.close()

    def video_bytes(self) -> int:
        if self.graphs.plan.variants.kept_share is not None:
            raise InvalidInput("return_video", "this policy prunes video tokens (--keep-tokens), so it has no video")
        return 3 * self.canvas.content_height * self.canvas.content_width * (self.settings.action_chunk_size + 1)

    def load_video_decoder(self) -> None:
        assert self.codecs
        self.codecs.load_vae()

    def predicted_video(self, job: Cosmos3Job, turn: Turn) -> NDArray[Any]:
        assert self.codecs
        pieces = self.codecs.decode_pieces(turn(lambda: self.predicted_latents(job)), turn)
        # Truncated, as on NVIDIA's server.
        return np.concatenate([((pixels + 1) * 127.5).byte().contiguous().numpy() for pixels in pieces])

    def predicted_latents(self, job: Cosmos3Job) -> torch.Tensor:
        """The video that a finished job expects, as [C, T, h, w] on the host."""
        self.video_bytes()
        assert not job.trajectory.actions_only
        return unpatchify(self.layout.split(job.trajectory.state)["video"].cpu(), *self.canvas.latent_size)

    def _caption(self, prompt: str) -> str:
        return robot_caption(checked_prompt(prompt), self.robot.spec.caption, self.settings, self.canvas)

    def _samples(self, tokens: Tokens, sampling: Sampling, actions_only: bool) -> list[Trajectory]:
        """Their states come with the encoded image. Only the first one's video is ever read."""
        settings = self.settings
        steps, shift = int(sampling.num_steps or settings.num_steps), sampling.shift or settings.shift
        solvers = [UniPC(steps, shift) for _ in range(sampling.num_samples or 1)]
        guidance = settings.guidance if sampling.guidance is None else sampling.guidance
        low, high = settings.guidance_interval or (-np.inf, np.inf)
        scales = [guidance if low < timestep < high else 1.0 for timestep in solvers[0].timesteps]
        both = Branch(tokens, tuple(scales)), Branch(self._unconditional, tuple(1 - scale for scale in scales))
        branches = [branch for branch in both if any(branch.weights)]
        samples = [Trajectory(torch.empty(0), branches, solver, settings.domain_id) for solver in solvers]
        for each in samples:
            each.actions_only = actions_only or each is not samples[0]
        return samples

    def _widened(self, rows: NDArray[Any]) -> torch.Tensor:
        widened = np.zeros((len(rows), self.config.action_dim), np.float32)
        widened[:, : rows.shape[1]] = rows
        return torch.from_numpy(widened)

    def _encode(self, job: Cosmos3Job) -> None:
        assert job.canvas is not None
        upload, settings, start = self.graphs.upload, self.settings, job.start
        latent = self.graphs.run(Shape("encode"), {"canvas": upload(torch.from_numpy(job.canvas)[None])})["latent"]
        height, width = self.canvas.latent_size
        first_frame = patchify(latent[0, :, None, :height, :width])
        if (guide := start.draws.guide) is not None:
            guide = guide._replace(target=upload(guide.target), weights=upload(guide.weights))
        drawn = [start.noise.result(), *start.other_noise]
        for index, trajectory in enumerate(job.samples):
            trajectory.state, trajectory.guide = self._noise.state(upload(drawn[index])), guide
            video, actions = self.layout.split(trajectory.state).values()
            video[: len(first_frame)] = first_frame
            if settings.history_length:
                actions[: settings.history_length] = upload(start.clean_rows)
            if start.draws.noise is not None:
                actions[settings.history_length :] = upload(start.draws.noise[index])
            actions[:, self.robot.row_width :] = 0
            if len(start.committed_rows):
                first_action = len(trajectory.state) - settings.action_chunk_size * self.config.action_dim
                trajectory.pin(first_action, upload(start.committed_rows).flatten())
        start.other_noise.clear()
        job.canvas = None
