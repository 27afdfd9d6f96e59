"""How long the device takes for each shape, as far as the scheduler knows."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from statistics import median
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evenstep_policy.graphs import Shape

_RECENT_CALLS = 5
_TRUST_AFTER_REFUSAL = 0.8


class Estimates:
    """Starts from `seconds`, and with `learns` follows the latest calls. Only the device's thread may use it."""

    def __init__(self, seconds: Mapping["Shape", float], learns: bool, measured: bool = False) -> None:
        self._measured, self._trust = measured, 1.0
        self._initial, self._current, self._learns = seconds, dict(seconds), learns
        self._recent: dict[Shape, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_CALLS))

    def record(self, shape: "Shape", seconds: float) -> None:
        if self._learns:
            self._recent[shape].append(seconds)
            self._current[shape] = median([self._initial.get(shape, seconds), *self._recent[shape]])

    def expected(self, shapes: Iterable["Shape"]) -> float:
        return sum(self._current.get(shape, 0.0) for shape in shapes)

    def favours_sharing(self, shared: "Shape", apart: Iterable["Shape"]) -> bool:
        """One warm-up run of each shape is too rough to tell, so without a measured table the answer is yes."""
        return not self._measured or self._initial[shared] < sum(self._initial[shape] for shape in apart)

    def at_best(self, shapes: Iterable["Shape"]) -> float:
        seconds = sum(min(self._current.get(shape, 0.0), self._initial.get(shape, 0.0)) for shape in shapes)
        return seconds * self._trust

    def doubt(self) -> None:
        """Lowers `at_best`, so that one slow timing cannot make an idle server refuse a feasible deadline for ever."""
        self._trust *= _TRUST_AFTER_REFUSAL
