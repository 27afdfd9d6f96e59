"""π0.5's three graphs, with the probes that check them."""

import re
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from evenstep_engines.graph_spec import Forward, GraphSpec
from evenstep_engines.parity.probes import generator, random_image
from evenstep_policy.checkpoint.weights import Shapes
from evenstep_policy.graphs import Shape, Specs, Tensors, TensorSpec
from evenstep_policy.model.layers import Source
from evenstep_policy.pi05.checkpoint import Pi05Checkpoint, schema
from evenstep_policy.pi05.model.expert import Conditioning, Denoiser, Expert, time_features
from evenstep_policy.pi05.model.prefix import PICTURE, PrefixTower
from evenstep_policy.pi05.model.vision import VisionTower

GRAPH_VERSION = 1  # raise it when a graph's inputs, outputs or arithmetic change
_TIMES = (1.0, 0.6, 0.1)


@dataclass(frozen=True)
class Pi05Spec(GraphSpec):
    checkpoint: Pi05Checkpoint

    @property
    def config(self) -> schema.Pi05Config:
        return self.checkpoint.config

    def identity_fields(self) -> dict[str, Any]:
        return {"geometry": (), "graph_version": GRAPH_VERSION}

    def _prefix(self, rows: int, capacity: int) -> Specs:
        stack = self.config.language
        kv = TensorSpec((rows, stack.num_hidden_layers, capacity, stack.head_dim), self.dtype)
        return {"keys": kv, "values": kv}


class EncodeSpec(Pi05Spec):
    graph = "encode"

    def signature(self, shape: Shape) -> tuple[Specs, Specs]:
        config, side = self.config, self.config.image_side
        seen = TensorSpec((shape.rows, config.picture_tokens, config.language.width))
        return {"pictures": TensorSpec((shape.rows, side, side, 3))}, {"seen": seen}

    def load(self, source: Source, resident: bool) -> nn.Module:
        return VisionTower(source, self.config)

    def tensors(self) -> Shapes:
        return schema.vision_shapes(self.config)

    def probe(self, length: int, draw: int = 0, loud: bool = True) -> dict[str, Tensor]:
        side = self.config.image_side
        return {"pictures": random_image(side, side, generator(length, draw)).float()}


class PrefillSpec(Pi05Spec):
    graph, pads_outputs = "prefill", True

    def signature(self, shape: Shape) -> tuple[Specs, Specs]:
        inputs = {
            "tokens": TensorSpec((1, shape.capacity), torch.int64),
            "seen": TensorSpec((1, shape.capacity, self.config.language.width)),
            "valid_length": TensorSpec((1,), torch.int64),
        }
        return inputs, self._prefix(1, shape.capacity)

    def load(self, source: Source, resident: bool) -> nn.Module:
        return PrefixTower(source, self.config, self.plan.longest, resident)

    def tensors(self) -> Shapes:
        unread = re.compile(rf"layers\.{self.config.language.num_hidden_layers - 1}\.(mlp\.|self_attn\.[qo]_)")
        return {name: shape for name, shape in schema.language_shapes(self.config).items() if not unread.search(name)}

    def probe(self, length: int, draw: int = 0, loud: bool = True) -> dict[str, Tensor]:
        random = generator(length, draw)
        tokens = torch.randint(self.config.vocabulary, (1, length), generator=random)
        tokens[:, : length // 2] = PICTURE
        seen = torch.randn((1, length, self.config.language.width), generator=random)
        return {"tokens": tokens, "seen": seen, "valid_length": torch.tensor([length])}

    def padded(self, probe: Tensors, length: int, capacity: int) -> Tensors:
        """The padding is one token many times, so that it adds up if it is seen."""
        tokens = nn.functional.pad(probe["tokens"], (0, capacity - length), value=PICTURE)
        return {**probe, "tokens": tokens, "seen": _filled(probe["seen"], capacity, 1)}

    def fused(self, module: Any) -> Forward:
        return partial(_fused().prefill, module)

    def activation_bytes(self, shape: Shape) -> int:
        stack = self.config.language
        return shape.capacity * (2 * stack.mlp_width + 3 * stack.width) * self.dtype.itemsize


@dataclass(frozen=True)
class DenoiseSpec(Pi05Spec):
    """One key among hundreds hardly moves the actions, so a probe's last valid value and its padding are loud."""

    graph, batches = "denoise", True
    num_steps: int | None = field(kw_only=True)  # None for the variant that takes one step, at any time

    def signature(self, shape: Shape) -> tuple[Specs, Specs]:
        rows, chunk = shape.rows if self.num_steps else 1, self.checkpoint.recipe.chunk
        actions = TensorSpec((rows, chunk, self.config.action_dim))
        inputs = self._prefix(rows, shape.capacity) | {
            "valid_length": TensorSpec((rows,), torch.int64),
            "actions": actions,
            "guide": actions,
            "guide_weights": TensorSpec((rows, self.num_steps or 1, chunk)),
        }
        if not self.num_steps:
            features = TensorSpec((1, self.config.expert.width))
            inputs |= {"time": TensorSpec((1,)), "step_size": TensorSpec((1,)), "time_features": features}
        return inputs, {"denoised": actions}

    def load(self, source: Source, resident: bool) -> nn.Module:
        positions = self.plan.longest + self.checkpoint.recipe.chunk + 1
        return nn.ModuleList([Expert(source, self.config, positions), Conditioning(source, self.config)])

    def as_variant(self, module: Any) -> nn.Module:
        return Denoiser(module[0], module[1], self.num_steps)

    def tensors(self) -> Shapes:
        return schema.expert_shapes(self.config)

    def tensor_bytes(self) -> dict[str, int]:
        """The conditioning stays in float32."""
        sizes = super().tensor_bytes()
        return sizes | {name: size // self.dtype.itemsize * 4 for name, size in sizes.items() if ".dense." in name}

    def identity_fields(self) -> dict[str, Any]:
        geometry = {"chunk": self.checkpoint.recipe.chunk, "num_steps": self.num_steps, "periods": self.config.periods}
        return super().identity_fields() | {"geometry": geometry}

    def probe(self, length: int, draw: int = 0, loud: bool = True) -> dict[str, Tensor]:
        random, time = generator(length, draw), _TIMES[(length + draw) % len(_TIMES)]
        inputs = self.inputs(Shape(self.graph, 1, length))
        feed = {name: torch.randn(each.shape, generator=random) for name, each in inputs.items()}
        feed["values"][:, :, -1] *= self._gain(length) if loud else 1
        # Values that every precision holds exactly, so that all of them are given the same input.
        feed |= {name: feed[name].half().bfloat16().float() for name in ("keys", "values")}
        feed |= {"valid_length": torch.tensor([length]), "guide_weights": feed["guide_weights"].clamp(0, 1)}
        if not self.num_steps:
            feed |= {"time": torch.tensor([time]), "step_size": torch.ones(1)}
            feed["time_features"] = time_features(self.config, [time])
        return feed

    def padded(self, probe: Tensors, length: int, capacity: int) -> Tensors:
        keys, values = _filled(probe["keys"], capacity, 1), _filled(probe["values"], capacity, self._gain(length))
        return {**probe, "keys": keys.to(self.dtype), "values": values.to(self.dtype)}

    def fused(self, module: Any) -> Forward:
        return partial(_fused().denoise, module)

    def _gain(self, length: int) -> int:
        return length + self.checkpoint.recipe.chunk


def _filled(tokens: Tensor, capacity: int, gain: float) -> Tensor:
    *outer, count, size = tokens.shape
    filler = gain * torch.randn((*outer, 1, size), generator=generator("padding", capacity, gain))
    return torch.cat([tokens, filler.expand(*outer, capacity - count, size)], -2)


def _fused() -> Any:
    return import_module(f"{__package__}.fused")  # late, because a CPU build of torch has no Triton
