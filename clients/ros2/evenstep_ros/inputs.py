"""Recent images and joint positions, and the choice of a set that shows one fresh moment."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep_ros.images import LazyImage, compressed_image, raw_image

# A measured joint may outrun the limit that its commands keep to, and drivers stamp their samples in bursts.
_SPEED_MARGIN, _STAMP_JITTER_S = 2, 0.05


class BadInput(Exception):
    """Why there is no observation to act on."""


@dataclass(frozen=True)
class Moment:
    seconds: float  # by ROS's clock, as are all times here
    pictures: dict[str, LazyImage]  # by camera
    positions: NDArray[Any]  # [rows, joints], oldest first


class _Series:
    """One input's samples, in the order of their stamps."""

    def __init__(self, label: str, keep_s: float, top_speed: float = math.inf) -> None:
        self.label, self._keep_s, self._top_speed = label, keep_s, top_speed
        self._jumped_at, self._jump = -math.inf, ""
        self._stamps: deque[float] = deque()
        self._values: deque[Any] = deque()
        self._problem = "nothing has come"

    def add(self, stamp: float, value: Any) -> None:
        if self._stamps and self._top_speed < math.inf:
            seconds, before = abs(stamp - self._stamps[-1]), self._values[-1]
            if abs(value - before) > _SPEED_MARGIN * self._top_speed * (seconds + _STAMP_JITTER_S):
                self._jumped_at, self._jump = stamp, f"it jumped from {before:.3f} to {value:.3f} in {seconds:.3f} s"
        while self._stamps and self._stamps[-1] >= stamp:  # the stamp is stuck, or a simulator's clock went back
            self._stamps.pop()
            self._values.pop()
        while self._stamps and self._stamps[0] < stamp - self._keep_s:
            self._stamps.popleft()
            self._values.popleft()
        self._stamps.append(stamp)
        self._values.append(value)

    def spoil(self, problem: str) -> None:
        self._stamps.clear()
        self._values.clear()
        self._problem = problem

    def newest(self) -> float:
        if not self._stamps:
            raise BadInput(f"{self.label}: {self._problem}")
        if abs(self._stamps[-1] - self._jumped_at) <= self._keep_s:  # nothing says which of the two was the pose
            raise BadInput(f"{self.label}: {self._jump}, further than it can move; look for a second publisher")
        return self._stamps[-1]

    def nearest(self, seconds: float) -> tuple[float, Any]:
        after = min(bisect_left(self._stamps, seconds), len(self._stamps) - 1)
        index = min(max(after - 1, 0), after, key=lambda each: abs(self._stamps[each] - seconds))
        return self._stamps[index], self._values[index]


class Inputs:
    """Takes ROS's messages. `history_s` are the times before the images at which the policy wants the state too.

    `top_speeds` are in ROS's units a second. A joint that has none may jump.
    """

    def __init__(
        self,
        cameras: Sequence[str],
        joints: Sequence[str],
        max_age_s: float,
        max_skew_s: float,
        history_s: Sequence[float] = (),
        top_speeds: Mapping[str, float] | None = None,
    ) -> None:
        self._max_age_s, self._max_skew_s, self._history_s = max_age_s, max_skew_s, history_s
        keep_s = max_age_s + max_skew_s
        self._cameras = {name: _Series(f"camera {name}", keep_s) for name in cameras}
        keep_s, speeds = keep_s + max(history_s, default=0), top_speeds or {}
        self._joints = {name: _Series(f"joint {name}", keep_s, speeds.get(name, math.inf)) for name in joints}

    def add_image(self, camera: str, message: Any) -> None:
        try:
            image = compressed_image(message) if hasattr(message, "format") else raw_image(message)
        except ValueError as error:
            self._cameras[camera].spoil(str(error))
        else:
            self._cameras[camera].add(_seconds(message), image)

    def add_joint_state(self, state: Any) -> None:
        """It may hold any of the joints, in any order: an arm and its gripper often publish apart."""
        names, positions, stamp = list(state.name), state.position, _seconds(state)
        if not len(positions):  # velocities or efforts alone
            return
        for index, name in enumerate(names):
            if (series := self._joints.get(name)) is None:
                continue
            if len(positions) != len(names) or names.count(name) > 1:
                series.spoil(f"got {len(positions)} positions for {len(set(names))} names, need one for each")
            elif not math.isfinite(positions[index]):
                series.spoil(f"got the position {positions[index]}, need a finite number")
            else:
                series.add(stamp, positions[index])

    def moment(self, now: float) -> Moment:
        """What every input showed when the slowest of them last spoke. Raises `BadInput`."""
        everything = [*self._cameras.values(), *self._joints.values()]
        for series in everything:
            self._check_age(series, now)
        seconds = min(series.newest() for series in everything)
        chosen = {series: series.nearest(seconds) for series in everything}
        first, last = (pick(chosen, key=lambda series: chosen[series][0]) for pick in (min, max))
        if (skew := chosen[last][0] - chosen[first][0]) > self._max_skew_s:
            limit = f"max_input_skew_s is {self._max_skew_s:g}"
            raise BadInput(f"{first.label} and {last.label}: their stamps are {skew:.3f} s apart; {limit}")
        earlier = [[self._at(series, seconds - ago) for series in self._joints.values()] for ago in self._history_s]
        positions = np.array([*earlier, [chosen[series][1] for series in self._joints.values()]])
        return Moment(seconds, {name: chosen[series][1] for name, series in self._cameras.items()}, positions)

    def _check_age(self, series: _Series, now: float) -> None:
        if not series.newest() and now > self._max_age_s:
            raise BadInput(f"{series.label}: its header has no stamp, so its age is unknown")
        if (age := now - series.newest()) > self._max_age_s:
            raise BadInput(f"{series.label}: the newest is {age:.3f} s old; max_input_age_s is {self._max_age_s:g}")
        if -age > self._max_age_s:
            raise BadInput(f"{series.label}: its stamp is {-age:.3f} s in the future; check clocks and use_sim_time")

    def _at(self, series: _Series, seconds: float) -> float:
        stamp, position = series.nearest(seconds)
        if abs(stamp - seconds) > self._max_skew_s:
            raise BadInput(f"{series.label}: there is a gap in the {max(self._history_s):.2f} s of history needed")
        return position


def _seconds(message: Any) -> float:
    return message.header.stamp.sec + message.header.stamp.nanosec / 1e9
