"""What flags and files share: a field that becomes a flag, and the checks of a number and of a choice."""

import math
from collections.abc import Collection
from dataclasses import field
from typing import Any

from evenstep_policy.errors import InvalidInput


def setting(default: Any, description: str) -> Any:
    """A dataclass field from which the command line derives a flag."""
    return field(default=default, metadata={"help": description})


def check_number(name: str, value: Any, low: float, high: float, whole: bool = False) -> Any:
    """Returns `value` as a float, or as an int if it must be `whole`."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not low <= value <= high or (whole and value != math.floor(value)):
        raise InvalidInput(name, f"got {value!r:.40}, need a {'whole ' if whole else ''}number from {low} to {high}")
    return int(value) if whole else float(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InvalidInput(name, f"got {value!r:.40}, need one of {', '.join(choices)}")
