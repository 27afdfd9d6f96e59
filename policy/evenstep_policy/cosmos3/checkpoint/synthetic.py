"""The published dimensions with seeded random weights: right for timing and memory, useless for a robot."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from evenstep_policy.checkpoint.weights import Digests, Shapes, Stamp
from evenstep_policy.cosmos3.checkpoint import schema
from evenstep_policy.cosmos3.checkpoint.base import Cosmos3Checkpoint
from evenstep_policy.cosmos3.checkpoint.config import ModelConfig, VaeConfig

PUBLISHED = {
    "edge": ModelConfig(
        "relu2", 2048, 9216, 28, 16, 8, 128, 131072, 1e-5, 1e8, (24, 20, 20),
        qk_norm_for_text=False, use_und_k_norm_for_gen=True, action_gen=True,
    ),
    "nano": ModelConfig("silu", 4096, 12288, 36, 32, 8, 128, 151936, 1e-6, 5e6, (24, 20, 20), action_gen=True),
}  # fmt: skip
PUBLISHED_VAE = VaeConfig(160, 48, 2, (1, 2, 4, 4), (False, True, True), (0.0,) * 48, (1.0,) * 48)


@dataclass(frozen=True)
class RandomWeights:
    """Each tensor depends on the seed and its name alone, so any process gets the same one in any order."""

    shapes: Shapes
    seed: int

    @property
    def files(self) -> Mapping[Path, Stamp]:
        return {}

    def read(self, name: str) -> torch.Tensor:
        shape = self.shapes[name]
        if "norm" in name:
            return torch.ones(shape, dtype=torch.bfloat16)
        # An action projection is stored flat, with one side 64 wide.
        fan_in = shape[1] // 64 if name.endswith(".fc.weight") else math.prod(shape[1:] or shape)
        bound = math.sqrt(3 / fan_in)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), self.seed))
        return torch.empty(shape).uniform_(-bound, bound, generator=generator).bfloat16()

    def describe(self, name: str, digests: Digests) -> object:
        return self.shapes[name], self.seed


def synthetic_checkpoint(family: str, layers: int | None = None, seed: int = 0) -> Cosmos3Checkpoint:
    config = replace(PUBLISHED[family], num_hidden_layers=layers or PUBLISHED[family].num_hidden_layers)
    return _random(f"{family} shape, {config.num_hidden_layers} layers", config, PUBLISHED_VAE, seed)


def tiny_checkpoint(seed: int = 0) -> Cosmos3Checkpoint:
    """Edge's structure and head size, and small enough for any machine."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = replace(PUBLISHED["edge"], num_hidden_layers=2, vocab_size=512, **sizes)  # type: ignore[arg-type]
    return _random("tiny shape", config, replace(PUBLISHED_VAE, base_dim=8), seed)


def _random(shape: str, config: ModelConfig, vae: VaeConfig, seed: int) -> Cosmos3Checkpoint:
    weights = RandomWeights(schema.transformer_shapes(config), seed), RandomWeights(schema.encoder_shapes(vae), seed)
    return Cosmos3Checkpoint(f"{shape}, random weights of seed {seed}", None, config, vae, *weights, {})
