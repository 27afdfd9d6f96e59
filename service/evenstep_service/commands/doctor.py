"""`evenstep doctor`"""

import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from evenstep_service.commands._shared import USUAL
from evenstep_service.config.flags import PolicyFlags, flag, with_flags
from evenstep_service.observability.logs import configure_logging
from evenstep_service.observability.terminal import one_line
from evenstep_service.runtime.loader import calibration_of

if TYPE_CHECKING:
    from evenstep_engines.startup.doctor import Diagnosis

_REPORT_VERSION = 1


@with_flags(f"{USUAL} --cache-dir")
def doctor(
    policy: PolicyFlags,
    as_json: Annotated[bool, flag("Print one JSON object instead of text.", "--json")] = False,
) -> None:
    """Say whether this machine can serve, and how to fix it. Downloads no weights. Exits 1 if a start would fail."""
    source = policy.source() if policy.checkpoint else None
    configure_logging()
    from evenstep_engines.startup.doctor import diagnose

    checkpoint, calibration = (str(source.checkpoint), partial(calibration_of, source)) if source else (None, tuple)
    found = diagnose(checkpoint, policy.revision, dict(policy.settings), policy.options, policy.base, calibration)
    if as_json:
        typer.echo(json.dumps({"version": _REPORT_VERSION} | asdict(found), indent=2))
    else:
        typer.echo("\n".join(map(one_line, _lines(found))))
    raise typer.Exit(any(problem.severity == "error" for problem in found.problems))


def _lines(found: "Diagnosis") -> Iterator[str]:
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
            yield f"  not {label}: {reason or 'it takes over if those before it fail'}"
    if checkpoint := found.checkpoint:
        offloaded = ", with the text tower on the host" if checkpoint["offload_text"] else ""
        yield f"Checkpoint: {checkpoint['name']} ({checkpoint['family']}){offloaded}"
        unknown = "not known until the weights are downloaded and any FP8 is calibrated"
        yield f"  policy_id: {checkpoint['policy_id'] or unknown}"
    elif not found.problems:
        yield "Checkpoint: none given; add --checkpoint to see the memory and disk that it needs"
    for need in found.needs:
        free = "unknown" if need.free_bytes is None else size_text(need.free_bytes)
        yield f"  {need.resource}: {size_text(need.needed_bytes)} needed, {free} free"
    for problem in found.problems:
        yield f"{problem.severity.upper()}: {problem.problem}"
        yield f"  fix: {problem.fix}"
    if not found.problems:
        yield "No problems found."
