"""`evenstep eval`"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from evenstep_policy.errors import SettingsError
from evenstep_policy.settings import MAX_SEED
from evenstep_service.commands._shared import USUAL, Server, check_finite, check_writable, request_settings, writing
from evenstep_service.config.credentials import Credentials
from evenstep_service.config.flags import PRESETS, PolicyFlags, flag, with_flags
from evenstep_service.observability.logs import configure_logging
from evenstep_service.observability.terminal import StartupProgress

if TYPE_CHECKING:
    from evenstep_service.evaluation.episodes.candidates import Candidate
    from evenstep_service.storage.datasets.lerobot import Episode


@with_flags(f"{USUAL} --dataset-features")
def evaluate(
    policy: PolicyFlags,
    credentials: Credentials,
    dataset: Annotated[str, flag("A LeRobot dataset (v2.0 to v3.0): a folder, or a Hub id as OWNER/NAME[@REVISION].")],
    server: Server = None,
    episodes: Annotated[str | None, flag("Only these episodes, such as 0-9,40. Default: all.")] = None,
    stride: Annotated[int, flag("Evaluate one frame in this many.", min=1)] = 8,
    sample: Annotated[int | None, flag("At most this many frames, evenly spread.", min=1)] = None,
    seed: Annotated[int, flag("Decides every frame's noise.", min=0, max=MAX_SEED)] = 0,
    compare: Annotated[
        str | None, flag("A second checkpoint, preset or HOST:PORT for the same frames and seeds.")
    ] = None,
    diagnose: Annotated[bool, flag("Look for the usual mistakes, such as BGR.", "--diagnose")] = False,
    max_error: Annotated[float | None, flag("Exit 1 if the mean absolute error is above this.")] = None,
    report: Annotated[Path | None, flag("Also write an HTML report, with plots and images.")] = None,
    as_json: Annotated[bool, flag("Print JSON instead of tables.", "--json")] = False,
) -> None:
    """Compare a policy's actions with those recorded in a LeRobot dataset."""
    check_finite("--max-error", max_error)
    check_writable("--report", report)
    configure_logging()
    from evenstep_service.storage.datasets.lerobot import Dataset

    with closing(Dataset(dataset)) as opened:  # before torch is imported, so that a wrong path is told at once
        chosen = _episodes(opened.episodes, episodes)
        from evenstep_service.evaluation.episodes import run, summary
        from evenstep_service.evaluation.episodes.candidates import LocalCandidate, ServerCandidate
        from evenstep_service.storage.datasets.moments import FrameIndices, Moments

        if server is None:
            first: Candidate = LocalCandidate(str(policy.checkpoint), policy.source())
        else:
            first = ServerCandidate(server, server, credentials, request_settings(policy, "dataset_features"))
        second = None if compare is None else _second(policy, credentials, server, compare, dataset)
        moments = Moments(opened, first.robot, policy.options.dataset_features, episodes=chosen)
        frames = FrameIndices(chosen, stride, sample)
        with StartupProgress() as progress:
            result = run.evaluate(first, second, moments, frames, seed, diagnose, progress)
    facts = summary.as_json(result, max_error)
    if as_json:
        typer.echo(json.dumps(facts))
    else:
        summary.print_summary(facts)
    if report:
        from evenstep_service.evaluation.episodes.page import render

        with writing("--report", report):
            report.write_text(render(result, facts), encoding="utf-8", errors="replace")
    raise typer.Exit(not facts["passed"])


def _second(policy: PolicyFlags, credentials: Credentials, server: str | None, name: str, dataset: str) -> "Candidate":
    """Returns the candidate of --compare. It takes the first's flags, except that a server keeps its own settings."""
    from evenstep_service.evaluation.episodes.candidates import LocalCandidate, ServerCandidate

    if name not in PRESETS:
        if re.fullmatch(r"[^/]+:\d+", name) and not os.path.exists(name):
            return ServerCandidate(name, name, credentials, {})
        return LocalCandidate(name, replace(policy, checkpoint=name, revision=None).source())
    settings, options = PRESETS[name]
    if server is not None:
        if options:
            raise SettingsError(f"--compare {name}: a request cannot change a server's precision; name a second server")
        sampling = request_settings(policy, "dataset_features") | settings
        return ServerCandidate(name, server, credentials, sampling)
    if options.get("precision") == "fp8":
        options = options | {"calibration": policy.options.calibration or Path(dataset).expanduser()}
    changed = replace(policy, settings={**policy.settings, **settings}, options=replace(policy.options, **options))
    return LocalCandidate(name, changed.source())


def _episodes(episodes: Sequence["Episode"], text: str | None) -> Sequence["Episode"]:
    if text is None:
        return episodes
    numbers, wanted = {each.number for each in episodes}, set[int]()
    for part in text.replace(",", " ").split() or [""]:
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (-1, -1)
        if first > last or not {first, last} <= numbers:
            need = f"numbers or ranges from {min(numbers)} to {max(numbers)}, such as 0-9,40"
            raise SettingsError(f"--episodes: got {part!r:.40}, need {need}")
        wanted |= {number for number in numbers if first <= number <= last}
    return [each for each in episodes if each.number in wanted]
