"""Takes a vectorised simulator's dict of stacked arrays apart, and stacks the results."""

from collections.abc import Mapping, Sequence
from typing import Any

import grpc
import numpy as np

from evenstep_client._errors import PolicyError
from evenstep_client.protocol.messages import COMMITTED, PREVIOUS, InputError
from evenstep_client.protocol.openpi import is_sensed
from evenstep_client.protocol.options import NESTED, OPTIONS, is_observation

Result = dict[str, Any]
Outcome = Result | PolicyError

_BLOCKS = (COMMITTED, PREVIOUS, "noise")  # rows of values, for each environment
_ONE_OR_EACH = ("prompt", "task", "committed_action_space", *OPTIONS)
_SHARED = ("action_space", "rate_hz")  # of a result


def unstack(stacked: Mapping[str, Any], options: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Gives each environment's observation, with the options that are stacked too, and then the other options."""
    own = {name: value for name, value in options.items() if name in OPTIONS and _length(value) is not None}
    stacked = own | {key: each for key, each in stacked.items() if each is not None and not is_observation(key, each)}
    first = next(filter(is_sensed, stacked), None)
    if first is None or not (count := _length(stacked[first])):
        need = "need images and a state with the environments on their first axis, or a list of dicts"
        raise InputError(first or "observations", f"got no environments, {need}")
    return _split(stacked, count, first), {name: value for name, value in options.items() if name not in own}


def _split(stacked: Mapping[str, Any], count: int, first: str) -> list[dict[str, Any]]:
    columns: dict[str, Any] = {}
    for key, value in stacked.items():
        # A whole stack of images or states would pass for one environment's history.
        length, is_own = _length(value), is_sensed(key) or key in _BLOCKS
        if key == NESTED and isinstance(value, Mapping):
            columns[key] = _split({name: each for name, each in value.items() if each is not None}, count, first)
        elif not is_own and key not in _ONE_OR_EACH:  # a label or an unknown key, which may be anything
            columns[key] = value if length == count else [value] * count
        elif length == count:
            columns[key] = _on_host(value)
        elif not is_own and length in (None, 1):
            columns[key] = [value if length is None else value[0]] * count
        else:
            got = f"one {type(value).__name__}" if length is None else f"{length} along its first axis"
            raise InputError(key, f"got {got}, need an entry for each of the {count} environments in {first}")
        if key in _BLOCKS and any(_length(block) and _length(block[0]) is None for block in columns[key]):
            raise InputError(key, "got one row for an environment, need [environments, rows, width]")
    return [{key: column[index] for key, column in columns.items()} for index in range(count)]


def _length(value: Any) -> int | None:
    """Measures the first axis. Text, a file's bytes and a number have none."""
    return len(value) if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0 else None


def _on_host(value: Any) -> Any:
    """Copies a torch tensor from its device in one piece. numpy has no bfloat16."""
    if not hasattr(value, "detach"):
        return value
    return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)


def stack(outcomes: Sequence[Outcome]) -> Result:
    """Raises unless every environment was answered, since no value could safely stand in for missing actions."""
    results = [each for each in outcomes if not isinstance(each, PolicyError)]
    for index, each in enumerate(outcomes):
        if isinstance(each, PolicyError):
            where = f"environment {index} ({len(outcomes) - len(results)} of {len(outcomes)} failed)"
            raise PolicyError(each.code(), f"{where}: {each.details()}", each.reason)
    for index, each in enumerate(results):
        if _form(each) != _form(results[0]):
            details = f"environment {index}: got {_form(each)} after {_form(results[0])}, which do not stack"
            raise PolicyError(grpc.StatusCode.INVALID_ARGUMENT, f"{details}; need a list of dicts", "INVALID_INPUT")
    lists = {key: [each[key] for each in results] for key in results[0]}
    arrays = {key: np.stack(values) for key, values in lists.items() if isinstance(values[0], np.ndarray)}
    return lists | arrays | {key: results[0][key] for key in _SHARED}


def _form(result: Result) -> dict[str, Any]:
    shapes = {key: value.shape for key, value in result.items() if isinstance(value, np.ndarray)}
    return shapes | {key: result[key] for key in _SHARED}
