"""The `encode` graph: SigLIP and the projector, for each camera's picture apart."""

import torch.nn.functional as F
from torch import Tensor, nn

from evenstep_policy.graphs import Tensors
from evenstep_policy.model.layers import Linear, Module, Source, split_heads
from evenstep_policy.pi05.checkpoint.schema import EPS, PATCH, PROJECTOR, VISION, VISION_HEADS, Pi05Config, Stack


class LayerNorm(Module):
    def __init__(self, source: Source) -> None:
        super().__init__()
        weight, bias = (source.float32().get(name).to(source.residual_dtype) for name in ("weight", "bias"))
        self.hold(weight=weight, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, EPS)


class VisionLayer(Module):
    def __init__(self, source: Source, stack: Stack) -> None:
        super().__init__()
        self.stack, attention = stack, source.at("self_attn")
        self.input_norm, self.mlp_norm = LayerNorm(source.at("layer_norm1")), LayerNorm(source.at("layer_norm2"))
        self.qkv = Linear(attention, "q_proj", "k_proj", "v_proj", bias=True)
        self.out = Linear(attention, "out_proj", bias=True)
        self.up, self.down = Linear(source, "mlp.fc1", bias=True), Linear(source, "mlp.fc2", bias=True)

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = split_heads(self.qkv(self.input_norm(x)), self.stack, *[VISION_HEADS] * 3)
        x = x + self.out(F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class VisionTower(Module):
    def __init__(self, source: Source, config: Pi05Config) -> None:
        super().__init__()
        tower, stack, self.dtype = source.at(VISION), config.vision, source.residual_dtype
        embeddings = tower.at("embeddings").float32()
        self.hold(
            patch=embeddings.get("patch_embedding.weight").permute(0, 2, 3, 1).flatten(1),
            positions=embeddings.get("position_embedding.weight") + embeddings.get("patch_embedding.bias"),
        )
        layers = (VisionLayer(tower.at(f"encoder.layers.{index}"), stack) for index in range(stack.num_hidden_layers))
        ends = LayerNorm(tower.at("post_layernorm")), Linear(source, PROJECTOR, bias=True)
        self.body = nn.Sequential(*layers, *ends)

    def forward(self, feed: Tensors) -> dict[str, Tensor]:
        # Patches do not overlap, so the convolution is a product. It stays in float32, which holds the pixels.
        pixels = (feed["pictures"] / 127.5 - 1).flatten(2).unflatten(2, (-1, 3 * PATCH)).unflatten(1, (-1, PATCH))
        x = F.linear(pixels.transpose(2, 3).flatten(3).flatten(1, 2), self.patch) + self.positions
        return {"seen": self.body(x.to(self.dtype)).float()}
