"""The model in a folder of LeRobot's `cosmos3_edge` or `cosmos3_nano` policy, whole or as a PEFT adapter."""

from pathlib import Path
from typing import Any

from evenstep_policy.checkpoint import files
from evenstep_policy.checkpoint.base import Opening
from evenstep_policy.checkpoint.lora import LoraWeights, peft_rank_and_scale
from evenstep_policy.checkpoint.weights import AbsentWeights, TensorFiles, Weights, check_tensors, shard_paths
from evenstep_policy.cosmos3.checkpoint import names, schema
from evenstep_policy.cosmos3.checkpoint.base import Cosmos3Checkpoint
from evenstep_policy.cosmos3.checkpoint.config import ModelConfig, model_config, require_same_channels, vae_config
from evenstep_policy.cosmos3.checkpoint.lerobot_robot import stated_by_lerobot
from evenstep_policy.cosmos3.checkpoint.training import read_training
from evenstep_policy.errors import CheckpointError
from evenstep_policy.json_files import object_at, read_json, require_values

# LeRobot builds these into each backbone's class.
_TYPES = {
    "cosmos3_edge": {"qk_norm_for_text": False, "use_und_k_norm_for_gen": True},
    "cosmos3_nano": {"qk_norm_for_text": True},
}
# Other values would change the answer, and are not implemented.
_FIXED = {
    "latent_patch_size": 2,
    "load_action_modules": True,  # otherwise LeRobot draws the action weights afresh
    "mode": "wam",
    "n_obs_steps": 1,
    "num_train_timesteps": 1000,
    "sampler": "unipc",
    "timestep_embedding_dim": schema.TIME_FEATURES,
    "video_temporal_causal": False,
}
_DIMENSIONS = {
    "base_fps": "base_fps",
    "max_action_dim": "action_dim",
    "num_embodiment_domains": "num_embodiment_domains",
    "temporal_modality_margin": "unified_3d_mrope_temporal_modality_margin",
    "timestep_scale": "timestep_scale",
}


def open_lerobot(opening: Opening) -> Cosmos3Checkpoint:
    name, folder, has_weights, find_base = opening
    files.LEROBOT.require(name, files.within(folder), *(["tokenizer"] if has_weights else []))
    values = read_json(path := folder / "config.json")
    config, vae_arguments = _dimensions(path, values), object_at(path, values, "vae")
    require_values(path, vae_arguments, {"scale_factor_temporal": 4})
    encoder = vae_config(vae_arguments, path)
    require_same_channels(path, config, encoder)
    stored, training = read_training(folder, known=stated_by_lerobot(path, values))
    if folder.name == files.LIVE and (averaged := folder.with_name(files.AVERAGED)).is_dir():
        training.notes.append(f"these are the live weights of a run that also saved averaged ones, in {averaged}")

    base, lora = folder, None
    if (adapter_path := folder / files.ADAPTER_CONFIG).exists():
        lora = peft_rank_and_scale(adapter_path, peft := read_json(adapter_path))
        base, base_has_weights = find_base(peft.get("base_model_name_or_path"), peft.get("revision"), None)
        _check_base(base, values)
        has_weights &= base_has_weights
    transformer: Weights = AbsentWeights()
    vae: Weights = AbsentWeights()
    if has_weights:
        shards, wanted = shard_paths(base, files.MODEL), schema.transformer_shapes(config)
        transformer = towers = TensorFiles(shards, names.from_lerobot)
        vae = codec = TensorFiles(shards, names.from_lerobot_vae)
        check_tensors(base, towers.headers, wanted, schema.TRANSFORMER_UNREAD)
        check_tensors(base, codec.headers, schema.encoder_shapes(encoder), schema.VAE_UNREAD)
        if lora:
            adapter = TensorFiles([folder / files.ADAPTER], names.from_lerobot_adapter)
            transformer = LoraWeights(towers, adapter, wanted, schema.TRANSFORMER_UNREAD, *lora)
    elsewhere = {"text_tokenizer": folder / "tokenizer"}
    return Cosmos3Checkpoint(
        name, folder, config, encoder, transformer, vae, stored, None, training, elsewhere, vae_arguments
    )


def _dimensions(path: Path, values: dict[str, Any]) -> ModelConfig:
    if (kind := str(values.get("type"))) not in _TYPES:
        raise CheckpointError(f"{path}: type is {kind!r:.60}, need {' or '.join(_TYPES)}")
    require_values(path, values, _FIXED)
    text = object_at(path, values, "mot_backbone.text_config")
    rope = object_at(path, text, "rope_parameters")
    require_values(path, text, {"joint_attn_implementation": "two_way", "mlp_bias": False})
    require_values(path, rope, {"rope_type": "default", "mrope_interleaved": True, "partial_rotary_factor": 1})
    own = {ours: values.get(theirs) for theirs, ours in _DIMENSIONS.items()} | {"action_gen": True}
    return model_config(text | _TYPES[kind] | own | {"rope_theta": rope.get("rope_theta"), "rope_scaling": rope}, path)


def _check_base(base: Path, values: dict[str, Any]) -> None:
    kind = read_json(base / "config.json").get("type") if (base / "config.json").exists() else None
    if kind != values["type"] or (base / files.ADAPTER_CONFIG).exists():
        need = f"the whole {values['type']} policy that the adapter was trained on"
        raise CheckpointError(f"the base {base} is not {need}; pass that as --base-checkpoint")
