"""Whole requests, from an image and a sentence to actions, through the engine and through the reference.

Unlike probes, they give the denoiser the keys that the engine's own prefill made, and feed each step's error into the
next. The sampler runs on the host for both sides, so they differ in the graphs alone.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import torch
from torch import Tensor

from evenstep_engines.backends.base import Engine
from evenstep_engines.build_spec import PolicyBuildSpec
from evenstep_engines.cache.verdict import Check
from evenstep_engines.family import HostGraphs
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.observer import Observer, OnDevice
from evenstep_engines.parity.compare import require_finite, run_from_host
from evenstep_engines.parity.distances import distance
from evenstep_engines.parity.limits import is_exact, request_limit
from evenstep_engines.parity.reference import run_reference
from evenstep_policy.graphs import Shape, Tensors

_REQUESTS = 3  # where rounding makes the error vary


def compare_requests(build: PolicyBuildSpec, engine: Engine, observer: Observer, on_device: OnDevice) -> Check:
    """Checks the median request's actions against float32's. That has no FP8 rounding, so the error includes it."""
    exact = all(map(is_exact, build.specs))
    count, phase, total = 1 if exact else _REQUESTS, "verifying whole requests", 2 if exact else 3

    def answers(graphs: HostGraphs, done: int) -> tuple[list[Tensor], list[int]]:
        observer.progress(phase, done, total)
        return build.family.answer_requests(graphs, count)

    plain = [replace(spec, scales=None) for spec in build.specs]
    expected, lengths = answers(_reference(plain, "fp32", engine.device, on_device), 0)
    require_finite(expected, "a whole request")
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
