"""A request's starting noise, drawn off its critical path: at DROID geometry that is 570,000 NumPy normals."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from evenstep_policy.layout import patchify

_DRAWERS = ThreadPoolExecutor(2, thread_name_prefix="noise")  # NumPy lets go of the GIL while it draws
_BACKLOG = threading.Semaphore(8)


class Noise:
    """Any thread may use it."""

    def __init__(self, video_shape: tuple[int, ...], action_shape: tuple[int, ...]) -> None:
        # Remembered for a seed that was drawn ahead, and for a client that always sends the same one.
        self.draw = lru_cache(maxsize=8)(lambda seed: _start(seed, video_shape, action_shape))


def _start(seed: int, *shapes: tuple[int, ...]) -> Future[Tensor]:
    """The result is shared, and must not be changed."""
    if _BACKLOG.acquire(blocking=False):
        drawing = _DRAWERS.submit(_draw, seed, *shapes)
        drawing.add_done_callback(lambda _: _BACKLOG.release())
    else:  # the caller waits, so that requests which are abandoned cannot pile up draws
        drawing = Future()
        drawing.set_result(_draw(seed, *shapes))
    return drawing


def _draw(seed: int, *shapes: tuple[int, ...]) -> Tensor:
    """Both draws start from the seed, as on NVIDIA's server."""
    video, actions = (np.random.RandomState(seed).standard_normal(shape).astype(np.float32) for shape in shapes)
    return torch.cat([patchify(torch.from_numpy(video)).flatten(), torch.from_numpy(actions).flatten()])
