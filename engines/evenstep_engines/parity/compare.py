"""Measures how far an engine is from eager torch at every planned shape and in whole requests, on its own device."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import numpy as np
import torch
from torch import Tensor

from evenstep_engines.backends.base import Engine
from evenstep_engines.build_spec import PolicyBuildSpec
from evenstep_engines.cache.verdict import Check, Verdict
from evenstep_engines.family import HostGraphs
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.observer import Observer, OnDevice
from evenstep_engines.parity.limits import (
    DRAWS_PER_ROUND,
    Errors,
    Reading,
    distance,
    errors,
    is_borderline,
    is_exact,
    needs_repeating,
    request_limit,
    shape_checks,
)
from evenstep_engines.parity.probes import Call, engine_feed, planned_calls
from evenstep_engines.parity.reference import run_reference
from evenstep_policy.errors import CheckpointError
from evenstep_policy.graphs import Shape, Tensors

MOST_ROUNDS = 4  # and one more, if the last has an outlier
_REQUESTS = 3  # where rounding makes the error vary


@dataclass(frozen=True)
class _Probe:
    feed: Tensors
    exact: Tensors
    eager: Mapping[str, Errors]  # by output; empty where the engine must equal float32


def compare_graphs(
    engine: Engine, specs: Sequence[GraphSpec], observer: Observer, on_device: OnDevice
) -> dict[str, Verdict]:
    """Shapes share scratch memory, across graphs too, so all are prepared before any is checked."""
    prepare_shapes(engine, specs, observer, on_device)
    # Float32's error is steady, so one draw decides. A second reverses the order, which a GPU can afford.
    draws = 1 if engine.device.type == "cpu" and all(map(is_exact, specs)) else DRAWS_PER_ROUND
    readings: dict[str, list[Reading]] = {spec.name: [] for spec in specs}
    calls = [(spec, call) for spec in specs for call in planned_calls(spec)]
    random.Random(0).shuffle(calls)
    for done in range(MOST_ROUNDS + 1):
        for reading in _measure(engine, calls, range(done * draws, (done + 1) * draws), observer, on_device):
            readings[reading.shape.name].append(reading)
        if any(needs_repeating(spec, call.shape, readings[spec.name]) for spec, call in calls):
            continue  # with the same calls in the same order, since another shape may have spoiled that row
        calls = [(spec, call) for spec, call in calls if is_borderline(spec, call.shape, readings[spec.name])]
        if not calls or done + 1 >= MOST_ROUNDS:
            break
    return {spec.name: _verdict(spec, readings[spec.name]) for spec in specs}


def compare_requests(build: PolicyBuildSpec, engine: Engine, observer: Observer, on_device: OnDevice) -> Check:
    """Checks the median request's actions against float32's. That has no FP8 rounding, so the error includes it.

    Unlike probes, requests give the denoiser the keys that the engine's own prefill made, and feed each step's error
    into the next. The sampler runs on the host for both sides, so they differ in the graphs alone.
    """
    exact = all(map(is_exact, build.specs))
    count, phase, total = 1 if exact else _REQUESTS, "verifying whole requests", 2 if exact else 3

    def answers(graphs: HostGraphs, done: int) -> tuple[list[Tensor], list[int]]:
        observer.progress(phase, done, total)
        return build.family.answer_requests(graphs, count)

    plain = [replace(spec, scales=None) for spec in build.specs]
    expected, lengths = answers(_reference(plain, "fp32", engine.device, on_device), 0)
    _require_finite(expected, "a whole request")
    eager = None
    if not exact:
        rounded, _ = answers(_reference(build.specs, "bf16", engine.device, on_device), 1)
        eager = list(map(distance, rounded, expected))
    served = HostGraphs(build.specs, lambda shape, feed: on_device(partial(run_from_host, engine, shape, feed)))
    measured = list(map(distance, answers(served, total - 1)[0], expected))
    observer.progress(phase, total, total)
    error = median(measured) if np.isfinite(measured).all() else np.inf
    return Check("requests", "all", lengths, error, request_limit(eager), "actions")


def _reference(specs: Sequence[GraphSpec], precision: str, device: torch.device, on_device: OnDevice) -> HostGraphs:
    by_name = {spec.name: replace(spec, precision=precision) for spec in specs}

    def reference(name: str, feeds: Sequence[Tensors]) -> list[Tensors]:
        return run_reference(by_name[name], precision, feeds, device, on_device)

    def run(shape: Shape, feed: Tensors) -> Tensors:
        rows = [{name: tensor.chunk(shape.rows)[row] for name, tensor in feed.items()} for row in range(shape.rows)]
        results = reference(shape.name, rows)
        return {name: torch.cat([result[name] for result in results]) for name in results[0]}

    return HostGraphs(list(by_name.values()), run, reference)


def prepare_shapes(engine: Engine, specs: Sequence[GraphSpec], observer: Observer, on_device: OnDevice) -> None:
    shapes = [shape for spec in specs for shape in spec.plan.shapes(spec.name)]
    observer.progress("preparing shapes", 0, len(shapes))
    for done, shape in enumerate(shapes, 1):
        on_device(partial(torch.no_grad()(engine.prepare), shape))
        observer.progress("preparing shapes", done, len(shapes))


@torch.no_grad()
def run_from_host(engine: Engine, shape: Shape, feed: Tensors) -> Tensors:
    result = engine.run(shape, {name: engine.upload(tensor) for name, tensor in feed.items()})
    return {name: tensor.cpu() for name, tensor in result.items()}


def _require_finite(tensors: Iterable[torch.Tensor], where: str) -> None:
    """Blames the weights for NaN or infinity in the reference, which is no engine's fault."""
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise CheckpointError(f"the weights give NaN or infinity in {where}")


def _measure(
    engine: Engine, calls: Sequence[tuple[GraphSpec, Call]], draws: range, observer: Observer, on_device: OnDevice
) -> Iterator[Reading]:
    """Makes the calls in order and then in reverse, so that each shape is checked after each other has run."""
    phase = "verifying shapes" if draws.start == 0 else f"verifying doubtful shapes, round {draws.start // len(draws)}"
    specs, total = {spec.name: spec for spec, _ in calls}, len(calls) * len(draws)
    observer.progress(phase, 0, total)
    probes = {}
    for graph, spec in specs.items():
        lengths = sorted({length for each, call in calls if each is spec for length in call.lengths})
        probes[graph] = _probes(spec, [(length, draw) for length in lengths for draw in draws], engine, on_device)
    order = [(spec, call, draw) for draw in draws for spec, call in (calls[::-1] if draw % 2 else calls)]
    for done, (spec, call, draw) in enumerate(order, 1):
        rows = {length: probes[spec.name][length, draw] for length in call.lengths}
        feed = engine_feed(spec, call, {length: row.feed for length, row in rows.items()})
        result = on_device(partial(run_from_host, engine, call.shape, feed))
        for name in spec.outputs(call.shape):
            for index, actual in enumerate(result[name].chunk(len(call.lengths))):
                row = rows[length := call.lengths[index]]
                measured = errors(spec, actual, row.exact[name])
                yield Reading(call.shape, index, length, name, measured, row.eager.get(name, Errors(0, 0, 0)), draw)
        observer.progress(phase, done, total)


def _probes(
    spec: GraphSpec, keys: Sequence[tuple[int, int]], engine: Engine, on_device: OnDevice
) -> dict[tuple[int, int], _Probe]:
    """By (length, draw). All go through the reference together, since each of its passes reads the whole tower."""
    feeds = [spec.probe(length, draw) for length, draw in keys]
    reference = partial(run_reference, feeds=list(map(spec.unpadded, feeds)), device=engine.device, on_device=on_device)
    exact = reference(spec, "fp32")
    _require_finite((tensor for result in exact for tensor in result.values()), f"the {spec.graph} graph")
    rounded: list[Tensors] = [{}] * len(feeds) if is_exact(spec) else reference(spec, "bf16")
    return {
        key: _Probe(feed, wanted, {name: errors(spec, eager[name], wanted[name]) for name in eager})
        for key, feed, wanted, eager in zip(keys, feeds, exact, rounded, strict=True)
    }


def _verdict(spec: GraphSpec, readings: Sequence[Reading]) -> Verdict:
    return Verdict([check for shape in spec.plan.shapes(spec.name) for check in shape_checks(spec, shape, readings)])
