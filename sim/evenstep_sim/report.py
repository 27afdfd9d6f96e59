"""What a run of episodes adds up to."""

from collections import deque
from typing import Any

import numpy as np

from evenstep_sim.episodes import Call, Episode

_FORMAT_VERSION = 1
_RECENT_CALLS = 20_000  # so that a run without end has bounded memory
_ANIMATED_EPISODES = 4


class Report:
    def __init__(self) -> None:
        self.episodes = self.successes = 0
        self.calls: deque[Call] = deque(maxlen=_RECENT_CALLS)
        self.first_episodes: list[Episode] = []  # by seed, whatever their outcome
        self._requests = self._failed_requests = self._idle_ticks = 0
        self._success_seconds = self._seam_jump_rad = 0.0

    def add(self, episode: Episode) -> None:
        self.episodes += 1
        self.successes += episode.success
        self.calls += episode.calls
        self.first_episodes = sorted([*self.first_episodes, episode], key=lambda each: each.seed)[:_ANIMATED_EPISODES]
        self._requests += len(episode.calls) + episode.failed_requests
        self._failed_requests += episode.failed_requests
        self._idle_ticks += episode.idle_ticks
        self._success_seconds += episode.seconds if episode.success else 0
        self._seam_jump_rad = max(self._seam_jump_rad, episode.seam_jump_rad)

    def summary(self) -> dict[str, Any]:
        """Sums the run up for JSON. A figure with nothing to be measured on is None."""
        latencies = [call.latency_ms for call in self.calls]
        return {
            "version": _FORMAT_VERSION,
            "episodes": self.episodes,
            "successes": self.successes,
            "success_rate": self.successes / self.episodes if self.episodes else None,
            "mean_seconds_to_success": round(self._success_seconds / self.successes, 3) if self.successes else None,
            "idle_ticks": self._idle_ticks,
            "max_seam_jump_rad": round(self._seam_jump_rad, 4),
            "requests": self._requests,
            "failed_requests": self._failed_requests,
            "latency_ms": {
                f"p{rank}": round(float(np.percentile(latencies, rank)), 1) if latencies else None
                for rank in (50, 95, 99)
            },
        }
