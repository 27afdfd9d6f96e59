"""A report as a picture, with a panel for each part."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evenstep_policy.errors import SettingsError
from evenstep_policy.graphs import Shape
from evenstep_service.bench.timing import Result


def write_plot(path: Path, report: Result) -> None:
    names, policy = [name for name in _PANELS if name in report], report["policy"]
    columns = min(len(names), 2)
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(6.4 * columns, 3.1 * rows + 0.4), dpi=100, layout="constrained")
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, index)
        axes.spines[["top", "right"]].set_visible(False)
        _PANELS[name](axes, report[name])
    subject = f"{Path(policy['checkpoint']).name}: {policy['backend']}, {policy['precision']}, {policy['device']}"
    figure.suptitle(subject, parse_math=False, wrap=True)
    try:
        figure.savefig(path)
    except OSError as error:
        raise SettingsError(f"--plot: cannot write {path}: {error.strerror}") from None


def _bars(axes: Axes, title: str, rows: Mapping[str, Result]) -> None:
    labels = [name.replace("_", " ") for name in rows]
    axes.barh(labels, [row["p50_s"] * 1000 for row in rows.values()], alpha=0.6)
    for index, row in enumerate(rows.values()):
        axes.plot(np.multiply(row["samples_s"], 1000), [index] * len(row["samples_s"]), "k|", markersize=5)
    axes.invert_yaxis()
    axes.set(title=title, xlabel="ms (bar: median; ticks: samples)")


def _latency(axes: Axes, part: Result) -> None:
    _bars(axes, "Latency by stage", part["stages"] | {"round trip": part["round_trip"]})


def _throughput(axes: Axes, rows: list[Result]) -> None:
    axes.bar([str(row["clients"]) for row in rows], [row["requests_per_s"] for row in rows], alpha=0.6)
    axes.set(title="Throughput", xlabel="clients", ylabel="requests a second")


def _prompts(axes: Axes, part: Result) -> None:
    for name, marker in (("first", "o"), ("repeat", "x"), ("prefill", "+")):
        axes.plot(part["prompt_tokens"], np.multiply(part[name]["samples_s"], 1000), marker, label=name)
    axes.set(title=f"New prompt lengths; recompiles: {part['recompiles']}", xlabel="prompt tokens", ylabel="ms")
    axes.set_ylim(0, 1.25 * axes.get_ylim()[1])
    axes.locator_params(axis="x", integer=True)
    axes.legend(frameon=False, ncols=3, loc="upper center")


def _overhead(axes: Axes, part: Result) -> None:
    _bars(axes, f"Overhead: {part['ratio']:.2f}x an echo", {name: part[name] for name in ("overhead", "echo")})


def _scaling(axes: Axes, rows: list[Result]) -> None:
    grown = [row for row in rows if row["growth"]["flops"] != 1]
    measures = {"flops": "arithmetic", "time": "time", "peak_resident_bytes": "peak memory"}
    for offset, (key, label) in enumerate(measures.items(), -1):
        axes.barh(np.arange(len(grown)) + offset / 4, [row["growth"][key] or 0 for row in grown], 0.25, label=label)
    axes.set_yticks(range(len(grown)), [row["case"].replace(", ", ",\n") for row in grown])
    axes.invert_yaxis()
    axes.set(title="Scaling", xlabel="times one client on a usual prompt")
    axes.legend(frameon=False)


def _floor(axes: Axes, part: Result) -> None:
    _bars(axes, f"A pass: {part['ratio']:.2f}x the floor", {name: part[name] for name in ("denoise", "floor")})


def _diffusers(axes: Axes, part: Result) -> None:
    stages = part["stages"]
    bars = axes.barh(
        [name.replace("_", " ") for name in stages], [row["speedup"] for row in stages.values()], alpha=0.6
    )
    axes.bar_label(bars, fmt=" %.2fx")
    axes.margins(x=0.15)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(title="Against diffusers", xlabel="their time over ours")


def _costs(axes: Axes, table: Result) -> None:
    rows = {str(Shape(**row["shape"])): row | {"p50_s": row["median_s"]} for row in table["rows"]}
    _bars(axes, "Each planned shape", rows)
    axes.tick_params(axis="y", labelsize=6)


_PANELS: dict[str, Callable[[Axes, Any], None]] = {
    "latency": _latency,
    "throughput": _throughput,
    "prompts": _prompts,
    "overhead": _overhead,
    "scaling": _scaling,
    "floor": _floor,
    "diffusers": _diffusers,
    "costs": _costs,
}
