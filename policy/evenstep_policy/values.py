"""What flags and files share: a field that becomes a flag, and the check of a number."""

import math
from dataclasses import field
from typing import Any

from evenstep_policy.errors import InvalidInput


def setting(default: Any, description: str) -> Any:
    """A dataclass field from which the command line derives a flag."""
    return field(default=default, metadata={"help": description})


def check_number(name: str, value: Any, low: float, high: float, whole: bool = False) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not low <= value <= high or (whole and value != math.floor(value)):
        raise InvalidInput(name, f"got {value!r:.40}, need a {'whole ' if whole else ''}number from {low} to {high}")
