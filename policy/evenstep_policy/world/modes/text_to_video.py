"""Nothing is clean, and the whole video is generated."""

from evenstep_policy.world.modes.base import CLIP_OPTIONS, Mode, render, with_options
from evenstep_policy.world.run import Part, Run
from evenstep_policy.world.task import Settings, Task


def settle(task: Task, family: str) -> Settings:
    return with_options(Settings(832, 480, guidance=5, shift=3) if family == "edge" else Settings(), task)


def video_part(task: Task, run: Run) -> Part:
    return run.video_part()


MODE = Mode("text_to_video", CLIP_OPTIONS, settle, lambda task, run: render(task, run, video_part(task, run)))
