"""The name and shape of every tensor that a checkpoint of given dimensions holds."""

from evenstep_policy.checkpoint.weights import Shapes
from evenstep_policy.cosmos3.checkpoint.config import ModelConfig, VaeConfig

TIME_FEATURES = 256
# Present in published checkpoints, and never read by our graphs.
TRANSFORMER_UNREAD = ("lm_head.", "norm.weight")
VAE_UNREAD = ("decoder.", "post_quant_conv.")


def transformer_shapes(config: ModelConfig) -> Shapes:
    hidden = config.hidden_size
    shapes: Shapes = {"embed_tokens.weight": (config.vocab_size, hidden), "norm_moe_gen.weight": (hidden,)}
    shapes |= _biased("proj_in", hidden, config.token_width("video"))
    shapes |= _biased("proj_out", config.token_width("video"), hidden)
    shapes |= _biased("time_embedder.linear_1", hidden, TIME_FEATURES)
    shapes |= _biased("time_embedder.linear_2", hidden, hidden)
    if config.action_gen:
        shapes["action_modality_embed"] = (hidden,)
        for name, width in (("action_proj_in", hidden), ("action_proj_out", config.action_dim)):
            shapes[f"{name}.fc.weight"] = (config.num_embodiment_domains, hidden * config.action_dim)
            shapes[f"{name}.bias.weight"] = (config.num_embodiment_domains, width)
    if config.sound_gen:
        shapes["audio_modality_embed"] = (hidden,)
        shapes |= _biased("audio_proj_in", hidden, config.sound_dim)
        shapes |= _biased("audio_proj_out", config.sound_dim, hidden)
    layer = _layer_shapes(config)
    return shapes | {
        f"layers.{i}.{name}.weight": layer[name] for i in range(config.num_hidden_layers) for name in layer
    }


def _layer_shapes(config: ModelConfig) -> Shapes:
    hidden, inner, head = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    attention: Shapes = {}
    for projections in (("to_q", "to_k", "to_v", "to_out"), ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")):
        sizes = ((queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries))
        attention |= dict(zip(projections, sizes, strict=True))
    norms = ["norm_added_q", "norm_added_k"]
    norms += ["norm_q", "norm_k"] * config.qk_norm_for_text + ["k_norm_und_for_gen"] * config.renorms_text_keys
    shapes = {f"self_attn.{name}": shape for name, shape in (attention | dict.fromkeys(norms, (head,))).items()}
    for tower in ("", "_moe_gen"):
        shapes |= {f"input_layernorm{tower}": (hidden,), f"post_attention_layernorm{tower}": (hidden,)}
        shapes |= {f"mlp{tower}.up_proj": (inner, hidden), f"mlp{tower}.down_proj": (hidden, inner)}
        if config.hidden_act == "silu":
            shapes[f"mlp{tower}.gate_proj"] = (inner, hidden)
    return shapes


def encoder_shapes(config: VaeConfig) -> Shapes:
    widths, moments = config.widths, 2 * config.z_dim
    shapes = _biased("encoder.conv_in", widths[0], 12, 3, 3, 3)
    for block, width in enumerate(widths[1:]):
        name = f"encoder.down_blocks.{block}"
        for index in range(config.num_res_blocks):
            shapes |= _resnet_shapes(f"{name}.resnets.{index}", width if index else widths[block], width)
        if block < len(config.temperal_downsample):
            shapes |= _biased(f"{name}.downsampler.resample.1", width, width, 3, 3)
            if config.temperal_downsample[block]:
                shapes |= _biased(f"{name}.downsampler.time_conv", width, width, 3, 1, 1)
    top, attention = widths[-1], "encoder.mid_block.attentions.0"
    for index in range(2):
        shapes |= _resnet_shapes(f"encoder.mid_block.resnets.{index}", top, top)
    shapes |= {f"{attention}.norm.gamma": (top, 1, 1), "encoder.norm_out.gamma": (top, 1, 1, 1)}
    shapes |= _biased(f"{attention}.to_qkv", 3 * top, top, 1, 1) | _biased(f"{attention}.proj", top, top, 1, 1)
    return (
        shapes | _biased("encoder.conv_out", moments, top, 3, 3, 3) | _biased("quant_conv", moments, moments, 1, 1, 1)
    )


def _resnet_shapes(name: str, before: int, after: int) -> Shapes:
    shapes: Shapes = {f"{name}.norm1.gamma": (before, 1, 1, 1), f"{name}.norm2.gamma": (after, 1, 1, 1)}
    shapes |= _biased(f"{name}.conv1", after, before, 3, 3, 3) | _biased(f"{name}.conv2", after, after, 3, 3, 3)
    return shapes | (_biased(f"{name}.conv_shortcut", after, before, 1, 1, 1) if before != after else {})


def _biased(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
