"""A report as text, and as an image with a panel for each part."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from evenstep_policy.graphs import Shape
from evenstep_service.bench.timing import Result
from evenstep_service.observability.terminal import one_line, print_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PERCENTILES = ("p50", "p90", "p99")
_STAGE_NAMES = {
    "encode_one_frame": "encode, both on one frame",
    "denoise_pass": "a denoise pass",
    "encode": "encode, as each does in a request",
    "request": "a request",
    "request_new_prompt": "a request, nothing cached",
}


def print_report(report: Result) -> None:
    policy, hardware = report["policy"], report["hardware"]
    print(f"{one_line(policy['checkpoint'])}: {policy['backend']}, {policy['precision']}, on {policy['device']}")
    print(f"{hardware['processor']}; cores: {hardware['cores']}, threads: {hardware['threads']}")
    for name, (show, _) in _PARTS.items():
        if name in report:
            print()
            show(report[name])


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.2f}"


def _mib(size: int | None) -> str:
    return "-" if size is None else f"{size / 2**20:.0f}"


def _times(factor: float | None) -> str:
    return "-" if factor is None else f"{factor:.2f}x"


def _percentiles(heading: str, rows: Mapping[str, Result]) -> None:
    cells = [(name.replace("_", " "), *(_ms(row[f"{each}_s"]) for each in _PERCENTILES)) for name, row in rows.items()]
    print_table((heading, *(f"{each} ms" for each in _PERCENTILES)), cells)


def _startup(part: Result) -> None:
    phases = ", ".join(f"{name} {seconds:.1f}" for name, seconds in part["phases_s"].items())
    print(f"Start-up: {part['total_s']:.1f} s from launch to ready ({phases})")


def _memory(part: Result) -> None:
    gpu = f", {_mib(part['gpu_bytes'])} MiB in use on the GPU" if part["gpu_bytes"] else ""
    print(f"The server's peak memory: {_mib(part['peak_resident_bytes'])} MiB resident{gpu}")


def _latency(part: Result) -> None:
    print(f"Latency: {part['prompt_tokens']} prompt tokens, {part['forward_passes']} passes")
    _percentiles("stage", part["stages"] | {"round trip": part["round_trip"]})


def _throughput(rows: list[Result]) -> None:
    print("Throughput")
    cells = [
        (str(row["clients"]), f"{row['requests_per_s']:.2f}", *(_ms(row["round_trip"][f"{p}_s"]) for p in _PERCENTILES))
        for row in rows
    ]
    print_table(("clients", "requests/s", *(f"{each} ms" for each in _PERCENTILES)), cells)


def _prompts(part: Result) -> None:
    tokens = part["prompt_tokens"]
    print(
        f"A new prompt adds {part['share_of_request']:.1%} to a request, over {len(tokens)} lengths "
        f"from {min(tokens)} to {max(tokens)} tokens; recompiles: {part['recompiles']}"
    )
    _percentiles("", {name: part[name] for name in ("first", "repeat", "first_minus_repeat", "prefill")})


def _overhead(part: Result) -> None:
    print(f"Overhead: {_times(part['ratio'])} a bare gRPC echo of the same {part['request_bytes']:,} bytes")
    names = "round_trip", "span", "between_graphs", "overhead", "echo", "second_echo"
    _percentiles("", {name: part[name] for name in names})


def _scaling(rows: list[Result]) -> None:
    print("Scaling")
    cells = [
        (
            *(str(row[key]) for key in ("case", "prompt_tokens", "clients")),
            _ms(row["time"]["p50_s"]),
            *(_mib(row[key]) for key in ("peak_resident_bytes", "gpu_bytes")),
            *(_times(row["growth"][key]) for key in ("flops", "time", "peak_resident_bytes", "gpu_bytes")),
        )
        for row in rows
    ]
    print_table(("", "tokens", "clients", "p50 ms", "peak MiB", "GPU MiB", "arithmetic", "time", "peak", "GPU"), cells)


def _floor(part: Result) -> None:
    rate = part["flops"] / part["floor"]["p50_s"] / 1e9
    kernels = f"its bare kernels ({part['floor_dtype']}, {rate:,.0f} GFLOP/s)"
    print(f"Floor: {part['shape']} takes {_times(part['ratio'])} {kernels}")
    _percentiles("", {name: part[name] for name in ("denoise", "floor")})


def _diffusers(part: Result) -> None:
    print(f"Against diffusers {part['version']}, whose every pass also runs the text tokens")
    cells = [
        (
            _STAGE_NAMES[name],
            *(_ms(row[side]["p50_s"]) for side in ("ours", "diffusers")),
            _times(row["speedup"]),
            "-" if row["difference"] is None else f"{row['difference']:.1e}",
        )
        for name, row in part["stages"].items()
    ]
    print_table(("", "ours ms", "diffusers ms", "speed-up", "relative difference"), cells)
    if passes := part.get("forward_passes"):
        print(f"In a request diffusers encodes {part['frames_encoded']} frames, and we encode one.")
        print(f"Passes: {passes['ours']} and {passes['diffusers']}.", end=" ")
        print(f"The actions differ by at most {part['largest_action_difference']:.1e}.")


def _lerobot(part: Result) -> None:
    print(f"A request with its prompt cached, against LeRobot {part['version']} on torch {part['torch']}")
    cells = [
        (name, *(_ms(part[clock][side]["p50_s"]) for side in ("ours", "lerobot")), _times(part[clock]["speedup"]))
        for name, clock in (("wall clock", "wall_clock"), ("CPU time", "cpu_time"))
    ]
    print_table(("", "ours ms", "LeRobot ms", "speed-up"), cells)
    print(f"Passes: {part['forward_passes']['ours']} and {part['forward_passes']['lerobot']}.", end=" ")
    print(f"The actions' relative difference is {part['difference']:.1e}.")


def _costs(table: Result) -> None:
    print("Saved costs")
    print_table(("shape", "median ms"), [(str(Shape(**row["shape"])), _ms(row["median_s"])) for row in table["rows"]])


def draw(report: Result) -> "Figure":
    from matplotlib.figure import Figure

    panels, policy = {name: panel for name, (_, panel) in _PARTS.items() if panel and name in report}, report["policy"]
    columns = min(len(panels), 2)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(6.4 * columns, 3.1 * rows + 0.4), dpi=100, layout="constrained")
    for index, (name, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        axes.spines[["top", "right"]].set_visible(False)
        panel(axes, report[name])
    subject = f"{Path(policy['checkpoint']).name}: {policy['backend']}, {policy['precision']}, {policy['device']}"
    figure.suptitle(subject, parse_math=False, wrap=True)
    return figure


def _bars(axes: "Axes", title: str, rows: Mapping[str, Result]) -> None:
    labels = [name.replace("_", " ") for name in rows]
    axes.barh(labels, [row["p50_s"] * 1000 for row in rows.values()], alpha=0.6)
    for index, row in enumerate(rows.values()):
        axes.plot(np.multiply(row["samples_s"], 1000), [index] * len(row["samples_s"]), "k|", markersize=5)
    axes.invert_yaxis()
    axes.set(title=title, xlabel="ms (bar: median; ticks: samples)")


def _draw_latency(axes: "Axes", part: Result) -> None:
    _bars(axes, "Latency by stage", part["stages"] | {"round trip": part["round_trip"]})


def _draw_throughput(axes: "Axes", rows: list[Result]) -> None:
    axes.bar([str(row["clients"]) for row in rows], [row["requests_per_s"] for row in rows], alpha=0.6)
    axes.set(title="Throughput", xlabel="clients", ylabel="requests a second")


def _draw_prompts(axes: "Axes", part: Result) -> None:
    for name, marker in (("first", "o"), ("repeat", "x"), ("prefill", "+")):
        axes.plot(part["prompt_tokens"], np.multiply(part[name]["samples_s"], 1000), marker, label=name)
    axes.set(title=f"New prompt lengths; recompiles: {part['recompiles']}", xlabel="prompt tokens", ylabel="ms")
    axes.set_ylim(0, 1.25 * axes.get_ylim()[1])
    axes.locator_params(axis="x", integer=True)
    axes.legend(frameon=False, ncols=3, loc="upper center")


def _draw_overhead(axes: "Axes", part: Result) -> None:
    _bars(axes, f"Overhead: {part['ratio']:.2f}x an echo", {name: part[name] for name in ("overhead", "echo")})


def _draw_scaling(axes: "Axes", rows: list[Result]) -> None:
    grown = [row for row in rows if row["growth"]["flops"] != 1]
    measures = {"flops": "arithmetic", "time": "time", "peak_resident_bytes": "peak memory"}
    for offset, (key, label) in enumerate(measures.items(), -1):
        axes.barh(np.arange(len(grown)) + offset / 4, [row["growth"][key] or 0 for row in grown], 0.25, label=label)
    axes.set_yticks(range(len(grown)), [row["case"].replace(", ", ",\n") for row in grown])
    axes.invert_yaxis()
    axes.set(title="Scaling", xlabel="times one client on a usual prompt")
    axes.legend(frameon=False)


def _draw_floor(axes: "Axes", part: Result) -> None:
    _bars(axes, f"A pass: {part['ratio']:.2f}x the floor", {name: part[name] for name in ("denoise", "floor")})


def _draw_diffusers(axes: "Axes", part: Result) -> None:
    stages = part["stages"]
    labels = [name.replace("_", " ") for name in stages]
    bars = axes.barh(labels, [row["speedup"] for row in stages.values()], alpha=0.6)
    axes.bar_label(bars, fmt=" %.2fx")
    axes.margins(x=0.15)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(title="Against diffusers", xlabel="their time over ours")


def _draw_lerobot(axes: "Axes", part: Result) -> None:
    times = part["wall_clock"]
    _bars(axes, f"Against LeRobot: {times['speedup']:.2f}x", {"ours": times["ours"], "LeRobot": times["lerobot"]})


def _draw_costs(axes: "Axes", table: Result) -> None:
    rows = {str(Shape(**row["shape"])): row | {"p50_s": row["median_s"]} for row in table["rows"]}
    _bars(axes, "Each planned shape", rows)
    axes.tick_params(axis="y", labelsize=6)


# In the report's order: how each part is printed, and how it is drawn if it has a panel.
_PARTS: dict[str, tuple[Callable[[Any], None], Callable[["Axes", Any], None] | None]] = {
    "startup": (_startup, None),
    "memory": (_memory, None),
    "latency": (_latency, _draw_latency),
    "throughput": (_throughput, _draw_throughput),
    "prompts": (_prompts, _draw_prompts),
    "overhead": (_overhead, _draw_overhead),
    "scaling": (_scaling, _draw_scaling),
    "floor": (_floor, _draw_floor),
    "diffusers": (_diffusers, _draw_diffusers),
    "lerobot": (_lerobot, _draw_lerobot),
    "costs": (_costs, _draw_costs),
}
