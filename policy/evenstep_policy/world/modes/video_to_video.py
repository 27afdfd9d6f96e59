"""The listed latent frames come from the first or the last frames of a video."""

from collections import deque

from evenstep_policy.checkpoint.config import FRAMES_PER_LATENT
from evenstep_policy.errors import InvalidInput
from evenstep_policy.world.modes.base import CLIP_OPTIONS, Mode, at_rate_of, render, with_options
from evenstep_policy.world.pictures import crop_to_fill, held, latent_count, read_frames
from evenstep_policy.world.run import Part, Run
from evenstep_policy.world.task import Settings, Task


def settle(task: Task, family: str) -> Settings:
    settings = with_options(at_rate_of(task.video, Settings(system_prompt=True)), task)
    clean, count = set(settings.clean_latent_frames), latent_count(settings.frames)
    if not clean < set(range(count)):
        need = f"some, but not all, of 0 to {count - 1} for {settings.frames} frames"
        raise InvalidInput("clean_latent_frames", f"got {sorted(clean)!r:.60}, need {need}")
    return settings


def video_part(task: Task, run: Run) -> Part:
    assert task.video is not None
    settings = run.settings
    size, count = (settings.height, settings.width), max(settings.clean_latent_frames) * FRAMES_PER_LATENT + 1
    source = deque((crop_to_fill(frame, *size) for frame in task.video), count) if settings.from_end else task.video
    frames = held(read_frames(source, *size, count), count)
    return run.video_part(run.encode(frames), settings.clean_latent_frames)


MODE = Mode(
    "video_to_video",
    CLIP_OPTIONS | {"clean_latent_frames", "from_end"},
    settle,
    lambda task, run: render(task, run, video_part(task, run)),
)
