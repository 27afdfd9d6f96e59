"""Turns the forms in which images arrive into uint8 RGB [H, W, 3], or says why that would be a guess."""

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from evenstep_client.protocol.jpeg import TornJpeg, strict_pixels, without_padding
from evenstep_client.protocol.messages import InputError

MAX_IMAGE_PIXELS = 32_000_000
_LIMIT = f"{MAX_IMAGE_PIXELS // 10**6} megapixels"
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP")
_A_FILE = "a JPEG, PNG, WebP or BMP file"
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM", re.DOTALL)
_ORIENTATION = 0x0112  # the EXIF tag
_CHANNEL_COUNTS = (3, 4)
_MAX_LIST_DEPTH = 6
_MAX_MIXED_VALUES = 10_000_000
_OVERSHOOT = 0.01  # of the range; resizing leaves floats slightly outside it
_DARKEST_PEAK = 4  # above a 0..1 image's worst overshoot, and above the 2.64 of ImageNet's normalisation
_DARKEST_16_BIT_PEAK = 2**12 >> 8  # in the high byte


def decode_image(key: str, value: Any, check_jpeg: bool = True) -> NDArray[Any]:
    """The pixels of anything that `read_image` accepts. The result may be read-only.

    `check_jpeg` needs simplejpeg, which the client alone does not install.
    """
    data = read_image(key, value)
    if not isinstance(data, bytes):
        return data
    if not _SIGNATURE.match(data):
        raise InputError(key, f"got {len(data)} bytes starting with {data[:8]!r}, need {_A_FILE}")
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            is_checked = check_jpeg and data.startswith(b"\xff\xd8")
            return _from_jpeg(key, image, data) if is_checked else _from_pillow(key, image)
    except InputError:
        raise
    except TornJpeg:
        raise InputError(key, "got a damaged or cut-off JPEG that lacks part of its image, need all of it") from None
    except Image.DecompressionBombError:
        raise InputError(key, f"got a far larger image than the limit of {_LIMIT}") from None
    except Exception:  # Pillow's parsers raise many unrelated types on damaged files.
        raise InputError(key, "got a damaged or cut-off file, need a complete one") from None


def is_image_file(data: bytes) -> bool:
    return _SIGNATURE.match(data) is not None


def read_image(key: str, value: Any) -> NDArray[Any] | bytes:
    """Normalises pixels, but leaves a file encoded, so that it crosses the network small."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Image.Image):
        return _from_pillow(key, value)
    array = numeric_array(key, value, f"an RGB array [height, width, 3] or the bytes of {_A_FILE}")
    is_flat = array.ndim == 1 or array.shape[1:] == (1,)
    if is_flat and array.dtype == np.uint8 and _SIGNATURE.match(array[:12].tobytes()):
        return array.tobytes()  # as cv2.imencode returns it
    pixels = _channels_last(key, array)
    _check_size(key, pixels.shape[1], pixels.shape[0])
    return _to_uint8(key, pixels[..., :3])


def stacked_frames(value: Any) -> int:
    """How many frames `read_image` chooses from along a first axis, which could be time or a batch."""
    shape: tuple[int, ...] = getattr(value, "shape", ())
    if isinstance(value, list | tuple) and value:
        shape = (len(value), *getattr(value[0], "shape", ()))
    return int(shape[0]) if len(shape) == 4 else 1


def numeric_array(key: str, value: Any, need: str, booleans: bool = False) -> NDArray[Any]:
    if isinstance(value, str | bytes):
        raise InputError(key, f"got text, need {need}")
    if isinstance(value, list | tuple):
        _check_list(key, value, need)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # ragged lists, or tensors on a GPU
        raise InputError(key, f"got a {type(value).__name__} that numpy cannot make an array of, need {need}") from None
    if array.dtype.kind not in ("iufb" if booleans else "iuf"):
        kind = "text" if array.dtype.kind in "SU" else array.dtype.name
        raise InputError(key, f"got {type(value).__name__} with {kind} values, need {need}")
    return array


def _check_list(key: str, value: Sequence[Any], need: str) -> None:
    """numpy widens every element to the widest, so one long string among many numbers could take gigabytes."""
    level, sizes, dtypes = list(value), 0, set()
    for _ in range(_MAX_LIST_DEPTH):
        kinds = set(map(type, level))
        arrays = [item for item in level if isinstance(item, np.ndarray)] if np.ndarray in kinds else []
        if any(issubclass(kind, str | bytes) for kind in kinds) or any(array.dtype.kind in "SU" for array in arrays):
            raise InputError(key, f"got {type(value).__name__} with text values, need {need}")
        sizes += sum(array.size for array in arrays)
        dtypes |= {array.dtype.name for array in arrays} | {kind.__name__ for kind in kinds - {list, tuple, np.ndarray}}
        if len(dtypes) > 1 and sizes > _MAX_MIXED_VALUES:
            raise InputError(key, f"got large arrays of mixed types ({', '.join(sorted(dtypes))}), need {need}")
        if not kinds & {list, tuple}:
            return
        level = [item for inner in level if isinstance(inner, list | tuple) for item in inner]
    raise InputError(key, f"got lists nested more than {_MAX_LIST_DEPTH} deep, need {need}")


def _check_size(key: str, width: int, height: int) -> None:
    if not 0 < width * height <= MAX_IMAGE_PIXELS:
        raise InputError(key, f"got {width}x{height} pixels, need at least one pixel and at most {_LIMIT}")


def _from_jpeg(key: str, image: Image.Image, file: bytes) -> NDArray[Any]:
    _check_size(key, *image.size)
    if (pixels := strict_pixels(file)) is None:
        return _from_pillow(key, Image.open(io.BytesIO(without_padding(file)), formats=("JPEG",)))
    # Both libraries decode with libjpeg-turbo, but only Pillow turns an image, and each converts CMYK its own way.
    is_plain = image.mode in ("RGB", "L") and image.getexif().get(_ORIENTATION, 1) == 1
    return pixels if is_plain else _from_pillow(key, image)


def _from_pillow(key: str, image: Image.Image) -> NDArray[Any]:
    _check_size(key, *image.size)  # known from the header; nothing is decoded yet
    # Pillow keeps the high bytes of 16-bit colour, and forgets the depth once it has decoded them.
    tiles = getattr(image, "tile", None) if image.format == "PNG" else None
    has_16_bits = image.mode.startswith("I") or any(";16" in str(tile[3]) for tile in tiles or ())
    pixels = _upright_rgb(key, image)
    if has_16_bits and pixels.max() < _DARKEST_16_BIT_PEAK:
        got = "a 16-bit image whose values all fit 12 bits, which would be read as black"
        raise InputError(key, f"got {got}; need them scaled to 0..65535, or an 8-bit image")
    return pixels


def _upright_rgb(key: str, image: Image.Image) -> NDArray[Any]:
    if image.getexif().get(_ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip to white
        return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
    if image.mode == "F":
        return _to_uint8(key, np.repeat(np.asarray(image)[..., None], 3, axis=2))
    if image.mode == "P":  # the direct conversion warns about a palette's transparency
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _channels_last(key: str, array: NDArray[Any]) -> NDArray[Any]:
    frame = array
    if frame.ndim == 5 and len(frame) == 1:  # a batch of one
        frame = frame[0]
    if frame.ndim == 4 and len(frame):  # frames over time; the last is the present
        frame = frame[-1]
    if frame.ndim == 3:
        first, last = frame.shape[0] in _CHANNEL_COUNTS, frame.shape[2] in _CHANNEL_COUNTS
        if first and last:
            raise InputError(key, f"got shape {array.shape}, where either end could be colour; need [height, width, 3]")
        if first or last:
            return frame if last else frame.transpose(1, 2, 0)
    raise InputError(key, f"got shape {array.shape}, need RGB [height, width, 3]")


def _to_uint8(key: str, pixels: NDArray[Any]) -> NDArray[Any]:
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    low, high = float(pixels.min()), float(pixels.max())
    is_float = pixels.dtype.kind == "f"
    slack = _OVERSHOOT if is_float else 0
    # Undershoot is measured against the brightest value, or an image normalised to -1..1 would pass as a dark one.
    if not (low >= -slack * max(high, 1) and low <= 255 and high <= 255 * (1 + slack)):
        got = "NaN" if np.isnan(high) else f"values from {low:g} to {high:g}"
        raise InputError(key, f"got {got}, need pixels within 0..255, or floats within 0..1")
    if is_float:
        scale = 255 if high <= 1 + slack else 1
        if scale == 1 and high < _DARKEST_PEAK and (pixels != np.rint(pixels)).any():
            got = f"floats up to {high:g}, too high for 0..1 and almost black as 0..255"
            raise InputError(key, f"got {got}; need them clipped to 0..1, or uint8")
        pixels = np.rint(np.multiply(pixels, scale, dtype=np.promote_types(pixels.dtype, np.float32))).clip(0, 255)
    return pixels.astype(np.uint8, order="C")
