"""The control videos that can be computed from an ordinary one. The numbers are Cosmos3's `medium` presets."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

_CANNY_THRESHOLDS = 100, 200
_BILATERAL_AT_720_PIXELS = 30, 150, 100  # diameter, sigma of colour, sigma of space
_FILTER_SHRINK, _BLUR_SHRINK = 2, 10


def edges(frame: NDArray[Any]) -> NDArray[Any]:
    return np.repeat(cv2.Canny(np.ascontiguousarray(frame), *_CANNY_THRESHOLDS)[..., None], 3, axis=2)


def blur(frame: NDArray[Any]) -> NDArray[Any]:
    def resized(picture: NDArray[Any], shrink: int, interpolation: int) -> NDArray[Any]:
        size = max(frame.shape[1] // shrink, 1), max(frame.shape[0] // shrink, 1)
        return cv2.resize(picture, size, interpolation=interpolation)

    small = resized(np.ascontiguousarray(frame), _FILTER_SHRINK, cv2.INTER_AREA)
    diameter, colour, space = (max(value * max(small.shape[:2]) / 720, 1.0) for value in _BILATERAL_AT_720_PIXELS)
    smooth = resized(cv2.bilateralFilter(small, round(diameter) | 1, colour, space), 1, cv2.INTER_LINEAR)
    return resized(resized(smooth, _BLUR_SHRINK, cv2.INTER_CUBIC), 1, cv2.INTER_CUBIC)


COMPUTED: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {"edge": edges, "blur": blur}
