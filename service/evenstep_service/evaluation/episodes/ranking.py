"""Orders policies by their errors on the same frames, and says which differences chance could explain."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from evenstep_policy.robots.base import Array

CONFIDENCE = 0.95
LEAST_EPISODES = 8  # with fewer, the frames are cut into this many stretches, which stand in for episodes
_NEGLIGIBLE = 1e-3  # of an error: as much as another backend's rounding changes

Interval = tuple[float, float] | None  # None where there is only one frame


class Standing(NamedTuple):
    policy: int  # its row of `errors`
    rank: int  # from 1; policies that tie have the same
    interval: Interval  # of its error
    behind_best: Interval  # of its error less the best policy's


def rank(errors: Array, rows: Sequence[int], episodes: Sequence[int]) -> list[Standing]:
    """Ranks `errors`, [policies, frames], with the best first. A frame weighs as many `rows` as were compared.

    Neighbouring frames err alike, so the intervals take each episode as one observation. Differences are taken frame by
    frame, which cancels how hard an episode is. A policy ties with the best of a rank unless it is surely worse.
    """
    _, groups = np.unique(episodes, return_inverse=True)
    if groups.max() + 1 < LEAST_EPISODES:
        groups = np.arange(len(rows)) * min(LEAST_EPISODES, len(rows)) // len(rows)
    weights, count = np.array(rows) / sum(rows), int(groups.max()) + 1

    def interval(values: Array, comparisons: int = 1) -> Interval:
        if count < 2:
            return None
        mean = float(values @ weights)
        variance = (np.bincount(groups, (values - mean) * weights) ** 2).sum() * count / (count - 1)
        reach = float(stdtrit(count - 1, 1 - (1 - CONFIDENCE) / 2 / comparisons) * np.sqrt(variance))
        return mean - reach, mean + reach

    means, standings = errors @ weights, list[Standing]()
    order = np.argsort(means, kind="stable").tolist()
    pairs = max(1, len(order) * (len(order) - 1) // 2)  # the best was picked afterwards, so any pair could be shown
    best, leader, place = order[0], order[0], 1
    for position, policy in enumerate(order, 1):
        if (gap := interval(errors[policy] - errors[leader], pairs)) and gap[0] > _NEGLIGIBLE * means[leader]:
            leader, place = policy, position
        behind = interval(errors[policy] - errors[best], pairs)
        standings.append(Standing(policy, place, interval(errors[policy]), behind))
    return standings
