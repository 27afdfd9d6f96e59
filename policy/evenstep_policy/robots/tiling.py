"""Joins a robot's views into one image, with the filter that its training used. Another can move actions by 8%."""

from collections.abc import Mapping

import numpy as np
import torch.nn.functional as F

from evenstep_policy.images import as_batch, as_image, resize, resize_smoothly
from evenstep_policy.robots.base import Array, Cameras, Size


def tile(cameras: Cameras, views: Mapping[str, Array]) -> Array:
    """uint8 [H, W, 3] for each camera -> one such image."""
    view_size = cameras.view_size or views[cameras.names[0]].shape[:2]
    rows = []
    for names, sizes in zip(cameras.rows, cameras.tile_sizes(view_size), strict=True):
        turned = [_turned(views[name], cameras.turn.get(name)) for name in names]
        if cameras.resize == "lerobot":  # it brings every view to one size first
            tiles = [
                _shrink(resized(view, view_size, "lerobot"), size) for view, size in zip(turned, sizes, strict=True)
            ]
        else:
            tiles = [resized(view, size, cameras.resize) for view, size in zip(turned, sizes, strict=True)]
        rows.append(tiles[0] if len(tiles) == 1 else np.concatenate(tiles, 1))
    return np.concatenate(rows)


def resized(image: Array, size: Size, method: str) -> Array:
    if image.shape[:2] == size:
        return image
    if method == "pillow":
        from PIL import Image  # which the other methods do without

        return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR))
    if method == "lerobot":
        return resize_smoothly(image, size, "bilinear")
    return resize(image, *size)


def _shrink(image: Array, size: Size) -> Array:
    """LeRobot tiles pixels that run from 0 to 1, and then truncates."""
    if image.shape[:2] == size:
        return image
    return as_image(F.interpolate(as_batch(image) / 255, size, mode="bilinear") * 255)


def _turned(view: Array, turn: str | None) -> Array:
    return view if turn is None else view[::-1, ::-1] if turn == "rotate180" else view[::-1]
