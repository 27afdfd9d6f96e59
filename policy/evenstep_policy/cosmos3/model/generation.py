"""The `denoise` graph: noisy tokens of any modality in, their velocities out."""

import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evenstep_policy.cosmos3.checkpoint.config import ModelConfig
from evenstep_policy.cosmos3.checkpoint.schema import TIME_FEATURES
from evenstep_policy.cosmos3.model.quantised import fp8_linear
from evenstep_policy.graphs import Tensors
from evenstep_policy.model.fp8 import Scales
from evenstep_policy.model.layers import (
    MLP,
    Linear,
    LinearMaker,
    Module,
    RMSNorm,
    Source,
    additive_mask,
    plain_linear,
    rotate,
    split_heads,
)
from evenstep_policy.model.tower import State, Tower

# modality: (prefix of its projections, the vector that marks its tokens)
_MODALITIES = {
    "video": ("", None),
    "action": ("action_", "action_modality_embed"),
    "sound": ("audio_", "audio_modality_embed"),
}


class GenerationLayer(Module):
    def __init__(self, source: Source, config: ModelConfig, linear: LinearMaker = plain_linear) -> None:
        super().__init__()
        self.config, self.dtype, self.attend = config, source.dtype, source.attention
        attention = source.at("self_attn")
        self.input_norm = RMSNorm(source, "input_layernorm_moe_gen", config)
        self.qkv = linear("qkv", attention, "add_q_proj", "add_k_proj", "add_v_proj")
        # Scaled here in float32: left to TensorRT, the factor would be rounded to 16 bits.
        self.query_norm = RMSNorm(attention, "norm_added_q", config, scale=config.head_dim**-0.5)
        self.key_norm = RMSNorm(attention, "norm_added_k", config)
        self.out = linear("out", attention, "to_add_out")
        self.mlp_norm = RMSNorm(source, "post_attention_layernorm_moe_gen", config)
        self.mlp = MLP(source.at("mlp_moe_gen"), config, linear)

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        text_keys: Tensor,
        text_values: Tensor,
        mask: Tensor,
        control_weights: Tensor | None = None,
    ) -> Tensor:
        if control_weights is None:
            return self.update(x, *self.heads(x, cos, sin, text_keys, text_values), mask)
        heads = self._own_heads(x, cos, sin)
        return self._add(x, self._attend_by_control(heads, text_keys, text_values, mask, control_weights))

    def heads(
        self, x: Tensor, cos: Tensor, sin: Tensor, text_keys: Tensor, text_values: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Scaled queries [B, H, N, d], and keys and values [B, KV, text + N, d]."""
        queries, keys, values = self._own_heads(x, cos, sin)
        return queries, torch.cat([text_keys, keys], 2), torch.cat([text_values, values], 2)

    def update(self, x: Tensor, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """Attends, and finishes the layer. `x` has a token for each query."""
        return self._add(x, self.attend(queries, keys, values, mask))

    def _own_heads(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        config = self.config
        counts = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        queries, keys, values = split_heads(self.qkv(self.input_norm(x)), config, *counts)
        queries = rotate(self.query_norm(queries), cos, sin).to(self.dtype)
        return queries, rotate(self.key_norm(keys), cos, sin).to(self.dtype), values

    def _attend_by_control(
        self,
        heads: tuple[Tensor, Tensor, Tensor],
        text_keys: Tensor,
        text_values: Tensor,
        mask: Tensor,
        weights: Tensor,
    ) -> Tensor:
        """`weights` is [B, controls], and `mask` is for the keys of the text, one control and the target."""
        controls = weights.shape[1]
        queries, keys, values = (each.chunk(controls + 1, 2) for each in heads)
        results, shares = [], []
        for index in range(controls):
            own, share = self.attend(
                torch.cat([queries[index], queries[-1]], 2),
                torch.cat([text_keys, keys[index], keys[-1]], 2),
                torch.cat([text_values, values[index], values[-1]], 2),
                mask,
            ).chunk(2, 1)
            results.append(own)
            shares.append(share.float() * weights[:, index, None, None])
        return torch.cat([*results, sum(shares[1:], shares[0]).to(self.dtype)], 1)

    def _add(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended)
        del attended  # before the MLP, where memory peaks
        return x + self.mlp(self.mlp_norm(x))


class SharedProjection(Linear):
    def forward(self, x: Tensor, domain: Tensor | None = None) -> Tensor:
        return super().forward(x)


class DomainProjection(Module):
    """A linear layer with other weights for each kind of robot."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        bias = source.get("bias.weight")
        self.hold(weight=source.get("fc.weight").unflatten(1, (-1, bias.shape[1])), bias=bias[:, None])

    def forward(self, x: Tensor, domain: Tensor) -> Tensor:
        return x.to(self.weight.dtype) @ self.weight.index_select(0, domain) + self.bias.index_select(0, domain)


class Modality(Module):
    """The way into the tower, and out of it, for one kind of token."""

    def __init__(self, source: Source, name: str) -> None:
        super().__init__()
        prefix, marker = _MODALITIES[name]
        self.project_in, self.project_out = (
            DomainProjection(source.at(part)) if name == "action" else SharedProjection(source, part, bias=True)
            for part in (f"{prefix}proj_in", f"{prefix}proj_out")
        )
        self.hold(marker=source.get(marker) if marker else None)

    def embed(self, tokens: Tensor, domain: Tensor | None) -> Tensor:
        x = self.project_in(tokens, domain)
        return x if self.marker is None else x + self.marker


class TimeEmbedding(Module):
    def __init__(self, source: Source, config: ModelConfig) -> None:
        super().__init__()
        self.scale, half = config.timestep_scale, TIME_FEATURES // 2
        self.hold(frequencies=torch.exp(-math.log(10000) * torch.arange(half) / half).to(source.device))
        self.first = Linear(source.float32(), "linear_1", bias=True)
        self.second = Linear(source.float32(), "linear_2", bias=True)

    def forward(self, timestep: Tensor) -> Tensor:
        angles = (timestep * self.scale)[:, None] * self.frequencies
        return self.second(F.silu(self.first(torch.cat([angles.cos(), angles.sin()], -1))))


class GenerationTower(Tower):
    config: ModelConfig

    def __init__(
        self,
        source: Source,
        config: ModelConfig,
        modalities: Sequence[str],
        resident: bool = True,
        scales: Scales | None = None,
    ) -> None:
        self.scales = scales  # first, because the base class makes the layers
        super().__init__(source, config, resident)
        self.modalities = nn.ModuleDict({name: Modality(source, name) for name in modalities})
        self.time = TimeEmbedding(source.at("time_embedder"), config)
        self.norm = RMSNorm(source, "norm_moe_gen", config)

    def make_layer(self, index: int) -> nn.Module:
        def linear(role: str, source: Source, *names: str) -> nn.Module:
            if self.scales is None or (path := f"layers.{index}.{role}") not in self.scales:
                return Linear(source, *names)
            return fp8_linear(source, *names, input_scale=self.scales[path])

        return GenerationLayer(self.source.at(f"layers.{index}"), self.config, linear)

    def enter(self, feed: Tensors) -> State:
        ends = self._ends(feed)
        x = torch.cat([end.embed(feed[name], feed.get("domain")) for name, end in ends.items()], 1)
        x = x.to(self.source.residual_dtype)
        x = x + feed["noisy"][..., None].to(x.dtype) * self.time(feed["timestep"])[:, None].to(x.dtype)
        capacity = feed["keys"].shape[3]
        seen = x.shape[1]
        if "control_weights" in feed:
            seen = 2 * seen // (feed["control_weights"].shape[1] + 1)
        index = torch.arange(capacity + seen, device=x.device)[None]
        visible = (index < feed["valid_length"][:, None]) | (index >= capacity)
        return {
            **feed,
            "x": x,
            "rope": (feed["rope_cos"][:, None], feed["rope_sin"][:, None]),
            "mask": additive_mask(visible, self.source.dtype)[:, None, None],
        }

    def advance(self, state: State, index: int, layer: nn.Module) -> None:
        text = state["keys"][:, index], state["values"][:, index]
        weights = [state["control_weights"]] if "control_weights" in state else []
        state["x"] = layer(state["x"], *state["rope"], *text, state["mask"], *weights)

    def leave(self, state: State) -> dict[str, Tensor]:
        ends = self._ends(state)
        parts = self.norm(state["x"]).split([state[name].shape[1] for name in ends], 1)
        return {
            f"{name}_velocity": end.project_out(part, state.get("domain")).float()
            for (name, end), part in zip(ends.items(), parts, strict=True)
        }

    def _ends(self, feed: Tensors) -> dict[str, Modality]:
        """A layout need not have tokens of every modality."""
        return {name: cast(Modality, end) for name, end in self.modalities.items() if name in feed}
