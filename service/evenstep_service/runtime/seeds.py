"""Seeds for requests that bring none, chosen as NVIDIA's server chooses them."""

import threading

import numpy as np


class Seeds:
    """A sequence for any thread. The next seed is known ahead, so that its noise can be drawn ahead."""

    def __init__(self, seed: int | None, deterministic: bool) -> None:
        self._sequence = None if deterministic else np.random.default_rng(seed)
        self._lock = threading.Lock()
        self.following = seed or 0
        self.take()

    def take(self) -> int:
        with self._lock:
            seed = self.following
            if self._sequence is not None:
                self.following = int(self._sequence.integers(0, 2**31))
        return seed
