"""Named settings that trade exactness for speed. None is ever on by default."""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    settings: dict[str, Any]
    options: dict[str, Any]


PRESETS = {
    "two-step": Preset({"num_steps": 2}, {}),
    "fp8": Preset({}, {"precision": "fp8"}),
    "two-step-fp8": Preset({"num_steps": 2}, {"precision": "fp8"}),
}
