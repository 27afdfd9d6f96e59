"""The matrix products and attention that a request needs, without padding. A multiply-add is two operations."""

import math
import re

from evenstep_policy.checkpoint import schema
from evenstep_policy.checkpoint.config import LATENT_SCALE, ModelConfig, VaeConfig
from evenstep_policy.graphs import Geometry

Product = tuple[int, int, int]  # rows, inputs, outputs


def layer_products(config: ModelConfig, tokens: int) -> list[Product]:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    up = inner * (2 if config.hidden_act == "silu" else 1)
    return [
        (tokens, *sizes) for sizes in ((hidden, queries + 2 * keys), (queries, hidden), (hidden, up), (inner, hidden))
    ]


def end_products(config: ModelConfig, geometry: Geometry) -> list[Product]:
    """Into the generation tower and out of it."""
    sizes = [(count, config.token_width(name), config.hidden_size) for name, count in geometry.tokens]
    return sizes + [(count, hidden, width) for count, width, hidden in sizes]


def denoise_flops(config: ModelConfig, geometry: Geometry, text_tokens: int) -> int:
    tokens = sum(count for _, count in geometry.tokens)
    return _tower_flops(config, tokens, tokens * (tokens + text_tokens)) + _flops(end_products(config, geometry))


def prefill_flops(config: ModelConfig, tokens: int) -> int:
    """Text attends only to earlier text. Of the last layer, only the keys and values are needed."""
    layers = config.num_hidden_layers
    last = _flops([(tokens, config.hidden_size, 2 * config.num_key_value_heads * config.head_dim)])
    return _tower_flops(config, tokens, tokens * (tokens + 1) // 2) // layers * (layers - 1) + last


def encode_flops(config: VaeConfig, geometry: Geometry) -> int:
    """One frame meets one time slice of each kernel, and no convolution over time."""
    pixels = geometry.canvas_height * geometry.canvas_width
    total = 4 * (pixels // LATENT_SCALE**2) ** 2 * config.widths[-1]  # the one attention block
    for name, shape in schema.encoder_shapes(config).items():
        if name.endswith(".weight") and "time_conv" not in name:
            block = re.search(r"down_blocks\.(\d+)", name)
            scale = 2 << int(block[1]) + ("downsampler" in name) if block else 2 if "conv_in" in name else LATENT_SCALE
            total += 2 * math.prod((*shape[:2], *shape[-2:])) * pixels // scale**2
    return total


def _tower_flops(config: ModelConfig, tokens: int, attended_pairs: int) -> int:
    attention = 4 * attended_pairs * config.num_attention_heads * config.head_dim
    return config.num_hidden_layers * (_flops(layer_products(config, tokens)) + attention)


def _flops(products: list[Product]) -> int:
    return 2 * sum(map(math.prod, products))
