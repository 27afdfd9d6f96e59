"""A request's starting noise, drawn off its critical path: at DROID geometry that is 570,000 NumPy normals.

NumPy makes normals from pairs of uniform numbers by Marsaglia's polar method, which is most of its time. For a GPU,
the host draws only the uniform numbers, and the device does the rest.
"""

import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from evenstep_policy.cosmos3.layout import patchify
from evenstep_policy.settings import MAX_SEED

_DRAWERS = ThreadPoolExecutor(2, thread_name_prefix="noise")  # NumPy lets go of the GIL while it draws
_BACKLOG = threading.Semaphore(8)
_REMEMBERED = 8
_ACCEPTED = math.pi / 4  # the share of pairs that fall inside the unit circle


class Noise:
    """Any thread may use it."""

    def __init__(self, video_shape: tuple[int, ...], action_shape: tuple[int, ...], on_host: bool = True) -> None:
        self._shapes, self._on_host = (video_shape, action_shape), on_host
        # Both start from the seed, as on NVIDIA's server, so the shorter is the beginning of the longer.
        self._count = count = max(math.prod(video_shape), math.prod(action_shape))
        self.drawn_bytes = 4 * count if on_host else 16 * _pairs_to_draw(count)
        work = partial(_draw_state, count, self._shapes) if on_host else partial(draw_uniform_pairs, count)
        self.draw_now = work  # on the caller's thread and not remembered, so that many samples hold up no robot's draw
        # Remembered for a seed that was drawn ahead, and for a client that always sends the same one.
        self.draw_ahead = lru_cache(_REMEMBERED)(partial(_start, work))
        self._recent: deque[int] = deque(maxlen=_REMEMBERED)

    def draw(self, seed: int) -> Future[Tensor]:
        """Starts a seed's noise, which is shared and read-only. A client that counts up finds its next one ready."""
        drawing = self.draw_ahead(seed)
        if seed < MAX_SEED and seed - 1 in self._recent.copy():
            self.draw_ahead(seed + 1)
        self._recent.append(seed)
        return drawing

    def state(self, drawn: Tensor) -> Tensor:
        """A new state of noise, from the result of `draw` once it is on the device."""
        return drawn.clone() if self._on_host else _as_state(polar_normals(drawn, self._count), self._shapes)


def draw_uniform_pairs(count: int, seed: int) -> Tensor:
    """float64 [pairs, 2], enough for `count` normals. The last pair is NaN."""
    pairs = np.random.RandomState(seed).random_sample((_pairs_to_draw(count), 2))
    pairs[-1] = np.nan
    return torch.from_numpy(pairs)


def polar_normals(uniform: Tensor, count: int) -> Tensor:
    """What `RandomState.standard_normal` makes of these pairs, as float32.

    No size depends on the values, so the host never waits for the device. Should too few pairs be accepted, the last
    one stands in for the rest, and its NaN has the request refused.
    """
    points = uniform.mul(2).sub_(1)
    squares = points * points
    radii = squares[:, 0] + squares[:, 1]  # squared
    accepted = ((radii < 1) & (radii > 0))[:-1].cumsum(0)
    chosen = torch.searchsorted(accepted, torch.arange(1, (count + 1) // 2 + 1, device=uniform.device))
    radii = radii.index_select(0, chosen)
    factors = radii.log().mul_(-2).div_(radii).sqrt_()
    return points.index_select(0, chosen).mul_(factors[:, None]).float().flip(1).flatten()[:count]


def _pairs_to_draw(count: int) -> int:
    """With more than 15 standard deviations to spare."""
    needed = (count + 1) // 2
    return math.ceil((needed + 8 * math.sqrt(needed) + 64) / _ACCEPTED)


def _start(work: Callable[[int], Tensor], seed: int) -> Future[Tensor]:
    if _BACKLOG.acquire(blocking=False):
        drawing = _DRAWERS.submit(work, seed)
        drawing.add_done_callback(lambda _: _BACKLOG.release())
    else:  # the caller waits, so that requests which are abandoned cannot pile up draws
        drawing = Future()
        drawing.set_result(work(seed))
    return drawing


def _draw_state(count: int, shapes: tuple[tuple[int, ...], ...], seed: int) -> Tensor:
    return _as_state(torch.from_numpy(np.random.RandomState(seed).standard_normal(count).astype(np.float32)), shapes)


def _as_state(normals: Tensor, shapes: tuple[tuple[int, ...], ...]) -> Tensor:
    video, actions = (normals[: math.prod(shape)].view(shape) for shape in shapes)
    return torch.cat([patchify(video).flatten(), actions.flatten()])
