"""The published layout's name for each tensor that a trainer wrote. None marks a tensor that no policy reads."""

import re

_MODULES = {
    "q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "o_proj": "to_out",
    "q_proj_moe_gen": "add_q_proj", "k_proj_moe_gen": "add_k_proj", "v_proj_moe_gen": "add_v_proj",
    "o_proj_moe_gen": "to_add_out",
    "q_norm": "norm_q", "k_norm": "norm_k", "q_norm_moe_gen": "norm_added_q", "k_norm_moe_gen": "norm_added_k",
    "vae2llm": "proj_in", "llm2vae": "proj_out", "action2llm": "action_proj_in", "llm2action": "action_proj_out",
    "sound2llm": "audio_proj_in", "llm2sound": "audio_proj_out", "sound_modality_embed": "audio_modality_embed",
}  # fmt: skip
_VISION_TOWER = {"visual", "projector"}
_LEROBOT_VAE = "model.network.vae."


def from_published(key: str) -> str:
    return re.sub(r"^(transformer\.|model\.)+", "", key)


def from_export(key: str) -> str | None:
    name = re.sub(r"^model\.net\.(language_model\.(model\.)?)?", "", key)
    return _renamed(
        name.replace("embedder.mlp.0.", "embedder.linear_1.").replace("embedder.mlp.2.", "embedder.linear_2.")
    )


def from_lerobot(key: str) -> str | None:
    if key.startswith(_LEROBOT_VAE):
        return None
    name = re.sub(r"^model\.network\.(mot_backbone\.(model\.language_model\.)?)?", "", key)
    name = re.sub(r"(?<!_for)_gen\.", "_moe_gen.", name)
    return _renamed(name.replace("action_modality_embed.weight", "action_modality_embed"))


def from_lerobot_vae(key: str) -> str | None:
    return key.removeprefix(_LEROBOT_VAE) if key.startswith(_LEROBOT_VAE) else None


def from_lerobot_adapter(key: str) -> str | None:
    """Renames an adapter's tensor. One of the VAE keeps its key, and so is refused as unexplained."""
    key = key.removeprefix("base_model.model.")
    return key if key.startswith(_LEROBOT_VAE) else from_lerobot(key)


def _renamed(name: str) -> str | None:
    modules = name.split(".")
    return None if _VISION_TOWER & set(modules) else ".".join(_MODULES.get(each, each) for each in modules)
