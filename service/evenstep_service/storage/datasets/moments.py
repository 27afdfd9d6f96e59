"""A dataset as a robot would have lived it: at each frame an observation, and the actions that followed."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evenstep_engines.options import CalibrationSample
from evenstep_policy.observation import Observation
from evenstep_policy.robots.base import WHOLE_STATE, Array
from evenstep_service.config.source import PolicySource
from evenstep_service.storage.datasets.features import Robot, map_features
from evenstep_service.storage.datasets.files import DatasetError
from evenstep_service.storage.datasets.lerobot import Dataset, Episode
from evenstep_service.storage.datasets.sources import Source

logger = logging.getLogger(__name__)

_RATE_TOLERANCE = 0.005  # 29.97 is 30
_WORDINGS = " | "  # joins those of one task


class FrameIndex(NamedTuple):
    episode: Episode
    frame: int

    def __str__(self) -> str:
        return f"episode {self.episode.number}, frame {self.frame}"


@dataclass(frozen=True)
class Moment:
    place: FrameIndex
    observation: Observation
    actions: Array  # [rows, width]: a chunk from this frame's own action on, or fewer where the episode ends
    still: Array  # [width]: the action that would move nothing


class _Rows(NamedTuple):
    """Of one episode, with its frames on axis 0."""

    episode: Episode
    timestamps: Array
    tasks: Array
    state: Array | None
    actions: Array
    still: Array


class Moments:
    """`episodes` are those that will be read, by default all. A folder needs no other's videos."""

    def __init__(
        self,
        dataset: Dataset,
        robot: Robot,
        features: str | None,
        with_actions: bool = True,
        episodes: Sequence[Episode] | None = None,
    ) -> None:
        self.dataset, self.robot, self._with_actions = dataset, robot, with_actions
        chosen = dataset.episodes if episodes is None else episodes
        self.features = map_features(dataset, robot, features, with_actions, chosen)
        self._rows: _Rows | None = None
        self._blank_tasks: set[int] = set()
        if abs(dataset.fps / robot.rate_hz - 1) > _RATE_TOLERANCE:
            problem = f"{dataset.name} has {dataset.fps:g} frames a second, and the policy acts at {robot.rate_hz:g} Hz"
            if with_actions:
                advice = f"if it was trained at the dataset's rate, run it with --conditioning-fps {dataset.fps:g}"
                raise DatasetError(f"{problem}, so their rows are of different times; {advice}")
            logger.warning("%s", problem)

    def read(self, places: Iterable[FrameIndex], image_shift: int = 0, action_shift: int = 0) -> Iterator[Moment]:
        """Yields each frame's moment. A shift takes images or actions from that many frames later, and ends repeat."""
        for place in places:
            (episode, frame), rows, last = place, self._episode(place.episode), place.episode.length - 1
            shown, cameras = min(max(frame + image_shift, 0), last), self.features.cameras
            images = {
                key: self.dataset.image(episode, key, shown, float(rows.timestamps[shown]))
                for key in dict.fromkeys(cameras.values())
            }
            history = np.arange(frame + 1 - max(self.robot.state_rows, 1), frame + 1).clip(0)
            observation = Observation(
                self._prompt(place, int(rows.tasks[frame])),
                images={name: images[key] for name, key in cameras.items()},
                state={} if rows.state is None else {WHOLE_STATE: rows.state[history]},
            )
            ahead = np.arange(frame, min(frame + self.robot.chunk, episode.length))
            yield Moment(place, observation, rows.actions[(ahead + action_shift).clip(0, last)], rows.still[frame])

    def _prompt(self, place: FrameIndex, task: int) -> str:
        """NVIDIA's trainer draws one of a task's wordings. The first is as likely as any, and the same in every run."""
        text = self.dataset.task(task)
        if not text.strip() and self._with_actions:
            problem = f"the task {task} of episode {place.episode.number} has no text in meta/tasks"
            raise DatasetError(f"{self.dataset.name}: {problem}; write one, or choose other --episodes")
        if self.robot.one_wording and _WORDINGS in text:
            text = next(filter(None, map(str.strip, text.split(_WORDINGS))), "")
            if not text and task not in self._blank_tasks:  # DROID's episodes that nobody described
                self._blank_tasks.add(task)
                logger.warning("every wording of the task %d is blank, so its prompt is empty, as in training", task)
        return text

    def _episode(self, episode: Episode) -> _Rows:
        if self._rows is None or self._rows.episode is not episode:
            features = self.features
            keys = ["timestamp", "task_index", *(each.key for each in (*features.state, *features.action))]
            values = self.dataset.values(episode, keys)

            def joined(sources: list[Source]) -> Array | None:
                return np.concatenate([each.rows(values) for each in sources], 1) if sources else None

            state, actions = joined(features.state), joined(features.action)
            actions = np.zeros((episode.length, self.robot.width)) if actions is None else actions
            still = _holding_still(self.robot, state, actions)
            self._rows = _Rows(episode, values["timestamp"][:, 0], values["task_index"][:, 0], state, actions, still)
        return self._rows


def _holding_still(robot: Robot, state: Array | None, actions: Array) -> Array:
    """[frames, width]. Where nothing says what the actions are, it is the reading that is harder to beat."""
    previous = np.concatenate([actions[:1], actions[:-1]])
    same_target, no_motion = previous if state is None or robot.state_width else state, np.zeros_like(actions)
    for column, part in robot.parts:
        if "gripper" in column.name or column.name == "mode":  # these are commands even beside motions
            no_motion[:, part] = previous[:, part]
        elif "rotation" in column.name and column.width == 6:  # two columns of the identity matrix
            no_motion[:, part] = 1, 0, 0, 0, 1, 0
    if robot.absolute is None:
        return min(same_target, no_motion, key=lambda still: abs(still - actions).mean())
    return same_target if robot.absolute else no_motion


@dataclass(frozen=True)
class FrameIndices:
    """Every `stride`th frame of the episodes, or an even spread of `most` of those. It holds no list of them."""

    episodes: Sequence[Episode]
    stride: int = 1
    most: int | None = None

    def __len__(self) -> int:
        return min(self._all, self.most or self._all)

    def __iter__(self) -> Iterator[FrameIndex]:
        total, count = self._all, len(self)
        wanted = ((2 * each + 1) * total // (2 * count) for each in range(count))
        index, before = next(wanted), 0
        for episode in self.episodes:
            frames = range(0, episode.length, self.stride)
            while index < before + len(frames):
                yield FrameIndex(episode, frames[index - before])
                index = next(wanted, total)
            before += len(frames)

    @property
    def _all(self) -> int:
        return sum(len(range(0, episode.length, self.stride)) for episode in self.episodes)


def sample_dataset(path: Path, source: PolicySource, count: int) -> list[Observation]:
    """Up to `count` observations, evenly spaced, for the robot that `source` drives, from the videos that are there."""
    robot = Robot.of(source.open().resolve_settings(source.settings))
    with closing(Dataset(str(path))) as dataset:
        moments = Moments(dataset, robot, source.options.dataset_features, with_actions=False, episodes=())
        cameras = list(moments.features.cameras.values())
        present = [each for each in dataset.episodes if not dataset.missing_videos([each], cameras)]
        return [
            CalibrationSample(**vars(moment.observation), origin=f"{path}, {moment.place}")
            for moment in moments.read(FrameIndices(present or dataset.episodes, most=count))
        ]
