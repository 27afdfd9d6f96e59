"""Runs diffusers' Wan VAE one latent frame at a time, and a large image in tiles.

The VAE's coarse end has attention, which sees the whole image, and takes little memory. Its fine end takes nearly all
of the memory, and has only convolutions, which reach a few cells. So only the fine end is tiled, each tile has a margin
as wide as that reach, and the result is the untiled one. Sizes here are in latent cells.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_PATCH = 2  # pixels on a side that the VAE stacks as channels


class Span(NamedTuple):
    """One side of a tile. It computes from `start` to `stop`, and keeps what lies from `first` to `end`."""

    start: int
    first: int
    end: int
    stop: int


class Tile(NamedTuple):
    """Each method gives a view of the last two axes of a tensor that has `scale` values to a cell."""

    rows: Span
    columns: Span

    @property
    def cells(self) -> int:
        return math.prod(span.stop - span.start for span in self)

    def with_margin(self, image: Tensor, scale: int) -> Tensor:
        return _cut(image, scale, *((span.start, span.stop) for span in self))

    def place_in(self, image: Tensor, scale: int) -> Tensor:
        return _cut(image, scale, *((span.first, span.end) for span in self))

    def without_margin(self, tile: Tensor, scale: int) -> Tensor:
        return _cut(tile, scale, *((span.first - span.start, span.end - span.start) for span in self))


def _cut(x: Tensor, scale: int, rows: tuple[int, int], columns: tuple[int, int]) -> Tensor:
    return x[..., rows[0] * scale : rows[1] * scale, columns[0] * scale : columns[1] * scale]


class Footprint(NamedTuple):
    """What one direction of the VAE takes of the device, beyond its weights."""

    margin: int  # how far the fine end reaches
    fine_bytes: int  # for each cell of a tile
    coarse_bytes: int  # for each cell of the whole image

    def peak_bytes(self, tiles: list[Tile]) -> int:
        whole = tiles[-1].rows.end * tiles[-1].columns.end
        return self.coarse_bytes * whole + self.fine_bytes * max(tile.cells for tile in tiles)

    def tiles(self, height: int, width: int, allowed_bytes: float) -> list[Tile]:
        """The least work that stays within `allowed_bytes`, or else the least memory."""
        sides = (_ways_to_cut(side, self.margin) for side in (height, width))
        ways = [[Tile(*spans) for spans in product(*cuts)] for cuts in product(*sides)]
        if fitting := [tiles for tiles in ways if self.peak_bytes(tiles) <= allowed_bytes]:
            return min(fitting, key=lambda tiles: sum(tile.cells for tile in tiles))
        return min(ways, key=self.peak_bytes)


def _ways_to_cut(side: int, margin: int) -> list[list[Span]]:
    """Into parts no narrower than their two margins, below which more tiles add much work and save little memory."""
    ways = []
    for count in range(1, max(side // (2 * margin), 1) + 1):
        edges = pairwise(side * index // count for index in range(count + 1))
        ways.append([Span(max(first - margin, 0), first, end, min(end + margin, side)) for first, end in edges])
    return ways


# The factors below are values for each cell and each channel of the finest level. They are the peaks of torch's
# allocator at the published dimensions, rounded up; tests/null_gpu/test_world_memory.py holds them to that.


def decoder_footprint(vae: Any) -> Footprint:
    convolutions, size = 2 * (vae.config.num_res_blocks + 1), vae.decoder.conv_out.in_channels * vae.dtype.itemsize
    reach = convolutions / 2 + (convolutions + 1) / 4 + (convolutions + 2) / 8  # levels of 2, 4 and 8 values to a cell
    return Footprint(math.ceil(reach), 3450 * size, 100 * size)


def encoder_footprint(vae: Any) -> Footprint:
    convolutions, size = 2 * vae.config.num_res_blocks + 1, vae.encoder.conv_in.out_channels * vae.dtype.itemsize
    reach = (convolutions + 1) / 8 + convolutions / 4 + convolutions / 2
    return Footprint(math.ceil(reach), 2970 * size, 130 * size)


def convolve_with_onednn(vae: Any) -> None:
    """Makes the VAE convolve with oneDNN. Torch's own choice would unfold a wide input to 27 times its size."""
    for module in vae.modules():
        if isinstance(module, torch.nn.Conv3d):
            sizes = {name: getattr(module, name) for name in ("padding", "stride", "dilation", "groups")}
            vars(module)["_conv_forward"] = partial(torch.mkldnn_convolution, **sizes)


class Stream:
    """One pass along a clip's time. Tensors are [1, channels, frames, height, width], on the VAE's device.

    It holds the last two frames that each causal convolution saw, so streams can share a VAE.
    """

    def __init__(self, vae: Any) -> None:
        self._vae = vae
        self._past: defaultdict[Any, defaultdict[int, Any]] = defaultdict(lambda: defaultdict(lambda: None))

    def decode(self, tile: Tile, latent_frame: Tensor) -> Tensor:
        """The tile's pixels, without its margin: one frame from the first latent frame, and four from each other."""
        decoder, is_first = self._vae.decoder, not self._past
        x = self._block(decoder.mid_block, self._convolve(decoder.conv_in, self._vae.post_quant_conv(latent_frame)))
        x = tile.with_margin(self._block(decoder.up_blocks[0], x, first_chunk=is_first), 2)
        x = self._block(decoder.up_blocks[1], x, first_chunk=is_first)
        frames = []
        for frame in x.split(1, 2):  # time is upsampled by now, and the last levels take less memory a frame at a time
            for block in decoder.up_blocks[2:]:
                frame = self._block(block, frame)
            frames.append(self._head(decoder, frame))
        patches = tile.without_margin(torch.cat(frames, 2), 8).clamp(-1, 1)
        return _by_frame(F.pixel_shuffle, patches)

    def encode_fine(self, tile: Tile, pixels: Tensor) -> Tensor:
        """From the pixels of one latent frame, in a tile with its margin, to a feature for each cell without it."""
        encoder = self._vae.encoder
        x = self._convolve(encoder.conv_in, _by_frame(F.pixel_unshuffle, pixels))
        for block in encoder.down_blocks[:-1]:
            x = self._block(block, x)
        return tile.without_margin(x, 1)

    def encode_coarse(self, features: Tensor) -> Tensor:
        """From the whole image's features to the latents' means."""
        encoder = self._vae.encoder
        x = self._block(encoder.mid_block, self._block(encoder.down_blocks[-1], features))
        return self._vae.quant_conv(self._head(encoder, x)).chunk(2, 1)[0]

    def _head(self, coder: Any, x: Tensor) -> Tensor:
        return self._convolve(coder.conv_out, coder.nonlinearity(coder.norm_out(x)))

    def _block(self, block: Any, x: Tensor, **options: bool) -> Tensor:
        return block(x, feat_cache=self._past[block], feat_idx=[0], **options)

    def _convolve(self, convolution: Any, x: Tensor) -> Tensor:
        past = self._past[convolution][0]
        self._past[convolution][0] = (x if past is None else torch.cat([past, x], 2))[:, :, -2:].clone()
        return convolution(x, past)


def _by_frame(shuffle: Callable[[Tensor, int], Tensor], x: Tensor) -> Tensor:
    """Between pixels and patches. A patch's channels go down its columns, where torch's go along its rows."""
    return shuffle(x.permute(0, 2, 1, 4, 3), _PATCH).permute(0, 2, 1, 4, 3)
