"""What the modes with actions share: the policy's canvas and captions, and a row of action for each frame."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from evenstep_policy.cosmos3.canvas import Canvas, choose_canvas
from evenstep_policy.cosmos3.captions import action_caption
from evenstep_policy.cosmos3.checkpoint.config import LATENT_SCALE
from evenstep_policy.cosmos3.layout import media_time, row_segment
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.cosmos3.world.captions import Captions, on_one_line, system_text, with_fields
from evenstep_policy.cosmos3.world.frames import Frames, start_in, whole_latents
from evenstep_policy.cosmos3.world.geometries import JobGeometry
from evenstep_policy.cosmos3.world.model import WorldModel
from evenstep_policy.cosmos3.world.modes.actions import action_width, robot_defaults, to_caller
from evenstep_policy.cosmos3.world.modes.base import SAMPLING_OPTIONS, SYSTEM_OPTIONS, at_rate_of
from evenstep_policy.cosmos3.world.run import Part, Run
from evenstep_policy.cosmos3.world.task import Clip, Output, Settings, Task, check_choice
from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.robots.domains import DOMAIN_IDS, domain_id

OPTIONS = (
    SAMPLING_OPTIONS
    | SYSTEM_OPTIONS
    | {"domain_name", "action_width", "action_chunk_size", "action_offset", "action_fps", "robot_units"}
    | {"resolution", "view", "start_frame"}
)
DEFAULTS = Settings(num_steps=30, guidance=1, shift=5, resolution="480")
VIEWS = {
    "ego_view": "This video is captured from a first-person perspective looking at the scene.",
    "third_person_view": (
        "This video is captured from a third-person perspective looking towards the agent from the front."
    ),
    "wrist_view": "This video is captured from a wrist-mounted camera.",
    "concat_view": "This video contains concatenated views from multiple camera perspectives.",
}


def settle(task: Task, model: WorldModel, defaults: Settings = DEFAULTS) -> Settings:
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
    check_choice("view", settings.view, VIEWS)
    frames = settings.action_chunk_size + settings.action_offset
    if frames == 1 or frames != whole_latents(frames):
        need = "a multiple of 4" if settings.action_offset else "4k + 1, from 5 up, with an action_offset of 0"
        raise InvalidInput("action_chunk_size", f"got {settings.action_chunk_size}, need {need}")
    height, width = (cells * LATENT_SCALE for cells in canvas_of(task, settings).latent_size)
    values = action_width(task, settings.domain_name, settings.action_width)
    return replace(settings, width=width, height=height, frames=frames, action_width=values)


def source_of(task: Task) -> Clip:
    source = task.image or task.video
    assert source is not None
    return source


def canvas_of(task: Task, settings: Settings) -> Canvas:
    try:
        return choose_canvas(settings.resolution, *source_of(task).size)
    except SettingsError as error:
        raise InvalidInput("resolution", str(error).removeprefix("resolution: ")[:200]) from None


def first_frame(task: Task, settings: Settings) -> Frames:
    source = source_of(task)
    return canvas_of(task, settings).paint(next(source.frames(start_in(source, settings))))[None]


def sample(task: Task, run: Run, video: Part, actions: Tensor | None = None) -> Mapping[str, Tensor]:
    """`actions` is clean, and [chunk, the model's full width]. Without it, they are generated."""
    settings, config, count = run.settings, run.config, run.settings.action_chunk_size
    noisy = torch.full((count,), actions is None)
    actions = run.noise(count, config.action_dim) if actions is None else actions
    actions[:, settings.action_width :] = 0
    time = media_time(config, torch.arange(count) + settings.action_offset, settings.action_fps or settings.fps)
    segment = row_segment("action", time, noisy, settings.action_width, config.action_dim)
    return run.sample([video, Part(segment, actions)], _captions(task, settings), domain_id(settings.domain_name))


def action_piece(task: Task, run: Run, rows: Tensor) -> Output:
    return Output(actions=to_caller(task, run.model, rows[:, : run.settings.action_width].numpy()))


def geometry(task: Task, settings: Settings) -> JobGeometry:
    return JobGeometry("dynamics", settings.width, settings.height, settings.frames, settings.action_chunk_size)


def _captions(task: Task, settings: Settings) -> Captions:
    """Words are put into the JSON caption of training. A JSON object is such a caption already."""
    canvas = canvas_of(task, settings)
    timing = Cosmos3Settings(prompt_format="json", action_chunk_size=settings.frames - 1, conditioning_fps=settings.fps)
    own = with_fields(task.prompt, replace(settings, width=canvas.width, height=canvas.height))
    caption = own or action_caption(task.prompt, VIEWS[settings.view], timing, canvas)
    return Captions(caption, on_one_line(task.negative_prompt), system_text(settings, "video"))
