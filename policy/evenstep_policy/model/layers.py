"""What the towers are made of. Modules read their weights as they are constructed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evenstep_policy.checkpoint.weights import Weights
from evenstep_policy.model.weight_pool import WeightPool

# Added to the logits of hidden keys. Finite in float16, so that no kernel meets infinity minus infinity.
HIDDEN_LOGIT = -30000.0
_FLOAT16_ROOM = 256.0  # leaves a factor of 256 for the sum in the next layer

# (scaled queries [B, H, Q, d], keys and values [B, KV, K, d], additive mask [B, 1, Q or 1, K]) -> [B, Q, H * d]
Attention = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
# (its path in the layer, source, *names of its weights) -> a linear layer
LinearMaker = Callable[..., nn.Module]


class TowerConfig:
    """The dimensions that these layers read. A family's config derives from it."""

    hidden_act: str
    num_hidden_layers: int
    head_dim: int
    rms_norm_eps: float


def grouped_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """The form that exports as one ONNX Attention node."""
    mixed = F.scaled_dot_product_attention(queries, keys, values, mask, scale=1.0, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


def folded_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Heads that share keys become extra queries, because torch's fused kernels take a mask or groups but not both."""
    batch, heads, count, size = queries.shape
    groups = heads // keys.shape[1]
    mask = mask if mask.shape[2] == 1 else mask.repeat(1, 1, groups, 1)
    mixed = F.scaled_dot_product_attention(
        queries.reshape(batch, -1, groups * count, size), keys, values, mask, scale=1.0
    )
    return mixed.unflatten(2, (groups, count)).permute(0, 3, 1, 2, 4).flatten(2)


@dataclass(frozen=True)
class Source:
    """Where a module's weights come from, and how it computes with them."""

    weights: Weights
    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")
    attention: Attention = folded_attention
    prefix: str = ""
    pool: WeightPool | None = None

    @property
    def residual_dtype(self) -> torch.dtype:
        """The residual stream can outgrow float16."""
        return torch.float32 if self.dtype == torch.float16 else self.dtype

    def at(self, name: str) -> "Source":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def float32(self) -> "Source":
        return replace(self, dtype=torch.float32)

    def get(self, name: str) -> Tensor:
        return self.weights.read(self.prefix + name).to(self.device, self.dtype)

    def joined(self, *names: str) -> Tensor:
        """Reads tensors end to end into one. It may be shared, so do not change it."""
        if self.pool is None:
            return self._join(names)
        name = self.prefix + "+".join(names)
        return self.pool.get(self.weights, self.dtype, self.device, name, partial(self._join, names))

    def _join(self, names: tuple[str, ...]) -> Tensor:
        """End to end, copied straight into place: on a GPU, parts that were freed would leave gaps between weights."""
        if len(names) == 1:
            return self.get(*names)
        parts = [self.weights.read(self.prefix + name) for name in names]
        whole = torch.empty((sum(map(len, parts)), *parts[0].shape[1:]), dtype=self.dtype, device=self.device)
        for part, end in zip(parts, accumulate(map(len, parts)), strict=True):
            whole[end - len(part) : end].copy_(part)
        return whole


class Module(nn.Module):
    def hold(self, **tensors: Tensor | None) -> None:
        """Keeps tensors as buffers, not parameters: a trainer's then keep their gradient through any fusing."""
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)


class Linear(Module):
    """One matrix product for all of `names`, whose outputs come side by side."""

    def __init__(self, source: Source, *names: str, bias: bool = False) -> None:
        super().__init__()
        self.hold(
            weight=source.joined(*(f"{name}.weight" for name in names)),
            bias=source.joined(*(f"{name}.bias" for name in names)) if bias else None,
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)


class RMSNorm(Module):
    """Computes and returns float32."""

    def __init__(self, source: Source, name: str, config: TowerConfig, scale: float = 1.0) -> None:
        super().__init__()
        self.eps = config.rms_norm_eps
        self.hold(weight=source.float32().get(f"{name}.weight") * scale)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight, self.eps)


def plain_linear(role: str, source: Source, *names: str) -> nn.Module:
    return Linear(source, *names)


class MLP(Module):
    def __init__(self, source: Source, config: TowerConfig, linear: LinearMaker = plain_linear) -> None:
        super().__init__()
        self.gated = config.hidden_act != "relu2"
        self.up = linear("mlp.up", source, *(["gate_proj"] if self.gated else []), "up_proj")
        self.down = linear("mlp.down", source, "down_proj")

    def forward(self, x: Tensor) -> Tensor:
        inner = self.up(x)
        if inner.dtype != torch.float16:
            return self.down(self._activate(inner))
        # Either activation multiplies two values, which overflows float16 from 256 up. So multiply in float32, shrink
        # each token's values for the next layer, and undo that in float32.
        inner = self._activate(inner.float())
        shrink = (inner.abs().amax(-1, keepdim=True) / _FLOAT16_ROOM).clamp(min=1.0)
        return self.down(inner / shrink).float() * shrink

    def _activate(self, inner: Tensor) -> Tensor:
        if self.gated:
            gate, up = inner.chunk(2, -1)
            return F.silu(gate) * up if inner.requires_grad else F.silu(gate).mul_(up)
        inner = inner.relu_()  # the largest tensor of a layer, and nothing else reads it
        return inner * inner if inner.requires_grad else inner.mul_(inner)


def split_heads(x: Tensor, config: TowerConfig, *counts: int) -> list[Tensor]:
    """[B, N, sum(counts) * d] -> [B, count, N, d] for each count."""
    return list(x.unflatten(-1, (-1, config.head_dim)).transpose(1, 2).split(list(counts), 1))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate-half RoPE in float32. x is [B, H, N, d]; the tables are [B, 1, N, d / 2]."""
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, HIDDEN_LOGIT).to(dtype)
