"""Checks each chunk against the robot's limits before it is sent. This is not a safety-rated function."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from evenstep_client.protocol.messages import Request, Sample, Violation, state_key
from evenstep_client.protocol.proto import LIMIT_KINDS, ON_LIMIT
from evenstep_policy.errors import NonFiniteOutput
from evenstep_policy.observation import ActionChunk
from evenstep_policy.robots.base import WHOLE_STATE, Array, Column, RobotSpec, column_parts, with_nearest_signs
from evenstep_service.errors import ServingError
from evenstep_service.messages import state_of, violation_of

# Clamping aims inside a limit by the larger of these, so that rounding to float32 cannot cross it.
_MARGIN, _RELATIVE_MARGIN = 1e-6, 1e-7
_LAG_S = 0.2  # how far an arm may trail its committed targets, as time at top speed
_exceeded = partial(ServingError, "LIMIT_EXCEEDED")


class _Limits(NamedTuple):
    """Each array has a row's values, in their columns' units. Infinite where the column has no such limit."""

    lowest: Array
    highest: Array
    step: Array  # in one tick
    jump: Array
    lead: Array  # of a committed row over the arm
    paced: list[tuple[Column, slice]]  # the columns whose moves are limited


def why_not(mode: str, robot: RobotSpec) -> str | None:
    """Says what keeps `on_limit` from being `mode` for this robot."""
    if mode != "report" and not has_limits(robot):
        if any(column.is_quaternion for column in robot.columns):
            return "this policy gives end-effector poses, which have no joint limits to check; need report"
        return f"the server has no limits to check for {robot.name}; need report, or a server with --limits FILE"
    if mode == "clamp" and not robot.absolute:
        space = robot.action_space
        return f"the action space is {space}, and only absolute targets can be clamped; need report or refuse"
    return None


def check_samples(
    chunk: ActionChunk, request: Request, robot: RobotSpec, on_limit: str, count: Callable[[str], None]
) -> tuple[Sample, ...]:
    """Checks each sample as if it were the only one. If one is refused, all are."""
    if not chunk.other_samples:
        return (check_actions(chunk, request, robot, on_limit, count),)
    checked: list[Sample] = []
    try:
        for actions in chunk.samples:
            checked.append(check_actions(replace(chunk, actions=actions), request, robot, on_limit, count))
    except ServingError as error:
        if error.reason == "LIMIT_EXCEEDED":
            raise _exceeded(f"sample {len(checked)}: {error.problem}") from None
        raise
    return tuple(checked)


def spread_of(chunk: ActionChunk, robot: RobotSpec) -> Array:
    """Gives each value's standard deviation over the model's samples. Clamping would hide how unsure it is."""
    samples = [with_nearest_signs(robot.columns, each, chunk.actions) for each in chunk.samples]
    return np.std(samples, axis=0).astype(np.float32)


def check_actions(
    chunk: ActionChunk, request: Request, robot: RobotSpec, on_limit: str, count: Callable[[str], None]
) -> Sample:
    """Gives the actions to send, the worst breach of each kind in the model's chunk, and whether it was changed.

    Committed rows are never changed: the robot executes them whatever the reply says, so the rest continues from them.
    """
    if not np.isfinite(chunk.actions).all():
        raise NonFiniteOutput("the model produced NaN or infinity")
    mode = max(on_limit, request.on_limit or on_limit, key=ON_LIMIT.__getitem__)
    if cause := why_not(mode, robot):
        raise ServingError("INVALID_INPUT", f"got {mode}, but {cause}", "on_limit")
    if not has_limits(robot):
        return Sample(chunk.actions)
    limits = _limits_by_value(robot.columns, chunk.rate_hz)
    pose, rows = _pose(request, robot, limits, mode), chunk.actions.astype(np.float64)
    # `start` is where the robot is before the rows that the model chose, and `reach` how far the first may be from it.
    if request.committed_actions is not None and (first := len(request.committed_actions)):
        committed = _committed_violations(request.committed_actions.astype(np.float64), pose, robot, limits)
        start, reach, rows = rows[first - 1], limits.step, rows[first:]
    else:
        first, committed, start, reach = 0, (), np.where(np.isnan(pose), rows[0], pose), limits.jump
    moves = np.empty_like(rows)
    moves[0], moves[1:] = abs(rows[0] - start) - reach, abs(rows[1:] - rows[:-1]) - limits.step
    violations = _worst_of_each_kind(committed + _breaches(rows, moves, first, robot, limits))
    for violation in violations:
        count(violation.kind)
    if not violations or mode == "report":
        return Sample(chunk.actions, violations)
    if committed:
        breaches = "; ".join(map(str, committed))
        raise _exceeded(f"the committed actions break the limits and cannot be clamped: {breaches}")
    if mode == "refuse":
        raise _exceeded("the actions were refused: " + "; ".join(map(str, violations)))
    actions = np.vstack([chunk.actions[:first], _clamped(rows, start, reach, robot, limits)])
    return Sample(actions, violations, clamped=True)


def has_limits(robot: RobotSpec) -> bool:
    return any(column.limits or column.max_velocity or column.max_jump for column in robot.columns)


@lru_cache(maxsize=64)
def _limits_by_value(columns: tuple[Column, ...], rate_hz: float) -> _Limits:
    def row(values: Callable[[Column], Any], otherwise: float) -> Array:
        return np.concatenate([values(column) or [otherwise] * column.width for column in columns], dtype=np.float64)

    velocity, jump = row(lambda column: column.max_velocity, np.inf), row(lambda column: column.max_jump, np.nan)
    step = velocity / rate_hz
    return _Limits(
        lowest=row(lambda column: column.limits and column.limits[0], -np.inf),
        highest=row(lambda column: column.limits and column.limits[1], np.inf),
        step=step,
        jump=np.where(np.isnan(jump), step, jump),
        lead=np.fmax(step, jump) + _LAG_S * velocity,
        paced=[(column, part) for column, part in column_parts(columns) if column.max_velocity or column.max_jump],
    )


def _pose(request: Request, robot: RobotSpec, limits: _Limits, mode: str) -> Array:
    """The present state of the columns whose moves are limited; NaN for the others, and where the request has none.

    A policy that takes no state has not checked it.
    """
    state, pose = state_of(request, robot), np.full(robot.width, np.nan)
    if robot.state_width:  # its values are not a row's, so only a column that comes by name says where it is
        state.pop(WHOLE_STATE, None)
    is_whole = not robot.state_width and (WHOLE_STATE in state or not any(each.name in state for each in robot.columns))
    for column, part in limits.paced:
        name, width = (WHOLE_STATE, robot.width) if is_whole else (column.name, column.width)
        if name not in state or not len(state[name]):
            if mode != "report":
                key = {own: key for key, own in robot.openpi_keys.items()}.get(column.name, state_key(name))
                need = f"need it to check the first action, as on_limit is {mode}"
                raise ServingError("INVALID_INPUT", f"missing; {need}", key)
        elif (present := state[name][-1]).shape != (width,) or not np.isfinite(present).all():
            need = f"need {width} finite values to check the first action"
            raise ServingError("INVALID_INPUT", f"got {np.size(present)} values, {need}", state_key(name))
        else:
            pose[part] = present[part] if is_whole else present
    return pose


def _committed_violations(rows: Array, pose: Array, robot: RobotSpec, limits: _Limits) -> tuple[Violation, ...]:
    """Measures each row from an arm that leaves the observed pose and chases the rows at top speed.

    Honest rows lead the pose, and a client's fade adds to their steps. This allows for both, but only once: allowing
    each step some slack would let a long prefix carry the chunk anywhere.
    """
    arm, moves = np.where(np.isnan(pose), rows[0], pose), np.empty_like(rows)
    for index, row in enumerate(rows):
        moves[index] = abs(row - arm) - limits.lead
        arm = row.clip(arm - limits.step, arm + limits.step)
    return _breaches(rows, moves, 0, robot, limits)


def _breaches(rows: Array, moves: Array, first: int, robot: RobotSpec, limits: _Limits) -> tuple[Violation, ...]:
    """`moves` is by how much the move to each row is too long, and `first` is the chunk's index of rows[0]."""
    jumps = 0 if first else 1  # after committed rows, the first move is a step like any other
    excesses = (
        ("range", first, np.maximum(limits.lowest - rows, rows - limits.highest)),
        ("step", first + jumps, moves[jumps:]),
        ("jump", 0, moves[:jumps]),
    )
    found = []
    for kind, offset, excess in excesses:
        if excess.size and (worst := excess.item(index := int(excess.argmax()))) > 0:
            action, value = divmod(index, rows.shape[1])
            found.append(violation_of(robot, kind, offset + action, value, worst))
    return tuple(found)


def _worst_of_each_kind(violations: tuple[Violation, ...]) -> tuple[Violation, ...]:
    worst = {each.kind: each for each in sorted(violations, key=lambda each: each.excess_rad)}
    return tuple(worst[kind] for kind in LIMIT_KINDS if kind in worst)


def _clamped(rows: Array, previous: Array, reach: Array, robot: RobotSpec, limits: _Limits) -> Array:
    """Each value follows its targets as closely as its range and speed allow.

    A first row that is beyond the lead which `max_jump` allows gets no lead, and is approached at top speed.
    """
    if (abs(rows[0] - previous) > reach).any():
        reach = np.minimum(reach, limits.step)
    result = np.empty(rows.shape, np.float32)
    for index, row in enumerate(rows):
        low, high = np.maximum(limits.lowest, previous - reach), np.minimum(limits.highest, previous + reach)
        margin = np.maximum(_MARGIN, _RELATIVE_MARGIN * abs(row.clip(low, high)))
        low, high = low + margin, high - margin
        if index == 0 and (low > high).any():
            at = int((low - high).argmax())
            stuck = violation_of(robot, "range", 0, at, previous[at])
            where = f"{stuck.place} starts at {stuck.amount(4)}"
            raise _exceeded(f"cannot clamp: {where}, too far outside its range to return in a tick")
        result[index] = np.minimum(np.maximum(row, low), high)
        previous, reach = result[index], limits.step
    return result
