"""Predicted against recorded actions. Only sums, a number for each frame and the worst few moments are kept."""

import heapq
import sys
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from evenstep_policy.robots.base import Array, with_nearest_signs
from evenstep_service.evaluation.episodes.candidates import Predict, Refused
from evenstep_service.storage.datasets.features import Robot
from evenstep_service.storage.datasets.lerobot import Episode
from evenstep_service.storage.datasets.moments import FrameIndex, Moment

WORST_MOMENTS = 5
BATCH = 8


def seed_for(place: FrameIndex, seed: int, draw: int) -> int:
    """Derives a frame's seed, so that it has the same noise whichever others are evaluated with it."""
    return int(np.random.SeedSequence([seed, draw, place.episode.number, place.frame]).generate_state(1)[0])


def predictions(
    predict: Predict, moments: Iterable[Moment], seed: int, draws: Iterable[int] = (0,)
) -> Iterator[tuple[Moment, list[Array]]]:
    """Each moment with a chunk for each draw of noise, cut to the rows that were recorded."""
    remaining = iter(moments)
    while batch := list(islice(remaining, BATCH)):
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


class Trace:
    """The actions through one episode, as a robot would run them: each chunk until the next one comes."""

    def __init__(self, robot: Robot, episode: Episode) -> None:
        self.episode, self.rows, self._robot = episode, np.full((episode.length, robot.width), np.nan), robot

    def add(self, moment: Moment, chunk: Array) -> None:
        if moment.place.episode.number == self.episode.number:
            rows = with_nearest_signs(self._robot.columns, chunk, moment.actions)
            self.rows[moment.place.frame :][: len(rows)] = rows


class Frame(NamedTuple):
    episode: int
    task: str
    rows: int  # that were compared
    hold_still_error: float


class Score:
    """The frames, with the error of holding still, and the first policy's worst moments and other seeds."""

    def __init__(self, robot: Robot, shown: Episode) -> None:
        self.robot, self.still, self.trace = robot, Errors(robot), Trace(robot, shown)  # the trace is the recording's
        self.reseeded, self.between_seeds = Errors(robot), Errors(robot)  # the former is against the recording
        self.frames: list[Frame] = []
        self.worst: list[Miss] = []  # the largest error first

    def add(self, moment: Moment, predicted: Array, *reseeded: Array) -> None:
        for chunk in reseeded:
            self.reseeded.add(chunk, moment.actions)
            self.between_seeds.add(chunk, predicted)
        error = float(distance(self.robot, predicted, moment.actions).mean())
        miss = Miss(error, self.still.add(moment.still, moment.actions), moment, predicted)
        self.worst = heapq.nlargest(WORST_MOMENTS, [*self.worst, miss], key=lambda miss: miss.error)
        task = sys.intern(moment.observation.prompt)
        self.frames.append(Frame(moment.place.episode.number, task, len(predicted), miss.hold_still_error))


class Tally:
    """What one policy has answered so far."""

    def __init__(self, name: str, step: int | None, robot: Robot, shown: Episode) -> None:
        self.name, self.step, self.fingerprint, self.seen = name, step, "", 0
        self.errors, self.from_first, self.trace = Errors(robot), Errors(robot), Trace(robot, shown)
        self.by_frame = array("d")

    def add(self, moment: Moment, predicted: Array, first: Array) -> None:
        """`first` is the first policy's chunk."""
        self.by_frame.append(self.errors.add(predicted, moment.actions))
        self.from_first.add(predicted, first)
