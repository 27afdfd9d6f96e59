"""Writes a world-model result to files, a segment at a time. A file gets its name only once all of them are whole."""

import errno
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from evenstep_client.protocol.clips import import_av

if TYPE_CHECKING:
    from evenstep_client.protocol.generation import Generation

IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
# suffix: the attribute that such a file holds
SAVED_AS = {
    **dict.fromkeys((".png", ".mp4", ".jpg", ".jpeg"), "video"),
    **{".wav": "sound", ".json": "actions", ".npy": "latents"},
}
_JPEG_QUALITY = 95


def numbered(path: Path, index: int) -> Path:
    """The name of one of several outputs: clip.mp4, clip-1.mp4, clip-2.mp4."""
    return path.with_stem(f"{path.stem}-{index}") if index else path


class ResultFiles:
    """Leaving its `with` block before `finish` leaves no file behind, and earlier files of those names whole."""

    def __init__(self, paths: Iterable["str | os.PathLike[str]"]) -> None:
        self._paths = list(dict.fromkeys(Path(path).expanduser() for path in paths))
        for path in self._paths:
            if path.suffix.lower() not in SAVED_AS:
                raise ValueError(f"{path}: need a name that ends in one of {', '.join(SAVED_AS)}")
        self._stack, self._index, self._mode = ExitStack(), 0, ""
        self._ended: list[_Writer] = []
        self._writers: list[_Writer] = []

    def __enter__(self) -> "ResultFiles":
        try:
            self._begin()  # so that a folder that cannot be written is found before the work
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def write(self, segment: "Generation") -> None:
        if segment.index != self._index:
            self._end()
            self._index = segment.index
            self._begin()
        self._mode = segment.mode
        for writer in self._writers:
            writer.write(segment)

    def finish(self) -> None:
        self._end()
        drafts = [self._draft(writer) for writer in self._ended]
        for draft, writer in zip(drafts, self._ended, strict=True):
            draft.replace(writer.path)

    def _begin(self) -> None:
        self._writers = []
        for path in self._paths:
            if (name := numbered(path, self._index)).is_dir():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(name))
            # It has no name, so that even a process that is killed leaves nothing.
            file = self._stack.enter_context(tempfile.TemporaryFile(dir=path.parent))  # noqa: SIM115
            kind = _MediaWriter if path.suffix.lower() in (".mp4", ".wav") else _Writer
            self._writers.append(kind(name, file))
            self._stack.callback(self._writers[-1].abandon)

    def _end(self) -> None:
        for writer in self._writers:
            if writer.is_empty:
                raise ValueError(f"{writer.path}: this {self._mode} result has no {SAVED_AS[writer.suffix]}")
            writer.close()
        self._ended += self._writers

    def _draft(self, writer: "_Writer") -> Path:
        draft = writer.path.with_name(f".{secrets.token_hex(8)}{writer.suffix}")
        self._stack.callback(draft.unlink, missing_ok=True)
        writer.file.seek(0)
        with draft.open("wb") as file:
            shutil.copyfileobj(writer.file, file)
        return draft


class _Writer:
    """For an image, actions or latents, which are small enough to be kept until the end."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path, self.suffix, self.file, self.is_empty = path, path.suffix.lower(), file, True
        self._arrays: list[Any] = []

    def write(self, segment: "Generation") -> None:
        if (array := getattr(segment, SAVED_AS[self.suffix])) is not None:
            self._arrays.append(array)
            self.is_empty = False
        if self.suffix in IMAGE_FORMATS and sum(map(len, self._arrays)) > 1:
            raise ValueError(
                f"{self.path}: a {IMAGE_FORMATS[self.suffix]} holds one frame, and this has more; use .mp4"
            )

    def close(self) -> None:
        arrays, self._arrays = self._arrays, []
        if self.suffix == ".json":
            self.file.write(json.dumps(np.concatenate(arrays).tolist()).encode())
        elif self.suffix == ".npy":
            np.save(self.file, np.concatenate(arrays, 1))
        else:
            Image.fromarray(arrays[0][0]).save(self.file, IMAGE_FORMATS[self.suffix], quality=_JPEG_QUALITY)

    def abandon(self) -> None:
        self._arrays = []


class _MediaWriter(_Writer):
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        super().__init__(path, file)
        self._av, self._samples_written = import_av(), 0
        self._container = self._av.open(file, "w", self.suffix[1:])
        self._video: Any = None
        self._audio: Any = None
        self._waiting_sound: list[Any] = []

    def write(self, segment: "Generation") -> None:
        if segment.sound is not None:
            self._waiting_sound.append(segment.sound)
        if self.is_empty:
            if getattr(segment, SAVED_AS[self.suffix]) is None:
                return
            self._add_streams(segment)
        for frame in segment.video if self._video and segment.video is not None else ():
            self._container.mux(self._video.encode(self._av.VideoFrame.from_ndarray(frame, "rgb24")))
        while self._waiting_sound:
            sound = np.ascontiguousarray(self._waiting_sound.pop(0))
            samples = self._av.AudioFrame.from_ndarray(sound, "fltp", _layout(sound))
            samples.sample_rate, samples.pts = segment.sample_rate, self._samples_written
            self._samples_written += sound.shape[1]
            self._container.mux(self._audio.encode(samples))

    def close(self) -> None:
        for stream in filter(None, (self._video, self._audio)):
            self._container.mux(stream.encode(None))  # flushes the encoder
        self._container.close()
        self._container = self._video = self._audio = None

    def abandon(self) -> None:
        if self._container is not None:
            with suppress(OSError, self._av.FFmpegError):  # it would hide the failure that led here
                self._container.close()

    def _add_streams(self, segment: "Generation") -> None:
        """All at once, since a container takes no more of them after its first packet."""
        self.is_empty = False
        if self.suffix == ".mp4" and segment.video is not None:
            rate = Fraction(segment.fps).limit_denominator(1001)
            # x264's AVX-512 rate control encodes the same frames differently each time, so a seed would not repeat.
            options = {"crf": "17", "x264-params": "cpu-independent=1"}
            self._video = stream = self._container.add_stream("libx264", rate, options=options)
            stream.height, stream.width, stream.pix_fmt = *segment.video.shape[1:3], "yuv420p"
            stream.codec_context.colorspace = 6  # BT.601, as converted; players would guess BT.709 for HD
        if self._waiting_sound:  # it never comes after the first frames
            codec = "aac" if self.suffix == ".mp4" else "pcm_s16le"
            self._audio = self._container.add_stream(codec, segment.sample_rate, layout=_layout(self._waiting_sound[0]))


def _layout(sound: Any) -> str:
    return "mono" if len(sound) == 1 else "stereo"
