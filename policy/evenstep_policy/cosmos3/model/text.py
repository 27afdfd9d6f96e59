"""The `prefill` graph: one chunk of a prompt through the causal text tower."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evenstep_policy.cosmos3.checkpoint.config import ModelConfig
from evenstep_policy.graphs import Tensors
from evenstep_policy.model.layers import MLP, Linear, Module, RMSNorm, Source, additive_mask, rotate, split_heads
from evenstep_policy.model.tower import State, Tower

OUTPUTS = ("new_text_keys", "new_keys", "new_values")


class TextLayer(Module):
    """Only keys and values leave the tower, so the last layer computes nothing else."""

    def __init__(self, source: Source, config: ModelConfig, is_last: bool) -> None:
        super().__init__()
        self.config, self.dtype, self.attend, self.is_last = config, source.dtype, source.attention, is_last
        attention = source.at("self_attn")
        self.input_norm = RMSNorm(source, "input_layernorm", config)
        # One product, because TensorRT would fuse two that read the same norm, which has given garbage on Jetson Thor.
        self.kvq = Linear(attention, "to_k", "to_v", *(() if is_last else ("to_q",)))
        self.head_counts = (config.num_key_value_heads,) * 2 + (() if is_last else (config.num_attention_heads,))
        self.key_norm = RMSNorm(attention, "norm_k", config) if config.qk_norm_for_text else nn.Identity()
        self.handover_norm = RMSNorm(attention, "k_norm_und_for_gen", config) if config.renorms_text_keys else None
        if not is_last:
            self.query_norm = RMSNorm(attention, "norm_q", config) if config.qk_norm_for_text else nn.Identity()
            self.out = Linear(attention, "to_out")
            self.mlp_norm = RMSNorm(source, "post_attention_layernorm", config)
            self.mlp = MLP(source.at("mlp"), config)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, past_keys: Tensor, past_values: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The stream, then this chunk's keys for later text, keys for generation, and values."""
        config = self.config
        raw_keys, values, *raw_queries = split_heads(self.kvq(self.input_norm(x)), config, *self.head_counts)
        keys = text_keys = rotate(self.key_norm(raw_keys), cos, sin).to(self.dtype)
        if self.handover_norm is not None:
            keys = rotate(self.handover_norm(raw_keys), cos, sin).to(self.dtype)
        if not self.is_last:
            queries = (rotate(self.query_norm(*raw_queries), cos, sin) * config.head_dim**-0.5).to(self.dtype)
            all_keys, all_values = torch.cat([past_keys, text_keys], 2), torch.cat([past_values, values], 2)
            x = x + self.out(self.attend(queries, all_keys, all_values, mask))
            x = x + self.mlp(self.mlp_norm(x))
        return x, text_keys, keys, values


class TextTower(Tower):
    config: ModelConfig

    def __init__(self, source: Source, config: ModelConfig, resident: bool = True) -> None:
        super().__init__(source, config, resident)
        # The table is larger than any layer, so a tower that saves memory leaves it on the host as it is stored.
        self.hold(embedding=(source.get if resident else source.weights.read)("embed_tokens.weight"))

    def make_layer(self, index: int) -> nn.Module:
        return TextLayer(self.source.at(f"layers.{index}"), self.config, index == self.config.num_hidden_layers - 1)

    def enter(self, feed: Tensors) -> State:
        tokens, written = feed["tokens"], feed["write_index"]
        chunk = torch.arange(tokens.shape[0], device=tokens.device)
        stored = torch.arange(feed["text_keys"].shape[2], device=tokens.device)
        # Each token sees what earlier chunks wrote to the KV cache, and its own chunk up to itself.
        visible = torch.cat([(stored < written)[None].expand(len(chunk), -1), chunk[None] <= chunk[:, None]], 1)
        embedded = F.embedding(tokens.to(self.embedding.device), self.embedding).to(tokens.device, self.source.dtype)
        return {
            **feed,
            "x": embedded[None].to(self.source.residual_dtype),
            "rope": (feed["rope_cos"][None, None], feed["rope_sin"][None, None]),
            "mask": additive_mask(visible, self.source.dtype)[None, None],
            "is_real": (written + chunk < feed["valid_length"])[:, None],
            "results": [],
        }

    def advance(self, state: State, index: int, layer: nn.Module) -> None:
        past = state["text_keys"][index : index + 1], state["values"][index : index + 1]
        state["x"], *result = layer(state["x"], *state["rope"], *past, state["mask"])
        state["results"].append(result)

    def leave(self, state: State) -> dict[str, Tensor]:
        stacked = [torch.cat(layers) for layers in zip(*state["results"], strict=True)]
        # A mask does not stop NaN in the padding from reaching the result, so padding is always zero.
        zero = torch.zeros((), dtype=self.source.dtype, device=stacked[0].device)
        return {name: torch.where(state["is_real"], part, zero) for name, part in zip(OUTPUTS, stacked, strict=True)}
