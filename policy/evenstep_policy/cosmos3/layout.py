"""Describes a request to the towers and the sampler: segments of tokens, their positions, and which are noisy."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from evenstep_policy.cosmos3.checkpoint.config import FRAMES_PER_LATENT, PATCH, ModelConfig
from evenstep_policy.cosmos3.graphs import Geometry, TokenCounts
from evenstep_policy.graphs import Tensors


@dataclass(frozen=True, eq=False)
class Segment:
    modality: str
    positions: Tensor  # float32 [3, tokens]: time from the start of the media, row, column
    noisy: Tensor  # bool [tokens]
    real: Tensor  # bool [tokens, width]; false where a token is only padded out to its width


@dataclass(frozen=True, eq=False)
class Layout:
    """Segments of one modality are adjacent. A *state* is every segment's values, flattened, in order.

    Every token attends to every other, unless there are `control_weights`. Then the segments are two or more controls
    and their target, all of one size. No control sees another. The target attends once beside each, and takes the sum
    of the results under these weights, which add up to 1.
    """

    segments: tuple[Segment, ...]
    control_weights: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if controls := len(self.control_weights):
            assert len(self.segments) == controls + 1 > 2 and len({each.real.shape for each in self.segments}) == 1

    @cached_property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """modality: (tokens, width)"""
        shapes: dict[str, tuple[int, int]] = {}
        for segment in self.segments:
            count, width = segment.real.shape
            shapes[segment.modality] = (shapes.get(segment.modality, (0, 0))[0] + count, width)
        return shapes

    @property
    def tokens(self) -> TokenCounts:
        return tuple((modality, count) for modality, (count, _) in self.shapes.items())

    @property
    def geometry(self) -> Geometry:
        """Of the denoise graph, which knows no canvas."""
        return Geometry(0, 0, self.tokens, len(self.control_weights))

    @property
    def positions(self) -> Tensor:
        return torch.cat([segment.positions for segment in self.segments], 1)

    @property
    def noisy(self) -> Tensor:
        """float32 [tokens]"""
        return torch.cat([segment.noisy for segment in self.segments]).float()

    @property
    def free(self) -> Tensor:
        """1 for each value of a state that the sampler moves, and 0 for clean ones and padding."""
        return torch.cat([(segment.real & segment.noisy[:, None]).flatten() for segment in self.segments]).float()

    def split(self, state: Tensor) -> Tensors:
        """Views of a state: [tokens, width] for each modality."""
        parts = state.split_with_sizes([count * width for count, width in self.shapes.values()])
        return {name: part.view(*shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}


def video_segment(config: ModelConfig, clean: list[bool], height: int, width: int, fps: float) -> Segment:
    """Lays out a video. `clean` has an entry for each latent frame; `height` and `width` are in latent cells."""
    sizes = len(clean), -(-height // PATCH), -(-width // PATCH)
    frame, row, column = torch.cartesian_prod(*(torch.arange(size) for size in sizes)).T
    time = media_time(config, frame, fps / FRAMES_PER_LATENT)
    real = patchify(torch.ones(config.latent_channel, len(clean), height, width)).bool()
    return Segment("video", torch.stack([time, row.float(), column.float()]), ~torch.tensor(clean)[frame], real)


def row_segment(modality: str, time: Tensor, noisy: Tensor, real_width: int, width: int) -> Segment:
    """Tokens that have a time but no place in the image."""
    real = (torch.arange(width) < real_width).expand(len(time), width)
    return Segment(modality, F.pad(time[None], (0, 0, 0, 2)), noisy, real)


def in_sequence(segments: Iterable[Segment]) -> tuple[Segment, ...]:
    """Moves each segment to the first whole time position after the end of the one before."""
    moved, start = [], 0
    for segment in segments:
        moved.append(replace(segment, positions=segment.positions + torch.tensor([[start], [0], [0]])))
        start = int(moved[-1].positions[0].max()) + 1
    return tuple(moved)


def media_time(config: ModelConfig, ticks: Tensor, rate: float) -> Tensor:
    """The time position of `ticks` that come `rate` a second. Its unit is one latent frame at the base rate."""
    return ticks.float() / rate * (config.base_fps / FRAMES_PER_LATENT)


def patchify(latent: Tensor) -> Tensor:
    """[C, T, h, w] -> [tokens in (t, row, column) order, features in (row, column, C) order], zero-padded to fit."""
    latent = F.pad(latent, (0, -latent.shape[3] % PATCH, 0, -latent.shape[2] % PATCH))
    cells = latent.unflatten(3, (-1, PATCH)).unflatten(2, (-1, PATCH))
    return cells.permute(1, 2, 4, 3, 5, 0).reshape(-1, PATCH * PATCH * len(latent))


def unpatchify(tokens: Tensor, height: int, width: int) -> Tensor:
    """The inverse of `patchify`, for a latent of `height` x `width` cells."""
    cells = tokens.unflatten(0, (-1, -(-height // PATCH), -(-width // PATCH))).unflatten(3, (PATCH, PATCH, -1))
    return cells.permute(5, 0, 1, 3, 2, 4).flatten(4).flatten(2, 3)[:, :, :height, :width].contiguous()
