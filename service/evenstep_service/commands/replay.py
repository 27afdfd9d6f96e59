"""`evenstep replay`"""

import json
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
from evenstep_service.config.credentials import Credentials
from evenstep_service.config.flags import PolicyFlags, flag, with_flags
from evenstep_service.observability.logs import configure_logging
from evenstep_service.observability.terminal import StartupProgress, one_line
from evenstep_service.storage.recording.reading import SUFFIX, Recording, open_recordings
from evenstep_service.storage.user_files import visible_files


@with_flags(USUAL)
def replay(
    policy: PolicyFlags,
    credentials: Credentials,
    recordings: Annotated[list[Path], typer.Argument(help="Files from `serve --record`, or folders of them.")],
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
    configure_logging()
    from evenstep_service.evaluation import report
    from evenstep_service.evaluation.replay import replay as run
    from evenstep_service.evaluation.server_replay import replay_on_server

    files = recordings_at(recordings)
    if sources is None:
        result = replay_on_server(files, str(server), credentials, request_settings(policy), fingerprint)
    else:
        with StartupProgress() as progress:
            result = run(files, sources, progress, fingerprint)
    for problem in filter(None, (file.problem for file in files)):
        typer.echo(f"warning: {one_line(problem)}", err=True)
    if not result.comparisons:
        wanted = "readable request" if fingerprint is None else f"request answered by {fingerprint!r:.40}"
        raise SettingsError(f"the recordings hold no {wanted}")
    if as_json:
        typer.echo(json.dumps(report.as_json(result, files, tolerance)))
    else:
        report.print_report(result, tolerance)
    if plot:
        with writing("--plot", plot):
            report.draw(result, tolerance).savefig(plot)
    raise typer.Exit(not all(each.passes(tolerance) for each in result.comparisons))


def recordings_at(paths: list[Path]) -> list[Recording]:

    return open_recordings([file for path in paths for file in _files(path.expanduser())])


def _files(path: Path) -> list[Path]:

    if not path.is_dir():
        return [path]
    if not (files := visible_files(path, SUFFIX)):
        raise SettingsError(f"{path} holds no {SUFFIX} file; need recordings from `serve --record`")
    return files
