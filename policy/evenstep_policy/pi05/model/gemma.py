"""What the language model and the expert share: Gemma's layer, with eight query heads on one KV head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from evenstep_policy.model.layers import MLP, Linear, Module, Source, rotate, split_heads
from evenstep_policy.pi05.checkpoint.schema import QUERY_HEADS, Stack

_ROPE_BASE = 10000.0


class Rope(Module):
    """A table of float32, so that no backend takes the sine of a large angle."""

    def __init__(self, source: Source, stack: Stack, positions: int) -> None:
        super().__init__()
        frequencies = 1.0 / _ROPE_BASE ** (torch.arange(0, stack.head_dim, 2).float() / stack.head_dim)
        angles = torch.arange(positions).float()[:, None] * frequencies
        self.hold(cos=angles.cos().to(source.device), sin=angles.sin().to(source.device))

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """[B, N] -> cos and sin, each [B, 1, N, d / 2]."""
        return F.embedding(positions, self.cos)[:, None], F.embedding(positions, self.sin)[:, None]


class GatedGelu(MLP):
    def _activate(self, inner: Tensor) -> Tensor:
        gate, up = inner.chunk(2, -1)
        return F.gelu(gate, approximate="tanh").mul_(up)


class GemmaLayer(Module):
    """Its subclasses add the norms. With `keys_only` it has no weights but those of the keys and values."""

    def __init__(self, source: Source, stack: Stack, keys_only: bool = False) -> None:
        super().__init__()
        self.stack, self.dtype, self.attend, self.keys_only = stack, source.dtype, source.attention, keys_only
        self.kvq = Linear(source.at("self_attn"), "k_proj", "v_proj", *(() if keys_only else ("q_proj",)))
        if not keys_only:
            self.out, self.mlp = Linear(source.at("self_attn"), "o_proj"), GatedGelu(source.at("mlp"), stack)

    def heads(self, normed: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        """Gives keys, values and, unless `keys_only`, scaled queries. Each is [B, heads, N, d]."""
        counts = (1, 1) if self.keys_only else (1, 1, QUERY_HEADS)
        keys, values, *queries = split_heads(self.kvq(normed), self.stack, *counts)
        scaled = [(rotate(each, cos, sin) * self.stack.head_dim**-0.5).to(self.dtype) for each in queries]
        return [rotate(keys, cos, sin).to(self.dtype), values, *scaled]
