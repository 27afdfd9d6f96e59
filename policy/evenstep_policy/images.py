"""Resizes images exactly as trainers do."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray


def resize(image: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Resizes bilinearly and truncates, as training did. Rounding, as OpenCV does, measurably changes the actions."""
    if image.shape[:2] == (height, width):
        return image
    if image.shape[:2] == (2 * height, 2 * width):
        return _halved(image)
    return as_image(F.interpolate(as_batch(image), (height, width), mode="bilinear"))


def resize_smoothly(image: NDArray[Any], size: tuple[int, int], mode: str) -> NDArray[Any]:
    """Resizes with antialiasing, and rounds. These filters have one kernel for any layout, faster on planes."""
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


def as_batch(image: NDArray[Any]) -> torch.Tensor:
    """Adds an empty fourth channel. With three, torch picks its bilinear kernel by the number of threads, and the
    kernels round differently; truncation turns that into whole grey levels, and those into 0.2% of the actions."""
    pixels = np.zeros((1, *image.shape[:2], 4), np.float32)
    return torch.from_numpy(_copy_colours(pixels, image)).permute(0, 3, 1, 2)


def as_image(batch: torch.Tensor) -> NDArray[Any]:
    return _copy_colours(np.empty((*batch.shape[2:], 3), np.uint8), batch[0].permute(1, 2, 0).numpy())
