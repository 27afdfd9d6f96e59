"""Runs the job of `evenstep generate`, here or on a server. Either way, its files are written as the result comes."""

import secrets
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from evenstep_client import Generation
from evenstep_client.protocol.generation import Delivery
from evenstep_client.protocol.world import task_to_proto, with_start
from evenstep_engines.observer import run_here
from evenstep_service.commands._shared import writing
from evenstep_service.commands.generate.job import Job
from evenstep_service.config.credentials import Credentials
from evenstep_service.config.flags import PolicyFlags
from evenstep_service.config.options import WorldOptions, WorldSizes
from evenstep_service.observability.terminal import StartupProgress
from evenstep_service.runtime.guardrails import load_guardrail


def ask(job: Job, server: str, credentials: Credentials, display: StartupProgress) -> Generation:
    options: Any = job.options | {"progress": display.progress}
    with credentials.client(server) as client, writing("--output", *job.options["output"]):
        return client._generate(job.rpc, job.inputs, options)


def run_alone(
    job: Job, policy: PolicyFlags, sizes: WorldSizes, guardrail: str | None, display: StartupProgress
) -> Generation:
    # Before loading, which may take minutes.
    source, task = policy.source(), task_to_proto(with_start(job.rpc, job.inputs) | job.options)
    options = WorldOptions(**asdict(sizes), world_model=True, guardrail=guardrail or "none")
    checker = load_guardrail(guardrail or "none")
    from evenstep_engines.cosmos3.world.loading import load_world
    from evenstep_service.runtime.world_jobs import WorldJob, planned_geometries

    engines = source.options
    if engines.backend == "auto" and not sizes.geometries:  # building a text engine for one prompt would not pay
        engines = replace(engines, backend="torch")
    with closing(load_world(source.open(), engines, planned_geometries(sizes), None, display, warm=False)) as world:
        accepted = WorldJob(job.rpc, task, world, options, checker)
        segments = accepted.segments(secrets.token_hex(8), run_here, display.progress)
        with closing(segments), writing("--output", *job.options["output"]), Delivery(job.options) as delivery:
            for segment in segments:
                delivery.take(segment)
            return delivery.finish()
