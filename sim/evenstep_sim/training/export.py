"""Writes trained tensors in the published checkpoint layout, through diffusers so that diffusers can read it."""

import inspect
import json
from dataclasses import asdict
from pathlib import Path

import diffusers
from torch import Tensor

from evenstep_policy.cosmos3.checkpoint.config import VaeConfig
from evenstep_sim.training.design import MODEL, STORED_SETTINGS

_COMPONENTS = {
    "scheduler": ["diffusers", "UniPCMultistepScheduler"],
    "sound_tokenizer": [None, None],
    "text_tokenizer": ["transformers", "PreTrainedTokenizerFast"],
    "transformer": ["diffusers", "Cosmos3OmniTransformer"],
    "vae": ["diffusers", "AutoencoderKLWan"],
}


def write_checkpoint(
    folder: Path, towers: dict[str, Tensor], encoder: dict[str, Tensor], vae_config: VaeConfig
) -> None:
    """Writes the checkpoint. What a policy never reads, such as the VAE's decoder, keeps its random values."""
    known = inspect.signature(diffusers.Cosmos3OmniTransformer.__init__).parameters
    transformer = diffusers.Cosmos3OmniTransformer(
        **{name: value for name, value in asdict(MODEL).items() if name in known},
        patch_latent_dim=MODEL.token_width("video"),
        rope_scaling={"mrope_section": list(MODEL.mrope_section)},
    )
    vae = diffusers.AutoencoderKLWan(
        **json.loads(json.dumps(asdict(vae_config))),  # it needs lists for tuples
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=16,
    )
    for name, model, trained in (("transformer", transformer, towers), ("vae", vae, encoder)):
        model.load_state_dict(model.state_dict() | trained)
        model.save_pretrained(folder / name)
    scheduler = diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction")
    scheduler.save_pretrained(folder / "scheduler")
    index = {"_class_name": "Cosmos3OmniPipeline", "enable_safety_checker": False, **_COMPONENTS}
    for name, content in (("model_index.json", index), ("checkpoint.json", {"policy": STORED_SETTINGS})):
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
