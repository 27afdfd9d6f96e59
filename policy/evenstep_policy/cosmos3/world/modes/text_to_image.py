"""Nothing is clean, and one frame is generated."""

from dataclasses import replace

from evenstep_policy.cosmos3.world.model import WorldModel
from evenstep_policy.cosmos3.world.modes.base import CLIP_OPTIONS, Mode, render, with_options
from evenstep_policy.cosmos3.world.task import Settings, Task

_DEFAULTS = Settings(frames=1, num_steps=50, guidance=7, guidance_interval=(400, 1000), shift=3)


def settle(task: Task, model: WorldModel) -> Settings:
    side, tier = (640, "480") if model.checkpoint.model_name == "edge" else (1024, "720")
    return with_options(replace(_DEFAULTS, width=side, height=side, resolution=tier), task)


MODE = Mode("text_to_image", CLIP_OPTIONS, settle, lambda task, run: render(task, run, run.video_part()))
