"""Cosmos3's three graphs, as the backends, the cache and the gate see them.

One text token among thousands hardly moves a real answer, so a length that is off by one would hide in 16-bit rounding.
In a probe the last valid token, and all the padding after it, carry values large enough to count as much as all other
tokens together.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.graph_spec import Forward, GraphSpec
from evenstep_engines.kernel_names import USUAL_PROMPT_TOKENS, Sizes
from evenstep_engines.parity.probes import generator, random_image
from evenstep_policy.checkpoint.weights import Shapes
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint, schema
from evenstep_policy.cosmos3.checkpoint.config import ModelConfig
from evenstep_policy.cosmos3.graphs import GRAPH_VERSION, TRIMMED, Geometry
from evenstep_policy.cosmos3.model.encoder import FrameEncoder
from evenstep_policy.cosmos3.model.generation import GenerationTower
from evenstep_policy.cosmos3.model.quantised import stored_layers
from evenstep_policy.cosmos3.model.signatures import signature
from evenstep_policy.cosmos3.model.text import TextTower
from evenstep_policy.cosmos3.model.token_major import apply_layout
from evenstep_policy.cosmos3.model.variants import ScoringTower, TrimmedTower
from evenstep_policy.cosmos3.rope import Rope
from evenstep_policy.graphs import GraphName, Shape, Specs, Tensors, TensorSpec
from evenstep_policy.model.kernel_layout import KernelLayout
from evenstep_policy.model.layers import Source
from evenstep_policy.model.tower import Tower
from evenstep_policy.robots.domains import DOMAIN_IDS

_GENERATION_WEIGHT = re.compile(r"moe_gen|add_[qkv]_proj|to_add_out|norm_added|^(?!layers\.|embed_tokens)")
_GENERATION_FIELD = re.compile(r"action_|sound_|latent_channel|num_embodiment_domains|base_fps|timestep_|.*_margin")
_TIMESTEPS = (999.0, 624.0, 937.0)
_DOMAINS = (DOMAIN_IDS["droid_lerobot"], DOMAIN_IDS["bridge_orig_lerobot"])
_LOUDEST = 8192  # well inside float16


@dataclass(frozen=True)
class Cosmos3Spec(GraphSpec):
    checkpoint: Cosmos3Checkpoint
    plan: Cosmos3Plan
    geometry: Geometry = field(kw_only=True)

    @property
    def config(self) -> ModelConfig:
        return self.checkpoint.config

    @property
    def tokens(self) -> int:
        """In a row, beside the text."""
        return sum(count for _, count in self.geometry.tokens) if self.graph == "denoise" else 0

    def signature(self, shape: Shape) -> tuple[Specs, Specs]:
        return signature(self.config, self.geometry, self.plan.prefill_chunk, self.dtype, shape)

    def identity_fields(self) -> dict[str, Any]:
        return {"geometry": (), "graph_version": GRAPH_VERSION}

    def padded(self, probe: Tensors, length: int, capacity: int) -> Tensors:
        random, padded = generator("padding", capacity), dict(probe)
        for name in self.kv_inputs:
            *outer, stored, size = probe[name].shape
            filler = torch.randn((*outer, 1, size), generator=random)
            filler *= min(length + self.tokens, _LOUDEST) if name == "values" else 1
            parts = probe[name], filler.expand(*outer, capacity - stored, size)
            padded[name] = torch.cat([part.to(self.dtype) for part in parts], -2)
        return padded

    def _probe(self, length: int, stored: int, loud: bool, random: torch.Generator) -> dict[str, Tensor]:
        """Draws every input of a tower, with `stored` tokens in its KV cache."""
        inputs, (keys, values) = self.inputs(Shape(self.graph, 1, stored)), self.kv_inputs
        others = {name: each.shape for name, each in inputs.items() if name not in self.kv_inputs}
        feed = {name: torch.randn(shape, generator=random) for name, shape in others.items()}
        feed[keys] = _kv(inputs[keys].shape, 1, random)
        feed[values] = _kv(inputs[values].shape, min(length + self.tokens, _LOUDEST) if loud else 1, random)
        return feed | {"valid_length": torch.tensor([length])}


class EncodeSpec(Cosmos3Spec):
    graph, channels_first = "encode", True

    def load(self, source: Source, resident: bool) -> nn.Module:
        return FrameEncoder(source, self.checkpoint.vae_config)

    def tensors(self) -> Shapes:
        """Lists only the last time slice of each 3D kernel, which is all that one frame meets."""
        return {
            name: shape[:2] + shape[3:] if len(shape) == 5 else shape
            for name, shape in schema.encoder_shapes(self.checkpoint.vae_config).items()
            if "time_conv" not in name
        }

    def identity_fields(self) -> dict[str, Any]:
        return super().identity_fields() | {"geometry": (self.geometry.canvas_height, self.geometry.canvas_width)}

    def probe(self, length: int, draw: int = 0, loud: bool = True) -> dict[str, Tensor]:
        return {
            "canvas": random_image(self.geometry.canvas_height, self.geometry.canvas_width, generator(length, draw))
        }

    def fused(self, module: Any) -> Forward:
        return _fused().fused_encoder(module)


class PrefillSpec(Cosmos3Spec):
    graph, kv_inputs, pads_outputs = "prefill", ("text_keys", "values"), True

    def load(self, source: Source, resident: bool) -> nn.Module:
        return TextTower(source, self.config, resident)

    def tensors(self) -> Shapes:
        unread = re.compile(rf"layers\.{self.config.num_hidden_layers - 1}\.(mlp\.|self_attn\.to_(q|out)\.)")
        shapes = schema.transformer_shapes(self.config)
        return {name: shapes[name] for name in shapes if not _GENERATION_WEIGHT.search(name) and not unread.match(name)}

    @property
    def dimensions(self) -> object:
        return {name: value for name, value in vars(self.config).items() if not _GENERATION_FIELD.match(name)}

    def identity_fields(self) -> dict[str, Any]:
        return super().identity_fields() | {"plan": [*self.profile_names, f"chunk {self.plan.prefill_chunk}"]}

    def probe(self, length: int, draw: int = 0, loud: bool = True) -> dict[str, Tensor]:
        random, chunk = generator(length, draw), self.plan.prefill_chunk
        stored = (length - 1) // chunk * chunk  # it runs the last chunk
        feed = self._probe(length, stored, loud, random)
        feed["rope_cos"], feed["rope_sin"] = Rope(self.config).text(stored, chunk)
        tokens = torch.randint(self.config.vocab_size, (chunk,), generator=random)
        return feed | {"tokens": tokens, "write_index": torch.tensor([stored])}

    def unpadded(self, probe: Tensors) -> Tensors:
        count = int(probe["valid_length"] - probe["write_index"])
        return {**probe, **{name: probe[name][:count] for name in ("tokens", "rope_cos", "rope_sin")}}

    def fused(self, module: Any) -> Forward:
        return partial(self.fused_by_layer, module, module.layers)

    def fused_by_layer(self, tower: Tower, layers: Iterable[nn.Module], feed: Tensors) -> Tensors:
        return _fused().prefill(tower, layers, feed)


@dataclass(frozen=True)
class DenoiseSpec(Cosmos3Spec):
    graph, kv_inputs, batches = "denoise", ("keys", "values"), True
    scored_frames: int = 0  # future frames for which it also gives the `attention` that chooses what to prune

    def signature(self, shape: Shape) -> tuple[Specs, Specs]:
        inputs, outputs = super().signature(shape)
        if self.scored_frames:
            outputs["attention"] = TensorSpec((shape.rows, self.config.num_hidden_layers, *self._scored_tokens))
        return inputs, {"action_velocity": outputs["action_velocity"]} if self.variant == TRIMMED else outputs

    def load(self, source: Source, resident: bool) -> nn.Module:
        return GenerationTower(source, self.config, [name for name, _ in self.geometry.tokens], resident, self.scales)

    def as_variant(self, module: Any) -> nn.Module:
        if self.scored_frames:
            return ScoringTower(module, *self._scored_tokens, dict(self.geometry.tokens)["action"])
        return TrimmedTower(module, dict(self.geometry.tokens)["action"]) if self.variant == TRIMMED else module

    def tensors(self) -> Shapes:
        shapes = schema.transformer_shapes(self.config)
        return {name: shape for name, shape in shapes.items() if _GENERATION_WEIGHT.search(name)}

    def identity_fields(self) -> dict[str, Any]:
        own = super().identity_fields() | {"geometry": self.geometry.tokens}
        if self.scored_frames:
            own["variant"] = self.variant or f"scoring {self.scored_frames} frames"
        return own | ({"controls": self.geometry.controls} if self.geometry.controls else {})

    def probe(self, length: int, draw: int = 0, loud: bool = True) -> dict[str, Tensor]:
        random, turn = generator(length, draw), length + draw
        feed = self._probe(length, length, loud, random)
        positions = torch.randint(32, (3, self.tokens), generator=random).float()
        feed["rope_cos"], feed["rope_sin"] = (table[None] for table in Rope(self.config).media(positions, length))
        feed["noisy"] = (feed["noisy"] > -1).float()
        feed["timestep"] = torch.tensor([_TIMESTEPS[turn % len(_TIMESTEPS)]])
        if "domain" in feed:
            feed["domain"] = torch.tensor([_DOMAINS[turn % len(_DOMAINS)] % self.config.num_embodiment_domains])
        if "control_weights" in feed:
            feed["control_weights"] = feed["control_weights"].softmax(-1)
        return feed

    def fused(self, module: Any) -> Forward:
        return _fused().fused_generation(self, module)

    def apply_layout(self, module: nn.Module, layout: KernelLayout) -> None:
        apply_layout(module, layout)

    @property
    def kernel_sizes(self) -> Sizes:
        config, capacity = self.config, self.plan.capacity(USUAL_PROMPT_TOKENS)
        heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        rows = (1, 2)[: self.plan.rows_per_call(capacity)]
        return Sizes(rows, self.tokens, capacity, *heads, config.hidden_size, config.intermediate_size)

    @property
    def activation(self) -> str:
        return self.config.hidden_act

    def tensor_bytes(self) -> dict[str, int]:
        sizes, layers = super().tensor_bytes(), stored_layers(self.config)
        in_fp8 = [f"{layer}.weight" for path in self.scales or () for layer in layers[path]]
        return sizes | {name: sizes[name] // self.dtype.itemsize for name in in_fp8}

    def activation_bytes(self, shape: Shape) -> int:
        width = self.config.intermediate_size * (2 if self.activation == "silu" else 1) + 3 * self.config.hidden_size
        return shape.rows * self.tokens * width * self.dtype.itemsize

    def workspace_bytes(self, shape: Shape, with_scores: bool) -> int:
        """Allows several times what the call needs."""
        scores = self.config.num_attention_heads * (self.tokens + shape.capacity) if with_scores else 0
        width = 2 * (self.config.hidden_size + self.config.intermediate_size) + scores
        return 4 * shape.rows * self.tokens * width * self.dtype.itemsize

    @property
    def _scored_tokens(self) -> tuple[int, int]:
        """(future frames, tokens in each)"""
        return self.scored_frames, dict(self.geometry.tokens)["video"] // (self.scored_frames + 1)


def graph_spec(
    graph: GraphName, checkpoint: Cosmos3Checkpoint, geometry: Geometry, *common: Any, **more: Any
) -> Cosmos3Spec:
    """Makes the spec of a graph by its name. `common` are the plan, the precision and the later fields of any spec."""
    kinds: dict[str, Any] = {"encode": EncodeSpec, "prefill": PrefillSpec, "denoise": DenoiseSpec}
    return kinds[graph](checkpoint, *common, geometry=geometry, **more)


def _fused() -> Any:
    return import_module(f"{__package__}.fused")  # late, because a CPU build of torch has no Triton


def _kv(shape: tuple[int, ...], last_token_gain: float, random: torch.Generator) -> Tensor:
    """[..., layers, heads, tokens, size]. Layers are shifted views of one pool, which saves gigabytes."""
    layers, heads, tokens, size = shape[-4:]
    pool = torch.randn((heads, tokens, size + layers - 1), generator=random)
    pool[:, -1:] *= last_token_gain
    # Values that every precision holds exactly, so that all of them are given the same input.
    return pool.half().bfloat16().unfold(-1, size, 1).permute(2, 0, 1, 3).expand(shape)
