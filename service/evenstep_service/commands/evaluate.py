"""`evenstep eval`"""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evenstep_policy.errors import CheckpointError, SettingsError
from evenstep_policy.settings import MAX_SEED
from evenstep_service.commands._shared import USUAL, Server, check_finite, check_writable, request_settings, writing
from evenstep_service.config.command import Command
from evenstep_service.config.credentials import Credentials
from evenstep_service.config.flags import PRESETS, PolicyFlags, flag, with_flags
from evenstep_service.observability.logs import configure_logging
from evenstep_service.observability.terminal import StartupProgress, one_line

if TYPE_CHECKING:
    from evenstep_service.evaluation.episodes.candidates import Candidate
    from evenstep_service.storage.datasets.lerobot import Episode

logger = logging.getLogger(__name__)


class EvalCommand(Command):
    def rewrite(self, words: list[str], settings: Mapping[str, Any]) -> list[str]:
        """Keeps a repeated flag from silently replacing the earlier one, where a user would expect both to count."""
        rewritten, places = list[str](), dict[str, int]()
        for word in words:
            name, _, value = word.partition("=")
            if places.setdefault(name, len(rewritten)) == len(rewritten):
                rewritten.append(word)
            elif name in ("--episodes", "--dataset-features"):
                rewritten[places[name]] += f" {value}"
            elif name in ("--dataset", "--server", "--preset") and word not in rewritten:
                advice = "evaluate each by itself" if name == "--dataset" else "name the others with --compare"
                raise SettingsError(f"{name} is given twice; {advice}")
            else:
                rewritten.append(f"--compare={value}" if name == "--checkpoint" else word)
        return rewritten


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
        list[str] | None, flag("Another checkpoint, training run, preset or HOST:PORT[/NAME] to rank. May repeat.")
    ] = None,
    diagnose: Annotated[bool, flag("Look for the usual mistakes, such as BGR.", "--diagnose")] = False,
    max_error: Annotated[float | None, flag("Exit 1 if the mean absolute error is above this.")] = None,
    report: Annotated[Path | None, flag("Also write an HTML report, with plots and images.")] = None,
    as_json: Annotated[bool, flag("Print JSON instead of tables.", "--json")] = False,
) -> None:
    """Compare a policy's actions with those recorded in a LeRobot dataset. Ranks several, or a training run's."""
    check_finite("--max-error", max_error)
    check_writable("--report", report)
    configure_logging()
    from evenstep_service.storage.datasets.lerobot import Dataset

    with closing(Dataset(dataset)) as opened:  # before torch is imported, so that a wrong path is told at once
        chosen = _episodes(opened.episodes, episodes)
        from evenstep_service.evaluation.episodes import run, summary
        from evenstep_service.evaluation.episodes.candidates import ServerCandidate
        from evenstep_service.storage.datasets.moments import FrameIndices, Moments

        candidates, left_out = list["Candidate"](), dict[str, str]()
        if server is None:
            candidates += _checkpoints(policy, [], left_out)
        else:
            candidates += [ServerCandidate(server, server, credentials, request_settings(policy, "dataset_features"))]
        for name in compare or ():
            if name in PRESETS:
                candidates += [_preset(policy, credentials, server, name, dataset, candidates[0])]
            elif (found := re.fullmatch(r"([^/]+:\d+)(?:/([^/]+))?", name)) and not os.path.exists(name):
                candidates += [ServerCandidate(name, found[1], credentials, {"policy": found[2]})]
            else:
                candidates += _checkpoints(replace(policy, checkpoint=name, revision=None), candidates, left_out)
        moments = Moments(opened, run.common_robot(candidates), policy.options.dataset_features, episodes=chosen)
        frames = FrameIndices(chosen, stride, sample)
        with StartupProgress() as progress:
            result = run.evaluate(candidates, moments, frames, seed, progress, diagnose, report is not None)
    result.left_out |= left_out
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


def _checkpoints(policy: PolicyFlags, earlier: Sequence["Candidate"], left_out: dict[str, str]) -> list["Candidate"]:
    """Opens a checkpoint, or those of a training run that are not among the `earlier`, with the latest first."""
    from evenstep_service.evaluation.episodes.candidates import LocalCandidate
    from evenstep_service.evaluation.episodes.training_run import checkpoints_in

    name, source, opened = str(policy.checkpoint), policy.source(), list["Candidate"]()
    try:
        return [LocalCandidate(name, source)]
    except CheckpointError:
        if not (folders := checkpoints_in(Path(name).expanduser())):
            raise
    for folder in folders:
        try:
            opened.append(LocalCandidate(str(folder), replace(source, checkpoint=str(folder)), is_of_a_run=True))
        except CheckpointError as error:  # such as the one that a trainer is still writing
            left_out[str(folder)] = str(error)
            logger.warning("%s", one_line(f"{folder} is left out: {error}"))
    if not opened:
        raise CheckpointError(f"no checkpoint of the run {name} can be opened: {left_out[str(folders[0])]}")
    return [each for each in opened if all(each.folder != other.folder for other in earlier)]


def _preset(
    policy: PolicyFlags, credentials: Credentials, server: str | None, name: str, dataset: str, first: "Candidate"
) -> "Candidate":
    """Returns the first policy with a preset laid over its flags."""
    from evenstep_service.evaluation.episodes.candidates import LocalCandidate, ServerCandidate

    settings, options = PRESETS[name]
    if server is not None:
        if options:
            raise SettingsError(f"--compare {name}: a request cannot change a server's precision; name a second server")
        sampling = request_settings(policy, "dataset_features") | settings
        return ServerCandidate(name, server, credentials, sampling)
    if options.get("precision") == "fp8":
        options = options | {"calibration": policy.options.calibration or Path(dataset).expanduser()}
    changed = replace(policy, settings={**policy.settings, **settings}, options=replace(policy.options, **options))
    return LocalCandidate(name, replace(changed, checkpoint=first.name).source())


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
