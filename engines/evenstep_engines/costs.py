"""The table of measured device time for each planned shape: how it is measured, stored and checked."""

import json
import math
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from evenstep_engines.cache.identity import Identity, differing_field
from evenstep_engines.observer import Observer
from evenstep_engines.parity.probes import Call, engine_feed
from evenstep_engines.runner import GraphRunner
from evenstep_engines.store import write_whole
from evenstep_policy.errors import SettingsError
from evenstep_policy.graphs import Shape, Tensors

COSTS_VERSION = 1
_TIMINGS = ("cuda_events", "wall_clock")
_MAX_FILE_BYTES = 16 << 20

Costs = Mapping[Shape, float]  # seconds


class CostTable(NamedTuple):
    seconds: Costs
    stored: Mapping[str, Any]  # the whole file, in which the service keeps costs of its own


class Clock:
    """CUDA events on a GPU, where the host runs ahead of the work; the wall clock elsewhere."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self.name = "cuda_events" if self._on_gpu else "wall_clock"

    def mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, start: Any, end: Any) -> float:
        if not self._on_gpu:
            return float(end - start)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def time(self, work: Callable[[], Any]) -> float:
        """Engines order their own stream with the caller's, so events on the caller's enclose their work."""
        if self._on_gpu:
            torch.cuda.synchronize()
        start = self.mark()
        work()
        return self.between(start, self.mark())


def measure_costs(
    graphs: GraphRunner, identities: Mapping[str, Identity], repeats: int, observer: Observer
) -> dict[str, Any]:
    """Measures the table, as it is stored. Shapes take turns, so that a slow spell of the machine touches all alike."""
    shapes, clock = graphs.plan.shapes(), Clock(graphs.device)
    feeds = {shape: _feed(graphs, shape) for shape in shapes}
    samples: dict[Shape, list[float]] = {shape: [] for shape in shapes}
    for done, shape in enumerate(shapes * repeats, 1):
        samples[shape].append(clock.time(partial(graphs.run, shape, feeds[shape])))
        observer.progress("timing shapes", done, len(shapes) * repeats)
    rows = [
        {
            "shape": _stored(shape),
            "identity": _timed_identity(identities.get(shape.name, identities[shape.graph])),
            "timing": clock.name,
            "samples_s": seconds,
            "median_s": median(seconds),
        }
        for shape, seconds in samples.items()
    ]
    return {"version": COSTS_VERSION, "rows": rows}


def write_costs(path: Path, table: Mapping[str, Any]) -> None:
    try:
        write_whole(path, json.dumps(table, indent=1) + "\n", hidden=True)
    except OSError as error:
        raise SettingsError(f"cannot write {path}: {error.strerror}") from None


def read_costs(path: Path, identities: Mapping[str, Identity], shapes: Sequence[Shape]) -> CostTable:
    """Loads a table, which must describe exactly these engines and shapes."""
    try:
        with path.open("rb") as file:
            table = json.loads(file.read(_MAX_FILE_BYTES))
        return CostTable(_checked(table, identities, shapes), table)
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        problem = f"is not JSON ({error})"
    except ValueError as error:
        problem = str(error)
    raise SettingsError(f"the cost table {path} {problem}; measure one with `evenstep bench --save`")


def _checked(table: Any, identities: Mapping[str, Identity], shapes: Sequence[Shape]) -> Costs:
    if not isinstance(table, dict) or table.get("version") != COSTS_VERSION:
        got = table.get("version") if isinstance(table, dict) else None
        raise ValueError(f"has version {got!r:.20}, and this evenstep reads version {COSTS_VERSION}")
    rows, costs = table.get("rows"), dict[Shape, float]()
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise ValueError("has no list of rows")
    wanted = {graph: _timed_identity(identity) for graph, identity in identities.items()}
    for row in rows:
        _check_identity(row, wanted)
        shape = next((each for each in shapes if _stored(each) == row.get("shape")), None)
        if shape is None:
            raise ValueError(f"has a row for {row.get('shape')!r:.80}, which is not a planned shape")
        if shape in costs:
            raise ValueError(f"has duplicate rows for {shape}")
        if row.get("timing") not in _TIMINGS:
            raise ValueError(f"has timing {row.get('timing')!r:.40} for {shape}, need {' or '.join(_TIMINGS)}")
        if row["timing"] != rows[0]["timing"]:
            raise ValueError(f"has mixed timing methods: {rows[0]['timing']} and, for {shape}, {row['timing']}")
        costs[shape] = _checked_median(shape, row)
    if missing := [shape for shape in shapes if shape not in costs]:
        raise ValueError(f"is missing the row for {missing[0]}, and nothing is extrapolated")
    return costs


def _stored(shape: Shape) -> dict[str, Any]:
    return {name: value for name, value in shape._asdict().items() if value != ""}


def _check_identity(row: dict[str, Any], wanted: Mapping[str, Identity]) -> None:
    shape, stored = row.get("shape"), row.get("identity")
    graph, variant = (shape.get("graph"), shape.get("variant")) if isinstance(shape, dict) else (None, None)
    identity = wanted.get(f"{graph}-{variant}", wanted.get(str(graph)))  # an exact variant has its graph's
    if identity is None or not isinstance(stored, dict):
        raise ValueError(f"has a row without a known graph or an identity: {shape!r:.80}")
    if name := differing_field(stored, identity):
        raise ValueError(f"has another identity: {name} was {stored.get(name)!r:.80} and is {identity.get(name)!r:.80}")


def _checked_median(shape: Shape, row: dict[str, Any]) -> float:
    samples = row.get("samples_s")
    stated: Any = row.get("median_s")
    if not isinstance(samples, list) or not samples:
        raise ValueError(f"has no samples for {shape}")
    for value in (*samples, stated):
        if type(value) not in (int, float) or not 0 < value < 1e9:
            raise ValueError(f"has {value!r:.40} for {shape}, need positive and finite seconds")
    if not math.isclose(stated, median(samples), rel_tol=1e-6):
        raise ValueError(f"has a median for {shape} that is not the median of its samples")
    return float(median(samples))


def _timed_identity(identity: Identity) -> Identity:
    """An engine for the CPU runs on any processor of its kind, but not equally fast."""
    if not identity["device"].startswith("CPU"):
        return identity
    return {**identity, "processor": processor_name(), "threads": torch.get_num_threads()}


def processor_name() -> str:
    model = None
    with suppress(OSError):
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.processor()


def _feed(graphs: GraphRunner, shape: Shape) -> Tensors:
    """Not zeros, which draw less power and so let a GPU run faster than it would in service."""
    spec, length = graphs.specs[shape.name], shape.capacity
    feed = engine_feed(spec, Call(shape, (length,) * shape.rows), {length: spec.probe(length, loud=False)})
    return {name: graphs.upload(tensor) for name, tensor in feed.items()}
