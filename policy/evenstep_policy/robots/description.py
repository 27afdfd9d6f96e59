"""The JSON form of a robot: what `--robot` reads, what `checkpoint.json` may hold, and what recordings keep."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from evenstep_policy.errors import InvalidInput
from evenstep_policy.robots.base import Column, RobotSpec
from evenstep_policy.robots.normalization import EXTREMES, METHODS, Normalization

FORMAT_VERSION = 1  # a description without "version" is version 1


def parse_robot(content: Any, folder: Path, name: str = "custom") -> RobotSpec:
    """Reads a description, or raises `InvalidInput` with the path of the key at fault.

    Statistics files are named relative to `folder`.
    """
    from evenstep_policy.robots.schema import RobotSchema
    from evenstep_policy.validation import validated

    if not isinstance(content, Mapping):
        raise InvalidInput("robot", f"got {content!r:.60}, need a JSON object")
    if content.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InvalidInput("version", f"got {content['version']!r:.40}, need {FORMAT_VERSION} or a newer evenstep")
    return validated(RobotSchema, content).robot(folder, name)


def parse_columns(content: Any) -> tuple[Column, ...]:
    from evenstep_policy.robots.schema import Columns
    from evenstep_policy.validation import validated

    return tuple(each.column() for each in validated(Columns, content, "columns"))


def describe_robot(spec: RobotSpec, with_extremes: bool = True) -> dict[str, Any]:
    """Writes what `parse_robot` reads, with the statistics inline. Their extremes change no action."""

    def units(normalization: Normalization) -> dict[str, Any]:
        statistics = dict(zip(METHODS[normalization.method], normalization.statistics, strict=True))
        if with_extremes and normalization.extremes:
            statistics |= dict(zip(EXTREMES, normalization.extremes, strict=True))
        return {"normalization": normalization.method, "statistics": statistics or None}

    described = {
        "version": FORMAT_VERSION,
        "name": spec.name,
        "domain": spec.domain,
        "cameras": asdict(spec.cameras),
        "caption": asdict(spec.caption),
        "columns": describe_columns(spec.columns),
        "state": {"rows": spec.state_rows, "width": spec.state_width} | units(spec.state_normalization),
        "actions": {"absolute": spec.absolute} | units(spec.action_normalization),
    }
    return _plain(described) | {"settings": dict(spec.settings)}


def describe_columns(columns: Sequence[Column]) -> list[dict[str, Any]]:
    return [_plain(asdict(column)) for column in columns]


def _plain(value: Any) -> Any:
    """Absent rather than null, so that a key added later changes no fingerprint."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items() if each is not None}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value
