"""Attention by key length, with heads behind tokens: the form that fast GPU kernels take."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from evenstep_policy.model.layers import additive_mask

# (scaled queries [B, Q, H or KV, d], keys, values, int32 key lengths [B], N) -> shaped as the queries
LengthAttention = Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor]


def masked_attention(queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, tokens: int) -> Tensor:
    """Attends through a mask, for kernels that take no lengths."""
    visible = torch.arange(keys.shape[1], device=keys.device)[None] < lengths[:, None]
    mixed = F.scaled_dot_product_attention(
        queries.transpose(1, 2),
        keys.transpose(1, 2),
        values.transpose(1, 2),
        additive_mask(visible, queries.dtype)[:, None, None],
        scale=1.0,
        enable_gqa=queries.shape[2] != keys.shape[2],
    )
    return mixed.transpose(1, 2)


@dataclass(frozen=True)
class KernelLayout:
    """The attention kernel, and the layout that it needs."""

    attend: LengthAttention = masked_attention
    # Heads that share keys become extra queries, which fills a GPU's waves better. Query heads are then ordered
    # (group, KV head), so that folding them, and unfolding the result, are views.
    folded: bool = True
    key_alignment: int = 1  # zero keys pad each row to a multiple of this
