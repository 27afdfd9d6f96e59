"""Fits input frames to the size and length that a mode needs."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep_policy.cosmos3.checkpoint.config import FRAMES_PER_LATENT
from evenstep_policy.cosmos3.world.task import Clip, Settings, Task
from evenstep_policy.errors import InvalidInput
from evenstep_policy.images import resize_smoothly

Frames = NDArray[Any]  # uint8 [frames, height, width, 3]
_BACKWARDS_FRAMES = 32  # held at once while a video is played backwards


def whole_latents(frames: int) -> int:
    """Rounds a count of frames up to 4k + 1: the first frame has a latent frame to itself."""
    return frames + -(frames - 1) % FRAMES_PER_LATENT


def latent_count(frames: int) -> int:
    return (frames - 1) // FRAMES_PER_LATENT + 1


def crop_to_fill(image: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Scales an image until it covers `height` x `width`, and cuts it to its centre."""
    rows, columns = image.shape[:2]
    if (rows, columns) == (height, width):
        return image
    scale = max(height / rows, width / columns)
    if rows * columns * scale**2 > 16 * height * width:  # a sliver would be scaled up to gigabytes
        return crop_to_fill(_centre(image, math.ceil(height / scale), math.ceil(width / scale)), height, width)
    size = math.ceil(rows * scale), math.ceil(columns * scale)
    return _centre(resize_smoothly(image, size, "bilinear"), height, width)


def read_frames(clip: Iterable[NDArray[Any]], height: int, width: int, count: int) -> Frames:
    """The first `count` frames, or as many as there are."""
    return np.stack([crop_to_fill(frame, height, width) for frame in islice(clip, count)])


def held(frames: Frames, count: int) -> Frames:
    """Lengthens a video to `count` frames with its last one."""
    return frames if len(frames) == count else frames[np.minimum(np.arange(count), len(frames) - 1)]


def bounced(frames: Frames, count: int) -> Frames:
    """Lengthens a video to `count` by playing it backwards, up to its first frame, as often as that takes."""
    return frames if len(frames) == count else frames[_bouncing_order(len(frames), count)]


def start_in(clip: Clip, settings: Settings) -> int:
    """Returns the first frame to read, which for an image is always its only one."""
    return settings.start_frame if clip.frame_count > 1 else 0


def segment_length(clip: Clip, task: Task, settings: Settings) -> int:
    """How many frames `start_frame` and `frames` choose."""
    if (rest := clip.frame_count - start_in(clip, settings)) < 1:
        raise InvalidInput("start_frame", f"got {settings.start_frame}, but an input has {clip.frame_count} frames")
    return int(min(rest, task.options.get("frames", rest)))


def read_bouncing(clip: Clip, settings: Settings, count: int) -> Iterator[NDArray[Any]]:
    """`count` frames from `start_frame` on, in the job's size, lengthened as `bounced` does but holding only a few."""
    start, size, length = start_in(clip, settings), (settings.height, settings.width), 0
    for frame in islice(clip.frames(start), count):
        length += 1
        yield crop_to_fill(frame, *size)
    order = np.array(_bouncing_order(length, count))
    for position in range(length, count, _BACKWARDS_FRAMES):
        block = order[position : position + _BACKWARDS_FRAMES]
        low, high = int(block.min()), int(block.max())
        yield from read_frames(clip.frames(start + low), *size, high - low + 1)[block - low]


def chunk_count(total: int, length: int, overlap: int) -> int:
    return 1 if total <= length else -(-(total - overlap) // (length - overlap))


def in_chunks(frames: Iterator[NDArray[Any]], length: int, overlap: int) -> Iterator[Frames]:
    """Groups frames into chunks that overlap. They all use the same memory, and the last may be short."""
    chunk, filled = None, 0
    for frame in frames:
        if chunk is None:
            chunk = np.empty((length, *frame.shape), np.uint8)
        elif filled == length:
            chunk[:overlap] = chunk[length - overlap :]
            filled = overlap
        chunk[filled] = frame
        if (filled := filled + 1) == length:
            yield chunk
    if chunk is not None and filled < length:
        yield chunk[:filled]


def _bouncing_order(length: int, count: int) -> list[int]:
    order = list(range(length))
    while len(order) < count:
        order += order[:0:-1] or order
    return order[:count]


def _centre(image: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    top, left = (max(round((have - want) / 2), 0) for have, want in zip(image.shape, (height, width), strict=False))
    return image[top : top + height, left : left + width]
