"""`evenstep export`"""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from evenstep_policy.errors import SettingsError
from evenstep_service.commands._shared import check_writable, writing
from evenstep_service.config.flags import flag
from evenstep_service.observability.terminal import one_line
from evenstep_service.storage.recording.reading import SUFFIX, Recording, format_version, open_recordings

Recordings = Annotated[list[Path], typer.Argument(help="Files from `serve --record`, or folders of them.")]


def export(
    recordings: Recordings,
    output: Annotated[Path, flag("The .mcap file to write.")],
    robot_id: Annotated[str | None, flag("Only the requests with this robot id.")] = None,
    episode_id: Annotated[str | None, flag("Only the requests with this episode id.")] = None,
) -> None:
    """Turn recordings into an MCAP file for Foxglove and Rerun. They show it as images, plots and text."""
    from evenstep_service.storage.recording.export import Export

    _check_output(output := output.expanduser(), recordings)
    files = open_recordings(recordings)
    # A draft, so that a failure leaves no half-written file. It is private to its user, as recordings are.
    with writing("--output", output), tempfile.TemporaryDirectory(dir=output.parent, prefix=".export-") as folder:
        with (draft := Path(folder, "draft")).open("wb") as file:
            result = Export(file)
            for policy, record, arrived_ns in (entry for each in files for entry in each.timed_entries()):
                if robot_id in (None, record.request.robot_id) and episode_id in (None, record.request.episode_id):
                    result.add(policy, record, arrived_ns)
            result.finish()
        warn_of_damage(files)
        if not result.requests:
            wanted = "readable request" if robot_id is episode_id is None else "request with those ids"
            raise SettingsError(f"the recordings hold no {wanted}")
        draft.chmod(0o600)
        draft.replace(output)
    typer.echo(one_line(f"Wrote {result.requests} request{'s' if result.requests > 1 else ''} to {output}"))


def warn_of_damage(recordings: list[Recording]) -> None:
    for problem in filter(None, (each.problem for each in recordings)):
        typer.echo(f"warning: {one_line(problem)}", err=True)


def _check_output(output: Path, recordings: list[Path]) -> None:
    check_writable("--output", output, SUFFIX)
    if any(output.resolve().is_relative_to(path.expanduser().resolve()) for path in recordings):
        raise SettingsError(f"--output: {output} is among the recordings, where replay would trip over it")
    if os.access(output, os.R_OK):
        with output.open("rb") as file:
            if format_version(file) is not None:
                raise SettingsError(f"--output: {output} is a recording, which would be lost; name another file")
