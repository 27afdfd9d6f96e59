"""The diffusers layout, in which NVIDIA publishes checkpoints and into which its converter puts fine-tunes."""

from evenstep_policy.checkpoint import files
from evenstep_policy.checkpoint.base import Opening
from evenstep_policy.checkpoint.weights import INDEX_FILE, AbsentWeights, FileWeights
from evenstep_policy.cosmos3.checkpoint import schema
from evenstep_policy.cosmos3.checkpoint.base import Cosmos3Checkpoint
from evenstep_policy.cosmos3.checkpoint.config import (
    read_distilled_sigmas,
    read_model_config,
    read_vae_config,
    refuse_causal_pipeline,
    require_same_channels,
)
from evenstep_policy.cosmos3.checkpoint.modelopt import open_transformer
from evenstep_policy.cosmos3.checkpoint.training import read_training

PUBLISHED_LAYOUT = files.FolderLayout(
    "Cosmos3",
    lambda has: has("transformer/config.json"),
    ["transformer/config.json", "vae/config.json"],
    ["checkpoint.json", "hf_quant_config.json", "scheduler/*.json"]
    + [f"{part}/{name}" for part in ("transformer", "vae") for name in ("config.json", INDEX_FILE)],
    ["text_tokenizer/*"],
    ["transformer", "vae"],
)


def open_published(opening: Opening) -> Cosmos3Checkpoint:
    name, folder, has_weights, _ = opening
    weights = FileWeights if has_weights else lambda *_: AbsentWeights()
    PUBLISHED_LAYOUT.require(name, files.within(folder), *(["text_tokenizer"] if has_weights else []))
    refuse_causal_pipeline(folder / "model_index.json")
    config = read_model_config(folder / "transformer/config.json")
    vae_config = read_vae_config(folder / "vae/config.json")
    require_same_channels(name, config, vae_config)
    stored, training = read_training(folder)
    return Cosmos3Checkpoint(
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
