"""The report, as a file and as Markdown for the README."""

import json
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

Report = dict[str, Any]
Row = tuple[str, str]

USUAL_PARTS = (
    "torch",
    "restart",
    "fp8",
    "float32",
    "kernels",
    "pi05",
    "pruned",
    "libero",
    "nano",
    "pruned-fp8",
    "tests",
)
CLIENTS = (1, 4, 8)
_KERNELS_SHOWN = 12
_PI05 = "π0.5 with two cameras, bf16"
_GOALS = {"Cold start": "30 s", "bf16, 1 client": "95 ms", "FP8, 1 client": "67 ms", _PI05: "12 ms"}


def write(path: Path, report: Report) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(json.dumps(report, indent=1) + "\n")
    draft.replace(path)


def markdown(report: Report) -> str:
    """A rehearsal's has `#` for every digit that was measured, so that none can be quoted."""
    heading = f"{report['gpu'] or 'No GPU'}, torch {report['torch']}"
    tables = [(f"| Edge at DROID's sizes, unless stated | {heading} | Goal on an H100 |", list(_figures(report)))]
    if kernels := report["parts"].get("kernels"):
        tables.append(("| GPU time in a request, by kernel | Time | |", list(_kernels(kernels))))
    lines = ["**A REHEARSAL. It measured nothing, so its digits are hidden.**", ""] if report["rehearsal"] else []
    for header, rows in tables:
        lines += [header, "|---|---|---|"]
        for label, value in rows:
            shown = re.sub(r"\d", "#", value) if report["rehearsal"] else value
            cells = (" ".join(cell.split()).replace("|", r"\|") for cell in (label, shown, _GOALS.get(label, "")))
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


def _figures(report: Report) -> Iterator[Row]:
    parts, usual = report["parts"], report["precision"]

    def row(label: str, name: str, key: str, show: Callable[[Any], str]) -> list[Row]:
        return [(label, _cell(parts[name], key, show))] if name in parts else []

    first_start = "Cold start" if parts.get("torch", {}).get("cold", True) else "Start, with a kept `--cache-dir`"
    yield from row(first_start, "torch", "startup", _start)
    yield from row("Warm start", "restart", "startup", _start)
    yield from row("TensorRT, start", "tensorrt", "startup", _start)
    loaded = {"torch": usual, "fp8": "FP8", "tensorrt": f"TensorRT, {usual}"}
    for name, label in loaded.items():
        for index, count in enumerate(CLIENTS):
            yield from row(f"{label}, {count} client{'s' * (count > 1)}", name, "throughput", partial(_load, index))
        yield from row(f"{label}, a new prompt adds", name, "prompts", _new_prompt)
    alone = {"pruned": f"Pruned, {usual}", "pruned-fp8": "Pruned, FP8", "onnxruntime": "ONNX Runtime, on the CPU"}
    for name, label in (alone | {"libero": f"LIBERO's sizes, {usual}", "nano": f"Nano, {usual}"}).items():
        yield from row(label, name, "latency", lambda latency: _round_trip(latency["round_trip"]))
    for index, count in enumerate(CLIENTS):
        label = _PI05.replace("bf16", usual) + f", {count} clients" * (count > 1)
        yield from row(label, "pi05", "throughput", partial(_load, index))
    if "float32" in parts:
        for name, label in (loaded | alone).items():
            yield from row(f"{label}, distance from float32", name, "actions", partial(_distance, parts["float32"]))
    for name, label in (("tests", "GPU tests"), ("serve", "The main job's test")):
        if part := parts.get(name):
            yield label, _trouble(part) or f"{part['tests'] - part['skipped']} passed, {part['skipped']} skipped"


def _kernels(part: Report) -> Iterator[Row]:
    kernels = part.get("by_kernel", [])
    for each in kernels[:_KERNELS_SHOWN]:
        yield f"`{each['name'].removeprefix('void ')[:70]}`", f"{_ms(each['seconds'])} in {each['calls']:g} calls"
    if others := kernels[_KERNELS_SHOWN:]:
        yield "The others", _total(others)
    yield "All kernels", _cell(part, "by_kernel", _total)
    yield "One denoise pass", _cell(part, "floor", lambda floor: _ms(floor["denoise"]["p50_s"]))
    yield "Its floor: the bare products and attention", _cell(part, "floor", lambda floor: _ms(floor["floor"]["p50_s"]))


def _cell(part: Report, key: str, show: Callable[[Any], str]) -> str:
    """A figure that was saved before its part failed stands, with the failure beside it."""
    return "; ".join(filter(None, (show(part[key]) if key in part else "", _trouble(part))))


def _trouble(part: Report) -> str:
    return "" if part["status"] == "passed" else f"{part['status']}: {part['reason'][:200]}"


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms"


def _start(startup: Report) -> str:
    return f"{startup['total_s']:.1f} s"


def _round_trip(times: Report) -> str:
    return f"{_ms(times['p50_s'])} (p90 {_ms(times['p90_s'])})"


def _load(index: int, rows: list[Report]) -> str:
    return f"{_round_trip(rows[index]['round_trip'])}, {rows[index]['requests_per_s']:.1f} requests/s"


def _new_prompt(prompts: Report) -> str:
    return _ms(prompts["first_minus_repeat"]["p50_s"])


def _total(kernels: list[Report]) -> str:
    return _ms(sum(each["seconds"] for each in kernels)) if kernels else "the profiler saw none"


def _distance(reference: Report, actions: list[list[float]]) -> str:
    """Relative L2."""
    if "actions" not in reference:
        return f"float32 {_trouble(reference)}"
    ours, exact = list(chain(*actions)), list(chain(*reference["actions"]))
    return f"{math.dist(ours, exact) / (math.hypot(*exact) or math.nan):.2%}"
