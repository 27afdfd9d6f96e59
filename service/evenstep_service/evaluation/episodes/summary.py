"""An evaluation as JSON, and from that as the tables and sentences that the terminal and the HTML page share."""

from typing import Any, NamedTuple

import numpy as np

from evenstep_service.evaluation.episodes.diagnosis import Diagnosis
from evenstep_service.evaluation.episodes.run import Evaluation
from evenstep_service.observability.terminal import one_line, print_table

REPORT_VERSION = 1
_ROWS_SHOWN = 6
_CAVEAT = "This only screens a change: task success alone decides whether it is good enough."

Summary = dict[str, Any]


class Section(NamedTuple):
    title: str
    sentences: list[str]
    headings: list[str] = []
    rows: list[list[str]] = []


def as_json(evaluation: Evaluation, max_error: float | None) -> Summary:
    score, robot, comparison = evaluation.score, evaluation.score.robot, evaluation.comparison
    errors = {"mean_absolute_error": score.policy, "hold_still_error": score.still}
    if comparison is not None:
        errors |= {
            "compared_error": comparison.second,
            "compared_difference": comparison.between_policies,
            "seed_difference": comparison.between_seeds,
        }
    labels = [(label, column) for column in robot.columns for label in column.labels]
    name, fingerprint = evaluation.policies[0]
    return {
        "version": REPORT_VERSION,
        "dataset": evaluation.moments.dataset.name,
        "features": evaluation.moments.features.describe(),
        "policy": name,
        "policy_fingerprint": fingerprint,
        "robot": robot.name,
        "absolute": robot.absolute,
        "seed": evaluation.seed,
        "episodes": score.episodes,
        "frames": score.frames,
        "mean_absolute_error": score.policy.mean,
        "hold_still_error": score.still.mean,
        "max_error": max_error,
        "passed": max_error is None or score.policy.mean <= max_error,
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
        "comparison": _comparison(evaluation),
        "diagnosis": evaluation.diagnosis and _diagnosis(evaluation.diagnosis),
    }


def _comparison(evaluation: Evaluation) -> Summary | None:
    if (comparison := evaluation.comparison) is None:
        return None
    name, fingerprint = evaluation.policies[1]
    return {
        "policy": name,
        "policy_fingerprint": fingerprint,
        "mean_absolute_error": comparison.second.mean,
        "other_seed_error": comparison.reseeded.mean,
        "difference": comparison.between_policies.mean,
        "seed_difference": comparison.between_seeds.mean,
        "exceeds_seed_difference": comparison.between_policies.mean > comparison.between_seeds.mean,
        "note": _CAVEAT,
    }


def _diagnosis(diagnosis: Diagnosis) -> Summary:
    mistakes = [
        {"kind": each.mistake.kind, "description": each.mistake.description}
        | {name: getattr(each, name) for name in ("error_before", "error_after", "seed_spread")}
        for each in diagnosis.findings
    ]
    return {
        "frames": diagnosis.frames,
        "tried": diagnosis.tried,
        "not_tried": diagnosis.not_tried,
        "mistakes": mistakes,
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
        **found,
        "result": Section("Result", _result(summary)),
    }
    if summary["comparison"]:
        found["comparison"] = Section("Comparison", _comparison_in_words(summary["comparison"]))
    if summary["diagnosis"]:
        found["diagnosis"] = Section("Diagnosis", _diagnosis_in_words(summary["diagnosis"]))
    return found


def _sizes(entry: Summary, keys: dict[str, str]) -> list[str]:
    return [f"{entry[key]:.4f}" for key in keys]


def _result(summary: Summary) -> list[str]:
    error, still = summary["mean_absolute_error"], summary["hold_still_error"]
    sentences = [
        f"Mean absolute error: {error:.3g}, over {summary['frames']} frames of {summary['episodes']} "
        f"{'episodes' if summary['episodes'] > 1 else 'episode'}. Holding still gives {still:.3g}"
        + (f", so the ratio is {error / still:.2g}." if still else ".")
    ]
    if error >= still:
        sentences.append("The policy does no better than holding still.")
    if summary["max_error"] is not None:
        verdict = "within" if summary["passed"] else "above"
        sentences.append(f"The error is {verdict} --max-error {summary['max_error']:g}.")
    return sentences


def _comparison_in_words(comparison: Summary) -> list[str]:
    verdict = "exceeds" if comparison["exceeds_seed_difference"] else "is within"
    return [
        f"The second policy, {comparison['policy']}, has an error of {comparison['mean_absolute_error']:.3g}. "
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
    for section in sections(summary).values():
        print(f"\n{section.title}")
        if section.rows:
            print_table(section.headings, [list(map(one_line, row)) for row in section.rows])
        for sentence in section.sentences:
            print(f"  {one_line(sentence)}")
