"""The calls of a real request, kept so that each can be timed alone, and the statistics that every part reports."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from evenstep_engines.costs import Clock
from evenstep_engines.observer import Observer
from evenstep_engines.startup.policy import LoadedPolicy
from evenstep_policy.graphs import Shape, Tensors
from evenstep_policy.observation import Observation
from evenstep_policy.settings import Sampling

SEED = 0

Result = dict[str, Any]  # JSON values
T = TypeVar("T")


class Call(NamedTuple):
    shape: Shape
    again: Callable[[], Tensors]


def first_calls(loaded: LoadedPolicy, observation: Observation) -> dict[str, Call]:
    """Keeps a request's calls by graph, up to the first denoise pass. That is unguided, so that it has one row."""
    graphs, calls = loaded.graphs, dict[str, Call]()

    class Keeper(Observer):
        def graph_call(self, shape: Shape, feed: Tensors) -> AbstractContextManager[None]:
            kept = {name: tensor.clone() for name, tensor in feed.items()}
            calls[shape.graph] = Call(shape, partial(graphs.run, shape, kept))
            return nullcontext()

    job = loaded.policy.prepare(observation, SEED, Sampling(guidance=1))
    graphs.observers.append(Keeper())
    try:
        while "denoise" not in calls:
            loaded.policy.step([job])
    finally:
        graphs.observers.pop()
    return calls


def take_turns(contenders: Mapping[str, Callable[[], T]], repeats: int) -> dict[str, list[T]]:
    """Calls each `repeats` times, in an order that reverses each round, so that drift touches all of them alike."""
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for turn in range(repeats):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def alternate(clock: Clock, contenders: Mapping[str, Callable[[], Any]], repeats: int) -> Result:
    """Times warm contenders in turns, and returns a summary for each."""
    timed = {name: partial(clock.time, work) for name, work in contenders.items()}
    return {name: summary(seconds) for name, seconds in take_turns(timed, repeats).items()}


def summary(seconds: Sequence[float]) -> Result:
    p50, p90, p99 = np.percentile(seconds, (50, 90, 99)).tolist()
    return {"p50_s": p50, "p90_s": p90, "p99_s": p99, "samples_s": list(seconds)}


def ratio(above: Result, below: Result) -> float:
    """Divides one summary's median by another's."""
    return float(above["p50_s"] / below["p50_s"])
