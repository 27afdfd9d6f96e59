"""The demo policy's dimensions and settings."""

from typing import Any

from evenstep_policy.cosmos3.checkpoint.config import ModelConfig, VaeConfig
from evenstep_policy.cosmos3.settings import resolve_settings
from evenstep_sim.scene import RATE_HZ

MODEL = ModelConfig(
    hidden_act="relu2",
    hidden_size=64,
    intermediate_size=192,
    num_hidden_layers=3,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    vocab_size=512,
    rms_norm_eps=1e-5,
    rope_theta=1e8,
    mrope_section=(6, 5, 5),
    qk_norm_for_text=False,
    use_und_k_norm_for_gen=True,
    action_gen=True,
)
VAE = VaeConfig(8, 48, 1, (1, 2, 4, 4), (False, True, True), latents_mean=(0.0,) * 48, latents_std=(1.0,) * 48)
# Written to checkpoint.json. The policy knows no other canvas or caption, and fails if it is guided at every step.
STORED_SETTINGS: dict[str, Any] = {
    "action_chunk_size": 32,
    "conditioning_fps": RATE_HZ,
    "domain_name": "droid_lerobot",
    "image_height": 96,
    "image_width": 128,
    "resolution": "128x96",
    "prompt_format": "json",
    "guidance": 3.0,
    "guidance_interval": [960, 1001],
}
SETTINGS = resolve_settings(MODEL.model_name, STORED_SETTINGS, {})
