"""Nothing is clean, and one frame is generated."""

from evenstep_policy.world.modes.base import CLIP_OPTIONS, Mode, render, with_options
from evenstep_policy.world.task import Settings, Task


def settle(task: Task, family: str) -> Settings:
    side = 640 if family == "edge" else 1024
    defaults = Settings(side, side, frames=1, num_steps=50, guidance=7, guidance_interval=(400, 1000), shift=3)
    return with_options(defaults, task)


MODE = Mode("text_to_image", CLIP_OPTIONS, settle, lambda task, run: render(task, run, run.video_part()))
