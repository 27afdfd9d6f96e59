"""What forward and inverse dynamics share: the policy's canvas and captions, and a row of action for each frame."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evenstep_policy.canvas import Canvas, choose_canvas
from evenstep_policy.captions import action_caption
from evenstep_policy.checkpoint.config import LATENT_SCALE
from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.layout import media_time, row_segment
from evenstep_policy.settings import DOMAIN_IDS, PolicySettings
from evenstep_policy.world.captions import Captions
from evenstep_policy.world.geometries import JobGeometry
from evenstep_policy.world.modes.base import SAMPLING_OPTIONS, at_rate_of
from evenstep_policy.world.pictures import Frames, whole_latents
from evenstep_policy.world.run import Part, Run
from evenstep_policy.world.task import Clip, Settings, Task

OPTIONS = SAMPLING_OPTIONS | {"domain_name", "action_width", "action_chunk_size", "action_offset", "resolution", "view"}
DEFAULTS = Settings(num_steps=30, guidance=1, shift=5)
VIEWS = {
    "ego_view": "This video is captured from a first-person perspective looking at the scene.",
    "third_person_view": (
        "This video is captured from a third-person perspective looking towards the agent from the front."
    ),
    "wrist_view": "This video is captured from a wrist-mounted camera.",
    "concat_view": "This video contains concatenated views from multiple camera perspectives.",
}


def settle(task: Task, defaults: Settings) -> Settings:
    """The size is that of the picture on its canvas."""
    settings = replace(at_rate_of(task.video, defaults), **task.options)
    for name, choices in (("domain_name", DOMAIN_IDS), ("view", VIEWS)):
        if (value := getattr(settings, name)) not in choices:
            got = f"got {value!r:.40}," if value else "missing;"
            raise InvalidInput(name, f"{got} need one of {', '.join(choices)}")
    frames = settings.action_chunk_size + settings.action_offset
    if frames == 1 or frames != whole_latents(frames):
        need = "a multiple of 4" if settings.action_offset else "4k + 1, from 5 up, with an action_offset of 0"
        raise InvalidInput("action_chunk_size", f"got {settings.action_chunk_size}, need {need}")
    height, width = (cells * LATENT_SCALE for cells in canvas_of(task, settings).latent_size)
    return replace(settings, width=width, height=height, frames=frames)


def source_of(task: Task) -> Clip:
    source = task.image or task.video
    assert source is not None
    return source


def canvas_of(task: Task, settings: Settings) -> Canvas:
    try:
        return choose_canvas(settings.resolution, *source_of(task).size)
    except SettingsError as error:
        raise InvalidInput("resolution", str(error).removeprefix("resolution: ")[:200]) from None


def painted(frames: Iterable[NDArray[Any]], canvas: Canvas) -> Frames:
    return np.stack([canvas.paint(frame) for frame in frames])


def sample(task: Task, run: Run, video: Part, actions: Tensor, noisy: bool) -> Mapping[str, Tensor]:
    """`actions` is [chunk, the model's full width]."""
    settings, config = run.settings, run.config
    actions[:, settings.action_width :] = 0
    time = media_time(config, torch.arange(len(actions)) + settings.action_offset, settings.fps)
    segment = row_segment("action", time, torch.full((len(actions),), noisy), settings.action_width, config.action_dim)
    timing = PolicySettings(prompt_format="json", action_chunk_size=settings.frames - 1, conditioning_fps=settings.fps)
    caption = action_caption(task.prompt, VIEWS[settings.view], timing, canvas_of(task, settings))
    captions = Captions(caption, task.negative_prompt)
    return run.sample([video, Part(segment, actions)], captions, DOMAIN_IDS[settings.domain_name])


def geometry(task: Task, settings: Settings) -> JobGeometry:
    return JobGeometry("dynamics", settings.width, settings.height, settings.frames, settings.action_chunk_size)
