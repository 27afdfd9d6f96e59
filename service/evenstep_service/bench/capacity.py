"""How many robots one replica serves, from measured costs alone."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from evenstep_policy.errors import SettingsError

if TYPE_CHECKING:
    from evenstep_policy.graphs import Shape


class ServerCosts(NamedTuple):
    """What a request costs besides its graphs."""

    overhead_s: float = 0.0  # before its first graph and after its last, as a client on the same machine sees it
    between_graphs_s: float = 0.0  # from the end of one call to the start of the next


class Capacity(NamedTuple):
    request_s: float  # device time for one request alone
    shared_request_s: float  # its share when requests are batched wherever that is faster
    robots: int  # even if they all ask at the same moment
    robots_if_staggered: int  # if they ask at evenly spread moments


_GRAPHS_ONLY = ServerCosts()


def capacity(
    shapes: Sequence["Shape"],
    costs: Mapping["Shape", float],
    replan_hz: float,
    deadline_s: float,
    server: ServerCosts = _GRAPHS_ONLY,
    on_cpu: bool = False,
    headroom: float = 0.0,
) -> Capacity:
    """Counts the robots that fit. `shapes` are one request's calls, and `headroom` is the share of time left free."""
    # The scheduler starts a request beside others only if its widest call, the guided one, fits in with theirs.
    passes = [shape for shape in shapes if shape.graph == "denoise"]
    group = min(max(other.rows for other in _alike(shape, costs)) // shape.rows for shape in passes)
    alone, shared = sum(costs[each] for each in shapes), sum(_cheapest_share(each, costs, group) for each in shapes)
    # A GPU works on one request while the host receives another. On the CPU both need the same cores.
    competing, overlapping = (server.overhead_s, 0.0) if on_cpu else (0.0, server.overhead_s)
    extra, window = competing + server.between_graphs_s * len(shapes), deadline_s - overlapping
    if alone + extra > window:
        return Capacity(alone, shared, 0, 0)
    window, period = window * (1 - headroom), (1 - headroom) / replan_hz
    together = math.floor(min(window, period) / (shared + extra))
    return Capacity(alone, shared, together, max(together, math.floor(period / (alone + extra))))


def server_costs(table: Mapping[str, Any], path: Path) -> tuple[ServerCosts, bool]:
    """Reads them from a table that `read_costs` has accepted, and says whether it was measured on a CPU."""
    names, stored = ServerCosts._fields, table.get("server", _GRAPHS_ONLY._asdict())
    values = [stored.get(name) if isinstance(stored, dict) else None for name in names]
    if not all(isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e9 for value in values):
        raise SettingsError(f"the cost table {path} has server {stored!r:.80}, need {' and '.join(names)} in seconds")
    return ServerCosts(**{name: stored[name] for name in names}), table["rows"][0]["timing"] == "wall_clock"


def _alike(shape: "Shape", costs: Mapping["Shape", float]) -> list["Shape"]:
    return [other for other in costs if (other.name, other.capacity) == (shape.name, shape.capacity)]


def _cheapest_share(shape: "Shape", costs: Mapping["Shape", float], group: int) -> float:
    """Of the calls that hold a whole number of requests at this step, up to `group`."""
    return min(
        costs[other] * shape.rows / other.rows
        for other in _alike(shape, costs)
        if other.rows % shape.rows == 0 and other.rows <= group * shape.rows
    )
