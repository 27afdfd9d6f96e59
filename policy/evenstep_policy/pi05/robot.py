"""How training shows a robot to π0.5: each camera's picture apart, and the state as words of the prompt."""

import numpy as np
import torch
import torch.nn.functional as F

from evenstep_policy.errors import InvalidInput
from evenstep_policy.observation import Observation
from evenstep_policy.pi05.settings import Pi05Settings
from evenstep_policy.robots.adapter import TILED, RobotAdapter, checked_image
from evenstep_policy.robots.base import WHOLE_STATE, Array
from evenstep_policy.robots.tiling import resized

_EPS = np.float32(1e-8)
# Before 0.5, LeRobot padded the state with zeros, and its bars were as far below black as white is above.
_OLD_STATE_WIDTH, _OLD_BARS = 32, -255.0
_SECOND_EXTERIOR = "exterior_image_2_left"
_NOT_POSITIONS = (
    "got a second exterior view, need only one. Clients that send two (Cosmos3's) also execute actions as joint "
    "positions, and these are velocities: the arm would jump"
)


class Pi05Adapter(RobotAdapter):
    settings: Pi05Settings

    def __init__(self, settings: Pi05Settings) -> None:
        super().__init__(settings)
        self.warnings = settings.warnings

    def pictures(self, observation: Observation) -> torch.Tensor:
        """Gives float32 [cameras, side, side, 3], from 0 to 255, for the cameras that are there."""
        views, side = self._views(observation), self.settings.image_height
        pictures = torch.full((len(views), side, side, 3), _OLD_BARS if self.settings.old_preprocessing else 0.0)
        for picture, view in zip(pictures, views, strict=True):
            ratio = max(view.shape[:2]) / side
            height, width = (max(int(each / ratio), 1) for each in view.shape[:2])
            top, left = (side - height) // 2, (side - width) // 2
            picture[top : top + height, left : left + width] = self._resized(view, height, width)
        return pictures

    def text(self, observation: Observation) -> str:
        task = observation.prompt.strip().replace("_", " ").replace("\n", " ")
        if not self.spec.state_rows:
            return f"{task}\n"
        self.clean_rows(observation)  # which refuses a state in other units
        precision = np.float64 if self.settings.openpi_config else np.float32
        state = self._normalized(self.state(observation)[-1].astype(precision))
        if self.settings.old_preprocessing:
            state = np.pad(state, (0, max(_OLD_STATE_WIDTH - len(state), 0)))
        bins = (np.floor(128 * state.astype(np.float64)) + 128).clip(-1, 255).astype(int)
        return f"Task: {task}, State: {' '.join(map(str, bins))};\nAction: "

    def state(self, observation: Observation, steps: int = 1) -> Array:
        parts, given = self.settings.recipe.state_parts, observation.state
        if not parts or WHOLE_STATE in given:
            return super().state(observation, steps)
        return np.concatenate([self._recent(given, name, width, steps) for name, width in parts], 1)

    def origin(self, observation: Observation) -> Array | None:
        """Gives what is added to the model's actions, if they are relative."""
        relative = self.settings.recipe.relative
        return self.state(observation)[-1, : self.spec.width] * relative if relative else None

    def actions(self, rows: Array, origin: Array | None) -> Array:
        actions = super().actions(rows, origin)
        return actions if origin is None else (actions + origin).astype(np.float32)

    def _committed(self, observation: Observation, actions: Array, origin: Array | None) -> Array:
        return super()._committed(observation, actions if origin is None else actions - origin, origin)

    def _views(self, observation: Observation) -> list[Array]:
        cameras, views = self.spec.cameras, observation.images
        if observation.image is not None:
            if len(cameras.names) > 1:
                raise InvalidInput(TILED, f"got one image, need {', '.join(cameras.names)}, each by its name")
            return [checked_image(TILED, observation.image)]
        if _SECOND_EXTERIOR in views and self.settings.recipe.state_parts:  # which only openpi's DROID has
            raise InvalidInput(f"observation/{_SECOND_EXTERIOR}", _NOT_POSITIONS)
        missing = [name for name in cameras.names if name not in views]
        if required := [name for name in missing if name not in (cameras.optional or ())]:
            error = self._missing_camera(required, views)
            advice = "if training went without it, list it under cameras.optional in --robot"
            raise InvalidInput(error.field, f"{error.problem}; {advice}")
        if len(missing) == len(cameras.names):
            raise self._missing_camera(missing, views)
        return [checked_image(self._key(name), views[name]) for name in cameras.slots if name in views]

    def _resized(self, view: Array, height: int, width: int) -> torch.Tensor:
        """openpi's filter is Pillow's. LeRobot's is bilinear too, but with no antialiasing and no rounding."""
        if self.settings.openpi_config:
            return torch.from_numpy(resized(view, (height, width), "pillow").astype(np.float32))
        pixels = torch.from_numpy(view.astype(np.float32, order="C"))[None].permute(0, 3, 1, 2)
        return F.interpolate(pixels, (height, width), mode="bilinear")[0].permute(1, 2, 0)

    @np.errstate(over="ignore")
    def _normalized(self, state: Array) -> Array:
        """In training's precision and order of operations, since a value at the edge of a bin may fall either way."""
        normalization = self.spec.state_normalization
        if not normalization.statistics:
            return state
        first, second = np.array(normalization.statistics, state.dtype)
        if normalization.method == "meanstd":
            return (state - first) / (second + _EPS)
        return 2 * (state - first) / np.where(second == first, _EPS, second - first) - 1
