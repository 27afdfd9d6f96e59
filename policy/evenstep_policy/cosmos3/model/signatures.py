"""The inputs and outputs of each graph."""

import torch

from evenstep_policy.cosmos3.checkpoint.config import LATENT_SCALE, ModelConfig
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.cosmos3.model import text
from evenstep_policy.graphs import Shape, Specs, TensorSpec


def signature(
    config: ModelConfig, geometry: Geometry, chunk: int, dtype: torch.dtype, shape: Shape
) -> tuple[Specs, Specs]:
    """(inputs, outputs). `chunk` is the tokens in a prefill call, and `dtype` the type of text keys and values."""
    layers, heads, size = config.num_hidden_layers, config.num_key_value_heads, config.head_dim
    if shape.graph == "encode":
        height, width = geometry.canvas_height, geometry.canvas_width
        latent = TensorSpec((1, config.latent_channel, height // LATENT_SCALE, width // LATENT_SCALE))
        return {"canvas": TensorSpec((1, height, width, 3), torch.uint8)}, {"latent": latent}
    if shape.graph == "prefill":
        inputs = {"tokens": TensorSpec((chunk,), torch.int64)}
        inputs |= dict.fromkeys(("rope_cos", "rope_sin"), TensorSpec((chunk, size // 2)))
        inputs |= dict.fromkeys(("text_keys", "values"), TensorSpec((layers, heads, shape.capacity, size), dtype))
        inputs |= dict.fromkeys(("write_index", "valid_length"), TensorSpec((1,), torch.int64))
        return inputs, dict.fromkeys(text.OUTPUTS, TensorSpec((layers, heads, chunk, size), dtype))
    rows, total = shape.rows, sum(count for _, count in geometry.tokens)
    tokens = {name: TensorSpec((rows, count, config.token_width(name))) for name, count in geometry.tokens}
    inputs = tokens | {"noisy": TensorSpec((rows, total)), "timestep": TensorSpec((rows,))}
    inputs |= dict.fromkeys(("rope_cos", "rope_sin"), TensorSpec((rows, total, size // 2)))
    inputs |= dict.fromkeys(("keys", "values"), TensorSpec((rows, layers, heads, shape.capacity, size), dtype))
    inputs["valid_length"] = TensorSpec((rows,), torch.int64)
    if "action" in tokens:
        inputs["domain"] = TensorSpec((rows,), torch.int64)
    if geometry.controls:
        inputs["control_weights"] = TensorSpec((rows, geometry.controls))
    return inputs, {f"{name}_velocity": spec for name, spec in tokens.items()}
