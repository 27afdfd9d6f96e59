"""What a mode is, and what the modes have in common."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from evenstep_policy.cosmos3.world.frames import latent_count, whole_latents
from evenstep_policy.cosmos3.world.geometries import JobGeometry
from evenstep_policy.cosmos3.world.model import WorldModel
from evenstep_policy.cosmos3.world.run import Run, to_frames
from evenstep_policy.cosmos3.world.sizes import sized
from evenstep_policy.cosmos3.world.task import Clip, Output, Settings, Task

SAMPLING_OPTIONS = frozenset(
    {"num_steps", "guidance", "guidance_interval", "shift", "fps", "step_cache_threshold", "num_outputs"}
)
SYSTEM_OPTIONS = frozenset({"system_prompt", "system_text"})
FORMAT_OPTIONS = frozenset(
    {"width", "height", "resolution", "aspect_ratio", "frames"}
    | {"describe_format", "describe_duration", "describe_resolution", "negative_format"}
)


@dataclass(frozen=True)
class Mode:
    name: str
    options: frozenset[str]  # those that it reads; it refuses the others
    settle: Callable[[Task, WorldModel], Settings]  # the task's options over the model's defaults; decodes nothing
    generate_one: Callable[[Task, Run], Iterator[Output]]
    geometry: Callable[[Task, Settings], JobGeometry]

    def generate(self, task: Task, run: Run) -> Iterator[Output]:
        """Yields each output's segments as they are read. A later output draws its noise where the last one stopped."""
        run.chunks = run.settings.num_outputs * run.settings.chunks
        for index in range(run.settings.num_outputs):
            for piece in self.generate_one(task, run):
                yield replace(piece, index=index)


def at_rate_of(clip: Clip | None, defaults: Settings) -> Settings:
    return replace(defaults, fps=min(max(clip.fps, 1), 240)) if clip and clip.fps else defaults


def with_options(defaults: Settings, task: Task) -> Settings:
    settings = sized(task, replace(defaults, **task.options))
    return replace(settings, frames=whole_latents(settings.frames))


def video_pieces(run: Run, tokens: Tensor) -> Iterator[Output]:
    latents = run.latents(tokens)
    yield Output(latents=latents.numpy())
    for pixels in decoded(run, latents, range(run.settings.frames)):
        yield Output(to_frames(pixels))


def decoded(run: Run, latents: Tensor, wanted: range) -> Iterator[Tensor]:
    """The pixels of the `wanted` frames, a few at a time. The decoder is causal, so it can stop after them."""
    done = 0
    for pixels in run.decode_pieces(latents[:, : latent_count(whole_latents(wanted.stop))]):
        if len(kept := pixels[max(wanted.start - done, 0) : wanted.stop - done]):
            yield kept
        done += len(pixels)
