"""The first frame and all actions are clean, and the video is generated. Each chunk starts from the last one's end."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from evenstep_policy.cosmos3.world.frames import chunk_count, whole_latents
from evenstep_policy.cosmos3.world.model import WorldModel
from evenstep_policy.cosmos3.world.modes import dynamics
from evenstep_policy.cosmos3.world.modes.actions import to_model
from evenstep_policy.cosmos3.world.modes.base import Mode, decoded
from evenstep_policy.cosmos3.world.run import Run, to_frames
from evenstep_policy.cosmos3.world.task import Output, Settings, Task
from evenstep_policy.errors import InvalidInput


def settle(task: Task, model: WorldModel) -> Settings:
    """A chunk whose size is not stated grows to hold the plan."""
    assert task.actions is not None
    if not np.isfinite(task.actions).all():
        raise InvalidInput("actions", "got NaN or infinity, need finite numbers")
    rows, offset = len(task.actions), task.options.get("action_offset", 1)
    chunk = whole_latents(max(rows, dynamics.DEFAULTS.action_chunk_size) + offset) - offset
    settings = dynamics.settle(task, model, replace(dynamics.DEFAULTS, action_chunk_size=chunk))
    return replace(settings, chunks=chunk_count(rows + offset, settings.frames, 1))


def generate(task: Task, run: Run) -> Iterator[Output]:
    """A short chunk is filled up with its last row, and the frames that this adds are left out again."""
    assert task.actions is not None
    settings, plan = run.settings, to_model(task, run.model, task.actions)
    # A generated frame has been cut to multiples of 16, and must not be stretched back.
    canvas = replace(dynamics.canvas_of(task, settings), content_height=settings.height, content_width=settings.width)
    image = dynamics.first_frame(task, settings)
    for chunk in range(settings.chunks):
        rows = plan[chunk * (settings.frames - 1) :][: settings.action_chunk_size]
        padding = (0, settings.action_chunk_size - len(rows)), (0, run.config.action_dim - settings.action_width)
        actions = torch.from_numpy(np.pad(rows, padding, "edge")).float()
        latents = run.latents(dynamics.sample(task, run, run.video_part(run.encode(image), [0]), actions)["video"])
        yield Output(latents=latents.numpy())
        for pixels in decoded(run, latents, range(chunk > 0, len(rows) + settings.action_offset)):
            frames = to_frames(pixels)
            image = canvas.paint(frames[-1])[None]  # a copy, before a guardrail retouches it
            yield Output(frames)


MODE = Mode("forward_dynamics", dynamics.OPTIONS, settle, generate, dynamics.geometry)
