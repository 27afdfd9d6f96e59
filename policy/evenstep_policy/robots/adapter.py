"""Turns an observation into the model's image and rows, and the model's rows into actions, for any robot."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from evenstep_policy.errors import InvalidInput
from evenstep_policy.observation import Observation
from evenstep_policy.robots.base import WHOLE_STATE, Array, Column
from evenstep_policy.robots.tiling import resized, tile
from evenstep_policy.settings import PolicySettings

TILED, COMMITTED, PREVIOUS = "observation/image", "committed_actions", "previous_actions"
OUT_OF_REACH = "got NaN or a value beyond any robot's reach, need actions as a reply gave them"

# These bounds catch a wrong unit, not a bad pose: a robot may be somewhat outside its limits, and must still be served.
_PLAUSIBLE = {"radian": 4 * math.pi, "degree": 720, "metre": 100, "fraction": 1.5, "percent": 150}
_BEYOND_LIMITS = 0.25  # of the range
_ASPECT_TOLERANCE = 0.1


class RobotAdapter:
    """Applies one robot's conventions. Any thread may use it."""

    def __init__(self, settings: PolicySettings) -> None:
        self.spec, self.settings = settings.robot, settings
        self.row_width = self.spec.width  # of the model's rows
        self.warnings: tuple[str, ...] = ()  # true of every answer
        self._own_keys = {name: key for key, name in self.spec.openpi_keys.items()}
        self._flipped = np.concatenate([[column.flip] * column.width for column in self.spec.columns])

    def image(self, observation: Observation) -> Array:
        """Tiles and resizes the views, to uint8 [image_height, image_width, 3]."""
        cameras, size = self.spec.cameras, (self.settings.image_height, self.settings.image_width)
        if observation.image is not None:
            image = checked_image(TILED, observation.image)
            self._check_tiled(image)
        else:
            views = observation.images
            if missing := [name for name in cameras.names if name not in views]:
                raise self._missing_camera(missing, views)
            image = tile(cameras, {name: checked_image(self._key(name), views[name]) for name in cameras.names})
        return resized(image, size, cameras.resize)

    def clean_rows(self, observation: Observation) -> Array:
        """Gives the model's [history_length, row_width]: the history, and then the present if `use_state`."""
        if not (count := self.settings.history_length):
            return np.zeros((0, self.row_width))
        state = self.state(observation, self.settings.state_rows)
        normalization = self.spec.state_normalization
        rows = normalization.to_model(self._flip(state))
        if (too_far := normalization.too_far(rows[-1])).any():
            index = int((abs(rows[-1]) * too_far).argmax())
            low, high = np.sort(self._flip(normalization.to_robot(np.array([[-1], [1]])))[:, index])
            label = self.spec.state_labels[index]
            problem = f"got {state[-1, index]:g} for {label}, where training saw about {low:.3g} to {high:.3g}"
            raise InvalidInput(_state_key(WHOLE_STATE), f"{problem}; need the training data's units")
        return normalization.steadied(rows[:count])

    def state(self, observation: Observation, steps: int = 1) -> Array:
        """Checks the state, and gives float64 [steps, width] in the robot's units, the present last."""
        spec, given = self.spec, observation.state
        if spec.state_width:
            return self._recent(given, WHOLE_STATE, spec.state_width, steps)
        if WHOLE_STATE in given or not given.keys() & spec.slices:
            whole = self._recent(given, WHOLE_STATE, spec.width, steps)
            parts = [(WHOLE_STATE, whole[:, part]) for part in spec.slices.values()]
        else:
            parts = [(column.name, self._recent(given, column.name, column.width, steps)) for column in spec.columns]
        for column, (name, values) in zip(spec.columns, parts, strict=True):
            # The limits of a motion say nothing about where the robot may be.
            _check_unit(_state_key(name), replace(column, limits=None) if spec.absolute is False else column, values)
        return np.concatenate([values for _, values in parts], 1)

    def resting_state(self) -> dict[str, Array]:
        """Gives a plausible `Observation.state` with enough history, for requests that are made up."""
        steps = self.settings.history_length + 1
        if width := self.spec.state_width:
            return {WHOLE_STATE: self.spec.state_normalization.to_robot(np.zeros((steps, width)))}
        rows = np.tile(self._resting_row(), (steps, 1))
        return {name: rows[:, part].copy() for name, part in self.spec.slices.items()}

    def origin(self, observation: Observation) -> Array | None:
        """Gives what `committed_rows` and `actions` need of the observation. Only poses need anything."""
        return None

    def committed_rows(self, observation: Observation, origin: Array | None) -> Array:
        """The inverse of `actions`, for those that the robot has already decided on."""
        if (actions := observation.committed_actions) is None:
            return np.zeros((0, self.row_width))
        if len(actions) >= (chunk := self.settings.action_chunk_size):
            raise InvalidInput(COMMITTED, f"got {len(actions)} actions, need fewer than a chunk of {chunk}")
        if actions.shape[1:] != (self.spec.width,):
            raise InvalidInput(COMMITTED, f"got shape {actions.shape}, need rows of {self.spec.layout}")
        return self._committed(observation, actions, origin)

    def previous_rows(self, observation: Observation, actions: Array, origin: Array | None) -> Array:
        """The inverse of `actions`, for what is left of the previous chunk."""
        if observation.committed_actions is not None:
            raise InvalidInput(PREVIOUS, f"got them and {COMMITTED}, need only one of the two")
        if len(actions) > (chunk := self.settings.action_chunk_size) or actions.shape[1:] != (self.spec.width,):
            raise InvalidInput(PREVIOUS, f"got shape {actions.shape}, need at most {chunk} rows of {self.spec.layout}")
        try:
            return self._committed(observation, actions, origin)
        except InvalidInput as error:
            raise InvalidInput(PREVIOUS, error.problem) from None

    def actions(self, rows: Array, origin: Array | None) -> Array:
        """Turns the model's rows into float32 [chunk, width] in the robot's units."""
        return self._flip(self.spec.action_normalization.to_robot(rows)).astype(np.float32)

    def model_rows(self, actions: Array) -> Array:
        """The inverse of `actions`, unchecked, for a robot whose actions need no origin."""
        normalization = self.spec.action_normalization
        return normalization.to_model(self._flip(actions)) * normalization.varies

    def _committed(self, observation: Observation, actions: Array, origin: Array | None) -> Array:
        normalization, rows = self.spec.action_normalization, self.model_rows(actions)
        if normalization.too_far(rows).any() or not (abs(rows) < np.finfo(np.float16).max).all():
            raise InvalidInput(COMMITTED, OUT_OF_REACH)
        return rows

    def _resting_row(self) -> Array:
        row = self._flip(self.spec.state_normalization.to_robot(np.zeros(self.spec.width)))
        for column, part in zip(self.spec.columns, self.spec.slices.values(), strict=True):
            row[part] = row[part].clip(*column.limits) if column.limits else row[part]
        return row

    def _flip(self, values: Array) -> Array:
        return np.where(self._flipped, 1 - values, values) if self._flipped.any() else values

    def _key(self, camera: str) -> str:
        return self._own_keys.get(camera, f"observation.images.{camera}")

    def _missing_camera(self, missing: list[str], views: Mapping[str, Array]) -> InvalidInput:
        need = f"{self.spec.name} has the cameras {', '.join(self.spec.cameras.names)}, each in RGB"
        return InvalidInput(self._key(missing[0]), f"missing; got {_listed(views)}, and {need}")

    def _check_tiled(self, image: Array) -> None:
        """Many clients send one camera's image under this key, which would be stretched without a word."""
        cameras, (height, width) = self.spec.cameras, image.shape[:2]
        if len(cameras.names) == 1 or (height, width) == (self.settings.image_height, self.settings.image_width):
            return
        wanted = cameras.size
        if abs(math.log(height / width * wanted[1] / wanted[0])) > _ASPECT_TOLERANCE:
            need = f"{', '.join(cameras.names)} tiled in the shape of {wanted[1]}x{wanted[0]}, or each by its name"
            raise InvalidInput(TILED, f"got {width}x{height} pixels, need the cameras {need}")

    def _recent(self, given: Mapping[str, Array], name: str, width: int, steps: int) -> Array:
        key = self._own_keys.get(name, _state_key(name))
        need = self.spec.layout if name == WHOLE_STATE and not self.spec.state_width else f"{width} values"
        if name not in given:
            need = need if self.spec.state_width else f"{self.spec.layout}, whole or by those names"
            raise InvalidInput(key, f"missing; got {_listed(given)}, need {need}")
        values = given[name]
        if values.ndim != 2 or values.shape[1] != width:
            raise InvalidInput(key, f"got shape {values.shape[1:]} for each time step, need {need}")
        if len(values) < steps:
            raise InvalidInput(key, f"got {len(values)} time steps, need {steps} for the policy's history")
        if not np.isfinite(values[-steps:]).all():
            raise InvalidInput(key, "got NaN or infinity, need finite values")
        return np.array(values[-steps:], np.float64)


def checked_image(key: str, image: Array) -> Array:
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or min(image.shape[:2]) < 2:
        raise InvalidInput(key, f"got {image.dtype} {image.shape}, need uint8 [height, width, 3] of at least 2x2")
    return image


def _state_key(name: str) -> str:
    return "observation.state" if name == WHOLE_STATE else f"observation.state.{name}"


def _listed(names: Mapping[str, Array]) -> str:
    return f"{', '.join(map(repr, names)):.200}" or "none"


def _check_unit(key: str, column: Column, values: Array) -> None:
    if column.limits is not None:
        low, high = np.array(column.limits)
        wrong = abs(values - (low + high) / 2) > (0.5 + _BEYOND_LIMITS) * (high - low)
        need = f"about {low.min():g} to {high.max():g}"
    else:
        wrong, need = abs(values) > _PLAUSIBLE.get(column.unit, math.inf), "a value"
    if wrong.any():
        raise InvalidInput(key, f"got {values[wrong][0]:g} for {column.name}, need {need}{column.in_unit}")
