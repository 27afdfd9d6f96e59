"""Joins a new chunk of targets to where the robot is going, or to where it stands. It has no state and no clock."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep_client._limits import Limits
from evenstep_client.protocol.droid import RowLayout

_REJOIN_TICKS = 15  # to close the gap to a robot that is not where its chunk begins, if no top speed is known
_INSIDE = 1 - 1e-4  # of a limit, so that rounding to float32 cannot cross it
_STALL_SLACK = 1.5  # of how far a value was short of its target when a hold began, for noise and a soft object


@dataclass(frozen=True)
class Seam:
    """Each `from_` method gives the rows to hand out for `chunk[skip:]`. Poses have NaN for what was not measured."""

    chunk: NDArray[Any]
    skip: int  # rows handed out since its observation
    limits: Limits
    fade_ticks: int

    def from_plan(self, last: NDArray[Any], old: NDArray[Any]) -> NDArray[Any]:
        """For a robot that got the row `last` a tick ago, and would have gone on with `old`."""
        if not len(old):
            old = carry_on(last, self.chunk[self.skip - 1 :], self.limits.layout) if self.skip else self._still(last)
        return self._bounded(self._faded(old, self.chunk[self.skip :]), last)

    def from_start(self, seen: NDArray[Any], pose: NDArray[Any]) -> NDArray[Any]:
        """An episode's first chunk, for a robot that may have moved since it was `seen`.

        The first row may lead the pose by a jump. One that asks for more gets no lead, and is approached at top speed.
        """
        limits, is_still = self.limits, np.array_equal(seen, pose, equal_nan=True)
        first = self.chunk[0].clip(limits.lowest, limits.highest)
        seen, pose = (np.where(np.isnan(each), first, each) for each in (seen, pose))
        rows = self.chunk if is_still else self._rejoined(pose, seen)
        may_lead = (abs(rows[0] - pose) <= limits.jump).all()
        return self._bounded(rows, pose, limits.jump if may_lead else np.minimum(limits.jump, limits.step))

    def from_rest(self, last: NDArray[Any], pose: NDArray[Any], held: NDArray[Any] | None) -> NDArray[Any]:
        """For a robot that has had no new row since `last`, and may have been moved from where it was first `held`."""
        if np.isnan(pose).all():
            return self._bounded(self._faded(self._still(last), self.chunk[self.skip :]), last)
        if held is not None and not self.limits.layout.quaternion:  # a part of a quaternion says nothing
            # What was short of its target all along, as fingers on an object are, was not moved there.
            gap, first_gap = pose - last, held - last
            pose = np.where((gap * first_gap > 0) & (abs(gap) <= _STALL_SLACK * abs(first_gap)), last, pose)
        pose, jump = np.where(np.isnan(pose), last, pose), self.limits.jump * _INSIDE
        # Trailing is not being moved. By the whole limit, since `last` may itself have been clipped to `jump`.
        start = np.where(np.isfinite(jump) & (abs(last - pose) <= self.limits.jump), last, pose)
        rows = self._faded(self._still(start), self._rejoined(start, self._row_before))
        rows[0] = rows[0].clip(pose - jump, pose + jump)
        return self._bounded(rows, start)

    @property
    def _row_before(self) -> NDArray[Any]:
        return self.chunk[max(self.skip - 1, 0)]

    def _faded(self, old: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
        return blend(old, new, self.fade_ticks, self.limits.layout)

    def _still(self, row: NDArray[Any]) -> NDArray[Any]:
        return np.tile(row, (self.fade_ticks, 1))

    def _rejoined(self, start: NDArray[Any], expected: NDArray[Any]) -> NDArray[Any]:
        """Values with no top speed set out from `start` rather than `expected`, and lose that offset slowly."""
        rows = self.chunk[self.skip :]
        shifted = carry_on(start, np.vstack([expected, rows]), self.limits.layout)
        return np.where(np.isinf(self.limits.step), blend(shifted, rows, _REJOIN_TICKS, self.limits.layout), rows)

    def _bounded(self, rows: NDArray[Any], previous: NDArray[Any], first_reach: Any = None) -> NDArray[Any]:
        """Follows `rows` from `previous` as closely as range and speed allow. Once it has caught up, they pass."""
        limits, result = self.limits, np.empty(rows.shape, np.float32)
        reach = limits.step if first_reach is None else first_reach
        rows = np.where(limits.turns, self.chunk[self.skip :], rows)  # a straight fade from q to -q passes through zero
        for index, row in enumerate(rows.clip(limits.lowest, limits.highest).astype(np.float32)):
            move = row.astype(np.float64) - previous
            result[index] = np.where(abs(move) <= reach, row, previous + move.clip(-reach, reach) * _INSIDE)
            previous, reach = result[index], limits.step
        return result


def blend(old: NDArray[Any], new: NDArray[Any], ticks: int, layout: RowLayout) -> NDArray[Any]:
    """`new`, with its first `ticks` rows faded in from `old`. Both are targets, and start at the same tick."""
    count = min(ticks, len(new))
    if not count:
        return new
    if len(old) < count:  # padding `old` with its last row would brake a robot whose two plans agree
        old = np.concatenate([old, carry_on(old[-1], new[len(old) - 1 :], layout)])
    old = old[:count]
    weights = (np.arange(1, count + 1) / (ticks + 1))[:, None]
    blended = new.copy()
    blended[:count, layout.faded] = (old + weights * (new[:count] - old))[:, layout.faded]
    if part := layout.quaternion:
        blended[:count, part] = _slerp(old[:, part], new[:count, part], weights)
    return blended


def carry_on(last: NDArray[Any], new: NDArray[Any], layout: RowLayout) -> NDArray[Any]:
    """Rows to follow `last` that move as `new` does. `new[0]` is for the same tick as `last`, and gives no row."""
    # Kept within what the plans reach, so that the offset cannot push a joint past a limit that both respect.
    rows = np.clip(new[1:] + (last - new[0]), np.minimum(new.min(0), last), np.maximum(new.max(0), last))
    if part := layout.quaternion:
        turns = _product(_unit(new[1:, part]), _unit(new[:1, part]) * [-1, -1, -1, 1])
        rows[:, part] = _product(turns, last[None, part])
    return rows


def brake(last: NDArray[Any], plan: NDArray[Any], ticks: int, layout: RowLayout) -> NDArray[Any]:
    """`ticks` rows to follow `last` along `plan`, each a smaller part of a step. What is not faded stays as it is."""
    if not len(plan):
        return plan
    path = np.vstack([last, plan]).astype(np.float64)
    counts = np.arange(1, ticks + 1)
    travel = np.minimum(counts - counts * (counts + 1) / (2 * (ticks + 1)), len(plan))  # in rows of `path`
    before = np.minimum(travel.astype(int), len(plan) - 1)
    start, end, weights = path[before], path[before + 1], (travel - before)[:, None]
    rows = start + weights * (end - start)
    if part := layout.quaternion:
        rows[:, part] = _slerp(start[:, part], end[:, part], weights)
    braked = np.tile(last, (ticks, 1)).astype(np.float32)
    braked[:, layout.faded] = rows[:, layout.faded]
    return braked


def _product(left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
    """Of rows of quaternions x, y, z, w: the rotation `right`, then `left`."""
    vector = left[:, 3:] * right[:, :3] + right[:, 3:] * left[:, :3] + np.cross(left[:, :3], right[:, :3])
    scalar = left[:, 3] * right[:, 3] - np.sum(left[:, :3] * right[:, :3], axis=1)
    return np.column_stack([vector, scalar])


def _slerp(start: NDArray[Any], end: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    start, end = _unit(start), _unit(end)
    cosine = np.sum(start * end, axis=1, keepdims=True)
    start = np.where(cosine < 0, -start, start)  # q and -q are one rotation; this takes the short way round
    angle = np.arccos(np.minimum(np.abs(cosine), 1)) / np.pi
    # t * sinc(t * angle) is proportional to the usual sin(t * angle), and stays defined where the angle is zero.
    return _unit((1 - weights) * np.sinc((1 - weights) * angle) * start + weights * np.sinc(weights * angle) * end)


def _unit(quaternions: NDArray[Any]) -> NDArray[Any]:
    return quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)
