"""Between a robot's units and the model's, by the statistics of the training data. Nothing is clamped."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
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
EXTREMES = METHODS["minmax"]
_SMALLEST_SPREAD = 1e-8
_BEYOND_TRAINING = 20  # normalised, where the training data spans about -1 to 1
_BEYOND_EXTREMES = 0.25  # of the range between them
_STATE_FEATURES, _ACTION_FEATURES = ("observation.state", "state"), ("action", "actions")  # of LeRobot's datasets


@dataclass(frozen=True)
class Normalization:
    method: str = "none"
    statistics: tuple[tuple[float, ...], ...] = ()  # in the order that METHODS names them
    # The training data's lowest and highest values, kept only where its rare moves would else seem too far.
    extremes: tuple[tuple[float, ...], ...] = ()

    def to_model(self, values: NDArray[Any]) -> NDArray[Any]:
        centre, spread = self._affine()
        return (values - centre) / spread if self.statistics else values

    def to_robot(self, values: NDArray[Any]) -> NDArray[Any]:
        centre, spread = self._affine()
        return values * spread + centre if self.statistics else values

    def too_far(self, rows: NDArray[Any]) -> NDArray[Any]:
        """For each of the model's values, whether it is so far from the training data that its unit must be wrong."""
        return self.unseen(rows) & self.varies

    def steadied(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Restores the model's values that training never moved, since one encoder tick would make them millions."""
        if self.varies.all():
            return rows
        return np.where(self.unseen(rows) & ~self.varies, self.to_model(np.array(self.statistics[0])), rows)

    def unseen(self, rows: NDArray[Any]) -> NDArray[Any]:
        """For each of the model's values, whether it is far from all of the training data."""
        is_near = abs(rows) <= _BEYOND_TRAINING
        if self.extremes:
            low, high = self.to_model(np.array(self.extremes))
            is_near |= abs(rows - (low + high) / 2) <= (0.5 + _BEYOND_EXTREMES) * (high - low)
        return ~is_near & bool(self.statistics)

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
    """Reads a statistics file's object: the state's part if `field` begins with `state`, and else the actions'.

    NVIDIA's files nest it under `global`, or `global_raw` for quantile_rot, and LeRobot's under a feature's name.
    """
    features = _STATE_FEATURES if field.startswith("state") else _ACTION_FEATURES
    places = ("global_raw" if method == "quantile_rot" else "global", *features)
    values = next((content[key] for key in places if isinstance(content.get(key), Mapping)), content)
    if values is content and content and all(isinstance(each, Mapping) for each in content.values()):
        raise InvalidInput(field, f"got statistics of {', '.join(content):.300}; need {features[0]} or {places[0]}")
    plain = Normalization(method, rows := _rows(field, method, values, width))
    with suppress(InvalidInput):  # the extremes are optional
        if rows and plain.unseen(plain.to_model(np.array(ends := _rows(field, "minmax", values, len(rows[0]))))).any():
            return replace(plain, extremes=ends)
    return plain


def _rows(field: str, method: str, values: Mapping[str, Any], width: int | None) -> tuple[tuple[float, ...], ...]:
    rows = []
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
    return tuple(rows)


def read_statistics_file(name: str, folder: Path) -> dict[str, Any]:
    """Reads a file that a description names. One written on Windows separates folders with backslashes."""
    return read_json(folder / Path(name.replace("\\", "/")).expanduser())
