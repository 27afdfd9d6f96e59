"""Any of the video modes, with sound tokens that are denoised together with the video's."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from evenstep_policy.cosmos3.layout import row_segment
from evenstep_policy.cosmos3.world.captions import media_captions
from evenstep_policy.cosmos3.world.geometries import JobGeometry
from evenstep_policy.cosmos3.world.modes.base import Mode, video_pieces
from evenstep_policy.cosmos3.world.run import Part, Run
from evenstep_policy.cosmos3.world.task import Output, Settings, Task

NAME = "video_with_sound"


def with_sound(mode: Mode, video_part: Callable[[Task, Run], Part]) -> Mode:
    return Mode(
        NAME,
        mode.options | {"sound_duration"},
        mode.settle,
        lambda task, run: _generate(task, run, video_part(task, run)),
        lambda task, settings: JobGeometry("sound", settings.width, settings.height, settings.frames, _rate(settings)),
    )


def _generate(task: Task, run: Run, video: Part) -> Iterator[Output]:
    assert run.model.sound is not None
    config, settings, rate = run.config, run.settings, _rate(run.settings)
    count = run.model.sound.tokens(settings.frames, rate)
    # As trained: a second of sound spans `base_fps` positions, four times as many as a second of video.
    time = torch.arange(count).float() / config.sound_latent_fps * config.base_fps
    segment = row_segment("sound", time, torch.ones(count, dtype=torch.bool), config.sound_dim, config.sound_dim)
    parts = [video, Part(segment, run.noise(config.sound_dim, count).T)]
    values = run.sample(parts, media_captions(task, settings, "video"))
    samples = round(settings.frames / rate * run.model.sound.sample_rate)
    sound = run.decode_sound(values["sound"])[:, :samples]
    yield Output(sound=np.pad(sound, ((0, 0), (0, samples - sound.shape[1]))))
    yield from video_pieces(run, values["video"])


def _rate(settings: Settings) -> float:
    """Frames for each second of sound, which is how a geometry states the sound's length."""
    if settings.sound_duration is None:
        return settings.fps
    return settings.frames / max(settings.sound_duration, 1 / settings.fps)
