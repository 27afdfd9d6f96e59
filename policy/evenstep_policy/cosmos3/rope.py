"""Rotary position tables. They stay float32 on every backend: bfloat16 cannot tell position 15033 from 15040."""

import torch
from torch import Tensor

from evenstep_policy.cosmos3.checkpoint.config import ModelConfig


class Rope:
    def __init__(self, config: ModelConfig, device: torch.device | str = "cpu") -> None:
        index = torch.arange(config.head_dim // 2)
        axes = torch.zeros_like(index)  # which of time, row and column each frequency follows
        for axis in (1, 2):
            axes[(index % 3 == axis) & (index < 3 * config.mrope_section[axis])] = axis
        self._axes = axes.to(device)
        self._frequencies = (1.0 / config.rope_theta ** (2 * index.float() / config.head_dim)).to(device)
        self._margin = config.unified_3d_mrope_temporal_modality_margin

    def text(self, start: int, count: int) -> tuple[Tensor, Tensor]:
        """cos and sin, each [count, head_dim / 2]."""
        positions = torch.arange(start, start + count, dtype=torch.float32, device=self._axes.device)
        return self._tables(positions.expand(3, count))

    def media(self, positions: Tensor, text_length: int) -> tuple[Tensor, Tensor]:
        """For a layout's [3, tokens] `positions`, whose time starts after the true length of the text."""
        return self._tables(torch.cat([positions[:1] + (text_length + self._margin), positions[1:]]))

    def _tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions.index_select(0, self._axes).T.contiguous() * self._frequencies
        return angles.cos(), angles.sin()
