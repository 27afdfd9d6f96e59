"""Runs the chosen parts. The server has ended before this process loads the policy, so one copy exists at a time."""

import logging
import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from evenstep_engines.costs import measure_costs, processor_name, write_costs
from evenstep_service.bench import requests
from evenstep_service.bench.against_lerobot import against_lerobot, check_settings
from evenstep_service.bench.capacity import ServerCosts
from evenstep_service.bench.kernels import floor
from evenstep_service.bench.server import describe, serve
from evenstep_service.bench.timing import Result
from evenstep_service.bench.workload import Workload, open_workload
from evenstep_service.config.source import PolicySource
from evenstep_service.observability.terminal import StartupProgress
from evenstep_service.runtime.allocator import keep_freed_memory
from evenstep_service.runtime.loader import load_source

logger = logging.getLogger(__name__)

REPORT_VERSION = 1
_WARM_UPS = 2


@dataclass(frozen=True)
class Choices:
    parts: tuple[str, ...]
    repeats: int
    clients: tuple[int, ...]
    against_diffusers: bool
    whole_pipeline: bool
    observations: Path | None
    save: Path | None
    lerobot_python: Path | None = None  # to compare with the LeRobot that it has


def run_bench(source: PolicySource, choices: Choices) -> Result:
    keep_freed_memory()  # as in a server, so that timings here hold there
    workload = open_workload(source, choices.observations)
    report = {"version": REPORT_VERSION, "hardware": _hardware(), "repeats": choices.repeats}
    if choices.lerobot_python:
        check_settings(workload.settings)
    if choices.save:
        choices = replace(choices, parts=(*choices.parts, "overhead"))  # `capacity` needs it
    if set(choices.parts) - {"floor"}:
        report |= _through_server(source, workload, choices)
    if "floor" in choices.parts or choices.against_diffusers or choices.lerobot_python or choices.save:
        report |= _in_process(replace(source, checkpoint=workload.checkpoint), workload, choices, report)
    return report


def _through_server(source: PolicySource, workload: Workload, choices: Choices) -> Result:
    with serve(source) as served:
        for _ in range(_WARM_UPS):
            served.infer(workload.request())
        report = {"policy": served.policy, "startup": served.startup}
        parts = {
            "latency": lambda: requests.latency(served, workload, choices.repeats),
            "throughput": lambda: requests.throughput(served, workload, choices.repeats, choices.clients),
            "prompts": lambda: requests.prompts(served, workload),
            "overhead": lambda: requests.overhead(served, workload, choices.repeats),
        }
        for name in filter(choices.parts.__contains__, parts):
            logger.info("measuring %s", name)
            report[name] = parts[name]()
        report["memory"] = served.memory()
        if "scaling" in choices.parts:  # last, because it resets the peak
            logger.info("measuring scaling")
            report["scaling"] = requests.scaling(served, workload, choices.repeats)
        return report


@torch.no_grad()
def _in_process(source: PolicySource, workload: Workload, choices: Choices, earlier: Result) -> Result:
    with StartupProgress() as progress:
        loaded = load_source(source, progress, warm=True)
        report: Result = {"policy": describe(loaded)}
        if choices.save:
            report["costs"] = measure_costs(loaded.graphs, loaded.identities, choices.repeats, progress)
            report["costs"]["server"] = _server_costs(earlier["overhead"])
            write_costs(choices.save, report["costs"])
    if "floor" in choices.parts:
        logger.info("measuring the floor")
        report["floor"] = floor(loaded, workload, choices.repeats)
    if choices.against_diffusers:
        logger.info("measuring against diffusers")
        from evenstep_service.bench.baseline import against_diffusers

        report["diffusers"] = against_diffusers(loaded, workload, choices.repeats, choices.whole_pipeline)
    if choices.lerobot_python:
        logger.info("measuring against LeRobot")
        report["lerobot"] = against_lerobot(loaded, workload, choices.repeats, choices.lerobot_python)
    loaded.close()
    return report


def _server_costs(overhead: Result) -> Result:
    gap = overhead["between_graphs"]["p50_s"] / (overhead["graph_calls"] - 1)
    return ServerCosts(overhead["overhead"]["p50_s"], gap)._asdict()


def _hardware() -> Result:
    return {
        "processor": processor_name(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "threads": torch.get_num_threads(),
        "platform": platform.platform(),
        "torch": torch.__version__,
    }
