"""Runs Gemma's layers through cuBLAS, one attention kernel and our own kernels: nine launches a layer.

A branch's result waits for the next norm, which gates it and adds it to the stream.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from evenstep_engines.backends.torch import operations
from evenstep_engines.backends.torch.attention import KEY_ALIGNMENT
from evenstep_policy.graphs import Tensors
from evenstep_policy.model.layers import HIDDEN_LOGIT
from evenstep_policy.pi05.checkpoint.schema import EPS, QUERY_HEADS
from evenstep_policy.pi05.model.expert import Context, Modulation


def prefill(tower: Any, feed: Tensors) -> Tensors:
    state = tower.enter(feed)
    x, added, count = state.pop("x"), None, feed["tokens"].shape[1]
    mask = F.pad(state["mask"], (0, -count % KEY_ALIGNMENT), value=HIDDEN_LOGIT)
    no_past = [x.new_zeros((1, 1, 1, tower.config.head_dim), dtype=mask.dtype)] * 2
    for layer in tower.layers:
        normed = operations.norm(x, added, layer.input_norm, EPS, layer.dtype)
        queries, keys, values = _heads(layer, normed, Context(state["rope"], mask, []), no_past)
        state["results"].append([keys[:, :, :count], values[:, :, :count]])
        if not layer.keys_only:
            added = _attention(layer, queries, keys, values, mask)
            added = _mlp(layer, operations.norm(x, added, layer.mlp_norm, EPS, layer.dtype))
    return tower.leave(state)


def denoise(denoiser: Any, feed: Tensors) -> Tensors:
    return denoiser(feed, _expert_layers, KEY_ALIGNMENT)


def _expert_layers(expert: Any, x: Tensor, context: Context, modulations: Sequence[Modulation]) -> Tensor:
    def normed(index: int, added: Tensor | None, dtype: torch.dtype) -> Tensor:
        own, gate = modulations[index], modulations[index - 1].gate if index else None
        return operations.norm(x, added, own.scale, EPS, dtype, gate=gate, shift=own.shift)

    added = None
    for index, layer in enumerate(expert.layers):
        heads = _heads(layer, normed(2 * index, added, layer.dtype), context, context.past[index])
        added = _mlp(layer, normed(2 * index + 1, _attention(layer, *heads, context.mask), layer.dtype))
    return normed(len(modulations) - 1, added, torch.float32)


def _heads(layer: Any, normed: Tensor, context: Context, past: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Gives queries [B, N, heads, 1, d], and keys and values [B, 1, as many as the mask has, d]."""
    queries, keys, values = operations.heads(
        layer.kvq(normed), context.rope, (None, None), EPS, past, context.mask.shape[3], QUERY_HEADS,
        first_query=2, first_key=0, query_scale=layer.stack.head_dim**-0.5,
    )  # fmt: skip
    return queries, keys.transpose(1, 2), values.transpose(1, 2)


def _attention(layer: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """All heads share their keys, so they are the queries of one head, just as they lie."""
    mixed = layer.attend(queries.flatten(1, 3)[:, None], keys, values, mask)
    return layer.out(mixed.reshape(*queries.shape[:2], -1))


def _mlp(layer: Any, normed: Tensor) -> Tensor:
    if layer.dtype == torch.float16:  # the plain MLP has a way around overflow
        return layer.mlp(normed)
    inner = operations.activation(layer.mlp.up(normed), "gelu", layer.dtype)
    return layer.mlp.down(inner.flatten(0, 1)).view(normed.shape)
