"""Converts a robot's state and its history between arrays over time and `RobotState` messages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep_client.protocol import droid
from evenstep_client.protocol.messages import (
    MAX_NAMED_VALUES,
    MAX_STATE_ROWS,
    MAX_STATE_WIDTH,
    STATE,
    WHOLE_STATE,
    InputError,
    Request,
    check_names,
    check_state_width,
    name_of,
    state_key,
)
from evenstep_client.v1 import policy_pb2 as pb


def write_states(observation: pb.Observation, request: Request) -> None:
    series = {key: rows.tolist() for key, rows in request.state.items()}
    for age in range(max(map(len, series.values()), default=0), 0, -1):
        state = observation.state if age == 1 else observation.history.add()
        for key, values in ((key, rows[-age]) for key, rows in series.items() if age <= len(rows)):
            if key in droid.STATE_FIELDS:
                droid.write_part(state, key, values)
            else:
                (state if key == STATE else state.columns.add(name=name_of(key))).values.extend(values)


def read_states(observation: pb.Observation) -> dict[str, NDArray[Any]]:
    if len(observation.history) >= MAX_STATE_ROWS:
        raise InputError("history", f"got {len(observation.history)} states, need fewer than {MAX_STATE_ROWS}")
    steps = [_by_key(state) for state in (*observation.history, observation.state)]
    present = steps[-1]
    for index, step in enumerate(steps):
        if gone := step.keys() - present.keys():
            raise InputError(min(gone), f"got it in history[{index}] but not in state, need it in each")
    stacked = {key: _stack(key, [step.get(key, ()) for step in steps]) for key in present}
    return {key: rows for key, rows in stacked.items() if rows is not None}


def _by_key(state: pb.RobotState) -> dict[str, Sequence[float]]:
    entries: list[tuple[str, Sequence[float]]] = [(column.name, column.values) for column in state.columns]
    if state.values:
        entries.append((WHOLE_STATE, state.values))
    check_names(STATE, [name for name, _ in entries], MAX_NAMED_VALUES)
    check_state_width(sum(len(values) for _, values in entries))
    return droid.read_state(state) | {state_key(name): values for name, values in entries if values}


def _stack(key: str, rows: Sequence[Sequence[float]]) -> NDArray[Any] | None:
    """One quantity over time. It may start late, but a gap would shift earlier rows to the wrong tick."""
    first = next((index for index, row in enumerate(rows) if len(row)), None)
    if first is None:
        return None
    width = len(rows[first])
    if width > MAX_STATE_WIDTH:
        raise InputError(key, f"got {width} values in one state, need at most {MAX_STATE_WIDTH}")
    for index in range(first, len(rows)):
        if len(rows[index]) != width:
            where = "state" if index == len(rows) - 1 else f"history[{index}]"
            problem = f"got {len(rows[index])} values in {where} but {width} in history[{first}], need the same in each"
            raise InputError(key, problem)
    return np.array([list(row) for row in rows[first:]], np.float64)
