"""The modes that make one image or one clip: from text, after an image or a video, and with sound."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from evenstep_policy.cosmos3.checkpoint.config import FRAMES_PER_LATENT, LATENT_SCALE
from evenstep_policy.cosmos3.layout import row_segment
from evenstep_policy.cosmos3.world.captions import media_captions
from evenstep_policy.cosmos3.world.frames import held, latent_count, read_frames
from evenstep_policy.cosmos3.world.geometries import JobGeometry
from evenstep_policy.cosmos3.world.model import WorldModel
from evenstep_policy.cosmos3.world.modes import base
from evenstep_policy.cosmos3.world.modes.base import Mode, at_rate_of, with_options
from evenstep_policy.cosmos3.world.run import Part, Run
from evenstep_policy.cosmos3.world.task import Output, Settings, Task
from evenstep_policy.errors import InvalidInput

_IMAGE_DEFAULTS = Settings(frames=1, num_steps=50, guidance=7, guidance_interval=(400, 1000), shift=3)


def _settle_image(task: Task, model: WorldModel) -> Settings:
    side, tier = (640, "480") if model.checkpoint.model_name == "edge" else (1024, "720")
    return with_options(replace(_IMAGE_DEFAULTS, width=side, height=side, resolution=tier), task)


def _video_defaults(task: Task, model: WorldModel) -> Settings:
    """Nano keeps the shape of an input, with as many pixels as 720p."""
    if model.checkpoint.model_name == "edge":
        return Settings(832, 480, guidance=5, shift=3, resolution="480")
    if (source := task.image or task.video) is None:
        return Settings()
    tallness, area = source.size[0] / source.size[1], 1280 * 720
    height, width = (round(math.sqrt(each)) for each in (area * tallness, area / tallness))
    return Settings(width - width % LATENT_SCALE, height - height % LATENT_SCALE)


def _settle_video(task: Task, model: WorldModel) -> Settings:
    return with_options(_video_defaults(task, model), task)


def _settle_continuation(task: Task, model: WorldModel) -> Settings:
    settings = with_options(at_rate_of(task.video, replace(_video_defaults(task, model), system_prompt=True)), task)
    clean, count = set(settings.clean_latent_frames), latent_count(settings.frames)
    if not clean < set(range(count)):
        need = f"some, but not all, of 0 to {count - 1} for {settings.frames} frames"
        raise InvalidInput("clean_latent_frames", f"got {sorted(clean)!r:.60}, need {need}")
    if settings.from_end and settings.start_frame:
        raise InvalidInput("start_frame", "cannot be combined with from_end, which chooses the frames too")
    return settings


def _video_part(task: Task, run: Run) -> Part:
    """Noise, but for the latent frames that come from the image, or from the first or the last frames of the video."""
    settings = run.settings
    if task.image is not None:
        return run.video_part(run.encode(read_frames(task.image.frames(), settings.height, settings.width, 1)), [0])
    if task.video is None:
        return run.video_part()
    count = max(settings.clean_latent_frames) * FRAMES_PER_LATENT + 1
    source = task.video.frames(-count if settings.from_end else settings.start_frame)
    frames = held(read_frames(source, settings.height, settings.width, count), count)
    return run.video_part(run.encode(frames), settings.clean_latent_frames)


def _generate(task: Task, run: Run) -> Iterator[Output]:
    video, kind = _video_part(task, run), "image" if run.settings.frames == 1 else "video"
    yield from run.video_outputs(run.sample([video], media_captions(task, run.settings, kind))["video"])


def _geometry(task: Task, settings: Settings) -> JobGeometry:
    return JobGeometry("image" if settings.frames == 1 else "video", settings.width, settings.height, settings.frames)


_OPTIONS = base.SAMPLING_OPTIONS | base.SYSTEM_OPTIONS | base.FORMAT_OPTIONS
_CONTINUATION_OPTIONS = _OPTIONS | {"clean_latent_frames", "from_end", "start_frame"}
TEXT_TO_IMAGE = Mode("text_to_image", _OPTIONS, _settle_image, _generate, _geometry)
TEXT_TO_VIDEO = Mode("text_to_video", _OPTIONS, _settle_video, _generate, _geometry)
IMAGE_TO_VIDEO = replace(TEXT_TO_VIDEO, name="image_to_video")
VIDEO_TO_VIDEO = Mode("video_to_video", _CONTINUATION_OPTIONS, _settle_continuation, _generate, _geometry)


def with_sound(mode: Mode) -> Mode:
    """Makes a video mode denoise sound tokens together with the video's."""
    return Mode("video_with_sound", mode.options | {"sound_duration"}, mode.settle, _generate_sound, _sound_geometry)


def _sound_geometry(task: Task, settings: Settings) -> JobGeometry:
    return JobGeometry("sound", settings.width, settings.height, settings.frames, _rate(settings))


def _generate_sound(task: Task, run: Run) -> Iterator[Output]:
    assert run.model.sound is not None
    config, settings, rate = run.config, run.settings, _rate(run.settings)
    count = run.model.sound.tokens(settings.frames, rate)
    # As trained: a second of sound spans `base_fps` positions, four times as many as a second of video.
    time = torch.arange(count).float() / config.sound_latent_fps * config.base_fps
    segment = row_segment("sound", time, torch.ones(count, dtype=torch.bool), config.sound_dim, config.sound_dim)
    parts = [_video_part(task, run), Part(segment, run.noise(config.sound_dim, count).T)]
    values = run.sample(parts, media_captions(task, settings, "video"))
    samples = round(settings.frames / rate * run.model.sound.sample_rate)
    sound = run.decode_sound(values["sound"])[:, :samples]
    yield Output(sound=np.pad(sound, ((0, 0), (0, samples - sound.shape[1]))))
    yield from run.video_outputs(values["video"])


def _rate(settings: Settings) -> float:
    """Frames for each second of sound, which is how a geometry states the sound's length."""
    if settings.sound_duration is None:
        return settings.fps
    return settings.frames / max(settings.sound_duration, 1 / settings.fps)
