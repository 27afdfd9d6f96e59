"""`evenstep replay`"""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from evenstep_policy.errors import SettingsError
from evenstep_service.commands._shared import (
    PLOT_FORMATS,
    USUAL,
    Server,
    check_finite,
    check_writable,
    request_settings,
    writing,
)
from evenstep_service.commands.export import Recordings, warn_of_damage
from evenstep_service.config.credentials import Credentials
from evenstep_service.config.flags import PolicyFlags, flag, with_flags
from evenstep_service.observability.terminal import StartupProgress
from evenstep_service.storage.recording.reading import entries, open_recordings


@with_flags(USUAL)
def replay(
    policy: PolicyFlags,
    credentials: Credentials,
    recordings: Recordings,
    server: Server = None,
    tolerance: Annotated[
        float | None, flag("The most that a value may differ, in its column's unit. Default: by unit and precision.")
    ] = None,
    fingerprint: Annotated[str | None, flag("Replay only what the policy with this fingerprint answered.")] = None,
    plot: Annotated[Path | None, flag("Also draw the differences: a .png, .svg or .pdf file.")] = None,
    as_json: Annotated[bool, flag("Print JSON, with every request, instead.", "--json")] = False,
) -> None:
    """Run recorded requests again, and compare the actions. Flags beat recorded settings. Exits 1 if one differs."""
    sources = policy.policies().sources if server is None else None
    check_finite("--tolerance", tolerance)
    check_writable("--plot", plot, *PLOT_FORMATS)
    from evenstep_service.evaluation import report
    from evenstep_service.evaluation.replay import Replay
    from evenstep_service.evaluation.replay import replay as run
    from evenstep_service.evaluation.server_replay import replay_on_server

    result, files = Replay(tolerance), open_recordings(recordings)
    requests = partial(entries, files, fingerprint)
    if sources is None:
        replay_on_server(result, requests, str(server), credentials, request_settings(policy))
    else:
        with StartupProgress() as progress:
            run(result, requests, sources, progress)
    warn_of_damage(files)
    if not result.comparisons:
        wanted = "readable request" if fingerprint is None else f"request answered by {fingerprint!r:.40}"
        raise SettingsError(f"the recordings hold no {wanted}")
    if as_json:
        typer.echo(json.dumps(report.as_json(result, files)))
    else:
        report.print_report(result)
    if plot:
        with writing("--plot", plot):
            report.draw(result).savefig(plot)
    raise typer.Exit(bool(result.failed))
