"""Runs the chosen parts. The server has ended before this process loads the policy, so one copy exists at a time."""

import logging
import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from evenstep_engines.costs import measure_costs, processor_name, write_costs
from evenstep_policy.cosmos3.checkpoint import as_cosmos3
from evenstep_policy.cosmos3.settings import Cosmos3Settings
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
_ANY_FAMILY = ("latency", "throughput", "overhead")  # the other parts need Cosmos3's captions or arithmetic


@dataclass(frozen=True)
class Choices:
    parts: tuple[str, ...] | None  # None is the family's usual ones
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
    usual = (*_ANY_FAMILY, "prompts", "floor") if isinstance(workload.settings, Cosmos3Settings) else _ANY_FAMILY
    parts = set(usual if choices.parts is None else choices.parts)
    if choices.save:
        parts.add("overhead")  # `capacity` needs it
    against = choices.against_diffusers or choices.lerobot_python
    if others := parts.difference(_ANY_FAMILY):
        as_cosmos3(workload.checkpoint, f"--parts {min(others)}")  # before anything starts
    if against:
        settings = workload.for_cosmos3("--against").settings
        if choices.lerobot_python:
            check_settings(settings)
    if parts - {"floor"}:
        report |= _through_server(source, workload, parts, choices)
    if "floor" in parts or against or choices.save:
        report |= _in_process(replace(source, checkpoint=workload.checkpoint), workload, parts, choices, report)
    return report


def _through_server(source: PolicySource, workload: Workload, parts: set[str], choices: Choices) -> Result:
    with serve(source) as served:
        for _ in range(_WARM_UPS):
            served.infer(workload.request())
        report = {"policy": served.policy, "startup": served.startup}
        measures = {
            "latency": lambda: requests.latency(served, workload, choices.repeats),
            "throughput": lambda: requests.throughput(served, workload, choices.repeats, choices.clients),
            "prompts": lambda: requests.prompts(served, workload.for_cosmos3("prompts")),
            "overhead": lambda: requests.overhead(served, workload, choices.repeats),
        }
        for name in filter(parts.__contains__, measures):
            logger.info("measuring %s", name)
            report[name] = measures[name]()
        report["memory"] = served.memory()
        if "scaling" in parts:  # last, because it resets the peak
            logger.info("measuring scaling")
            report["scaling"] = requests.scaling(served, workload.for_cosmos3("scaling"), choices.repeats)
        return report


@torch.no_grad()
def _in_process(source: PolicySource, workload: Workload, parts: set[str], choices: Choices, earlier: Result) -> Result:
    with StartupProgress() as progress:
        loaded = load_source(source, progress, warm=True)
        report: Result = {"policy": describe(loaded)}
        if choices.save:
            report["costs"] = measure_costs(loaded.graphs, loaded.identities, choices.repeats, progress)
            report["costs"]["server"] = _server_costs(earlier["overhead"])
            write_costs(choices.save, report["costs"])
    if "floor" in parts:
        logger.info("measuring the floor")
        report["floor"] = floor(loaded, workload.for_cosmos3("floor"), choices.repeats)
    if choices.against_diffusers:
        logger.info("measuring against diffusers")
        from evenstep_service.bench.baseline import against_diffusers

        cosmos3 = workload.for_cosmos3("--against")
        report["diffusers"] = against_diffusers(loaded, cosmos3, choices.repeats, choices.whole_pipeline)
    if choices.lerobot_python:
        logger.info("measuring against LeRobot")
        report["lerobot"] = against_lerobot(
            loaded, workload.for_cosmos3("--against"), choices.repeats, choices.lerobot_python
        )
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
