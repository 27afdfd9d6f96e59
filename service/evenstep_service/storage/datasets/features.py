"""Decides which of a dataset's features are a robot's cameras, its state and its actions."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evenstep_policy.robots.base import Column, RobotSpec, column_parts
from evenstep_policy.robots.description import parse_robot
from evenstep_policy.robots.registry import robot_for
from evenstep_policy.settings import PolicySettings
from evenstep_service.storage.datasets.files import DatasetError
from evenstep_service.storage.datasets.lerobot import Dataset, Episode
from evenstep_service.storage.datasets.sources import CAMERAS, CONVERSIONS, POSE, POSE_COLUMNS, Source

logger = logging.getLogger(__name__)

FLAG = "--dataset-features"
_STEMS = {"state": "observation.state", "action": "action"}
_OPENPI_STEMS = {"state": "state", "action": "actions"}
_NVIDIA_FILTERS = ("droid", "pillow")  # the resize filter is all that tells which trainer a policy is from
_PART = re.compile(r"(.+)\[([0-9]{1,4})(?::([0-9]{1,4}))?\]")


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
    one_wording: bool = False  # of a task "a | b | c", as NVIDIA's trainer shows; LeRobot's shows the whole text
    state_width: int | None = None  # of a state that has other values than an action
    optional_cameras: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: PolicySettings) -> "Robot":
        spec = robot_for(settings).spec
        return cls._of_spec(spec, settings.state_rows, settings.conditioning_fps, settings.action_chunk_size)

    @classmethod
    def served(cls, info: Mapping[str, Any]) -> "Robot":
        """Reads what `PolicyClient.info` gives."""
        spec, settings = parse_robot(json.loads(info["robot_json"]), Path()), info["settings"]
        return cls._of_spec(spec, info["robot"]["state_rows"], settings["rate_hz"], settings["action_chunk_size"])

    @classmethod
    def _of_spec(cls, spec: RobotSpec, state_rows: int, rate_hz: float, chunk: int) -> "Robot":
        robot = cls(spec.name, spec.cameras.names, spec.columns, state_rows, spec.absolute, rate_hz, chunk)
        one_wording, optional = spec.cameras.resize in _NVIDIA_FILTERS, spec.cameras.optional or ()
        return replace(robot, one_wording=one_wording, state_width=spec.state_width, optional_cameras=optional)

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def parts(self) -> list[tuple[Column, slice]]:
        return column_parts(self.columns)

    @property
    def layout(self) -> str:
        return ", ".join(f"{each.name} ({each.width}{each.unit and f', {each.unit}'})" for each in self.columns)


@dataclass(frozen=True)
class FeatureMap:
    cameras: dict[str, str]  # the robot's name: the feature
    state: list[Source]  # side by side; empty where the dataset has none and the policy needs none
    action: list[Source]
    labels: list[str]  # for each value of an action: the policy's name for its motor, or else the dataset's

    def describe(self) -> dict[str, str]:
        rows = {"state": self.state, "action": self.action}
        keys = {name: "+".join(dict.fromkeys(map(str, sources))) for name, sources in rows.items()}
        return self.cameras | {name: key for name, key in keys.items() if key}


def map_features(
    dataset: Dataset, robot: Robot, flag: str | None, with_actions: bool, episodes: Sequence[Episode]
) -> FeatureMap:
    """Pairs the robot's names with features, as `flag`'s NAME=FEATURE says. One error names every problem.

    `episodes` are those whose videos must be there.
    """
    matcher = _Matcher(dataset, robot, flag or "")
    cameras = {name: key for name in robot.cameras if (key := matcher.camera(name))}
    if not cameras and not matcher.problems:
        matcher.problems.append("no camera has one of the robot's names")
    if missing := dataset.missing_videos(episodes, list(cameras.values())):
        more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
        matcher.problems.append(f"videos are missing: {', '.join(missing[:4])}{more}")
    needs_state = bool(robot.state_rows) or robot.columns[0].name in POSE_COLUMNS  # poses start from the present one
    # A motion's columns say nothing of where the robot is, so such a state would be of no use as a baseline.
    state = matcher.row("state", needs_state) if needs_state or robot.absolute is not False else []
    action = matcher.row("action", True) if with_actions else []
    if matcher.problems:
        widths = ", ".join(f"{key} ({width})" for key, width in dataset.widths.items())
        raise DatasetError(
            f"{dataset.name} does not fit {robot.name}: {'; '.join(matcher.problems)}. "
            f"The robot has the cameras {', '.join(robot.cameras)} and the columns {robot.layout}. "
            f"The dataset has the cameras {', '.join(dataset.cameras) or 'none':.1000} "
            f"and the values {widths or 'none':.2000}. Pair them with {FLAG} 'NAME=FEATURE ...', "
            "where FEATURE[START:END] is a part of one"
        )
    return FeatureMap(cameras, state, action, matcher.labels(action))


def _motor(name: str) -> str:
    """LeRobot has called one motor `main_elbow_flex` and `elbow_flex.pos`."""
    return name.strip().lower().removeprefix("main_").removesuffix(".pos")


def _given_sources(text: str) -> list[Source]:
    def source(name: str) -> Source:
        if not (found := _PART.fullmatch(name)):
            return Source(name)
        return Source(found[1], range(start := int(found[2]), int(found[3] or start + 1)))

    return list(map(source, text.split("+")))


class _Matcher:
    def __init__(self, dataset: Dataset, robot: Robot, flag: str) -> None:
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
        colour = [key for key in cameras if "depth" not in key.lower()]  # few datasets mark their depth maps
        found = [key for key in cameras if key == wanted] or _ending(colour, wanted) or _ending(cameras, wanted)
        if not found and name not in self._given:
            is_only = len(colour) == len(self._robot.cameras) == 1
            found = colour if is_only else _ending(colour, CAMERAS.get((self._robot.name, name), name))
        if not found and name in self._robot.optional_cameras and name not in self._given:
            logger.warning("the dataset has no camera named %s, so the policy goes without it", name)
        elif len(found) != 1:
            self.problems.append(f"{'several cameras are' if found else 'no camera is'} named {wanted}")
        return found[0] if len(found) == 1 else None

    def row(self, kind: str, required: bool) -> list[Source]:
        """Features named after the columns say what they hold, so they beat the one for the whole row."""
        robot, widths = self._robot, self._dataset.widths
        whole = [Source(key) for key in (_STEMS[kind], _OPENPI_STEMS[kind]) if key in widths][:1]
        whole = _given_sources(self._given[kind]) if kind in self._given else whole
        by_column = [(f"{kind}.{each.name}", each.width, self._column(kind, each)) for each in robot.columns]
        any_given = any(name in self._given for name, _, _ in by_column)
        named = [bool(found) for _, _, found in by_column]
        if kind in self._given and any_given:
            raise DatasetError(f"{FLAG}: got {kind} and a column of it too; name either the whole or its columns")
        if kind == "state" and robot.state_width:
            parts = [(kind, robot.state_width, whole)]
        elif kind not in self._given and (any_given or all(named) or (any(named) and not whole)):
            parts = by_column
        else:
            parts = [(kind, robot.width, self._arranged(kind, whole))]
        problems = list(filter(None, (self._problem(*part) for part in parts)))
        if required or any_given or kind in self._given:
            self.problems += problems
        return [] if problems else [source for _, _, sources in parts for source in sources]

    def labels(self, action: list[Source]) -> list[str]:
        own, theirs = [label for column in self._robot.columns for label in column.labels], self._names(action)
        if len(set(theirs) - {""}) != len(own):
            return own
        return [name for each, part in self._robot.parts for name in (theirs if each.width > 1 else own)[part]]

    def _column(self, kind: str, column: Column) -> list[Source]:
        if given := self._given.get(f"{kind}.{column.name}"):
            return _given_sources(given)
        widths, key = self._dataset.widths, f"{_STEMS[kind]}.{column.name}"
        if found := [Source(each) for each in (key, f"{key}s") if each in widths]:  # DROID's joint_positions
            return found[:1]
        if key in self._dataset.parts:
            return [self._dataset.parts[key]]
        if column.name in POSE_COLUMNS and widths.get(POSE) == 6:  # an action is the pose that was reached next
            return [Source(POSE, None, POSE_COLUMNS[column.name], ahead=int(kind == "action"))]
        return []

    def _arranged(self, kind: str, sources: list[Source]) -> list[Source]:
        """Turns the features of a whole row into the robot's columns. Parts that a user picked stay in their order."""
        widths, robot = self._dataset.widths, self._robot
        if not sources or any(self._problem(kind, None, [each]) for each in sources):
            return sources
        conversion = CONVERSIONS.get((robot.name, kind))
        if conversion and [self._width(each) for each in sources] == [conversion.stored]:
            return [sources[0]._replace(conversion=conversion)]
        names = self._names(sources)
        if any(each.part is not None for each in sources) or not any(names):
            return sources
        theirs = list(map(_motor, names))
        ours = {part.start: _motor(each.name) for each, part in robot.parts if each.width == 1}
        places = {index: theirs.index(motor) for index, motor in ours.items() if theirs.count(motor) == 1}
        values = [Source(each.key, range(index, index + 1)) for each in sources for index in range(widths[each.key])]
        if len(set(places.values())) == robot.width:
            if (arranged := [values[place] for place in places.values()]) == values:
                return sources
            logger.warning("the dataset's %s is not in the policy's order, so motors are matched by their names", kind)
            return arranged
        if len(names) == robot.width:
            both = f"{kind} has the motors {', '.join(names):.1000}, and the policy has other names or another order"
            if any(index != place for index, place in places.items()):
                self.problems.append(both)
            elif len(ours) == robot.width > 1:
                logger.warning("the dataset's %s, so they are matched by position", both)
        return sources

    def _names(self, sources: list[Source]) -> list[str]:
        """Gives each value's name in the dataset, or an empty one."""
        names = []
        for each in sources:
            stored = None if each.conversion else self._dataset.names.get(each.key)
            names += [stored[i] for i in each.part or range(len(stored))] if stored else [""] * self._width(each)
        return names

    def _width(self, source: Source) -> int:
        if source.conversion:
            return source.conversion.width
        return self._dataset.widths[source.key] if source.part is None else len(source.part)

    def _problem(self, name: str, width: int | None, sources: list[Source]) -> str | None:
        widths = self._dataset.widths
        if not sources:
            return f"no feature is named for {name}"
        for each in sources:
            if each.key not in widths:
                return f"no feature is named {each.key}"
            if each.part is not None and not 0 <= each.part.start < each.part.stop <= widths[each.key]:
                return f"{each} is no part of {each.key}[0:{widths[each.key]}]"
        if width not in (None, got := sum(map(self._width, sources))):
            return f"{'+'.join(map(str, sources))} has width {got}, and {name} needs {width}"
        return None


def _ending(keys: list[str], name: str) -> list[str]:
    return [key for key in keys if key == name or key.endswith(f".{name}")]
