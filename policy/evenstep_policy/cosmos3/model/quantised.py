"""Which layers of the generation tower run in FP8, and with which scales."""

from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint
from evenstep_policy.cosmos3.checkpoint.config import ModelConfig
from evenstep_policy.cosmos3.checkpoint.modelopt import ModelOptWeights
from evenstep_policy.model.fp8 import Fp8Linear, Scales
from evenstep_policy.model.layers import Module, Source

ROLES = ("qkv", "out", "mlp.up", "mlp.down")  # the layers that are quantised, as paths in a generation layer


def layer_paths(layers: int) -> list[str]:
    return [f"layers.{index}.{role}" for index in range(layers) for role in ROLES]


def stored_layers(config: ModelConfig) -> dict[str, list[str]]:
    """The checkpoint's linear layers that are fused into each of `layer_paths`."""
    gated = ["mlp_moe_gen.gate_proj"] if config.hidden_act == "silu" else []
    parts = {
        "qkv": ["self_attn.add_q_proj", "self_attn.add_k_proj", "self_attn.add_v_proj"],
        "out": ["self_attn.to_add_out"],
        "mlp.up": [*gated, "mlp_moe_gen.up_proj"],
        "mlp.down": ["mlp_moe_gen.down_proj"],
    }
    return {
        f"layers.{index}.{role}": [f"layers.{index}.{part}" for part in parts[role]]
        for index in range(config.num_hidden_layers)
        for role in ROLES
    }


def exported_scales(checkpoint: Cosmos3Checkpoint) -> Scales:
    """An FP8 export's own input scales; empty for any other checkpoint.

    A fused product rounds its input once, so it has a scale only if all its parts are quantised with the same one.
    """
    if not isinstance(weights := checkpoint.transformer, ModelOptWeights):
        return {}
    scales = {}
    for path, layers in stored_layers(checkpoint.config).items():
        inputs = [weights.scales[layer].input for layer in layers if layer in weights.scales]
        if len(inputs) == len(layers) and len(set(inputs)) == 1:
            scales[path] = inputs[0]
    return scales


def fp8_linear(source: Source, *names: str, input_scale: float) -> Module:
    weights, layers = source.weights, [source.prefix + name for name in names]
    if isinstance(weights, ModelOptWeights) and all(layer in weights.scales for layer in layers):
        parts = [(weights.codes(layer), weights.scales[layer].weight) for layer in layers]
        return Fp8Linear(source, parts, input_scale)
    return Fp8Linear.rounding(source, *names, input_scale=input_scale)
