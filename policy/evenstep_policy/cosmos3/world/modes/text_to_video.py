"""Nothing is clean, and the whole video is generated."""

from evenstep_policy.cosmos3.world.model import WorldModel
from evenstep_policy.cosmos3.world.modes.base import CLIP_OPTIONS, Mode, render, with_options
from evenstep_policy.cosmos3.world.run import Part, Run
from evenstep_policy.cosmos3.world.sizes import in_shape_of
from evenstep_policy.cosmos3.world.task import Settings, Task


def defaults(task: Task, model: WorldModel) -> Settings:
    """Also for the modes that continue an input, whose shape Nano keeps."""
    if model.checkpoint.model_name == "edge":
        return Settings(832, 480, guidance=5, shift=3, resolution="480")
    source = task.image or task.video
    return in_shape_of(source.size, Settings()) if source else Settings()


def settle(task: Task, model: WorldModel) -> Settings:
    return with_options(defaults(task, model), task)


def video_part(task: Task, run: Run) -> Part:
    return run.video_part()


MODE = Mode("text_to_video", CLIP_OPTIONS, settle, lambda task, run: render(task, run, video_part(task, run)))
