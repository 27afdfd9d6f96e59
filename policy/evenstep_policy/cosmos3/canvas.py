"""Fits an image to one of the canvases that the model was trained on, pixel for pixel as NVIDIA's server does."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep_policy.cosmos3.checkpoint.config import LATENT_SCALE
from evenstep_policy.errors import SettingsError
from evenstep_policy.images import resize_smoothly

# tier: {aspect ratio as captions name it: (width, height)}
_TIERS = {
    "256": {"1,1": (256, 256), "4,3": (320, 256), "3,4": (256, 320), "16,9": (320, 192), "9,16": (192, 320)},
    "480": {
        "1,1": (640, 640), "4,3": (736, 544), "3,4": (544, 736), "16,9": (832, 480), "9,16": (480, 832),
        "2,3": (512, 768),
    },
    "704": {"1,1": (960, 960), "4,3": (1088, 832), "3,4": (832, 1088), "16,9": (1280, 704), "9,16": (704, 1280)},
    "720": {"1,1": (960, 960), "4,3": (1104, 832), "3,4": (832, 1104), "16,9": (1280, 720), "9,16": (720, 1280)},
}  # fmt: skip
_MAX_SIDE = 2048


@dataclass(frozen=True)
class Canvas:
    """The image fills the top left `content_height` x `content_width` pixels, and padding the rest."""

    height: int
    width: int
    aspect_ratio: str
    content_height: int
    content_width: int

    @property
    def latent_size(self) -> tuple[int, int]:
        """Of the content alone: the padding is encoded, and then cut off."""
        return self.content_height // LATENT_SCALE, self.content_width // LATENT_SCALE

    def paint(self, image: NDArray[Any]) -> NDArray[Any]:
        """uint8 [H, W, 3] -> a new uint8 [height, width, 3]"""
        content = (self.content_height, self.content_width)
        if image.shape[:2] != content:
            image = resize_smoothly(image, content, "bicubic")
        below, right = self.height - content[0], self.width - content[1]
        mode: Any = "edge" if below >= content[0] or right >= content[1] else "reflect"
        # np.pad on the pixels gives the same, but copies them three bytes at a time.
        rows, columns = (
            np.pad(np.arange(size), (0, extra), mode)[size:]
            for size, extra in zip(content, (below, right), strict=True)
        )
        canvas = np.empty((self.height, self.width, 3), np.uint8)
        canvas[: content[0], : content[1]] = image
        canvas[: content[0], content[1] :] = image.take(columns, axis=1)
        canvas[content[0] :] = canvas[rows]
        return canvas


def choose_canvas(resolution: str, height: int, width: int) -> Canvas:
    """Picks the canvas for images of `height` x `width`, which shrink to fit and never grow."""
    if resolution in _TIERS:
        name = _nearest(_TIERS[resolution], height / width)
        full_width, full_height = _TIERS[resolution][name]
    else:
        full_width, full_height = _named_size(resolution)
        name = aspect_ratio(full_height, full_width)
    scale = min(full_height / height, full_width / width, 1.0)
    canvas = Canvas(full_height, full_width, name, int(height * scale + 0.5), int(width * scale + 0.5))
    if not all(canvas.latent_size):
        raise SettingsError(f"resolution: a {width}x{height} image would be under {LATENT_SCALE} pixels across on it")
    return canvas


def aspect_ratio(height: int, width: int) -> str:
    """The nearest that captions have a name for."""
    return _nearest(_TIERS["480"], height / width)


def _nearest(canvases: dict[str, tuple[int, int]], tallness: float) -> str:
    return min(canvases, key=lambda name: abs(canvases[name][1] / canvases[name][0] - tallness))


def _named_size(resolution: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,4})[xX](\d{1,4})", resolution)
    if not match or any(int(side) % LATENT_SCALE or not 0 < int(side) <= _MAX_SIDE for side in match.groups()):
        raise SettingsError(
            f"resolution: got {resolution!r}, need one of {', '.join(_TIERS)}, "
            f"or WIDTHxHEIGHT in multiples of {LATENT_SCALE} up to {_MAX_SIDE}"
        )
    return int(match[1]), int(match[2])
