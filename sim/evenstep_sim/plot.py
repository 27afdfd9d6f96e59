"""Latency against prompt length. A server that compiled for each new length would show it here."""

from collections.abc import Collection
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from evenstep_sim.episodes import Call


def write_plot(path: Path, calls: Collection[Call], recompiles: int | None) -> None:
    figure = Figure(figsize=(6.4, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    known = [call for call in calls if call.prompt_tokens is not None]
    for is_first, label, marker in ((True, "first request of an episode", "o"), (False, "later requests", "x")):
        chosen = [call for call in known if call.is_first == is_first]
        tokens, latencies = [call.prompt_tokens or 0 for call in chosen], [call.latency_ms for call in chosen]
        axes.plot(tokens, latencies, marker, markersize=5, alpha=0.75, label=label)
    axes.set_title(f"{len(known)} requests; recompiles: {'unknown' if recompiles is None else recompiles}")
    axes.set(xlabel="prompt length (tokens)", ylabel="latency at the robot (ms)")
    axes.set_ylim(0, 1.3 * max((call.latency_ms for call in known), default=1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper center", ncols=2, frameon=False)
    figure.savefig(path)
