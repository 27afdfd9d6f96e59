"""The `encode` graph: the Wan VAE's encoder on one frame.

Before the first frame a causal 3D convolution sees only zeros, so it equals a 2D one with its last temporal slice.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evenstep_policy.cosmos3.checkpoint.config import VaeConfig
from evenstep_policy.graphs import Tensors
from evenstep_policy.model.layers import Module, Source

SMALLEST_SQUARES = 1e-24  # of a pixel's channels together, so that a norm never divides by zero


class Conv(Module):
    def __init__(self, source: Source, name: str, stride: int = 1) -> None:
        super().__init__()
        weight = source.get(f"{name}.weight")
        self.stride = stride
        self.hold(
            weight=(weight[:, :, -1] if weight.dim() == 5 else weight).contiguous(), bias=source.get(f"{name}.bias")
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if self.stride == 2:
            return F.conv2d(F.pad(x, (0, 1, 0, 1)), self.weight, self.bias, stride=2)
        return F.conv2d(x, self.weight, self.bias, padding=self.weight.shape[-1] // 2)


class ChannelNorm(Module):
    """Computes and returns float32."""

    def __init__(self, source: Source, name: str) -> None:
        super().__init__()
        gamma = source.float32().get(f"{name}.gamma").reshape(1, -1, 1, 1)
        self.hold(gain=gamma * gamma.numel() ** 0.5)

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        return x * (x * x).sum(1, keepdim=True).clamp(min=SMALLEST_SQUARES).rsqrt() * self.gain


class Resnet(Module):
    def __init__(self, source: Source, widens: bool = False) -> None:
        super().__init__()
        self.norm1: nn.Module = ChannelNorm(source, "norm1")
        self.conv1 = Conv(source, "conv1")
        self.norm2: nn.Module = ChannelNorm(source, "norm2")
        self.conv2 = Conv(source, "conv2")
        self.activate: Callable[[Tensor], Tensor] = F.silu
        self.shortcut = Conv(source, "conv_shortcut") if widens else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.conv2(self.activate(self.norm2(self.conv1(self.activate(self.norm1(x))))))


class DownBlock(Module):
    def __init__(self, source: Source, config: VaeConfig, index: int) -> None:
        super().__init__()
        before, self.width = config.widths[index : index + 2]
        self.halves = index < len(config.temperal_downsample)
        self.halves_time = self.halves and config.temperal_downsample[index]
        self.body = nn.Sequential(
            *(Resnet(source.at(f"resnets.{i}"), i == 0 and before != self.width) for i in range(config.num_res_blocks)),
            *([Conv(source, "downsampler.resample.1", stride=2)] if self.halves else []),
        )

    def forward(self, x: Tensor) -> Tensor:
        # The shortcut folds a (time, row, column) cell into channels and averages neighbouring channels.
        cells = _cells(x).permute(0, 1, 3, 5, 2, 4).flatten(2, 3) if self.halves else x[:, :, None]
        if self.halves_time:
            cells = torch.cat([torch.zeros_like(cells), cells], 2)  # the frame before the first
        return self.body(x) + cells.flatten(1, 2).unflatten(1, (self.width, -1)).mean(2)


class SpatialAttention(Module):
    """Spelled out, because TensorRT cannot fuse a single head as wide as this one."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = ChannelNorm(source, "norm"), Conv(source, "to_qkv"), Conv(source, "proj")

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.qkv(self.norm(x)).flatten(2).chunk(3, 1)  # each [B, C, H * W]
        logits = (queries.float() * x.shape[1] ** -0.5).to(x.dtype).transpose(1, 2) @ keys
        weights = logits.float().softmax(-1).to(x.dtype)
        return x + self.out((values @ weights.transpose(1, 2)).reshape(x.shape))


class FrameEncoder(Module):
    def __init__(self, source: Source, config: VaeConfig) -> None:
        super().__init__()
        # Nothing bounds the VAE's activations, and bfloat16 is as fast.
        source = replace(source, dtype=torch.bfloat16) if source.dtype == torch.float16 else source
        encoder = source.at("encoder")
        self.body = nn.Sequential(
            Conv(encoder, "conv_in"),
            *(DownBlock(encoder.at(f"down_blocks.{index}"), config, index) for index in range(len(config.dim_mult))),
            Resnet(encoder.at("mid_block.resnets.0")),
            SpatialAttention(encoder.at("mid_block.attentions.0")),
            Resnet(encoder.at("mid_block.resnets.1")),
            ChannelNorm(encoder, "norm_out"),
            nn.SiLU(),
            Conv(encoder, "conv_out"),
            Conv(source, "quant_conv"),
        )
        self.hold(
            mean=torch.tensor(config.latents_mean, device=source.device)[:, None, None],
            std=torch.tensor(config.latents_std, device=source.device)[:, None, None],
        )

    def forward(self, feed: Tensors) -> dict[str, Tensor]:
        pixels = feed["canvas"].float().permute(0, 3, 1, 2) / 127.5 - 1
        patches = _cells(pixels).permute(0, 1, 5, 3, 2, 4).flatten(1, 3)  # channels are (colour, column, row)
        moments = self.body(patches)  # the mean, then the log variance
        return {"latent": ((moments[:, : len(self.mean)].float() - self.mean) / self.std).contiguous()}


def _cells(x: Tensor) -> Tensor:
    """[B, C, H, W] -> [B, C, H / 2, 2, W / 2, 2]"""
    return x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
