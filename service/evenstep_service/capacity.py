"""How many robots one replica serves, from measured costs alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evenstep_policy.graphs import Shape


@dataclass(frozen=True)
class Capacity:
    request_s: float  # device time for one request alone
    shared_request_s: float  # its share when requests are batched wherever that is faster
    robots: int  # even if they all ask at the same moment
    robots_if_staggered: int  # if they ask at evenly spread moments, with the device always busy


def capacity(
    shapes: Sequence["Shape"], costs: Mapping["Shape", float], replan_hz: float, deadline_s: float
) -> Capacity:
    """`shapes` are the calls of one request."""
    alone, shared = sum(costs[shape] for shape in shapes), sum(_cheapest_share(shape, costs) for shape in shapes)
    if alone > deadline_s:
        return Capacity(alone, shared, 0, 0)
    together = math.floor(min(deadline_s, 1 / replan_hz) / shared)
    return Capacity(alone, shared, together, max(together, math.floor(1 / replan_hz / alone)))


def _cheapest_share(shape: "Shape", costs: Mapping["Shape", float]) -> float:
    """Of the calls that hold a whole number of requests at this step."""
    return min(
        seconds * shape.rows / other.rows
        for other, seconds in costs.items()
        if (other.graph, other.capacity) == (shape.graph, shape.capacity) and other.rows % shape.rows == 0
    )
