"""Gives a chunk the checks of `ChunkRunner`, although LeRobot owns the loop. It imports nothing of LeRobot."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep_client import ChunkRunner

_STATE = "observation.state"


class _AtOnce(Executor):
    def submit(self, call: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(call(*arguments, **named))
        return future


def rows_to_execute(
    reply: Mapping[str, Any], observation: Mapping[str, Any], last: NDArray[Any] | None
) -> NDArray[Any]:
    """The reply's rows, kept within the robot's limits. Raises where a runner would hold, as for blank cameras.

    `last` is the row that the robot was last sent.
    """
    seen = dict(observation)
    if last is not None:
        # Fingers that hold something are short of their target. Starting from where they are would loosen the grip.
        pose = np.atleast_2d(seen.get(_STATE, last))[-1]
        pose = pose if pose.shape == last.shape else last  # a state of its own width says nothing of a row
        seen[_STATE] = reply["actions"][0].clip(np.minimum(pose, last), np.maximum(pose, last))
    answered = SimpleNamespace(infer=lambda _: reply)
    runner = ChunkRunner(answered, blend_ticks=0, executor=_AtOnce(), rate_hz=reply["rate_hz"])  # LeRobot sets the pace
    tick = runner.step(seen)
    if tick.error is not None:
        raise tick.error
    assert tick.action is not None, "an answer that came at once has a first row"
    return np.vstack([tick.action, tick.ahead])
