"""The control videos that can be computed from an ordinary one. The numbers are Cosmos3's presets."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

# preset: Canny's two thresholds
EDGE_THRESHOLDS = {
    "none": (20, 50),
    "very_low": (20, 50),
    "low": (50, 100),
    "medium": (100, 200),
    "high": (200, 300),
    "very_high": (300, 400),
}
# preset: how many times smaller the frame is while it is filtered, and while it is blurred
BLUR_STRENGTHS = {
    "none": None,
    "very_low": (1, 4),
    "low": (4, 4),
    "medium": (2, 10),
    "high": (1, 16),
    "very_high": (4, 16),
}
_BILATERAL_AT_720_PIXELS = 30, 150, 100  # diameter, sigma of colour, sigma of space


def edges(frame: NDArray[Any], preset: str = "medium") -> NDArray[Any]:
    return np.repeat(cv2.Canny(np.ascontiguousarray(frame), *EDGE_THRESHOLDS[preset])[..., None], 3, axis=2)


def blur(frame: NDArray[Any], preset: str = "medium") -> NDArray[Any]:
    def resized(image: NDArray[Any], shrink: int, interpolation: int) -> NDArray[Any]:
        size = max(frame.shape[1] // shrink, 1), max(frame.shape[0] // shrink, 1)
        return cv2.resize(image, size, interpolation=interpolation)

    if (shrinks := BLUR_STRENGTHS[preset]) is None:
        return frame
    small = resized(np.ascontiguousarray(frame), shrinks[0], cv2.INTER_AREA)
    diameter, colour, space = (max(value * max(small.shape[:2]) / 720, 1.0) for value in _BILATERAL_AT_720_PIXELS)
    smooth = resized(cv2.bilateralFilter(small, round(diameter) | 1, colour, space), 1, cv2.INTER_LINEAR)
    return resized(resized(smooth, shrinks[1], cv2.INTER_CUBIC), 1, cv2.INTER_CUBIC)


COMPUTED = {"edge": edges, "blur": blur}
