"""The folder of NVIDIA's `export_model`. It has no VAE and no dimensions, so those come from its base checkpoint."""

from pathlib import Path
from typing import Any

from evenstep_policy.checkpoint import files
from evenstep_policy.checkpoint.base import Opening
from evenstep_policy.checkpoint.lora import LoraWeights, rank_and_scale
from evenstep_policy.checkpoint.weights import AbsentWeights, TensorFiles, Weights, shard_paths
from evenstep_policy.cosmos3.checkpoint import names, schema
from evenstep_policy.cosmos3.checkpoint.base import Cosmos3Checkpoint
from evenstep_policy.cosmos3.checkpoint.config import ModelConfig, model_config, read_model_config
from evenstep_policy.cosmos3.checkpoint.published import PUBLISHED_LAYOUT, open_vae
from evenstep_policy.cosmos3.checkpoint.training import read_training
from evenstep_policy.errors import CheckpointError
from evenstep_policy.json_files import object_at, read_json, require_values

# By the object under model.config. Other values would change the answer, and are not implemented.
_FIXED: dict[str, dict[str, Any]] = {
    "config": {
        "causal_training_strategy": "none",
        "fixed_step_sampler_config": None,
        "joint_attn_implementation": "two_way",
        "latent_downsample_factor": 16,
        "natten_parameter_list": None,
        "vision_gen": True,
    },
    "config.diffusion_expert_config": {"patch_spatial": 2},
    "config.rectified_flow_inference_config": {
        "num_train_timesteps": 1000,
        "scheduler_type": "unipc",
        "use_dynamic_shifting": False,
    },
    "config.vlm_config": {"use_system_prompt": False},
}
# What training may have changed from the base. Keys are those of transformer/config.json, unless renamed.
_RENAMED = {"max_action_dim": "action_dim", "state_ch": "latent_channel"}
_OWN = {
    "config": (
        "action_gen", "num_embodiment_domains", "sound_gen", "sound_dim", "sound_latent_fps", "video_temporal_causal",
        *_RENAMED,
    ),
    "config.diffusion_expert_config": (
        "base_fps", "enable_fps_modulation", "position_embedding_type", "unified_3d_mrope_reset_spatial_ids",
        "unified_3d_mrope_temporal_modality_margin",
    ),
    "config.vlm_config.model_instance.config": ("qk_norm_for_diffusion", "qk_norm_for_text", "use_und_k_norm_for_gen"),
}  # fmt: skip

EXPORT_LAYOUT = files.FolderLayout(
    "Cosmos3",
    lambda has: (
        has("config.json") and (has("export_manifest.json") or has("checkpoint.json") and not has("model_index.json"))
    ),
    ["config.json"],
    [*files.FLAT_CONFIGS, "export_manifest.json"],
    ["tokenizer*.json", "chat_template.*", "vocab.json", "merges.txt", "*_tokens*.json"],
)


def open_export(opening: Opening) -> Cosmos3Checkpoint:
    name, folder, has_weights, find_base = opening
    path = folder / "config.json"
    if not object_at(path, model := object_at(path, read_json(path), "model"), "config"):
        raise CheckpointError(f"{name} is not a Cosmos3 checkpoint: its config.json has no model.config")
    for keys, fixed in _FIXED.items():
        require_values(path, object_at(path, model, keys), fixed)
    has_tokenizer = (folder / "tokenizer_config.json").exists() or not has_weights
    base = find_base(*_named_base(path, model), ("vae", *["text_tokenizer"] * (not has_tokenizer)))
    PUBLISHED_LAYOUT.require(f"the base {base.folder}", files.within(base.folder))
    config, (encoder, vae) = _dimensions(path, model, base.folder), open_vae(base)
    stored, training = read_training(folder, is_fine_tune=True)
    transformer = _weights(path, model["config"], config, base.folder) if has_weights else AbsentWeights()
    tokenizer = folder if has_tokenizer else base.folder / "text_tokenizer"
    elsewhere = {"vae": base.folder / "vae", "text_tokenizer": tokenizer}
    return Cosmos3Checkpoint(name, folder, config, encoder, transformer, vae, stored, None, training, elsewhere)


def _named_base(path: Path, model: dict[str, Any]) -> tuple[str | None, str | None]:
    """The repository of its tokenizer, if that is a Cosmos3 model and the manifest does not name another."""
    manifest = path.with_name("export_manifest.json")
    bundled = object_at(manifest, read_json(manifest), "processor_source") if manifest.exists() else {}
    configured = object_at(path, model, "config.vlm_config.tokenizer")
    named = {str(each) for each in (bundled.get("repo"), configured.get("repository")) if each}
    if len(named) != 1 or "cosmos3" not in (repository := named.pop()).lower():
        return None, None
    revision = bundled.get("revision") or configured.get("revision")
    return repository, str(revision) if revision else None


def _dimensions(path: Path, model: dict[str, Any], base: Path) -> ModelConfig:
    inherited = read_model_config(base / "transformer/config.json")
    values = vars(inherited) | {"rope_axes_dim": list(inherited.mrope_section)}
    for keys, own in _OWN.items():
        given = object_at(path, model, keys)
        values |= {_RENAMED.get(key, key): given[key] for key in own if given.get(key) is not None}
    if (span := object_at(path, model, "config.diffusion_expert_config").get("timestep_range")) is not None:
        values["timestep_scale"] = span / 1000 if type(span) in (int, float) else span
    return model_config(values, path)


def _weights(path: Path, trained: dict[str, Any], config: ModelConfig, base: Path) -> Weights:
    tensors = TensorFiles(shard_paths(path.parent, files.MODEL), names.from_export)
    wanted = schema.transformer_shapes(config)
    try:
        if trained.get("lora_enabled"):
            rank, scale = rank_and_scale(path, trained.get("lora_rank"), trained.get("lora_alpha"))
            return LoraWeights(tensors, tensors, wanted, schema.TRANSFORMER_UNREAD, rank, scale)
        return tensors.checked(wanted, schema.TRANSFORMER_UNREAD)
    except CheckpointError as error:
        raise CheckpointError(f"{error} (with the dimensions of {base}; --base-checkpoint names another)") from None
