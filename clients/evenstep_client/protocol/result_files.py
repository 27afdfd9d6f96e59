"""The files in which a world-model result is saved: which options each needs, and a writer for each format."""

import errno
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from evenstep_client.protocol.clips import import_av
from evenstep_client.protocol.messages import InputError

_IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
# suffix: the part of a result that such a file holds
_PARTS = dict.fromkeys((".png", ".mp4", ".jpg", ".jpeg"), "video")
_PARTS |= {".wav": "sound", ".json": "actions", ".npy": "latents"}
_SUFFIXES = {
    "Generate": [suffix for suffix in _PARTS if suffix != ".json"],
    "ForwardDynamics": [".mp4", ".npy"],
    "InverseDynamics": [".json"],
    "PredictActions": [".json", ".mp4", ".npy"],
}
_JPEG_QUALITY = 95


def output_paths(options: Mapping[str, Any]) -> list[Path]:
    output = options.get("output") or ()
    paths = [output] if isinstance(output, str | os.PathLike) else output
    return list(dict.fromkeys(Path(path).expanduser() for path in paths))


def implied_by_output(rpc: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that the files need. One that the job cannot fill is refused now, before the work."""
    paths, possible = output_paths(options), _SUFFIXES[rpc]
    for path in paths:
        if (suffix := path.suffix.lower()) not in possible:
            raise InputError("output", f"got {path}, need a name that ends in {' or '.join(possible)} in this mode")
        if suffix in _IMAGE_FORMATS and options.get("frames") not in (None, 1):
            raise InputError("output", f"a {_IMAGE_FORMATS[suffix]} holds one frame; use .mp4, or set frames to 1")
    needs = {".wav": ("sound", True), ".npy": ("return_latents", True), **dict.fromkeys(_IMAGE_FORMATS, ("frames", 1))}
    return dict(needs[suffix] for path in paths if (suffix := path.suffix.lower()) in needs)


def numbered(path: Path, index: int) -> Path:
    """Names one of several outputs: clip.mp4, clip-1.mp4, clip-2.mp4."""
    return path.with_stem(f"{path.stem}-{index}") if index else path


def open_writer(path: Path, stack: ExitStack) -> "Writer":
    """Starts the file that `path` will name. Closing `stack` removes all that has not been given that name."""
    if path.suffix.lower() not in _PARTS:
        raise ValueError(f"{path}: need a name that ends in one of {', '.join(_PARTS)}")
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    return (_MediaWriter if path.suffix.lower() in (".mp4", ".wav") else Writer)(path, stack)


class Writer:
    """Writes an image, actions or latents, which are small enough to be kept until the end."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path, self._stack, self._suffix = path, stack, path.suffix.lower()
        self.part, self.is_empty = _PARTS[self._suffix], True
        # It has no name, so that even a process that is killed leaves nothing.
        self._file = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))  # noqa: SIM115
        self._waiting: list[Any] = []

    def write(self, parts: Mapping[str, Any], fps: float, sample_rate: int | None) -> None:
        """Adds one segment, of which `parts` has the arrays by name."""
        if self.part in parts:
            self._waiting.append(parts[self.part])
            self.is_empty = False
        if (kind := _IMAGE_FORMATS.get(self._suffix)) and sum(map(len, self._waiting)) > 1:
            raise ValueError(f"{self.path}: a {kind} holds one frame, and this has more; use .mp4")

    def close(self) -> None:
        arrays, self._waiting = self._waiting, []
        if self._suffix == ".json":
            self._file.write(json.dumps(np.concatenate(arrays).tolist()).encode())
        elif self._suffix == ".npy":
            np.save(self._file, np.concatenate(arrays, 1))
        else:
            Image.fromarray(arrays[0][0]).save(self._file, _IMAGE_FORMATS[self._suffix], quality=_JPEG_QUALITY)

    def copy_to_draft(self) -> Path:
        """Copies what was written to a hidden file beside `path`, which then only needs renaming."""
        draft = self.path.with_name(f".{secrets.token_hex(8)}{self._suffix}")
        self._stack.callback(draft.unlink, missing_ok=True)
        self._file.seek(0)
        with draft.open("wb") as file:
            shutil.copyfileobj(self._file, file)
        return draft


class _MediaWriter(Writer):
    """Encodes video and sound as they come. Only sound waits, for the first frames."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        super().__init__(path, stack)
        self._av, self._samples_written = import_av(), 0
        self._container = self._av.open(self._file, "w", self._suffix[1:])
        self._video: Any = None
        self._audio: Any = None
        stack.callback(self._abandon)

    def write(self, parts: Mapping[str, Any], fps: float, sample_rate: int | None) -> None:
        if "sound" in parts:
            self._waiting.append(parts["sound"])
        if self.is_empty:
            if self.part not in parts:
                return
            self._add_streams(parts, fps, sample_rate)
        for frame in parts.get("video", ()) if self._video else ():
            self._container.mux(self._video.encode(self._av.VideoFrame.from_ndarray(frame, "rgb24")))
        while self._waiting:
            sound = np.ascontiguousarray(self._waiting.pop(0))
            samples = self._av.AudioFrame.from_ndarray(sound, "fltp", _layout(sound))
            samples.sample_rate, samples.pts = sample_rate, self._samples_written
            self._samples_written += sound.shape[1]
            self._container.mux(self._audio.encode(samples))

    def close(self) -> None:
        for stream in filter(None, (self._video, self._audio)):
            self._container.mux(stream.encode(None))  # flushes the encoder
        self._container.close()
        self._container = self._video = self._audio = None

    def _abandon(self) -> None:
        if self._container is not None:
            with suppress(OSError, self._av.FFmpegError):  # it would hide the failure that led here
                self._container.close()

    def _add_streams(self, parts: Mapping[str, Any], fps: float, sample_rate: int | None) -> None:
        """Adds them all at once, since a container takes no more of them after its first packet."""
        self.is_empty = False
        if self.part == "video":
            rate = Fraction(fps).limit_denominator(1001)
            # x264's AVX-512 rate control encodes the same frames differently each time, so a seed would not repeat.
            options = {"crf": "17", "x264-params": "cpu-independent=1"}
            self._video = stream = self._container.add_stream("libx264", rate, options=options)
            (stream.height, stream.width), stream.pix_fmt = parts["video"].shape[1:3], "yuv420p"
            stream.codec_context.colorspace = 6  # BT.601, as converted; players would guess BT.709 for HD
        if self._waiting:  # sound never starts after the first frames
            codec = "aac" if self.part == "video" else "pcm_s16le"
            self._audio = self._container.add_stream(codec, sample_rate, layout=_layout(self._waiting[0]))


def _layout(sound: Any) -> str:
    return "mono" if len(sound) == 1 else "stereo"
