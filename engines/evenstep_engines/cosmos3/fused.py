"""Runs the plain modules' weights through cuBLAS, one attention kernel and our own kernels. A tower's ends stay plain.

Heads stay behind tokens, as the products write and read them. Heads that share keys are folded into extra queries, and
the text's keys come last, so the keys that count are a prefix of each row.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evenstep_engines.backends.torch import operations
from evenstep_engines.backends.torch.attention import torch_layout
from evenstep_engines.graph_spec import Forward, GraphSpec
from evenstep_engines.kernel_names import FAST_ACCUMULATION
from evenstep_policy.cosmos3.model.encoder import SMALLEST_SQUARES, Resnet
from evenstep_policy.cosmos3.model.token_major import with_columns_by_group
from evenstep_policy.cosmos3.model.variants import ScoringTower, TrimmedTower
from evenstep_policy.graphs import Tensors
from evenstep_policy.model.fp8 import accumulate_fast
from evenstep_policy.model.kernel_layout import KernelLayout
from evenstep_policy.model.layers import Linear, additive_mask


def fused_generation(spec: GraphSpec, module: Any) -> Forward:
    """Takes `module` over, after which only the result can run it."""
    tower = getattr(module, "tower", module)
    for index, layer in enumerate(tower.layers):
        if hasattr(layer, "out"):  # unless a variant of the same tower came first
            _reorder_out(layer, tower.source, index)
    if FAST_ACCUMULATION in spec.kernels:
        accumulate_fast(tower)
    return partial(_denoise, module, tower, torch_layout(spec.kernels), "fused-up" in spec.kernels)


class _Stream:
    """The residual stream, updated in place. What a product cannot add itself waits for the next norm."""

    def __init__(self, x: Tensor) -> None:
        self.x = x.contiguous()
        self.pending: Tensor | None = None

    def normed(self, norm: Any, linear: Any) -> Tensor:
        added, self.pending = self.pending, None
        return operations.norm(self.x, added, norm.weight, norm.eps, _input_format(linear))

    def add_product(self, x: Tensor, linear: Any) -> None:
        if linear.weight.dtype == self.x.dtype:
            self.x.flatten(0, 1).addmm_(x.flatten(0, 1), linear.weight.T)
        else:
            self.pending = _product(x, linear)

    def add_mlp(self, layer: Any, fused_up: bool = False) -> None:
        up, down, kind = layer.mlp.up, layer.mlp.down, layer.config.hidden_act
        if layer.dtype == torch.float16:  # the plain MLP has a way around overflow
            self.pending = layer.mlp(self.normed(layer.mlp_norm, up))
        elif fused_up and kind == "relu2" and isinstance(up, Linear) and isinstance(down, Linear):
            self.add_product(operations.fused_up(self.normed(layer.mlp_norm, up), up.weight), down)
        else:
            inner = _product(self.normed(layer.mlp_norm, up), up)
            inner = operations.activation(inner, kind, _input_format(down), getattr(up, "column_scales", None))
            self.add_product(inner, down)


def _input_format(linear: Any) -> operations.Format:
    return linear.weight.dtype if isinstance(linear, Linear) else linear.input_scale


def _product(x: Tensor, linear: Any) -> Tensor:
    """`x` is in the layer's input format. The kernel that reads the result applies any column scales."""
    return linear(x) if isinstance(linear, Linear) else linear.product(x)


def _denoise(module: Any, tower: Any, layout: KernelLayout, fused_up: bool, feed: Tensors) -> Tensors:
    state, config = module.enter(feed), tower.config
    stream, groups = _Stream(state.pop("x")), config.num_attention_heads // config.num_key_value_heads
    tables = feed["rope_cos"].contiguous(), feed["rope_sin"].contiguous()
    capacity, keys_seen = feed["keys"].shape[3], state["mask"].shape[3]  # fewer than all, with several controls
    key_count, seen = stream.x.shape[1] + capacity + -keys_seen % layout.key_alignment, keys_seen - capacity
    lengths = (feed["valid_length"].clamp(0, capacity) + seen).int()
    for index, layer in enumerate(tower.layers):
        queries, keys, values = operations.heads(
            _product(stream.normed(layer.input_norm, layer.qkv), layer.qkv), tables,
            (layer.query_norm.weight, layer.key_norm.weight), layer.key_norm.eps,
            (feed["keys"][:, index], feed["values"][:, index]), key_count, groups,
            first_query=0, first_key=config.num_attention_heads,
            column_scales=getattr(layer.qkv, "column_scales", None),
        )  # fmt: skip
        if isinstance(module, ScoringTower):
            state["attention"].append(_score(module.layers[index], queries, keys, lengths))
        if isinstance(module, TrimmedTower) and index == len(tower.layers) - 1:
            stream, queries = _Stream(stream.x[:, -module.action_rows :]), queries[:, -module.action_rows :]
        if "control_weights" in feed:
            mixed = _attend_by_control(layout, queries, keys, values, lengths, feed["control_weights"])
        else:
            mixed = _attend(layout, queries, keys, values, lengths, seen)
        del queries, keys, values  # before the MLP, where memory peaks
        if not isinstance(layer.folded_out, Linear):
            mixed = operations.activation(mixed, "none", layer.folded_out.input_scale)
        stream.add_product(mixed, layer.folded_out)
        del mixed
        stream.add_mlp(layer, fused_up)
    state["x"] = stream.x if stream.pending is None else stream.x.add_(stream.pending)
    return module.leave(state)


def _score(scorer: Any, queries: Tensor, keys: Tensor, lengths: Tensor) -> Tensor:
    mask = additive_mask(torch.arange(keys.shape[1], device=keys.device) < lengths[:, None, None, None], keys.dtype)
    asking = queries[:, -scorer.action_rows :].permute(0, 3, 2, 1, 4).flatten(1, 2)
    return scorer.score(scorer.paid(asking, keys.transpose(1, 2), mask, after=keys.shape[1] - queries.shape[1]))


def _attend(
    layout: KernelLayout, queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, tokens: int
) -> Tensor:
    mixed = layout.attend(queries.flatten(1, 2).contiguous(), keys, values, lengths, tokens)
    return mixed.to(keys.dtype).contiguous().view(*queries.shape[:2], -1)


def _attend_by_control(
    layout: KernelLayout, queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, weights: Tensor
) -> Tensor:
    """Each control attends together with the target, whose results are mixed by `weights` [B, controls]."""
    size = queries.shape[1] // (weights.shape[1] + 1)
    mixed, target = queries.new_empty(queries.shape).flatten(2), torch.zeros((), device=queries.device)
    for index in range(weights.shape[1]):
        own = slice(index * size, (index + 1) * size)
        heads = [torch.cat([x[:, own], x[:, weights.shape[1] * size :]], 1) for x in (queries, keys, values)]
        mixed[:, own], share = _attend(layout, heads[0], heads[1], heads[2], lengths, 2 * size).chunk(2, 1)
        target = target + share * weights[:, index, None, None]
        del heads, share
    mixed[:, -size:] = target
    return mixed


def _reorder_out(layer: Any, source: Any, index: int) -> None:
    """Folded heads come as (group, KV head). Towers that shared the weight share the reordered one instead."""
    out = layer.folded_out = layer.out
    del layer.out  # so that the plain layer fails rather than reads it
    reordered = partial(with_columns_by_group, out.weight, layer.config)
    if source.pool is None or not isinstance(out, Linear):
        out.weight = reordered()
    else:
        out.weight = source.pool.get(source.weights, source.dtype, source.device, f"folded out {index}", reordered)


def prefill(tower: Any, layers: Iterable[nn.Module], feed: Tensors) -> Tensors:
    state = tower.enter(feed)
    stream = _Stream(state.pop("x"))
    for index, layer in enumerate(layers):
        past = feed["text_keys"][index : index + 1], feed["values"][index : index + 1]
        state["results"].append(_text_layer(layer, stream, (feed["rope_cos"], feed["rope_sin"]), past, state["mask"]))
    return tower.leave(state)


def _text_layer(
    layer: Any, stream: _Stream, tables: tuple[Tensor, Tensor], past: tuple[Tensor, Tensor], mask: Tensor
) -> list[Tensor]:
    """Attention is causal here, and a chunk is short, so it keeps the plain layer's mask and order of heads."""
    config, shared = layer.config, layer.config.num_key_value_heads
    heads = partial(
        operations.heads, layer.kvq(stream.normed(layer.input_norm, layer.kvq)), tables,
        eps=config.rms_norm_eps, past=past, key_count=stream.x.shape[1], groups=config.num_attention_heads // shared,
        first_query=2 * shared, first_key=0, query_scale=config.head_dim**-0.5,
    )  # fmt: skip
    norms = getattr(layer, "query_norm", layer.key_norm), layer.key_norm  # the last layer has no queries
    queries, text_keys, values = heads([getattr(norm, "weight", None) for norm in norms])
    keys = text_keys if layer.handover_norm is None else heads([layer.handover_norm.weight] * 2)[1]
    text_keys, keys, values = (x.transpose(1, 2) for x in (text_keys, keys, values))
    if not layer.is_last:
        joined = torch.cat([past[0], text_keys], 2), torch.cat([past[1], values], 2)
        stream.add_product(layer.attend(queries.permute(0, 3, 2, 1, 4).flatten(1, 2), *joined, mask), layer.out)
        stream.add_mlp(layer)
    return [text_keys, keys, values]


class _NormAndSilu(nn.Module):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1).contiguous()
        normed = operations.norm(pixels, None, self.norm.gain, SMALLEST_SQUARES, x.dtype, mean=False, silu=True)
        return normed.permute(0, 3, 1, 2)


def fused_encoder(encoder: Any) -> Forward:
    for block in [each for each in encoder.modules() if isinstance(each, Resnet)]:
        block.norm1, block.norm2, block.activate = _NormAndSilu(block.norm1), _NormAndSilu(block.norm2), nn.Identity()
    last = next(index for index, each in enumerate(encoder.body) if isinstance(each, nn.SiLU))
    encoder.body[last - 1] = _NormAndSilu(encoder.body[last - 1])
    del encoder.body[last]
    return encoder.to(memory_format=torch.channels_last)  # the layout of cuDNN's fast convolutions
