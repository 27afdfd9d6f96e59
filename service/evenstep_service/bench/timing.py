"""Clocks that count only finished work, and the statistics that every part reports."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

Result = dict[str, Any]  # JSON values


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
        if self._on_gpu:
            torch.cuda.synchronize()
        start = self.mark()
        work()
        return self.between(start, self.mark())

    def alternate(self, variants: Mapping[str, Callable[[], Any]], repeats: int) -> Result:
        """Warm variants take turns, in an order that reverses each round, so that drift touches all of them alike."""
        samples: dict[str, list[float]] = {name: [] for name in variants}
        for turn in range(repeats):
            for name in list(variants)[:: -1 if turn % 2 else 1]:
                samples[name].append(self.time(variants[name]))
        return {name: summary(seconds) for name, seconds in samples.items()}


HOST_CLOCK = Clock(torch.device("cpu"))


def summary(seconds: Sequence[float]) -> Result:
    p50, p90, p99 = np.percentile(seconds, (50, 90, 99)).tolist()
    return {"p50_s": p50, "p90_s": p90, "p99_s": p99, "samples_s": list(seconds)}


def ratio(above: Result, below: Result) -> float:
    """Of two summaries' medians."""
    return float(above["p50_s"] / below["p50_s"])
