"""The first latent frame is the image, scaled and cut to its centre."""

from evenstep_policy.cosmos3.world.frames import read_frames
from evenstep_policy.cosmos3.world.modes.base import CLIP_OPTIONS, Mode, render
from evenstep_policy.cosmos3.world.modes.text_to_video import settle
from evenstep_policy.cosmos3.world.run import Part, Run
from evenstep_policy.cosmos3.world.task import Task


def video_part(task: Task, run: Run) -> Part:
    assert task.image is not None
    return run.video_part(run.encode(read_frames(task.image, run.settings.height, run.settings.width, 1)), [0])


MODE = Mode("image_to_video", CLIP_OPTIONS, settle, lambda task, run: render(task, run, video_part(task, run)))
