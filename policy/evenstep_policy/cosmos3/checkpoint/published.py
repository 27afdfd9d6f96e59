"""The diffusers layout, in which NVIDIA publishes checkpoints and into which its converter puts fine-tunes."""

from evenstep_policy.checkpoint import files
from evenstep_policy.checkpoint.base import Opening
from evenstep_policy.checkpoint.weights import (
    INDEX_FILE,
    AbsentWeights,
    TensorFiles,
    Weights,
    shard_paths,
)
from evenstep_policy.cosmos3.checkpoint import config, names, schema
from evenstep_policy.cosmos3.checkpoint.base import Cosmos3Checkpoint
from evenstep_policy.cosmos3.checkpoint.modelopt import open_transformer
from evenstep_policy.cosmos3.checkpoint.training import read_training
from evenstep_policy.json_files import read_json

PUBLISHED_LAYOUT = files.FolderLayout(
    "Cosmos3",
    lambda has: has("transformer/config.json"),
    ["transformer/config.json", "vae/config.json"],
    ["checkpoint.json", "hf_quant_config.json", "model_index.json", "scheduler/*.json"]
    + [f"{part}/{name}" for part in ("transformer", "vae") for name in ("config.json", INDEX_FILE)],
    ["text_tokenizer/*"],
    ["transformer", "vae"],
)


def open_published(opening: Opening) -> Cosmos3Checkpoint:
    name, folder, has_weights, _ = opening
    PUBLISHED_LAYOUT.require(name, files.within(folder), *(["text_tokenizer"] if has_weights else []))
    config.refuse_causal_pipeline(folder / "model_index.json")
    model, (encoder, vae) = config.read_model_config(folder / "transformer/config.json"), open_vae(opening)
    stored, training = read_training(folder)
    transformer = open_transformer(folder, schema.transformer_shapes(model)) if has_weights else AbsentWeights()
    sigmas = config.read_distilled_sigmas(folder / "scheduler/scheduler_config.json")
    return Cosmos3Checkpoint(name, folder, model, encoder, transformer, vae, stored, sigmas, training)


def open_vae(opening: Opening) -> tuple[config.VaeConfig, Weights]:
    path = opening.folder / "vae/config.json"
    encoder = config.vae_config(read_json(path), path)
    if not opening.has_weights:
        return encoder, AbsentWeights()
    vae = TensorFiles(shard_paths(path.parent), names.from_published)
    return encoder, vae.checked(schema.encoder_shapes(encoder), schema.VAE_UNREAD)
