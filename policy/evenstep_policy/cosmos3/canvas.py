"""Fits an image to one of the canvases that the model was trained on, pixel for pixel as NVIDIA's server does."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from evenstep_policy.cosmos3.checkpoint.config import LATENT_SCALE
from evenstep_policy.errors import SettingsError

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
    """For images of `height` x `width`, which shrink to fit and never grow."""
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


def resize(image: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Bilinear and truncated, as in training. Rounding instead, as OpenCV does, measurably changes the actions."""
    if image.shape[:2] == (height, width):
        return image
    if image.shape[:2] == (2 * height, 2 * width):
        return _halved(image)
    return as_image(F.interpolate(as_batch(image), (height, width), mode="bilinear"))


def resize_smoothly(image: NDArray[Any], size: tuple[int, int], mode: str) -> NDArray[Any]:
    """Antialiased and rounded. These filters have one kernel whatever the layout, and it is faster on planes."""
    planes = torch.from_numpy(image.transpose(2, 0, 1).astype(np.float32, order="C"))[None]
    return as_image(F.interpolate(planes, size, mode=mode, antialias=True).round_().clamp_(0, 255))


def _halved(image: NDArray[Any]) -> NDArray[Any]:
    """Exactly what the bilinear filter gives at this ratio: the mean of each four pixels, truncated."""
    rows = image.reshape(len(image), -1)
    tall = np.add(rows[0::2], rows[1::2], dtype=np.uint16).ravel()
    tall[:-3] += tall[3:]  # every pixel and its right neighbour, since one long run is faster than every other pixel
    tall >>= 2
    sums = tall.reshape(len(image) // 2, -1, 3)[:, ::2]
    return _copy_colours(np.empty(sums.shape, np.uint8), sums)


def _copy_colours(target: NDArray[Any], source: NDArray[Any]) -> NDArray[Any]:
    """A colour at a time: asked for whole pixels, NumPy runs its innermost loop over three values."""
    for colour in range(3):
        target[..., colour] = source[..., colour]
    return target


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


def as_batch(image: NDArray[Any]) -> torch.Tensor:
    """Adds an empty fourth channel. With three, torch picks its bilinear kernel by the number of threads, and the
    kernels round differently; truncation turns that into whole grey levels, and those into 0.2% of the actions."""
    pixels = np.zeros((1, *image.shape[:2], 4), np.float32)
    return torch.from_numpy(_copy_colours(pixels, image)).permute(0, 3, 1, 2)


def as_image(batch: torch.Tensor) -> NDArray[Any]:
    return _copy_colours(np.empty((*batch.shape[2:], 3), np.uint8), batch[0].permute(1, 2, 0).numpy())
