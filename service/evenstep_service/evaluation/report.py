"""A replay as JSON, as a table and as an image."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import median
from typing import TYPE_CHECKING, Any

from evenstep_service.evaluation.replay import Comparison, Replay
from evenstep_service.observability.terminal import one_line, print_table
from evenstep_service.storage.recording.reading import Recording

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT_VERSION = 1
_FAILURES_SHOWN = 10


def as_json(replay: Replay, recordings: Sequence[Recording]) -> dict[str, Any]:
    widest = max(replay.default_tolerances.values(), default=0.0)
    return {
        "version": REPORT_VERSION,
        "passed": not replay.failed,
        "tolerance": widest if replay.tolerance is None else replay.tolerance,
        "default_tolerances": replay.default_tolerances,
        "files": [asdict(each) | {"path": str(each.path)} for each in recordings],
        "policies": [asdict(each) for each in replay.pairings.values()],
        "requests": [asdict(each) | {"passed": replay.passes(each)} for each in replay.comparisons],
    }


def print_report(replay: Replay) -> None:
    rows, failed, tolerance = [], replay.failed, replay.tolerance
    for fingerprint, pairing in replay.pairings.items():
        verdict = "identities differ" if pairing.changes else "same identity"
        print(one_line(f"recorded by {fingerprint}, replayed by {pairing.replayed_fingerprint}: {verdict}"))
        for change in pairing.changes:
            print(f"  {one_line(change)}")
        for shared in (False, True):
            key = fingerprint, shared
            if group := [each for each in replay.comparisons if (each.recorded_fingerprint, each.shared_call) == key]:
                rows.append((one_line(fingerprint), "shared" if shared else "alone", *_summary(replay, group)))
    print_table(("recorded by", "calls", "requests", "identical", "median", "max arm", "max gripper", "failed"), rows)
    for each in sorted(failed, key=lambda each: (each.error is None, -replay.size(each)))[:_FAILURES_SHOWN]:
        print(one_line(f"request {each.request_id}: {_failure(each)}"))
    repeated = [each for each in replay.comparisons if each.recorded_outcome == each.replayed_outcome == "NaN"]
    for each in repeated[:_FAILURES_SHOWN]:
        print(one_line(f"request {each.request_id}: ended in NaN, and does so again"))
    total = len(replay.comparisons)
    if tolerance is None and replay.default_tolerances:
        labels: dict[str, list[str]] = {}
        for label, size in replay.default_tolerances.items():
            labels.setdefault(f"{size:.2g}", []).append(label)
        parts = (
            f"{size} for {', '.join(names) if len(labels) > 1 else 'every value'}" for size, names in labels.items()
        )
        print(one_line(f"Tolerance, by unit and precision: {'; '.join(parts)}."))
    limit = "the tolerance" if tolerance is None else f"{tolerance:g}"
    print(f"{total - len(failed)} of {total} requests are within {limit} and have the same outcome.")


def _summary(replay: Replay, group: Sequence[Comparison]) -> list[str]:
    compared = [each for each in group if each.error is None]
    sizes = ["-"] * 3
    if compared:
        arm = max((each.arm_difference for each in compared if each.arm_difference is not None), default=None)
        hand = max((each.gripper_difference for each in compared if each.gripper_difference is not None), default=None)
        middle = median(each.difference for each in compared)
        sizes = ["-" if size is None else f"{size:.2g}" for size in (middle, arm, hand)]
    identical, failed = sum(map(Replay(tolerance=0).passes, group)), sum(not replay.passes(each) for each in group)
    return [str(len(group)), str(identical), *sizes, str(failed)]


def _failure(comparison: Comparison) -> str:
    if comparison.error is not None:
        return comparison.error
    before, after = comparison.recorded_outcome, comparison.replayed_outcome
    if "NaN" in (before, after):
        return f"was {before}, would be {after}"
    size = f"differs by {comparison.difference:.2g}"
    return size if before == after else f"{size}; was {before}, would be {after}"


def draw(replay: Replay) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.2), dpi=100, layout="constrained")
    overview, detail = figure.subplots(1, 2)
    sizes, tolerance = list(map(replay.size, replay.comparisons)), replay.tolerance
    limit, unit = (1, "each value's tolerance") if tolerance is None else (tolerance, "the actions' units")
    for label, marker, passed in (("passed", "C0.", True), ("failed", "C3x", False)):
        chosen = [(index, each) for index, each in enumerate(replay.comparisons) if replay.passes(each) == passed]
        points = [(index, sizes[index]) for index, each in chosen if each.error is None]
        overview.plot([x for x, _ in points], [y for _, y in points], marker, label=f"{label} ({len(chosen)})")
    overview.axhline(limit, color="gray", linestyle="--", label=f"tolerance ({limit:g})")
    overview.set_yscale("symlog", linthresh=1e-7)  # so that identical answers show, at 0
    largest = max(limit, 1e-6, *sizes)
    overview.set(title="Largest difference in each chunk", xlabel="request", ylim=(-2e-8, 5 * largest))
    overview.set_ylabel(f"in {unit}")
    overview.locator_params(axis="x", integer=True)
    overview.legend()
    if replay.worst is not None:
        comparison, recorded, replayed, robot = replay.worst
        for column, name in enumerate(robot.labels):
            detail.plot(recorded[:, column], f"C{column}-", linewidth=1, label=name)
            detail.plot(replayed[:, column], f"C{column}:", linewidth=2)
        title = f"Worst request, {one_line(comparison.request_id)}: recorded (solid), replayed (dotted)"
        detail.set_title(title, parse_math=False, fontsize=11)
        detail.set(xlabel="action", ylabel="value")
        detail.legend(loc="center left", bbox_to_anchor=(1, 0.5), ncols=1 + robot.width // 16)
    return figure
