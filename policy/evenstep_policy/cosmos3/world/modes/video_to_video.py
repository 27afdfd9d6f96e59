"""The listed latent frames come from the first or the last frames of a video."""

from dataclasses import replace

from evenstep_policy.cosmos3.checkpoint.config import FRAMES_PER_LATENT
from evenstep_policy.cosmos3.world.frames import held, latent_count, read_frames
from evenstep_policy.cosmos3.world.model import WorldModel
from evenstep_policy.cosmos3.world.modes.base import CLIP_OPTIONS, Mode, at_rate_of, render, with_options
from evenstep_policy.cosmos3.world.modes.text_to_video import defaults
from evenstep_policy.cosmos3.world.run import Part, Run
from evenstep_policy.cosmos3.world.task import Settings, Task
from evenstep_policy.errors import InvalidInput


def settle(task: Task, model: WorldModel) -> Settings:
    settings = with_options(at_rate_of(task.video, replace(defaults(task, model), system_prompt=True)), task)
    clean, count = set(settings.clean_latent_frames), latent_count(settings.frames)
    if not clean < set(range(count)):
        need = f"some, but not all, of 0 to {count - 1} for {settings.frames} frames"
        raise InvalidInput("clean_latent_frames", f"got {sorted(clean)!r:.60}, need {need}")
    if settings.from_end and settings.start_frame:
        raise InvalidInput("start_frame", "cannot be combined with from_end, which chooses the frames too")
    return settings


def video_part(task: Task, run: Run) -> Part:
    assert task.video is not None
    settings = run.settings
    count = max(settings.clean_latent_frames) * FRAMES_PER_LATENT + 1
    source = task.video.frames(-count if settings.from_end else settings.start_frame)
    frames = held(read_frames(source, settings.height, settings.width, count), count)
    return run.video_part(run.encode(frames), settings.clean_latent_frames)


MODE = Mode(
    "video_to_video",
    CLIP_OPTIONS | {"clean_latent_frames", "from_end", "start_frame"},
    settle,
    lambda task, run: render(task, run, video_part(task, run)),
)
