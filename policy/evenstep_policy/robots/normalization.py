"""Between a robot's units and the model's, by the statistics of the training data. Nothing is clamped."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep_policy.errors import InvalidInput
from evenstep_policy.json_files import read_json

# method: the two statistics that it reads. All but meanstd map that range onto -1 to 1.
METHODS = {
    "none": (),
    "meanstd": ("mean", "std"),
    "minmax": ("min", "max"),
    "quantile": ("q01", "q99"),
    "quantile_rot": ("q01", "q99"),
    "quantile10": ("q10", "q90"),
}
_SMALLEST_SPREAD = 1e-8


@dataclass(frozen=True)
class Normalization:
    method: str = "none"
    statistics: tuple[tuple[float, ...], ...] = ()  # in the order that METHODS names them

    def to_model(self, values: NDArray[Any]) -> NDArray[Any]:
        centre, spread = self._affine()
        return (values - centre) / spread if self.statistics else values

    def to_robot(self, values: NDArray[Any]) -> NDArray[Any]:
        centre, spread = self._affine()
        return values * spread + centre if self.statistics else values

    @property
    def varies(self) -> NDArray[Any]:
        """For each value, whether the training data ever moved it."""
        return self._affine()[1] > _SMALLEST_SPREAD

    @property
    def span(self) -> NDArray[Any]:
        """[2, width]: about the lowest and the highest values of the training data."""
        reach = 2 if self.method == "meanstd" else 1
        return self.to_robot(np.array([[-reach], [reach]]))

    def _affine(self) -> tuple[NDArray[Any], NDArray[Any]]:
        first, second = np.array(self.statistics or ((-1.0,), (1.0,)))
        if self.method == "meanstd":
            return first, np.maximum(second, _SMALLEST_SPREAD)
        half = np.maximum(second - first, _SMALLEST_SPREAD) / 2
        return first + half, half


def read_statistics(field: str, method: str, content: Mapping[str, Any], width: int | None) -> Normalization:
    """From a statistics file's object. NVIDIA's nest theirs under `global`, or `global_raw` for quantile_rot."""
    nested = content.get("global_raw" if method == "quantile_rot" else "global")
    values, rows = nested if isinstance(nested, Mapping) else content, []
    for name in METHODS[method]:
        row = values.get(name)
        if not isinstance(row, list) or not all(type(each) in (int, float) and abs(each) < 1e30 for each in row):
            raise InvalidInput(field, f"{method} needs {name}, a list of finite numbers; got {row!r:.60}")
        if len(row) != (width := width or len(row) or 1):
            raise InvalidInput(field, f"{name} has {len(row)} values, and a row has {width}")
        rows.append(tuple(map(float, row)))
    if rows and (np.array(rows[1]) < (0 if method == "meanstd" else rows[0])).any():
        first, second = METHODS[method]
        raise InvalidInput(field, f"{second} is below {0 if method == 'meanstd' else first}")
    return Normalization(method, tuple(rows))


def read_statistics_file(name: str, folder: Path) -> dict[str, Any]:
    """Reads a file that a description names. One written on Windows separates folders with backslashes."""
    return read_json(folder / Path(name.replace("\\", "/")).expanduser())
