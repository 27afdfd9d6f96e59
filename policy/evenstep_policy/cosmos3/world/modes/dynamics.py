"""The modes with actions. They use the policy's canvas and captions, and have a row of action for each frame."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from evenstep_policy.cosmos3.canvas import Canvas, choose_canvas
from evenstep_policy.cosmos3.captions import action_caption
from evenstep_policy.cosmos3.checkpoint.config import LATENT_SCALE
from evenstep_policy.cosmos3.layout import media_time, row_segment
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.cosmos3.world.captions import Captions, on_one_line, system_text, with_fields
from evenstep_policy.cosmos3.world.frames import (
    Frames,
    chunk_count,
    held,
    in_chunks,
    latent_count,
    segment_length,
    start_in,
    whole_latents,
)
from evenstep_policy.cosmos3.world.geometries import JobGeometry
from evenstep_policy.cosmos3.world.model import WorldModel
from evenstep_policy.cosmos3.world.modes import base
from evenstep_policy.cosmos3.world.modes.actions import action_width, robot_defaults, to_caller, to_model
from evenstep_policy.cosmos3.world.modes.base import Mode, at_rate_of
from evenstep_policy.cosmos3.world.run import Part, Run, to_frames
from evenstep_policy.cosmos3.world.task import Clip, Output, Settings, Task
from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.robots.domains import DOMAIN_IDS, domain_id
from evenstep_policy.values import check_choice

_OPTIONS = base.SAMPLING_OPTIONS | base.SYSTEM_OPTIONS | {"resolution", "view", "start_frame"}
_OPTIONS |= {"domain_name", "action_width", "action_chunk_size", "action_offset", "action_fps", "robot_units"}
_DEFAULTS = Settings(num_steps=30, guidance=1, shift=5, resolution="480")
_VIEWS = {
    "ego_view": "This video is captured from a first-person perspective looking at the scene.",
    "third_person_view": (
        "This video is captured from a third-person perspective looking towards the agent from the front."
    ),
    "wrist_view": "This video is captured from a wrist-mounted camera.",
    "concat_view": "This video contains concatenated views from multiple camera perspectives.",
}


def _settle(task: Task, model: WorldModel, defaults: Settings = _DEFAULTS) -> Settings:
    """The size is that of the image on its canvas, and `frames` is a chunk's length."""
    if task.image is None and task.video is None:
        raise InvalidInput("image", "missing; need the image that the actions start from, or a video that has it")
    # A plan in the robot's units has the robot's rate, and labels have their video's.
    robot = robot_defaults(task, model) if task.options.get("robot_units") else {}
    defaults = replace(at_rate_of(task.video, defaults), **robot)
    settings = replace(at_rate_of(task.video if task.infers_actions else None, defaults), **task.options)
    if not settings.domain_name:
        raise InvalidInput("domain_name", f"missing; need a number or one of {', '.join(DOMAIN_IDS)}")
    domain_id(settings.domain_name)
    check_choice("view", settings.view, _VIEWS)
    frames = settings.action_chunk_size + settings.action_offset
    if frames == 1 or frames != whole_latents(frames):
        need = "a multiple of 4" if settings.action_offset else "4k + 1, from 5 up, with an action_offset of 0"
        raise InvalidInput("action_chunk_size", f"got {settings.action_chunk_size}, need {need}")
    height, width = (cells * LATENT_SCALE for cells in canvas_of(task, settings).latent_size)
    values = action_width(task, settings.domain_name, settings.action_width)
    return replace(settings, width=width, height=height, frames=frames, action_width=values)


def _source_of(task: Task) -> Clip:
    source = task.image or task.video
    assert source is not None
    return source


def canvas_of(task: Task, settings: Settings) -> Canvas:
    try:
        return choose_canvas(settings.resolution, *_source_of(task).size)
    except SettingsError as error:
        raise InvalidInput("resolution", str(error).removeprefix("resolution: ")[:200]) from None


def _first_frame(task: Task, settings: Settings) -> Frames:
    source = _source_of(task)
    return canvas_of(task, settings).paint(next(source.frames(start_in(source, settings))))[None]


def _sample(task: Task, run: Run, video: Part, actions: Tensor | None = None) -> Mapping[str, Tensor]:
    """`actions` is clean, and [chunk, the model's full width]. Without it, they are generated."""
    settings, config, count = run.settings, run.config, run.settings.action_chunk_size
    noisy = torch.full((count,), actions is None)
    actions = run.noise(count, config.action_dim) if actions is None else actions
    actions[:, settings.action_width :] = 0
    time = media_time(config, torch.arange(count) + settings.action_offset, settings.action_fps or settings.fps)
    segment = row_segment("action", time, noisy, settings.action_width, config.action_dim)
    return run.sample([video, Part(segment, actions)], _captions(task, settings), domain_id(settings.domain_name))


def _action_piece(task: Task, run: Run, rows: Tensor) -> Output:
    return Output(actions=to_caller(task, run.model, rows[:, : run.settings.action_width].numpy()))


def _geometry(task: Task, settings: Settings) -> JobGeometry:
    return JobGeometry("dynamics", settings.width, settings.height, settings.frames, settings.action_chunk_size)


def _captions(task: Task, settings: Settings) -> Captions:
    """Words are put into the JSON caption of training. A JSON object is such a caption already."""
    canvas = canvas_of(task, settings)
    timing = Cosmos3Settings(prompt_format="json", action_chunk_size=settings.frames - 1, conditioning_fps=settings.fps)
    own = with_fields(task.prompt, replace(settings, width=canvas.width, height=canvas.height))
    caption = own or action_caption(task.prompt, _VIEWS[settings.view], timing, canvas)
    return Captions(caption, on_one_line(task.negative_prompt), system_text(settings, "video"))


def _settle_forward(task: Task, model: WorldModel) -> Settings:
    """A chunk whose size is not stated grows to hold the plan."""
    assert task.actions is not None
    if not np.isfinite(task.actions).all():
        raise InvalidInput("actions", "got NaN or infinity, need finite numbers")
    rows, offset = len(task.actions), task.options.get("action_offset", 1)
    chunk = whole_latents(max(rows, _DEFAULTS.action_chunk_size) + offset) - offset
    settings = _settle(task, model, replace(_DEFAULTS, action_chunk_size=chunk))
    return replace(settings, chunks=chunk_count(rows + offset, settings.frames, 1))


def _generate_forward(task: Task, run: Run) -> Iterator[Output]:
    """Makes the video of a plan. Each chunk starts from the last frame of the one before.

    A short chunk is filled up with its last row, and the frames that this adds are left out again.
    """
    assert task.actions is not None
    settings, plan = run.settings, to_model(task, run.model, task.actions)
    # A generated frame has been cut to multiples of 16, and must not be stretched back.
    canvas = replace(canvas_of(task, settings), content_height=settings.height, content_width=settings.width)
    image = _first_frame(task, settings)
    for chunk in range(settings.chunks):
        rows = plan[chunk * (settings.frames - 1) :][: settings.action_chunk_size]
        padding = (0, settings.action_chunk_size - len(rows)), (0, run.config.action_dim - settings.action_width)
        actions = torch.from_numpy(np.pad(rows, padding, "edge")).float()
        latents = run.latents(_sample(task, run, run.video_part(run.encode(image), [0]), actions)["video"])
        yield Output(latents=latents.numpy())
        for pixels in run.decoded(latents, range(chunk > 0, len(rows) + settings.action_offset)):
            frames = to_frames(pixels)
            image = canvas.paint(frames[-1])[None]  # a copy, before a guardrail retouches it
            yield Output(frames)


def _settle_inverse(task: Task, model: WorldModel) -> Settings:
    if task.video is None or task.image is not None:
        raise InvalidInput("video", "inverse dynamics needs the video whose actions it finds, and no image")
    settings = _settle(task, model)
    if (total := segment_length(task.video, task, settings)) == 1:
        raise InvalidInput("video", "got one frame, need at least two to find an action between")
    return replace(settings, chunks=chunk_count(total, settings.frames, settings.action_offset))


def _generate_inverse(task: Task, run: Run) -> Iterator[Output]:
    """Finds the actions between the frames of a video, a chunk at a time."""
    settings, canvas = run.settings, canvas_of(task, run.settings)
    segment = islice(_source_of(task).frames(settings.start_frame), task.options.get("frames"))
    for frames in in_chunks(map(canvas.paint, segment), settings.frames, settings.action_offset):
        video = run.video_part(run.encode(held(frames, settings.frames)), range(latent_count(settings.frames)))
        rows = _sample(task, run, video)["action"]
        yield _action_piece(task, run, rows[: len(frames) - settings.action_offset])


def _generate_policy(task: Task, run: Run) -> Iterator[Output]:
    """Makes the actions and their video together, from the first frame."""
    values = _sample(task, run, run.video_part(run.encode(_first_frame(task, run.settings)), [0]))
    yield _action_piece(task, run, values["action"])
    yield from run.video_outputs(values["video"])


# The step cache goes by changes in a noisy video, and inverse dynamics has none.
_INVERSE_OPTIONS = (_OPTIONS | {"frames"}) - {"step_cache_threshold"}
FORWARD = Mode("forward_dynamics", _OPTIONS, _settle_forward, _generate_forward, _geometry)
INVERSE = Mode("inverse_dynamics", _INVERSE_OPTIONS, _settle_inverse, _generate_inverse, _geometry)
POLICY = Mode("policy", _OPTIONS, _settle, _generate_policy, _geometry)
