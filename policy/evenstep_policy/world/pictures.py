"""Fits input frames to the size and length that a mode needs."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from evenstep_policy.checkpoint.config import FRAMES_PER_LATENT

Frames = NDArray[Any]  # uint8 [frames, height, width, 3]


def whole_latents(frames: int) -> int:
    """Rounded up to 4k + 1: the first frame has a latent frame to itself."""
    return frames + -(frames - 1) % FRAMES_PER_LATENT


def latent_count(frames: int) -> int:
    return (frames - 1) // FRAMES_PER_LATENT + 1


def crop_to_fill(picture: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Scaled until it covers `height` x `width`, and cut to its centre."""
    rows, columns = picture.shape[:2]
    if (rows, columns) == (height, width):
        return picture
    scale = max(height / rows, width / columns)
    if rows * columns * scale**2 > 16 * height * width:  # a sliver would be scaled up to gigabytes
        return crop_to_fill(_centre(picture, math.ceil(height / scale), math.ceil(width / scale)), height, width)
    size = math.ceil(rows * scale), math.ceil(columns * scale)
    pixels = torch.from_numpy(picture.astype(np.float32)).permute(2, 0, 1)[None]
    scaled = F.interpolate(pixels, size, mode="bilinear", antialias=True)[0].permute(1, 2, 0)
    return _centre(scaled.round().clamp(0, 255).to(torch.uint8).numpy(), height, width)


def read_frames(clip: Iterable[NDArray[Any]], height: int, width: int, count: int | None = None) -> Frames:
    """The first `count` frames, or all of them."""
    return np.stack([crop_to_fill(frame, height, width) for frame in islice(clip, count)])


def held(frames: Frames, count: int) -> Frames:
    """Lengthened to `count` with the last frame."""
    return frames[np.minimum(np.arange(count), len(frames) - 1)]


def bounced(frames: Frames, count: int) -> Frames:
    """Lengthened to `count` by playing it backwards, up to its first frame, as often as that takes."""
    order = list(range(len(frames)))
    while len(order) < count:
        order += order[:0:-1] or order
    return frames[order[:count]]


def _centre(picture: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    top, left = (max(round((have - want) / 2), 0) for have, want in zip(picture.shape, (height, width), strict=False))
    return picture[top : top + height, left : left + width]
