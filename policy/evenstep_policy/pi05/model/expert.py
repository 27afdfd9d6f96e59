"""The `denoise` graph: Euler steps of the action expert, from time 1, which is noise, to time 0."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evenstep_policy.graphs import Tensors
from evenstep_policy.model.layers import Linear, Module, Source, additive_mask
from evenstep_policy.pi05.checkpoint.schema import EPS, EXPERT, Pi05Config
from evenstep_policy.pi05.model.gemma import GemmaLayer, Rope


class Modulation(NamedTuple):
    """What the time makes of one norm and its branch. Each is float32 [width]."""

    scale: Tensor
    shift: Tensor
    gate: Tensor

    def normed(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.scale.shape, self.scale, EPS) + self.shift


class Context(NamedTuple):
    """What all steps of a call share. The actions' keys come before the prefix's, so the padding is last."""

    rope: tuple[Tensor, Tensor]
    mask: Tensor
    past: list[tuple[Tensor, Tensor]]  # each layer's keys and values, [B, 1, capacity, d]


# (the expert, its stream, the context, each norm's modulation) -> the stream after the last norm
RunLayers = Callable[["Expert", Tensor, Context, Sequence[Modulation]], Tensor]


def step_times(num_steps: int) -> list[float]:
    return [1 + index * (-1 / num_steps) for index in range(num_steps)]


def time_features(config: Pi05Config, times: Sequence[float]) -> Tensor:
    """[times, width]. As in training, float32 times give float64 angles; float32 angles would cost 4e-5."""
    shortest, longest = config.periods
    periods = shortest * (longest / shortest) ** torch.linspace(0, 1, config.expert.width // 2, dtype=torch.float64)
    angles = torch.tensor(times, dtype=torch.float32).double()[:, None] * (2 * math.pi / periods)
    return torch.cat([angles.sin(), angles.cos()], 1).float()


class Conditioning(Module):
    """From one time's features to the modulation of every norm, in float32."""

    def __init__(self, source: Source, config: Pi05Config) -> None:
        super().__init__()
        source, self.config = source.float32(), config
        self.first, self.second = (Linear(source, f"time_mlp_{name}", bias=True) for name in ("in", "out"))
        self.dense = Linear(source, *(f"{norm}.dense" for norm in config.adaptive_norms), bias=True)

    def forward(self, features: Tensor) -> list[Modulation]:
        table = self.dense(F.silu(self.second(F.silu(self.first(features))))).view(-1, 3, self.config.expert.width)
        return [Modulation(*parts) for parts in zip(1 + table[:, 0], table[:, 1], table[:, 2], strict=True)]


class Expert(Module):
    """Its stream has only a chunk of tokens, and stays in float32."""

    def __init__(self, source: Source, config: Pi05Config, positions: int) -> None:
        super().__init__()
        self.dtype, self.rope = source.dtype, Rope(source, config.expert, positions)
        self.enter, self.leave = (Linear(source.float32(), f"action_{end}_proj", bias=True) for end in ("in", "out"))
        layers = range(config.expert.num_hidden_layers)
        self.layers = nn.ModuleList(GemmaLayer(source.at(f"{EXPERT}.layers.{each}"), config.expert) for each in layers)

    def context(self, feed: Tensors, key_alignment: int) -> Context:
        keys, values, lengths = feed["keys"], feed["values"], feed["valid_length"][:, None]
        chunk = feed["actions"].shape[1]
        count = chunk + keys.shape[2]
        places = torch.arange(count + -count % key_alignment if key_alignment > 1 else count, device=keys.device)
        mask = additive_mask(places < lengths + chunk, self.dtype)[:, None, None]
        past = list(zip(keys.to(self.dtype).split(1, 1), values.to(self.dtype).split(1, 1), strict=True))
        return Context(self.rope(lengths + torch.arange(chunk, device=keys.device)), mask, past)


def plain_layers(expert: Expert, x: Tensor, context: Context, modulations: Sequence[Modulation]) -> Tensor:
    layer: Any
    for index, layer in enumerate(expert.layers):
        first, second = modulations[2 * index : 2 * index + 2]
        *own, queries = layer.heads(first.normed(x), *context.rope)
        keys, values = (torch.cat(parts, 2) for parts in zip(own, context.past[index], strict=True))
        x = x + first.gate * layer.out(layer.attend(queries, keys, values, context.mask))
        x = x + second.gate * layer.mlp(second.normed(x))
    return modulations[-1].normed(x)


class Denoiser(Module):
    """Takes all of `num_steps`, whose conditioning it computes once. Without, it takes the one step that it is fed.

    Each step draws the chunk that it expects toward `guide`, by that step's `guide_weights`, one for each row. Zero
    leaves a row free, and one over the time pins it.
    """

    def __init__(self, expert: Expert, conditioning: Conditioning, num_steps: int | None) -> None:
        super().__init__()
        self.expert, self.conditioning = expert, None if num_steps else conditioning
        times = step_times(num_steps) if num_steps else []
        features = time_features(conditioning.config, times).to(conditioning.dense.weight.device)
        self.schedule: list[tuple[Any, Any, list[Modulation]]] = [
            (time, 1 / len(times), conditioning(each[None])) for time, each in zip(times, features, strict=True)
        ]

    def forward(self, feed: Tensors, layers: RunLayers = plain_layers, key_alignment: int = 1) -> dict[str, Tensor]:
        expert, x, schedule = self.expert, feed["actions"], self.schedule
        if self.conditioning is not None:
            schedule = [(feed["time"], feed["step_size"], self.conditioning(feed["time_features"]))]
        context = expert.context(feed, key_alignment)
        for index, (time, size, modulations) in enumerate(schedule):
            velocity = expert.leave(layers(expert, expert.enter(x), context, modulations))
            miss = feed["guide"] - (x - time * velocity)
            x = x - size * (velocity - feed["guide_weights"][:, index, :, None] * miss)
        return {"denoised": x}
