"""A generation layer in layouts that move fewer bytes on a GPU. It computes what `GenerationLayer` does.

Heads stay behind tokens, as the products write and read them, so nothing is transposed. Text keys come last, so the
keys that count are a prefix of each row, and a kernel needs only its length instead of a mask.
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evenstep_policy.cosmos3.checkpoint.config import ModelConfig
from evenstep_policy.cosmos3.model.generation import GenerationLayer
from evenstep_policy.model.kernel_layout import KernelLayout


class TokenMajorLayer(GenerationLayer):
    """`apply_layout` turns a stock layer into one."""

    out: Any

    def adopt(self, layout: KernelLayout) -> None:
        self.layout, self._stock_attend = layout, self.__dict__.pop("attend")
        if layout.folded:
            self.out.weight = with_columns_by_group(self.out.weight, self.config)

    def forward(  # type: ignore[override]  # only the policy's tower takes a layout, and it has no controls
        self, x: Tensor, cos: Tensor, sin: Tensor, text_keys: Tensor, text_values: Tensor, mask: Tensor
    ) -> Tensor:
        layout, (rows, tokens, _), size = self.layout, x.shape, self.config.head_dim
        qkv = self.qkv(self.input_norm(x)).unflatten(-1, (-1, size))
        cos, sin, text_keys, text_values = (each.transpose(1, 2) for each in (cos, sin, text_keys, text_values))
        shared = text_keys.shape[2]
        (queries, keys), values = self._rotate(qkv[:, :, :-shared], cos, sin), qkv[:, :, -shared:]
        if layout.folded:
            queries = queries.unflatten(2, (shared, -1)).transpose(2, 3).flatten(2, 3).reshape(rows, -1, shared, size)
        keys, values = torch.cat([keys, text_keys], 1), torch.cat([values, text_values], 1)
        if layout.key_alignment > 1 and (extra := -keys.shape[1] % layout.key_alignment):
            keys, values = (F.pad(each, (0, 0, 0, 0, 0, extra)) for each in (keys, values))
        lengths = (mask[:, 0, 0] == 0).sum(-1).to(torch.int32)
        mixed = layout.attend(queries, keys, values, lengths, tokens).reshape(rows, tokens, -1)
        return self._add(x, mixed)

    def attend(self, *inputs: Tensor) -> Tensor:  # type: ignore[override]
        """Attends in the stock way, for the inherited methods that compute parts of a layer."""
        mixed = self._stock_attend(*inputs)
        return _by_group(mixed, self.config) if self.layout.folded else mixed

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Norm and RoPE of [B, N, H + KV, d]. A half is sliced before its cast, so TensorRT does not store that."""
        count, half, wide = self.config.num_attention_heads, x.shape[-1] // 2, x.float()
        factor = ((wide * wide).mean(-1, keepdim=True) + self.key_norm.eps).rsqrt()
        weight = torch.cat(
            [self.query_norm.weight.expand(count, -1), self.key_norm.weight.expand(x.shape[2] - count, -1)]
        )
        first = x[..., :half].float() * factor * weight[:, :half]
        second = x[..., half:].float() * factor * weight[:, half:]
        turned = torch.cat([(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)], -1)
        return turned[:, :, :count], turned[:, :, count:]


def _by_group(x: Tensor, config: ModelConfig) -> Tensor:
    """Reorders a last axis of (KV head, group, rest) as (group, KV head, rest)."""
    heads, shared = config.num_attention_heads, config.num_key_value_heads
    return x.unflatten(-1, (shared, heads // shared, -1)).transpose(-3, -2).flatten(-3)


def with_columns_by_group(weight: Tensor, config: ModelConfig) -> Tensor:
    """The output projection's weight for folded heads. Other towers may share `weight`, so it stays as it is."""
    return _by_group(weight.view(torch.uint8), config).view(weight.dtype)  # FP8 has few operators of its own


def apply_layout(tower: nn.Module, layout: KernelLayout) -> None:
    """Gives a loaded tower's stock layers this layout. In place, since other towers may wrap the same layers."""
    for layer in tower.modules():
        if type(layer) is GenerationLayer:
            layer.__class__ = TokenMajorLayer
            cast(TokenMajorLayer, layer).adopt(layout)
