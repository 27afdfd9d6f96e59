"""The diffusers layout, in which NVIDIA publishes checkpoints and into which its converter puts fine-tunes."""

from evenstep_policy.checkpoint import files
from evenstep_policy.checkpoint.weights import AbsentWeights, FileWeights
from evenstep_policy.cosmos3.checkpoint import schema
from evenstep_policy.cosmos3.checkpoint.base import Checkpoint, Opening
from evenstep_policy.cosmos3.checkpoint.config import (
    read_distilled_sigmas,
    read_model_config,
    read_vae_config,
    refuse_causal_pipeline,
    require_same_channels,
)
from evenstep_policy.cosmos3.checkpoint.modelopt import open_transformer
from evenstep_policy.cosmos3.checkpoint.training import read_training


def open_published(opening: Opening) -> Checkpoint:
    name, folder, has_weights, _ = opening
    weights = FileWeights if has_weights else lambda *_: AbsentWeights()
    files.require_files(name, folder, [*files.REQUIRED["published"], *["text_tokenizer"] * has_weights])
    refuse_causal_pipeline(folder / "model_index.json")
    config = read_model_config(folder / "transformer/config.json")
    vae_config = read_vae_config(folder / "vae/config.json")
    require_same_channels(name, config, vae_config)
    stored, training = read_training(folder)
    return Checkpoint(
        name,
        folder,
        config,
        vae_config,
        open_transformer(folder, schema.transformer_shapes(config)) if has_weights else AbsentWeights(),
        weights(folder / "vae", schema.encoder_shapes(vae_config), schema.VAE_UNREAD),
        stored,
        read_distilled_sigmas(folder / "scheduler/scheduler_config.json"),
        training,
    )
