"""The result of a world-model job, whole or in segments, and its delivery to files or to memory."""

import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep_client.protocol.result_files import Writer, numbered, open_writer, output_paths

TIME_AXES = {"video": 0, "sound": 1, "actions": 0, "latents": 1}  # along which one segment follows another


@dataclass(frozen=True)
class Generation:
    """A result, or a segment of one. The arrays that a mode does not produce are None."""

    mode: str
    seed: int
    fps: float
    forward_passes: int
    request_id: str
    video: NDArray[Any] | None = None  # uint8 RGB [frames, height, width, 3]
    sound: NDArray[Any] | None = None  # float32 [channels, samples], -1 to 1
    sample_rate: int | None = None
    actions: NDArray[Any] | None = None  # float32 [rows, width]
    latents: NDArray[Any] | None = None  # float32 [channels, latent frames, height / 16, width / 16]
    index: int = 0  # which of `num_outputs` this is
    _others: "tuple[Generation, ...]" = ()

    @property
    def outputs(self) -> "tuple[Generation, ...]":
        """All `num_outputs` results, of which this one is the first."""
        return (replace(self, _others=()), *self._others)

    def save(self, path: "str | os.PathLike[str]") -> None:
        """Writes a .png or .jpg (one frame), .mp4 (with any sound), .wav, .json (actions) or .npy (latents).

        Further outputs get their index in the name: clip.mp4, clip-1.mp4, clip-2.mp4.
        """
        with Delivery({"output": [path]}) as delivery:
            for index, output in enumerate(self.outputs):
                delivery.take(replace(output, index=index))
            delivery.finish()


def joined(segments: Iterable[Generation]) -> Generation:
    """Puts a whole result together from its segments, which come in order."""
    outputs = []
    for _, group in groupby(segments, attrgetter("index")):
        parts = list(group)
        arrays: dict[str, Any] = {name: _along(parts, name, axis) for name, axis in TIME_AXES.items()}
        outputs.append(replace(parts[-1], **arrays))
    first, *others = (replace(each, forward_passes=outputs[-1].forward_passes) for each in outputs)
    return replace(first, _others=tuple(others))


def _along(parts: list[Generation], name: str, axis: int) -> NDArray[Any] | None:
    arrays = [array for part in parts if (array := getattr(part, name)) is not None]
    return np.concatenate(arrays, axis) if len(arrays) > 1 else next(iter(arrays), None)


class Delivery:
    """Writes a result's segments to the files of the option `output`, which get their names once all are whole.

    Leaving its `with` block before `finish` leaves no file behind, and earlier files of those names as they were.
    With `output` or `on_stretch` among the options, it keeps no frames and no latents.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._paths, self._stack = output_paths(options), ExitStack()
        self._keeps_all = not self._paths and options.get("on_stretch") is None
        self._kept: list[Generation] = []
        self._ended: list[Writer] = []
        self._writing = threading.Lock()  # a cancelled asyncio task leaves while its thread may still write

    def __enter__(self) -> "Delivery":
        try:
            self._begin(0)  # so that a folder that cannot be written is found before the work
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._writing:
            self._stack.close()

    def take(self, segment: Generation) -> None:
        parts = {name: array for name in TIME_AXES if (array := getattr(segment, name)) is not None}
        with self._writing:
            if segment.index != self._index:
                self._end()
                self._begin(segment.index)
            for writer in self._writers:
                writer.write(parts, segment.fps, segment.sample_rate)
        self._kept.append(segment if self._keeps_all else replace(segment, video=None, latents=None))

    def finish(self) -> Generation:
        with self._writing:
            self._end()
            drafts = {writer.copy_to_draft(): writer.path for writer in self._ended}
            for draft, path in drafts.items():
                draft.replace(path)
        return joined(self._kept)

    def _begin(self, index: int) -> None:
        self._index, self._writers = index, [open_writer(numbered(path, index), self._stack) for path in self._paths]

    def _end(self) -> None:
        for writer in self._writers:
            if writer.is_empty:
                raise ValueError(f"{writer.path}: this {self._kept[-1].mode} result has no {writer.part}")
            writer.close()
        self._ended += self._writers
