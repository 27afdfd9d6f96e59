"""Any of the video modes, with sound tokens that are denoised together with the video's."""

from collections.abc import Callable

import torch

from evenstep_policy.layout import row_segment
from evenstep_policy.world.geometries import JobGeometry
from evenstep_policy.world.modes.base import Mode, render
from evenstep_policy.world.run import Part, Run
from evenstep_policy.world.task import Settings, Task

NAME = "video_with_sound"


def with_sound(mode: Mode, video_part: Callable[[Task, Run], Part]) -> Mode:
    return Mode(
        NAME,
        mode.options,
        mode.settle,
        lambda task, run: render(task, run, video_part(task, run), _sound(run)),
        _geometry,
    )


def _sound(run: Run) -> Part:
    assert run.model.sound is not None
    config, count = run.config, run.model.sound.tokens(run.settings.frames, run.settings.fps)
    # As trained: a second of sound spans `base_fps` positions, four times as many as a second of video.
    time = torch.arange(count).float() / config.sound_latent_fps * config.base_fps
    segment = row_segment("sound", time, torch.ones(count, dtype=torch.bool), config.sound_dim, config.sound_dim)
    return Part(segment, run.noise(config.sound_dim, count).T)


def _geometry(task: Task, settings: Settings) -> JobGeometry:
    return JobGeometry("sound", settings.width, settings.height, settings.frames, settings.fps)
