"""Decides which of a dataset's features are a robot's cameras, its state and its actions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from evenstep_policy.robots.base import Array, Column, column_parts
from evenstep_policy.robots.registry import robot_for
from evenstep_policy.settings import PolicySettings
from evenstep_service.storage.datasets.files import DatasetError

if TYPE_CHECKING:
    from evenstep_service.storage.datasets.lerobot import Dataset

FLAG = "--dataset-features"
_STEMS = {"state": "observation.state", "action": "action"}
_POSE = "observation.state.cartesian_position"  # DROID's: x, y and z, then roll, pitch and yaw about fixed axes
_POSE_COLUMNS = ("eef_pos", "eef_quat")


@dataclass(frozen=True)
class Robot:
    """What a policy takes and gives, as far as a checkpoint and a server can both say."""

    name: str
    cameras: tuple[str, ...]
    columns: tuple[Column, ...]
    state_rows: int  # that an observation must hold
    absolute: bool | None
    rate_hz: float
    chunk: int

    @classmethod
    def of(cls, settings: PolicySettings) -> "Robot":
        spec, history = robot_for(settings).spec, settings.history_length
        rows, rate = history and history + (not settings.use_state), settings.conditioning_fps
        return cls(spec.name, spec.cameras.names, spec.columns, rows, spec.absolute, rate, settings.action_chunk_size)

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def parts(self) -> list[tuple[Column, slice]]:
        return column_parts(self.columns)

    @property
    def layout(self) -> str:
        return ", ".join(f"{each.name} ({each.width}{each.unit and f', {each.unit}'})" for each in self.columns)


class Source(NamedTuple):
    """The feature behind some adjacent values of a row."""

    key: str
    pose_part: str = ""  # one of _POSE_COLUMNS, where the feature is DROID's pose
    ahead: int = 0  # frames

    def rows(self, values: Mapping[str, Array]) -> Array:
        rows = values[self.key]
        rows = rows[np.minimum(np.arange(len(rows)) + self.ahead, len(rows) - 1)]
        if self.pose_part == "eef_quat":
            return Rotation.from_euler("xyz", rows[:, 3:]).as_quat()
        return rows[:, :3] if self.pose_part else rows


@dataclass(frozen=True)
class FeatureMap:
    cameras: dict[str, str]  # the robot's name: the feature
    state: list[Source]  # side by side; empty where the dataset has none and the policy needs none
    action: list[Source]

    def describe(self) -> dict[str, str]:
        rows = {"state": self.state, "action": self.action}
        keys = {name: "+".join(dict.fromkeys(each.key for each in sources)) for name, sources in rows.items()}
        return self.cameras | {name: key for name, key in keys.items() if key}


def map_features(dataset: "Dataset", robot: Robot, flag: str | None, with_actions: bool) -> FeatureMap:
    """Pairs the robot's names with features, as `flag`'s NAME=FEATURE says. One error names every problem."""
    matcher = _Matcher(dataset, robot, flag or "")
    cameras = {name: key for name in robot.cameras if (key := matcher.camera(name))}
    matcher.check_videos(list(dict.fromkeys(cameras.values())))
    needs_state = bool(robot.state_rows) or robot.columns[0].name in _POSE_COLUMNS  # poses start from the present one
    # A motion's columns say nothing of where the robot is, so such a state would be of no use as a baseline.
    state = matcher.row("state", needs_state) if needs_state or robot.absolute is not False else []
    action = matcher.row("action", True) if with_actions else []
    if matcher.problems:
        widths = ", ".join(f"{key} ({width})" for key, width in dataset.widths.items())
        raise DatasetError(
            f"{dataset.name} does not fit {robot.name}: {'; '.join(matcher.problems)}. "
            f"The robot has the cameras {', '.join(robot.cameras)} and the columns {robot.layout}. "
            f"The dataset has the cameras {', '.join(dataset.cameras) or 'none':.1000} "
            f"and the values {widths or 'none':.2000}. Pair them with {FLAG} 'NAME=FEATURE ...'"
        )
    return FeatureMap(cameras, state, action)


class _Matcher:
    def __init__(self, dataset: "Dataset", robot: Robot, flag: str) -> None:
        self._dataset, self._robot = dataset, robot
        self.problems: list[str] = []
        self._given: dict[str, str] = {}
        names = [*robot.cameras, *_STEMS, *(f"{kind}.{each.name}" for kind in _STEMS for each in robot.columns)]
        for pair in flag.replace(",", " ").split():
            name, _, feature = pair.partition("=")
            if name not in names or not feature or name in self._given:
                raise DatasetError(f"{FLAG}: got {pair!r:.120}, need NAME=FEATURE, once each, for {', '.join(names)}")
            self._given[name] = feature

    def camera(self, name: str) -> str | None:
        wanted, cameras = self._given.get(name, name), self._dataset.cameras
        found = [key for key in cameras if key == wanted] or [key for key in cameras if key.endswith(f".{wanted}")]
        if not found and name not in self._given and len(cameras) == len(self._robot.cameras) == 1:
            found = cameras
        if len(found) != 1:
            self.problems.append(f"{'several cameras are' if found else 'no camera is'} named {wanted}")
        return found[0] if len(found) == 1 else None

    def check_videos(self, keys: list[str]) -> None:
        episodes, lacks = self._dataset.episodes, self._dataset.files.lacks
        files = dict.fromkeys(each.videos[key][0] for each in episodes for key in keys if key in each.videos)
        if missing := list(filter(lacks, files)):
            more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
            self.problems.append(f"videos are missing: {', '.join(missing[:4])}{more}")

    def row(self, kind: str, required: bool) -> list[Source]:
        """Features named after the columns say what they hold, so they beat the one for the whole row."""
        robot, widths, stem = self._robot, self._dataset.widths, _STEMS[kind]
        by_column = [(f"{kind}.{each.name}", each.width, self._column(kind, each)) for each in robot.columns]
        any_given = any(name in self._given for name, _, _ in by_column)
        named = [bool(found) for _, _, found in by_column]
        if kind in self._given and any_given:
            raise DatasetError(f"{FLAG}: got {kind} and a column of it too; name either the whole or its columns")
        if kind in self._given:
            parts = [(kind, robot.width, [Source(key) for key in self._given[kind].split("+")])]
        elif any_given or all(named) or (any(named) and stem not in widths):
            parts = by_column
        else:
            parts = [(kind, robot.width, [Source(stem)] if stem in widths else [])]
        problems = list(filter(None, (self._problem(*part) for part in parts)))
        if required or any_given or kind in self._given:
            self.problems += problems
        return [] if problems else [source for _, _, sources in parts for source in sources]

    def _column(self, kind: str, column: Column) -> list[Source]:
        if given := self._given.get(f"{kind}.{column.name}"):
            return [Source(key) for key in given.split("+")]
        widths, key = self._dataset.widths, f"{_STEMS[kind]}.{column.name}"
        if found := [Source(each) for each in (key, f"{key}s") if each in widths]:  # DROID's joint_positions
            return found[:1]
        if column.name in _POSE_COLUMNS and widths.get(_POSE) == 6:  # an action is the pose that was reached next
            return [Source(_POSE, column.name, ahead=int(kind == "action"))]
        return []

    def _problem(self, name: str, width: int, sources: list[Source]) -> str | None:
        widths = self._dataset.widths
        if not sources:
            return f"no feature is named for {name}"
        if unknown := [each.key for each in sources if each.key not in widths]:
            return f"no feature is named {unknown[0]}"
        if not sources[0].pose_part and (got := sum(widths[each.key] for each in sources)) != width:
            return f"{'+'.join(each.key for each in sources)} has width {got}, and {name} needs {width}"
        return None
