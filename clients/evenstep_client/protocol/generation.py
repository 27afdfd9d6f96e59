"""The result of a world-model job, whole or a segment of it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep_client.protocol.result_files import ResultFiles

TIME_AXES = {"video": 0, "sound": 1, "actions": 0, "latents": 1}  # along which one segment follows another


@dataclass(frozen=True)
class Generation:
    """The arrays that a mode does not produce are None."""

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
        """By suffix: .png or .jpg (one frame), .mp4 (with any sound), .wav, .json (actions) or .npy (latents).

        Further outputs get their index in the name: clip.mp4, clip-1.mp4, clip-2.mp4.
        """
        with ResultFiles([path]) as files:
            for index, output in enumerate(self.outputs):
                files.write(replace(output, index=index))
            files.finish()


def joined(segments: Iterable[Generation]) -> Generation:
    """The whole result, from its segments in order."""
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
