"""The first frame is clean, and the actions and their video are generated together."""

from collections.abc import Iterator

from evenstep_policy.cosmos3.world.modes import dynamics
from evenstep_policy.cosmos3.world.modes.base import Mode, video_pieces
from evenstep_policy.cosmos3.world.run import Run
from evenstep_policy.cosmos3.world.task import Output, Task


def generate(task: Task, run: Run) -> Iterator[Output]:
    values = dynamics.sample(task, run, run.video_part(run.encode(dynamics.first_frame(task, run.settings)), [0]))
    yield dynamics.action_piece(task, run, values["action"])
    yield from video_pieces(run, values["video"])


MODE = Mode("policy", dynamics.OPTIONS, dynamics.settle, generate, dynamics.geometry)
