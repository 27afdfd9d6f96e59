"""Seeds for requests that bring none, chosen as NVIDIA's server chooses them."""

import threading
from itertools import count, repeat

import numpy as np


class Seeds:
    """A sequence for any thread. The next seed is known ahead, so that its noise can be drawn ahead."""

    def __init__(self, seed: int | None, deterministic: bool) -> None:
        random = np.random.default_rng(seed)  # gives the same in blocks as singly
        drawn = (each for _ in count() for each in random.integers(0, 2**31, 256).tolist())
        self._sequence, self._lock = repeat(seed or 0) if deterministic else drawn, threading.Lock()
        self.following: int = next(self._sequence)

    def take(self) -> int:
        with self._lock:
            seed, self.following = self.following, next(self._sequence)
        return seed
