"""Reads sensor_msgs' Image and CompressedImage, with OpenCV itself: cv_bridge is tied to ROS's own build of numpy."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

LazyImage = Callable[[], NDArray[Any] | bytes]  # converts when called, because most frames are never sent

# encoding: (bytes in a pixel, OpenCV's conversion)
_ENCODINGS = {
    "rgb8": (3, None),
    "bgr8": (3, cv2.COLOR_BGR2RGB),
    "rgba8": (4, cv2.COLOR_RGBA2RGB),
    "bgra8": (4, cv2.COLOR_BGRA2RGB),
    "mono8": (1, cv2.COLOR_GRAY2RGB),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUY2),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2RGB_YUY2),
    "nv12": (1, cv2.COLOR_YUV2RGB_NV12),
    "nv21": (1, cv2.COLOR_YUV2RGB_NV21),
    # ROS names a pattern from its first pixel, and OpenCV from the second of its second row.
    "bayer_rggb8": (1, cv2.COLOR_BayerBG2RGB),
    "bayer_bggr8": (1, cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg8": (1, cv2.COLOR_BayerGR2RGB),
    "bayer_grbg8": (1, cv2.COLOR_BayerGB2RGB),
}
_PLANAR = ("nv12", "nv21")  # the rows of brightness are followed by half as many of colour
# image_transport hands OpenCV the pixels in the order that follows "compressed", so only bgr8 makes a file with true
# colours. Other publishers write "compressed rgb8" for a true one, and nothing tells the two apart.
_TRUE_COLOURS = re.compile(r"(jpe?g|png)?|\w+; *(jpe?g|png) compressed bgr8|mono8; *(jpe?g|png) compressed( mono8)?")


def raw_image(image: Any) -> LazyImage:
    encoding, height, width, step = image.encoding, image.height, image.width, image.step
    if encoding not in _ENCODINGS:
        raise ValueError(f"got the encoding {encoding[:40]!r}, need one of {', '.join(_ENCODINGS)}")
    (size, conversion), is_planar = _ENCODINGS[encoding], encoding in _PLANAR
    rows = height * 3 // 2 if is_planar else height
    splits_a_pair = (width % 2 or height % 2) if is_planar else (size == 2 and width % 2)  # pixels that share a colour
    if not height or not width or step < width * size or len(image.data) != rows * step or splits_a_pair:
        raise ValueError(f"got {len(image.data)} bytes with a step of {step}, which is no {width}x{height} {encoding}")
    pixels = np.frombuffer(image.data, np.uint8).reshape(rows, step)[:, : width * size].reshape(rows, width, size)
    return pixels.copy if conversion is None else lambda: cv2.cvtColor(np.ascontiguousarray(pixels), conversion)


def compressed_image(image: Any) -> LazyImage:
    """The file goes to the server as it is."""
    if not _TRUE_COLOURS.fullmatch(image.format.strip().lower()):
        need = "jpeg, png or '...; jpeg compressed bgr8', whose colour order is certain, or else the raw topic"
        raise ValueError(f"got the format {image.format[:60]!r}, need {need}")
    return partial(bytes, image.data)
