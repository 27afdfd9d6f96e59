"""`evenstep doctor`"""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from evenstep_service.commands._shared import USUAL, Limits, OnLimit
from evenstep_service.config.flags import PolicyFlags, flag, with_flags
from evenstep_service.config.options import ServingOptions
from evenstep_service.config.source import PolicySet
from evenstep_service.observability.terminal import one_line
from evenstep_service.runtime.loader import calibration_of, shared_keys
from evenstep_service.runtime.robot_limits import LimitChoice
from evenstep_service.runtime.swap_checks import check_shared_setting

if TYPE_CHECKING:
    from evenstep_engines.startup.doctor import Diagnosis
    from evenstep_policy.checkpoint import Checkpoint

_REPORT_VERSION = 1


@with_flags(f"{USUAL} --cache-dir")
def doctor(
    policy: PolicyFlags,
    limits: Limits = None,
    on_limit: OnLimit = None,
    as_json: Annotated[bool, flag("Print one JSON object instead of text.", "--json")] = False,
) -> None:
    """Say whether this machine can serve, and how to fix it. Downloads no weights. Exits 1 if a start would fail."""
    policies = policy.policies() if policy.names.keys else None
    from evenstep_engines.startup.doctor import diagnose

    each = {name: _diagnose(policies, name) for name in policies.sources} if policies else {}
    if len(each) > 1:
        found = _together(each)
    else:
        found = next(iter(each.values()), None) or diagnose(None, None, {}, policy.options)
    several = each if len(each) > 1 else {}
    if as_json:
        more = {"policies": {name: asdict(own) for name, own in several.items()}} if several else {}
        typer.echo(json.dumps({"version": _REPORT_VERSION} | asdict(found) | more, indent=2))
    else:
        typer.echo("\n".join(map(one_line, _lines(found, several))))
    raise typer.Exit(any(problem.severity == "error" for problem in found.problems))


def _diagnose(policies: PolicySet, name: str) -> "Diagnosis":
    from evenstep_engines.startup.doctor import diagnose

    source = policies.sources[name]
    settings, calibration = dict(source.settings), partial(calibration_of, source)

    def check(checkpoint: "Checkpoint") -> None:
        for key in shared_keys(policies, name, source):
            check_shared_setting(checkpoint, settings, key)
        options = ServingOptions(limits=source.limits, on_limit=source.on_limit or ServingOptions.on_limit)
        LimitChoice(options).apply(checkpoint.resolve_settings(settings).robot)

    return diagnose(str(source.checkpoint), source.revision, settings, source.options, source.base, calibration, check)


def _together(each: dict[str, "Diagnosis"]) -> "Diagnosis":
    """Gathers the policies' problems, and adds up their memory, which is more than they need if they share weights."""
    found = replace(next(iter(each.values())), checkpoint=None, needs=[], problems=[])
    for name, own in each.items():
        found.problems += [replace(problem, problem=f"policy {name}: {problem.problem}") for problem in own.problems]
    for resource in ("GPU memory", "host memory"):
        needs = [need for own in each.values() for need in own.needs if need.resource == resource]
        free = min((need.free_bytes for need in needs if need.free_bytes is not None), default=math.inf)
        fix = "serve fewer policies, unless they are fine-tunes that share enough of their weights"
        found.weigh(f"{resource} without sharing", sum(need.needed_bytes for need in needs), free, fix, fatal=False)
    return found


def _lines(found: "Diagnosis", policies: dict[str, "Diagnosis"]) -> Iterator[str]:
    from evenstep_engines.memory import size_text

    if gpu := found.gpu:
        card = f"{gpu['name']}, compute capability {gpu['compute_capability']}, {size_text(gpu['memory_bytes'])}"
        yield f"GPU: {card}, driver {gpu['driver']}"
    else:
        yield "GPU: torch sees none, so the model would run on the CPU"
    yield "Libraries: " + ", ".join(f"{name} {version}" for name, version in found.libraries.items() if version)
    yield f"Backend: {found.backend or 'none can run'}"
    for label, reason in found.backends.items():
        if label != found.backend:
            yield f"  not {label}: {reason}" if reason else f"  then {label}, if those before it fail"
    for name, own in policies.items():
        yield f"Policy {name}, on {own.backend or 'no backend'}:"
        yield from (f"  {line}" for line in _checkpoint_lines(own))
    if policies:
        yield "All policies:"
    elif not found.checkpoint and not found.problems:
        yield "Checkpoint: none given; add --checkpoint to see the memory and disk that it needs"
    yield from _checkpoint_lines(found)
    for problem in found.problems:
        yield f"{problem.severity.upper()}: {problem.problem}"
        yield f"  fix: {problem.fix}"
    if not found.problems:
        yield "No problems found."


def _checkpoint_lines(found: "Diagnosis") -> Iterator[str]:
    from evenstep_engines.memory import size_text

    if checkpoint := found.checkpoint:
        offloaded = ", with the text tower on the host" if checkpoint["offload_text"] else ""
        yield f"Checkpoint: {checkpoint['name']} ({checkpoint['family']}){offloaded}"
        unknown = "not known until the weights are downloaded and any FP8 is calibrated"
        yield f"  policy_id: {checkpoint['policy_id'] or unknown}"
    for need in found.needs:
        free = "unknown" if need.free_bytes is None else size_text(need.free_bytes)
        yield f"  {need.resource}: {size_text(need.needed_bytes)} needed, {free} free"
