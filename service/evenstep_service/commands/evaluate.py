"""`evenstep eval`"""

import json
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from evenstep_policy.errors import SettingsError
from evenstep_policy.settings import MAX_SEED
from evenstep_service.commands._shared import USUAL, Server, check_finite, check_writable, request_settings, writing
from evenstep_service.config.command import Command
from evenstep_service.config.credentials import Credentials
from evenstep_service.config.flags import PolicyFlags, flag, with_flags
from evenstep_service.observability.terminal import StartupProgress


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
    """Compare a policy's actions with a LeRobot dataset's. To rank several, repeat --checkpoint or name a run."""
    check_finite("--max-error", max_error)
    check_writable("--report", report)
    from evenstep_service.storage.datasets.lerobot import Dataset

    with closing(Dataset(dataset)) as opened:  # before torch is imported, so that a wrong path is told at once
        chosen = opened.episodes if episodes is None else opened.episodes_in(episodes)
        from evenstep_service.evaluation.episodes import run, summary
        from evenstep_service.evaluation.episodes.candidates import Lineup
        from evenstep_service.storage.datasets.moments import FrameIndices, Moments

        sampling = {} if server is None else request_settings(policy, "dataset_features")
        lineup = Lineup(policy, credentials, server, sampling)
        for name in compare or ():
            lineup.add(name, dataset)
        candidates = lineup.candidates
        moments = Moments(opened, run.common_robot(candidates), policy.options.dataset_features, episodes=chosen)
        frames = FrameIndices(chosen, stride, sample)
        with StartupProgress() as progress:
            result = run.evaluate(candidates, moments, frames, seed, progress, diagnose, report is not None)
    result.left_out |= lineup.left_out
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
