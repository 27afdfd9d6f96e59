"""`evenstep capacity`"""

import json
import math
from typing import Annotated

import typer

from evenstep_policy.errors import SettingsError
from evenstep_policy.values import check_number
from evenstep_service.bench.capacity import capacity as compute_capacity
from evenstep_service.bench.capacity import server_costs
from evenstep_service.commands._shared import USUAL
from evenstep_service.config.flags import PolicyFlags, flag, with_flags
from evenstep_service.runtime.loader import calibration_of


@with_flags(f"{USUAL} --costs")
def capacity(
    policy: PolicyFlags,
    replan_hz: Annotated[float | None, flag("Requests a second from each robot. Default: one a chunk.")] = None,
    deadline_ms: Annotated[float | None, flag("How long a robot can wait. Default: until its next request.")] = None,
    robots: Annotated[int | None, flag("Also say how many replicas this many robots need.", min=1)] = None,
    headroom: Annotated[float, flag("The share of time to leave free for jitter.")] = 0.1,
    prompt: Annotated[str, flag("A task of typical length, which chooses the bucket.")] = "Put the banana in the bowl",
    as_json: Annotated[bool, flag("Print JSON instead of sentences.", "--json")] = False,
) -> None:
    """Say how many robots one replica serves. Needs --costs, and the flags that `bench --save` wrote it with."""
    source = policy.source()
    if source.options.costs is None:
        raise SettingsError("no cost table given: pass --costs with the file that `evenstep bench --save` wrote")
    for name, value in (("--replan-hz", replan_hz), ("--deadline-ms", deadline_ms)):
        check_number(name, 1 if value is None else value, 0.001, 10**7)
    check_number("--headroom", headroom, 0, 0.9)
    calibration = calibration_of(source)
    from evenstep_engines.startup.policy import outline_policy

    outline, table = outline_policy(source.open(), source.settings, source.options, calibration=calibration)
    assert table is not None
    rate = replan_hz or 1 / outline.settings.chunk_seconds
    deadline = deadline_ms / 1000 if deadline_ms else 1 / rate
    server, on_cpu = server_costs(table.stored, source.options.costs)
    answer = compute_capacity(outline.usual_shapes(prompt), table.seconds, rate, deadline, server, on_cpu, headroom)
    replicas = math.ceil(robots / answer.robots) if robots and answer.robots else None
    if as_json:
        typer.echo(json.dumps({"replan_hz": rate, "deadline_s": deadline, **answer._asdict(), "replicas": replicas}))
        return
    typer.echo(f"A request takes {answer.request_s * 1000:.0f} ms of device time once its prompt is cached.")
    typer.echo(f"At {rate:.3g} requests a second each and a deadline of {deadline * 1000:.0f} ms, one replica serves:")
    typer.echo(f"  {answer.robots} robots, even if they all ask at once")
    typer.echo(f"  {answer.robots_if_staggered} robots, if they ask at evenly spread moments")
    if replicas:
        typer.echo(f"{robots} robots need {replicas} replicas.")
    elif robots:
        typer.echo("No number of replicas is fast enough.")
