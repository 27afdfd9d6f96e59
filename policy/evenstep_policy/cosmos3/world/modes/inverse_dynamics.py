"""Every frame is clean, and the actions between them are generated. A long video is labelled a chunk at a time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from evenstep_policy.cosmos3.world.frames import chunk_count, held, in_chunks, latent_count, segment_length
from evenstep_policy.cosmos3.world.model import WorldModel
from evenstep_policy.cosmos3.world.modes import dynamics
from evenstep_policy.cosmos3.world.modes.base import Mode
from evenstep_policy.cosmos3.world.run import Run
from evenstep_policy.cosmos3.world.task import Output, Settings, Task
from evenstep_policy.errors import InvalidInput


def settle(task: Task, model: WorldModel) -> Settings:
    if task.video is None or task.image is not None:
        raise InvalidInput("video", "inverse dynamics needs the video whose actions it finds, and no image")
    settings = dynamics.settle(task, model)
    if (total := segment_length(task.video, task, settings)) == 1:
        raise InvalidInput("video", "got one frame, need at least two to find an action between")
    return replace(settings, chunks=chunk_count(total, settings.frames, settings.action_offset))


def generate(task: Task, run: Run) -> Iterator[Output]:
    settings, canvas = run.settings, dynamics.canvas_of(task, run.settings)
    segment = islice(dynamics.source_of(task).frames(settings.start_frame), task.options.get("frames"))
    for frames in in_chunks(map(canvas.paint, segment), settings.frames, settings.action_offset):
        video = run.video_part(run.encode(held(frames, settings.frames)), range(latent_count(settings.frames)))
        rows = dynamics.sample(task, run, video)["action"]
        yield dynamics.action_piece(task, run, rows[: len(frames) - settings.action_offset])


_OPTIONS = (dynamics.OPTIONS | {"frames"}) - {"step_cache_threshold"}  # the cache goes by changes in a noisy video
MODE = Mode("inverse_dynamics", _OPTIONS, settle, generate, dynamics.geometry)
