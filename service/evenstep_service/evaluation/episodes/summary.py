"""An evaluation as JSON, and from that as the tables and sentences that the terminal and the HTML page share."""

from dataclasses import asdict
from os.path import commonprefix
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np

from evenstep_service.evaluation.episodes.ranking import CONFIDENCE, LEAST_EPISODES, rank
from evenstep_service.evaluation.episodes.run import Evaluation
from evenstep_service.evaluation.episodes.scoring import Tally
from evenstep_service.observability.terminal import one_line, print_table

REPORT_VERSION = 1
_ROWS_SHOWN = 6
_POLICIES_SHOWN = 5  # side by side: the best
_CELL_WIDTH = 60  # characters of a task or a path on one line of the terminal
_GROUPS_PRINTED = 10  # tasks and episodes: the worst
_CAVEAT = "This only screens a change: task success alone decides whether it is good enough."

Summary = dict[str, Any]


class Section(NamedTuple):
    title: str
    sentences: list[str]
    headings: list[str] = []
    rows: list[list[str]] = []


def as_json(evaluation: Evaluation, max_error: float | None) -> Summary:
    score, robot, first = evaluation.score, evaluation.score.robot, evaluation.policies[0]
    second = min(evaluation.policies[1:], key=lambda each: each.errors.mean, default=None)
    errors = {"mean_absolute_error": first.errors, "hold_still_error": score.still}
    if second is not None:
        errors |= {"compared_error": second.errors, "compared_difference": second.from_first}
        errors |= {"seed_difference": score.between_seeds}
    columns = [column for column in robot.columns for _ in range(column.width)]
    labels = zip(evaluation.moments.features.labels, columns, strict=True)
    by_frame = np.array([each.by_frame for each in evaluation.policies])
    standings = rank(by_frame, [each.rows for each in score.frames], [each.episode for each in score.frames])
    ranked = [evaluation.policies[each.policy] for each in standings]
    return {
        "version": REPORT_VERSION,
        "dataset": evaluation.moments.dataset.name,
        "features": evaluation.moments.features.describe(),
        "policy": first.name,
        "policy_fingerprint": first.fingerprint,
        "robot": robot.name,
        "absolute": robot.absolute,
        "seed": evaluation.seed,
        "episodes": len({each.episode for each in score.frames}),
        "frames": len(score.frames),
        "mean_absolute_error": first.errors.mean,
        "hold_still_error": score.still.mean,
        "max_error": max_error,
        "passed": max_error is None or first.errors.mean <= max_error,
        "by_column": [
            {"name": label, "column": column.name, "unit": column.unit}
            | {key: float(each.by_value[index]) for key, each in errors.items()}
            for index, (label, column) in enumerate(labels)
        ],
        "by_row": [
            {"row": row, "seconds_ahead": (row + 1) / robot.rate_hz}
            | {key: float(value) for key, value in zip(errors, values, strict=True)}
            for row, values in enumerate(zip(*(each.by_row for each in errors.values()), strict=True))
        ],
        "worst": [
            {
                "episode": miss.moment.place.episode.number,
                "frame": miss.moment.place.frame,
                "task": miss.moment.observation.prompt,
                "mean_absolute_error": miss.error,
                "hold_still_error": miss.hold_still_error,
            }
            for miss in score.worst
        ],
        "ranking": [
            {"policy": tally.name, "policy_fingerprint": tally.fingerprint, "step": tally.step, "rank": each.rank}
            | {"mean_absolute_error": tally.errors.mean, "interval": each.interval, "behind_best": each.behind_best}
            for tally, each in zip(ranked, standings, strict=True)
        ],
        "left_out": evaluation.left_out,
        "by_task": _grouped(evaluation, ranked, "task"),
        "by_episode": _grouped(evaluation, ranked, "episode"),
        "comparison": second and _comparison(evaluation, second),
        "diagnosis": evaluation.diagnosis and asdict(evaluation.diagnosis),
    }


def _grouped(evaluation: Evaluation, ranked: list[Tally], key: str) -> list[Summary]:
    """The errors of each task or episode, with the policies in the ranking's order."""
    frames, members = evaluation.score.frames, dict[Any, list[int]]()
    for index, frame in enumerate(frames):
        members.setdefault(getattr(frame, key), []).append(index)
    errors = np.array([[each.hold_still_error for each in frames], *(each.by_frame for each in ranked)])
    groups = []
    for value, chosen in members.items():
        still, *means = np.average(errors[:, chosen], 1, [frames[index].rows for index in chosen]).tolist()
        groups.append({key: value, "frames": len(chosen), "errors": means, "hold_still_error": still})
    return groups


def _comparison(evaluation: Evaluation, second: Tally) -> Summary:
    return {
        "policy": second.name,
        "policy_fingerprint": second.fingerprint,
        "mean_absolute_error": second.errors.mean,
        "other_seed_error": evaluation.score.reseeded.mean,
        "difference": second.from_first.mean,
        "seed_difference": evaluation.score.between_seeds.mean,
        "exceeds_seed_difference": second.from_first.mean > evaluation.score.between_seeds.mean,
        "note": _CAVEAT,
    }


def sections(summary: Summary) -> dict[str, Section]:
    keys = {"mean_absolute_error": "error", "hold_still_error": "holding still"}
    worst = [[str(each["episode"]), str(each["frame"]), *_sizes(each, keys)] for each in summary["worst"]]
    found = {"worst": Section("Worst moments", [], ["episode", "frame", *keys.values()], worst)}
    if summary["comparison"]:
        keys |= {"compared_error": "second's error", "compared_difference": "between them"}
        keys |= {"seed_difference": "between seeds"}
    columns = [[each["name"], each["unit"], *_sizes(each, keys)] for each in summary["by_column"]]
    ahead = summary["by_row"]
    shown = [ahead[row] for row in np.unique(np.linspace(0, len(ahead) - 1, _ROWS_SHOWN).round().astype(int))]
    rows = [[str(each["row"]), f"{each['seconds_ahead']:.2f}", *_sizes(each, keys)] for each in shown]
    found = {
        "columns": Section("Error by column", [], ["column", "unit", *keys.values()], columns),
        "rows": Section("Error by how far ahead the row lies", [], ["row", "seconds", *keys.values()], rows),
        "tasks": _by_group(summary, "task"),
        "episodes": _by_group(summary, "episode"),
        **found,
        "result": Section("Result", _result(summary)),
    }
    if summary["comparison"]:
        found["comparison"] = Section("Comparison", _comparison_in_words(summary))
    if summary["comparison"] or summary["left_out"]:
        found["ranking"] = _ranking(summary)
    if summary["diagnosis"]:
        found["diagnosis"] = Section("Diagnosis", _diagnosis_in_words(summary["diagnosis"]))
    return found


def _sizes(entry: Summary, keys: dict[str, str]) -> list[str]:
    return [f"{entry[key]:.4f}" for key in keys]


def letter(index: int) -> str:
    """Stands for the ranking's policy of that index in tables and plots: A to Z, then AA."""
    return (letter(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _by_group(summary: Summary, key: str) -> Section:
    count, rows = min(len(summary["ranking"]), _POLICIES_SHOWN), []
    for each in sorted(summary[f"by_{key}"], key=lambda each: -each["errors"][0]):
        sizes = (*each["errors"][:count], each["hold_still_error"])
        rows.append([str(each[key]), str(each["frames"]), *(f"{size:.4f}" for size in sizes)])
    names = [f"policy {letter(index)}" for index in range(count)] if count > 1 else ["error"]
    return Section(f"Error by {key}, worst first", [], [key, "frames", *names, "holding still"], rows)


def _ranking(summary: Summary) -> Section:
    ranking, rows = summary["ranking"], []
    ranks = [each["rank"] for each in ranking]
    paths = [each["policy"] for each in ranking if "/" in each["policy"]]
    folder = commonprefix(paths).rpartition("/")[0] if len(paths) > 1 else ""
    for index, each in enumerate(ranking):
        name = each["policy"].replace(f"{folder}/", ".../", 1) if folder else each["policy"]
        place = f"{each['rank']}{' (tie)' if ranks.count(each['rank']) > 1 else ''}"
        intervals = each["interval"], index and each["behind_best"]
        spans = ["{:.4f} to {:.4f}".format(*span) if span else "" for span in intervals]
        step = "" if each["step"] is None else str(each["step"])
        rows.append([f"{letter(index)}: {name}", place, step, f"{each['mean_absolute_error']:.4f}", *spans])
    best, tied = ranking[0]["policy"], ", ".join(map(letter, range(1, ranks.count(1))))
    sentences = [
        f"{best} has the lowest error" + (f", but these frames cannot tell it from {tied}." if tied else "."),
        f"Intervals are of {CONFIDENCE:.0%} confidence. Those behind the best compare the same frames and seeds.",
    ]
    if summary["episodes"] < LEAST_EPISODES:
        sentences.append(f"With fewer than {LEAST_EPISODES} episodes, they say nothing about other episodes.")
    sentences += [f"Left out: {name}: {why}" for name, why in summary["left_out"].items()]
    headings = ["policy", "rank", "step", "error", "interval", "behind the best"]
    return Section("Ranking", [*sentences, "Only task success decides which policy is best."], headings, rows)


def _result(summary: Summary) -> list[str]:
    error, still = summary["mean_absolute_error"], summary["hold_still_error"]
    sentences = [
        f"Mean absolute error: {error:.3g}, over {summary['frames']} frames of {summary['episodes']} "
        f"{'episodes' if summary['episodes'] > 1 else 'episode'}. Holding still gives {still:.3g}"
        + (f", so the ratio is {error / still:.2g}." if still else ".")
    ]
    if len(summary["ranking"]) > 2:
        also = "So are the columns, the rows and the worst moments."
        sentences.append(f"That is for the first policy that was named, {summary['policy']}. {also}")
    if error >= still:
        sentences.append("The policy does no better than holding still.")
    if summary["max_error"] is not None:
        verdict = "within" if summary["passed"] else "above"
        sentences.append(f"The error is {verdict} --max-error {summary['max_error']:g}.")
    return sentences


def _comparison_in_words(summary: Summary) -> list[str]:
    comparison = summary["comparison"]
    which = "The second policy" if len(summary["ranking"]) == 2 else "The second policy, here the best of the others,"
    verdict = "exceeds" if comparison["exceeds_seed_difference"] else "is within"
    return [
        f"{which} is {comparison['policy']}. Its error is {comparison['mean_absolute_error']:.3g}. "
        f"With other seeds, the first has {comparison['other_seed_error']:.3g}.",
        f"Their actions differ by {comparison['difference']:.3g}, which {verdict} the "
        f"{comparison['seed_difference']:.3g} that another seed makes.",
        comparison["note"],
    ]


def _diagnosis_in_words(diagnosis: Summary) -> list[str]:
    sentences = []
    for each in diagnosis["mistakes"]:
        before = "a refusal" if each["error_before"] is None else f"{each['error_before']:.3g}"
        sentences.append(
            f"Likely mistake: {each['description']}. Fixing it takes the error from {before} to "
            f"{each['error_after']:.3g}; another seed moves it by {each['seed_spread']:.2g}."
        )
    none = f"No {'other' if sentences else 'usual'} mistake was found"
    sentences.append(f"{none}, of {diagnosis['tried']} that were tried on up to {diagnosis['frames']} frames.")
    if diagnosis["not_tried"]:
        sentences.append("The caption format cannot be tried through a server.")
    return sentences


def print_summary(summary: Summary) -> None:
    print(one_line(f"{summary['policy']} ({summary['policy_fingerprint']}) on {summary['dataset']}"))
    for name, feature in summary["features"].items():
        print(one_line(f"  {name} = {feature}"))
    for name, section in sections(summary).items():
        print(f"\n{section.title}")
        if rows := section.rows[: _GROUPS_PRINTED if name in ("tasks", "episodes") else None]:
            print_table(section.headings, [[fill(one_line(cell), _CELL_WIDTH) for cell in row] for row in rows])
        if more := len(section.rows) - len(rows):
            print(f"  {more} more are in --report and --json.")
        for sentence in section.sentences:
            print(f"  {one_line(sentence)}")
