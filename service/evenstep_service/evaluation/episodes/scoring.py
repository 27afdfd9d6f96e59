"""Predicted against recorded actions. Only sums and the worst few moments are kept, so memory does not grow."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import BinaryIO, NamedTuple

import numpy as np

from evenstep_policy.robots.base import Array, with_nearest_signs
from evenstep_service.evaluation.episodes.candidates import Predict, Refused
from evenstep_service.storage.datasets.features import Robot
from evenstep_service.storage.datasets.moments import FrameIndex, Moment

WORST_MOMENTS = 5
_BATCH = 8


def seed_for(place: FrameIndex, seed: int, draw: int) -> int:
    """Derives a frame's seed, so that it has the same noise whichever others are evaluated with it."""
    return int(np.random.SeedSequence([seed, draw, place.episode.number, place.frame]).generate_state(1)[0])


def predictions(
    predict: Predict, moments: Iterable[Moment], seed: int, draws: Iterable[int] = (0,)
) -> Iterator[tuple[Moment, list[Array]]]:
    """Each moment with a chunk for each draw of noise, cut to the rows that were recorded."""
    remaining = iter(moments)
    while batch := list(islice(remaining, _BATCH)):
        observations = [moment.observation for moment in batch]
        try:
            drawn = [predict(observations, [seed_for(each.place, seed, draw) for each in batch]) for draw in draws]
        except Refused as error:
            raise Refused(f"{batch[error.index].place}: {error}", error.index) from None
        for moment, *chunks in zip(batch, *drawn, strict=True):
            yield moment, [chunk[: len(moment.actions)] for chunk in chunks]


def distance(robot: Robot, first: Array, second: Array) -> Array:
    """[rows, width] of absolute differences."""
    return abs(with_nearest_signs(robot.columns, first, second) - second)


class Errors:
    """Sums of absolute differences, by row of the chunk and by value."""

    def __init__(self, robot: Robot) -> None:
        self._robot, self._sums, self._counts = robot, np.zeros((robot.chunk, robot.width)), np.zeros(robot.chunk)

    def add(self, first: Array, second: Array) -> float:
        """Returns this pair's mean."""
        sizes = distance(self._robot, first, second)
        self._sums[: len(sizes)] += sizes
        self._counts[: len(sizes)] += 1
        return float(sizes.mean())

    @property
    def mean(self) -> float:
        return float(self.by_value.mean())

    @property
    def by_value(self) -> Array:
        return self._sums.sum(0) / self._counts.sum()

    @property
    def by_row(self) -> Array:
        """Of the rows that some episode was long enough for."""
        reached = self._counts > 0
        return self._sums[reached].mean(1) / self._counts[reached]


class Miss(NamedTuple):
    error: float
    hold_still_error: float
    moment: Moment
    predicted: Array


@dataclass
class Score:
    robot: Robot
    frames: int = 0
    episodes: int = 0
    worst: list[Miss] = field(default_factory=list)  # the largest error first

    def __post_init__(self) -> None:
        self.policy, self.still = Errors(self.robot), Errors(self.robot)
        self._episode: int | None = None

    def add(self, moment: Moment, predicted: Array) -> None:
        errors = self.policy.add(predicted, moment.actions), self.still.add(moment.still, moment.actions)
        candidates = [*self.worst, Miss(*errors, moment, predicted)]
        self.worst = heapq.nlargest(WORST_MOMENTS, candidates, key=lambda miss: miss.error)
        self.frames += 1
        self.episodes += moment.place.episode.number != self._episode
        self._episode = moment.place.episode.number


class Comparison:
    """A second policy against the first, beside the first against itself with other seeds.

    The first's chunks wait in `spool`, so that the two policies need not be loaded at once.
    """

    def __init__(self, robot: Robot, spool: BinaryIO) -> None:
        self.second, self.between_policies = Errors(robot), Errors(robot)  # `second` is against the recording
        self.reseeded, self.between_seeds = Errors(robot), Errors(robot)
        self._spool = spool

    def add_first(self, moment: Moment, predicted: Array, reseeded: Array) -> None:
        self.reseeded.add(reseeded, moment.actions)
        self.between_seeds.add(reseeded, predicted)
        np.save(self._spool, predicted)

    def add_second(self, answers: Iterable[tuple[Moment, list[Array]]]) -> None:
        self._spool.seek(0)
        for moment, (predicted,) in answers:
            self.second.add(predicted, moment.actions)
            self.between_policies.add(predicted, np.load(self._spool))
