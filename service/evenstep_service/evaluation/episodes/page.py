"""An evaluation as one HTML file, with its plots and images inside it and no script."""

import base64
import io
from importlib.resources import files

import numpy as np
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

from evenstep_policy.robots.base import Array
from evenstep_service.evaluation.episodes.run import Evaluation
from evenstep_service.evaluation.episodes.scoring import Miss
from evenstep_service.evaluation.episodes.summary import Summary, letter, sections

_IMAGE_SIZE = (480, 360)
_MOST_VALUES_PLOTTED = 8  # of a worst moment: those with the largest errors
_MOST_POLICIES_PLOTTED = 3  # through the episode: the best
_SERIES = {
    "mean_absolute_error": ("policy", "C0"),
    "compared_error": ("second policy", "C1"),
    "hold_still_error": ("holding still", "0.65"),
}


def render(evaluation: Evaluation, summary: Summary) -> str:
    text = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(text)
    worst = [
        entry
        | {"images": {name: _jpeg(view) for name, view in miss.moment.observation.images.items()}}
        | {"plot": _png(_chunks(miss, evaluation))}
        for entry, miss in zip(summary["worst"], evaluation.score.worst, strict=True)
    ]
    plots = {"columns": _png(_by_column(summary)), "rows": _png(_by_row(summary))}
    has_steps = len({each["step"] for each in summary["ranking"]} - {None}) > 1
    steps = _png(_by_step(summary)) if has_steps else None
    episode = {"number": evaluation.score.trace.episode.number, "plot": _png(_episode(evaluation))}
    parts = {"sections": sections(summary), "plots": plots, "steps": steps, "episode": episode, "worst": worst}
    return template.render(summary=summary, **parts)


def _by_step(summary: Summary) -> Figure:
    figure = Figure(figsize=(9.5, 3.2), layout="constrained")
    axes, at_step = figure.subplots(), dict[int, list[int]]()
    for index, each in enumerate(ranking := summary["ranking"]):
        if (step := each["step"]) is not None:
            error, colour = each["mean_absolute_error"], "C2" if each["rank"] == 1 else "C0"
            axes.errorbar(step, error, each["interval"] and np.ptp(each["interval"]) / 2, fmt="o", c=colour, capsize=3)
            at_step.setdefault(step, []).append(index)
    for step, indices in at_step.items():  # one label, since a step's live and averaged weights lie close together
        place = step, ranking[indices[0]]["mean_absolute_error"]
        axes.annotate(", ".join(map(letter, indices)), place, xytext=(6, 3), textcoords="offset points")
    axes.set(xlabel="training step (green: rank 1)", ylabel="mean absolute error")
    axes.set_yscale("log", nonpositive="mask")  # beside an early step, the best ones would lie flat on the axis
    return figure


def _episode(evaluation: Evaluation) -> Figure:
    best = sorted(evaluation.policies, key=lambda each: each.errors.mean)[:_MOST_POLICIES_PLOTTED]
    names = [f"policy {letter(index)}" for index in range(len(best))] if len(best) > 1 else ["predicted"]
    lines = {name: each.trace.rows for name, each in zip(names, best, strict=True)}
    recorded = evaluation.score.trace.rows
    seconds = np.arange(len(recorded)) / evaluation.score.robot.rate_hz
    return _beside_recording(
        seconds, recorded, lines, dict(enumerate(evaluation.moments.features.labels)), 2, "seconds"
    )


def _by_column(summary: Summary) -> Figure:
    columns = summary["by_column"]
    figure = Figure(figsize=(5.6, max(3, 0.36 * len(columns))), layout="constrained")
    axes, series = figure.subplots(), [key for key in _SERIES if key in columns[0]]
    height = 0.8 / len(series)
    for index, key in enumerate(series):
        places, (label, colour) = np.arange(len(columns)) - 0.4 + (index + 0.5) * height, _SERIES[key]
        axes.barh(places, [each[key] for each in columns], height, color=colour, label=label)
    axes.set_yticks(range(len(columns)), [each["name"] for each in columns], parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel("mean absolute error, in each column's unit")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def _by_row(summary: Summary) -> Figure:
    rows, figure = summary["by_row"], Figure(figsize=(5.6, 3), layout="constrained")
    axes, seconds = figure.subplots(), [each["seconds_ahead"] for each in rows]
    for key, (label, colour) in _SERIES.items():
        if key in rows[0]:
            axes.plot(seconds, [each[key] for each in rows], ".-", c=colour, label=label)
    axes.set(xlabel="seconds ahead", ylabel="mean absolute error")
    axes.set_yscale("log", nonpositive="mask")  # beside holding still, a good policy would lie flat on the axis
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def _chunks(miss: Miss, evaluation: Evaluation) -> Figure:
    recorded = miss.moment.actions
    shown = sorted(np.argsort(-abs(miss.predicted - recorded).mean(0))[:_MOST_VALUES_PLOTTED])
    seconds = np.arange(1, len(recorded) + 1) / evaluation.score.robot.rate_hz
    labels = {value: evaluation.moments.features.labels[value] for value in shown}
    return _beside_recording(seconds, recorded, {"predicted": miss.predicted}, labels, 4, "seconds ahead")


def _beside_recording(
    seconds: Array, recorded: Array, lines: dict[str, Array], labels: dict[int, str], across: int, time: str
) -> Figure:
    """Plots each value that `labels` names by itself."""
    across = min(len(labels), across)
    down = -(-len(labels) // across)
    figure = Figure(figsize=(10.5, 0.5 + 1.4 * down), layout="constrained")
    for place, (value, label) in enumerate(labels.items(), 1):
        axes = figure.add_subplot(down, across, place)
        axes.plot(seconds, recorded[:, value], "k.-", markersize=2, linewidth=1, label="recorded")
        for index, (name, rows) in enumerate(lines.items()):
            axes.plot(seconds, rows[:, value], ".-", markersize=2, linewidth=1, label=name, zorder=2 - index / 10)
        axes.set_title(label, fontsize=9, parse_math=False)
        axes.tick_params(labelsize=8)
        axes.ticklabel_format(axis="y", useOffset=False)
    figure.supxlabel(time, fontsize=9)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def _png(figure: Figure) -> str:
    figure.savefig(file := io.BytesIO(), format="png", dpi=110)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _jpeg(pixels: Array) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail(_IMAGE_SIZE)
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
