"""A folder of LeRobot's `cosmos3_edge` or `cosmos3_nano` policy, whole or as a PEFT adapter.

As in LeRobot, cameras, caption and sampling come from `config.json`, and normalisation from the saved processors.
"""

from pathlib import Path
from typing import Any

from evenstep_policy.checkpoint import files, processors
from evenstep_policy.checkpoint.base import Opening
from evenstep_policy.checkpoint.lora import LoraWeights, find_peft_base
from evenstep_policy.checkpoint.weights import AbsentWeights, TensorFiles, Weights, shard_paths
from evenstep_policy.cosmos3.checkpoint import names, schema
from evenstep_policy.cosmos3.checkpoint.base import Cosmos3Checkpoint
from evenstep_policy.cosmos3.checkpoint.config import ModelConfig, model_config, vae_config
from evenstep_policy.cosmos3.checkpoint.training import read_training
from evenstep_policy.errors import CheckpointError
from evenstep_policy.json_files import object_at, read_json, require_values
from evenstep_policy.robots.choice import StoredRobot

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
_STEPS = [f"cosmos3_{name}_processor" for name in ("idle_frame", "video_canvas", "prompt", "tokenizer")]
_SETTINGS = {
    "chunk_size": "action_chunk_size",
    "domain_id": "domain_name",
    "fps": "conditioning_fps",
    "guidance_scale": "guidance",
    "num_inference_steps": "num_steps",
    "sampling_shift": "shift",
    "use_state": "use_state",
}


def open_lerobot(opening: Opening) -> Cosmos3Checkpoint:
    name, folder, has_weights, _ = opening
    files.LEROBOT.require(name, has := files.within(folder))
    values = read_json(path := folder / "config.json")
    config, vae_arguments = _dimensions(path, values), object_at(path, values, "vae")
    if has_weights:  # after the type, since other policies have no tokenizer
        files.LEROBOT.require(name, has, "tokenizer")
    require_values(path, vae_arguments, {"scale_factor_temporal": 4})
    encoder = vae_config(vae_arguments, path)
    stored, training = read_training(folder, known=_stated(path, values))
    if folder.name == files.LIVE and (averaged := folder.with_name(files.AVERAGED)).is_dir():
        training.notes.append(f"these are the live weights of a run that also saved averaged ones, in {averaged}")

    base, lora = find_peft_base(opening, values["type"])
    transformer: Weights = AbsentWeights()
    vae: Weights = AbsentWeights()
    if base.has_weights:
        shards, wanted = shard_paths(base.folder, files.MODEL), schema.transformer_shapes(config)
        transformer = towers = TensorFiles(shards, names.from_lerobot).checked(wanted, schema.TRANSFORMER_UNREAD)
        vae = TensorFiles(shards, names.from_lerobot_vae).checked(schema.encoder_shapes(encoder), schema.VAE_UNREAD)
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


def _stated(path: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Gives the robot and the settings, as `stored_settings` has them."""
    for key in (*_SETTINGS, "view_size", "view_description"):
        if values.get(key) is None:
            raise CheckpointError(f"{path}: {key} is missing; need a policy that LeRobot has trained on a data set")
    before, with_state = path.with_name(files.PREPROCESSOR), bool(values["use_state"])
    steps = processors.read_steps(path.with_name(files.POSTPROCESSOR), _STEPS) | processors.read_steps(before, _STEPS)
    cameras = processors.read_cameras(path, values, processors.read_renames(before, steps, with_state))
    rows = [cameras] if len(cameras) < 3 else [cameras[:1], cameras[1:]]
    robot = processors.read_robot(path, values, steps, with_state) | {
        "domain": values["domain_id"],
        "cameras": {"rows": rows, "view_size": values["view_size"], "resize": "lerobot"},
        "caption": {"format": "json", "idle_frame": True, "view": str(values["view_description"]).strip()},
    }
    return {ours: values[theirs] for theirs, ours in _SETTINGS.items()} | {
        "guidance_interval": values.get("guidance_interval"),
        "history_length": int(with_state),
        "prompt_format": "json",
        "action_normalization": robot["actions"]["normalization"],
        "robot": StoredRobot(robot, path.parent),
    }
