"""One job at work: the steps that every mode is made of. It has a thread of its own, and takes turns on the device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evenstep_policy.cosmos3.checkpoint.config import LATENT_SCALE
from evenstep_policy.cosmos3.denoising import Branch, Denoiser, Trajectory
from evenstep_policy.cosmos3.layout import Layout, Segment, in_sequence, patchify, unpatchify, video_segment
from evenstep_policy.cosmos3.sampler import Renoising, Solver, UniPC
from evenstep_policy.cosmos3.world.captions import Captions
from evenstep_policy.cosmos3.world.frames import Frames, latent_count, whole_latents
from evenstep_policy.cosmos3.world.model import WorldModel
from evenstep_policy.cosmos3.world.step_cache import StepCache
from evenstep_policy.cosmos3.world.task import Output, Settings
from evenstep_policy.errors import NonFiniteOutput
from evenstep_policy.policy import Turn

Progress = Callable[[str, int, int], None]  # stage, done, total


class Part(NamedTuple):
    """A segment of the layout, with its values at the start: clean or noise."""

    segment: Segment
    values: Tensor  # [tokens, width]


class Run:
    """Noise comes from torch's CPU generator in the order in which diffusers draws it, so a seed carries over."""

    def __init__(self, model: WorldModel, settings: Settings, seed: int, turn: Turn, progress: Progress) -> None:
        self.model, self.config, self.settings = model, model.checkpoint.config, settings
        self.forward_passes = self._skipped_passes = 0
        self._turn, self._progress = turn, progress
        self._random = torch.Generator().manual_seed(seed)
        cells = settings.height // LATENT_SCALE, settings.width // LATENT_SCALE
        self._latent_shape = (self.config.latent_channel, latent_count(settings.frames), *cells)

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)

    def encode(self, frames: Frames | Tensor) -> Tensor:
        """Takes uint8 frames, or pixels from `decoded`. What lies beyond the job's size is cut off."""
        self._progress("encoding", 0, 1)
        latents = self.model.codecs.encode_video(frames, self._turn)
        self._progress("encoding", 1, 1)
        return latents[:, :, : self._latent_shape[2], : self._latent_shape[3]]

    def video_part(self, latents: Tensor | None = None, clean: Sequence[int] = ()) -> Part:
        """Noise, but for the latent frames listed in `clean`, which come from `latents`."""
        values = self.noise(*self._latent_shape)
        if latents is not None:
            values[:, list(clean)] = latents[:, list(clean)]
        return Part(self._video_segment(clean), patchify(values))

    def clean_part(self, latents: Tensor) -> Part:
        return Part(self._video_segment(range(latents.shape[1])), patchify(latents))

    def sample(
        self, parts: Sequence[Part], captions: Captions, domain: int = 0, controls: Sequence[Part] = ()
    ) -> Mapping[str, Tensor]:
        """The finished values of `parts`, by modality. `controls` are clean parts that guide them."""
        layout = Layout(tuple(part.segment for part in parts))
        if makes_video := any(each.modality == "video" and each.noisy.any() for each in layout.segments):
            self.model.codecs.require_memory_to_decode(*self._latent_shape[2:])  # not after minutes of denoising
        solver = self._solver(layout)
        denoisers = self._branches(layout, solver, captions, controls)
        cache = self._step_cache(layout, solver, list(denoisers)) if makes_video else None
        state = self._turn(partial(next(iter(denoisers.values())).upload, _joined(parts)))
        trajectory = Trajectory(state, list(denoisers), cache or solver, domain)
        calls = self.settings.num_outputs * self.settings.chunks  # of this method, in the whole job
        total = calls * sum(bool(weight) for branch in denoisers for weight in branch.weights)
        self._progress("denoising", self.forward_passes + self._skipped_passes, total)
        while not trajectory.done:
            step, passes = trajectory.step, len(trajectory.waiting(trajectory.step))
            if cache and self._turn(partial(_skip, cache, trajectory)):
                self._skipped_passes += passes
                self._progress("denoising", self.forward_passes + self._skipped_passes, total)
            while trajectory.step == step:
                if passes := self._turn(partial(_advance, denoisers, trajectory)):
                    self.forward_passes += passes
                    self._progress("denoising", self.forward_passes + self._skipped_passes, total)
        state = self._turn(trajectory.state.cpu)
        if not state.isfinite().all():
            raise NonFiniteOutput("the model produced NaN or infinity")
        return layout.split(state)

    def latents(self, tokens: Tensor) -> Tensor:
        return unpatchify(tokens, *self._latent_shape[2:])

    def decoded(self, latents: Tensor, wanted: range) -> Iterator[Tensor]:
        """Yields the `wanted` frames, a few at a time, as pixels [frames, height, width, 3] in -1..1."""
        latents, done = latents[:, : latent_count(whole_latents(wanted.stop))], 0  # the decoder is causal
        self._progress("decoding", 0, 1)
        for pixels in self.model.codecs.decode_pieces(latents, self._turn):
            if done + len(pixels) >= wanted.stop:
                self._progress("decoding", 1, 1)
            if len(kept := pixels[max(wanted.start - done, 0) : wanted.stop - done]):
                yield kept
            done += len(pixels)

    def video_outputs(self, tokens: Tensor) -> Iterator[Output]:
        latents = self.latents(tokens)
        yield Output(latents=latents.numpy())
        for pixels in self.decoded(latents, range(self.settings.frames)):
            yield Output(to_frames(pixels))

    def decode_sound(self, tokens: Tensor) -> NDArray[Any]:
        return self.model.codecs.decode_sound(tokens.T, self._turn).numpy()

    def _video_segment(self, clean: Sequence[int]) -> Segment:
        _, frames, height, width = self._latent_shape
        return video_segment(self.config, [index in clean for index in range(frames)], height, width, self.settings.fps)

    def _solver(self, layout: Layout) -> Solver:
        if (sigmas := self.model.checkpoint.distilled_sigmas) is None:
            return UniPC(self.settings.num_steps, self.settings.shift)
        return Renoising(sigmas, layout.free, lambda: patchify(self.noise(*self._latent_shape)).flatten())

    def _step_cache(self, layout: Layout, solver: Solver, branches: Sequence[Branch]) -> StepCache | None:
        """A distilled model's solver draws new noise at each step, so no velocity carries over."""
        if not (threshold := self.settings.step_cache_threshold) or isinstance(solver, Renoising):
            return None
        guidance = list(zip(*(branch.weights for branch in branches), strict=True))
        return StepCache(solver, threshold, lambda state: self.latents(layout.split(state)["video"]), guidance)

    def _branches(
        self, layout: Layout, solver: Solver, captions: Captions, controls: Sequence[Part]
    ) -> dict[Branch, Denoiser]:
        """Guidance is linear, so each branch's share of the velocity is a number for each step."""
        settings, model = self.settings, self.model
        text = _scales(solver, settings.guidance, settings.guidance_interval)
        control = _scales(solver, settings.control_guidance if controls else 1.0, settings.control_guidance_interval)
        with_controls = (captions.prompt, text * control), (captions.negative, 1 - text)
        branches = {}
        for shown, prompts in ((controls, with_controls), ((), [(captions.prompt, text * (1 - control))])):
            if not (used := [(caption, weights) for caption, weights in prompts if weights.any()]):
                continue
            whole = self._with_controls(layout, shown)
            denoiser = self._turn(partial(Denoiser, self.config, whole, model.graphs_for(whole.geometry), model.cache))
            context = self._turn(partial(denoiser.upload, _joined(shown))) if shown else None
            for caption, weights in used:
                tokens = model.tokenizer.encode(caption, captions.system)
                branches[Branch(tokens, tuple(weights.tolist()), context)] = denoiser
        return branches

    def _with_controls(self, layout: Layout, controls: Sequence[Part]) -> Layout:
        if not controls:
            return layout
        segments, count = (*(part.segment for part in controls), *layout.segments), len(controls)
        weights = (self.settings.control_weights or (1 / count,) * count) if count > 1 else ()
        return Layout(segments if self.settings.share_positions else in_sequence(segments), weights)


def to_frames(pixels: Tensor) -> Frames:
    return pixels.add(1).mul_(127.5).round_().to(torch.uint8).contiguous().numpy()


def _joined(parts: Sequence[Part]) -> Tensor:
    return torch.cat([part.values.flatten() for part in parts])


def _scales(solver: Solver, scale: float, interval: tuple[float, float] | None) -> NDArray[Any]:
    """For each step; 1 is no guidance."""
    low, high = interval or (-np.inf, np.inf)
    return np.array([scale if low <= timestep <= high else 1.0 for timestep in solver.timesteps])


@torch.no_grad()
def _advance(denoisers: Mapping[Branch, Denoiser], trajectory: Trajectory) -> int:
    """One call of one graph. Returns the denoise passes that it made, which is at most one on each device."""
    waiting = trajectory.waiting(trajectory.step)
    denoiser = denoisers[waiting[0]]
    rows = denoiser.choose_rows([(trajectory, branch) for branch in waiting if denoisers[branch] is denoiser])
    if unfilled := [branch for branch in denoiser.unfilled(trajectory) if (trajectory, branch) in rows]:
        denoiser.prefill(unfilled[0])
        return 0
    denoiser.denoise(rows)
    return len(rows)


def _skip(cache: StepCache, trajectory: Trajectory) -> bool:
    if (velocity := cache.guess(trajectory.step, trajectory.state)) is not None:
        trajectory.advance(velocity)
    return velocity is not None
