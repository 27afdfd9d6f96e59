"""Videos as they arrive: frames in memory, or a file that is decoded only as far as it is read."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, dropwhile, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from evenstep_client.protocol.images import MAX_IMAGE_PIXELS, decode_image, is_image_file
from evenstep_client.protocol.messages import InputError

# Other formats, such as playlists, make FFmpeg open the files and addresses that they name.
_CONTAINERS = "mov,matroska,avi,gif"
_LAST_FRAME_SECONDS = 0.25  # its duration is often not stored
_MAX_FILE_FRAMES = 500_000  # over four hours at 30 fps
_NEED = "need a complete MP4, MOV, Matroska, WebM, AVI or GIF file"
# MP4 and MOV; Matroska and WebM; AVI; GIF
_VIDEO_SIGNATURE = re.compile(rb"....(ftyp|moov|mdat|wide|free)|\x1aE\xdf\xa3|RIFF....AVI |GIF8", re.DOTALL)
# HEIC and AVIF images begin as an MP4 does. FFmpeg opens them too, but its first stream may be one tile of the photo.
_HEIF_SIGNATURE = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1|avi[fs])", re.DOTALL)


def import_av() -> Any:
    try:
        import av
    except ImportError:
        raise ImportError("video and sound files need PyAV: pip install av") from None
    return av


def is_video_file(data: bytes | bytearray | memoryview) -> bool:
    return bool(_VIDEO_SIGNATURE.match(data)) and not _HEIF_SIGNATURE.match(data)


def open_clip(key: str, data: bytes, max_frames: int, check: Callable[[], None]) -> "ArrayClip | FileClip":
    """Opens the bytes of a video's file, or of an image's as a video of one frame."""
    if _HEIF_SIGNATURE.match(data):
        raise InputError(key, "got a HEIC or AVIF file, need an image as JPEG or PNG, or a video as MP4")
    if not is_image_file(data):
        return FileClip(key, data, max_frames, check)
    pixels = decode_image(key, data)
    with Image.open(io.BytesIO(data)) as image:
        require_still(key, image)
    return ArrayClip(pixels[None], key, max_frames, check)


def require_still(key: str, image: Image.Image) -> None:
    # A phone's JPEG may hold a preview or a gain map, which Pillow counts as frames.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        got = f"an animated {image.format} image, of which only one frame would be read"
        raise InputError(key, f"got {got}; need its frames, or an MP4 or GIF file")


class _Clip:
    """`check` is called for each frame, and raises to end the job."""

    frame_count: int
    size: tuple[int, int]
    is_cut_off = False

    def __init__(self, key: str, max_frames: int, check: Callable[[], None]) -> None:
        self._key, self._max_frames, self._check = key, max_frames, check

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return self.frames()

    def frames(self, start: int = 0) -> Iterator[NDArray[Any]]:
        """Yields the frames from `start` on, or the last -`start`. Reading more than `max_frames` is an error."""
        start, count = max(self.frame_count + start, 0) if start < 0 else start, 0
        for count, frame in enumerate(self._from(start) if start < self.frame_count else (), 1):
            self._check()
            if count > self._max_frames:
                need = "need at most that many; choose a segment with start_frame and frames"
                raise InputError(self._key, f"got more than {self._max_frames} frames, {need}")
            if frame.shape[:2] != self.size:
                raise InputError(self._key, f"got another size at frame {start + count - 1}, need one size throughout")
            yield frame
        if not count:
            raise InputError("start_frame", f"got {start}, but {self._key} ends before that frame")

    def _from(self, start: int) -> Iterator[NDArray[Any]]:
        raise NotImplementedError


class ArrayClip(_Clip):
    fps = None

    def __init__(
        self,
        frames: NDArray[Any],
        key: str = "video",
        max_frames: int = _MAX_FILE_FRAMES,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(key, max_frames, check)
        self._frames, self.frame_count, self.size = frames, len(frames), (frames.shape[1], frames.shape[2])

    def _from(self, start: int) -> Iterator[NDArray[Any]]:
        return iter(self._frames[start:])


class FileClip(_Clip):
    """Construction counts the frames, which needs no decoding, and decodes the first."""

    def __init__(self, key: str, data: bytes, max_frames: int, check: Callable[[], None] = lambda: None) -> None:
        super().__init__(key, max_frames, check)
        self._data = data
        self._times: list[int] = []  # of each frame, in the order of showing; empty if the file does not store them
        self._keyframes: list[tuple[int, int]] = []  # (time, packet number)
        self._index()
        height, width, _ = next(self._from(0)).shape  # only a frame tells its rotation
        self.size = height, width

    def _index(self) -> None:
        times = []
        with self._stream() as stream:
            self.fps = float(stream.average_rate) if stream.average_rate else None
            stores_times = stream.container.format.name not in ("avi", "gif")
            try:
                for number, packet in enumerate(islice(self._packets(stream), _MAX_FILE_FRAMES + 1)):
                    if packet.size and packet.is_keyframe:
                        self._keyframes.append((packet.pts, number))
                    if packet.size and not packet.is_discard:  # a trimmed MP4 keeps frames that it does not show
                        times.append(packet.pts)
            except (InputError, import_av().FFmpegError):
                self.is_cut_off = True
        if len(times) > _MAX_FILE_FRAMES:
            raise InputError(self._key, f"got a file of more than {_MAX_FILE_FRAMES} frames, need a shorter one")
        self.frame_count = len(times) + self.is_cut_off  # so that only a job that reads as far as the damage is refused
        if stores_times and None not in times and len(set(times)) == len(times):
            self._times = sorted(times)

    def _from(self, start: int) -> Iterator[NDArray[Any]]:
        if 0 < start < len(self._times):
            wanted = self._times[start]
            first = max((number for time, number in self._keyframes if time is not None and time <= wanted), default=0)
            frames = dropwhile(lambda each: (each[0].pts or 0) < wanted, self._decoded(first))
            # With intra refresh, a "keyframe" gives no image until some frames later.
            if (head := next(frames, None)) and head[0].pts == wanted:
                return self._pixels(chain([head], frames))
        return self._pixels(islice(self._decoded(0), start, None))

    def _pixels(self, frames: Iterator[tuple[Any, float]]) -> Iterator[NDArray[Any]]:
        with self._refusing_damage():
            for frame, aspect in frames:
                pixels = frame.to_ndarray(format="rgb24", width=max(round(frame.width * aspect), 1))
                yield np.rot90(pixels, round(frame.rotation / 90))

    def _decoded(self, first_packet: int) -> Iterator[tuple[Any, float]]:
        """Each frame, with the aspect ratio of its pixels."""
        frame = None
        with self._stream() as stream:
            aspect = min(max(stream.sample_aspect_ratio or 1, 0.5), 2)
            for packet in islice(self._packets(stream), first_packet, None):
                for frame in packet.decode():
                    yield frame, aspect
        if frame is None and not first_packet:
            raise InputError(self._key, f"got a video without frames, {_NEED}")

    def _packets(self, stream: Any) -> Iterator[Any]:
        container, end = stream.container, 0.0
        cut_off = InputError(self._key, f"got a damaged or cut-off file, {_NEED}")
        for packet in container.demux():
            self._check()
            if packet.is_corrupt:
                raise cut_off
            if packet.pts is not None:
                end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream.index == stream.index:
                yield packet
        # The others have an index that shows what is missing. Matroska only ends early.
        if "matroska" in container.format.name and end < (container.duration or 0) / 1e6 - _LAST_FRAME_SECONDS:
            raise cut_off

    @contextmanager
    def _stream(self) -> Iterator[Any]:
        av, bound = import_av(), {"max_pixels": str(MAX_IMAGE_PIXELS)}
        file, options = io.BytesIO(self._data), {"format_whitelist": _CONTAINERS, **bound}
        with self._refusing_damage(), av.open(file, options=options, metadata_errors="ignore") as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise InputError(self._key, f"got a file without a video that can be decoded, {_NEED}")
            stream = container.streams.video[0]
            if not 0 < stream.width * stream.height <= MAX_IMAGE_PIXELS:
                raise InputError(self._key, f"need frames of at most {MAX_IMAGE_PIXELS // 10**6} megapixels")
            stream.codec_context.options = bound  # the header may understate a later frame
            yield stream

    @contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except (import_av().FFmpegError, UnicodeError):
            raise InputError(self._key, f"got {len(self._data)} bytes that do not decode, {_NEED}") from None
