"""Measures how far an engine is from eager torch, on the device that will serve."""

import math
from functools import partial

import torch
from torch import Tensor

from evenstep_engines.backends.base import Engine, GraphSpec
from evenstep_engines.events import Observer, OnDevice
from evenstep_engines.parity.probes import Call, engine_feed, planned_calls, probe
from evenstep_engines.parity.reference import run_reference
from evenstep_engines.parity.verdict import Check, Verdict
from evenstep_policy.errors import CheckpointError
from evenstep_policy.graphs import Shape, Tensors

FLOAT32_LIMIT = 1e-4
# A 16-bit engine may be this many times as far from float32 as eager bfloat16 is, within the two bounds.
BFLOAT16_FACTOR = 3.0
LOWEST_LIMIT, HIGHEST_LIMIT = 0.01, 0.3


def compare(engine: Engine, spec: GraphSpec, observer: Observer, on_device: OnDevice) -> Verdict:
    """Runs every planned shape of one graph."""
    phase, calls = f"verifying {spec.graph}", list(planned_calls(spec))
    observer.progress(phase, 0, len(calls))
    probes = {length: probe(spec, length) for length in {length for call in calls for length in call.lengths}}
    exact = run_reference(spec, "fp32", probes, engine.device, on_device)
    if not all(tensor.isfinite().all() for result in exact.values() for tensor in result.values()):
        raise CheckpointError(f"the weights give NaN or infinity in the {spec.graph} graph")
    # FP8 rounds so coarsely that the smallest difference upstream shows, even with float32 around it.
    is_exact = spec.precision == "fp32" and spec.scales is None
    rounded = None if is_exact else run_reference(spec, "bf16", probes, engine.device, on_device)
    limits = {
        (length, name): FLOAT32_LIMIT if rounded is None else _limit(distance(rounded[length][name], tensor))
        for length, result in exact.items()
        for name, tensor in result.items()
    }
    checks = []
    for call in calls:
        result = on_device(partial(_run, engine, call.shape, engine_feed(spec, call, probes)))
        checks.append(_check(spec, call, result, exact, limits))
        observer.progress(phase, len(checks), len(calls))
    return Verdict(checks)


def distance(actual: Tensor, expected: Tensor) -> float:
    """Relative L2, and infinite for anything that is not a number."""
    ratio = float((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))
    return ratio if math.isfinite(ratio) else math.inf


def _limit(bfloat16_error: float) -> float:
    return min(max(BFLOAT16_FACTOR * bfloat16_error, LOWEST_LIMIT), HIGHEST_LIMIT)


@torch.no_grad()
def _run(engine: Engine, shape: Shape, feed: Tensors) -> Tensors:
    engine.prepare(shape)
    result = engine.run(shape, {name: engine.upload(tensor) for name, tensor in feed.items()})
    return {name: tensor.cpu() for name, tensor in result.items()}


def _check(
    spec: GraphSpec, call: Call, result: Tensors, exact: dict[int, Tensors], limits: dict[tuple[int, str], float]
) -> Check:
    """Each row and output counts alone: 33 action tokens would vanish beside 3,060 video tokens."""
    measured = [
        (distance(row, exact[length][name]), limits[length, name])
        for name in spec.outputs(call.shape)
        for row, length in zip(result[name].chunk(len(call.lengths)), call.lengths, strict=True)
    ]
    error, limit = max(measured, key=lambda pair: pair[0] / pair[1])
    if spec.graph == "encode":
        return Check(str(call.shape), "image", [], error, limit)
    return Check(str(call.shape), spec.plan.route(call.shape.capacity).name, list(call.lengths), error, limit)
