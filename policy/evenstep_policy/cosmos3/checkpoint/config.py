"""The dimensions of a model, read from its `config.json` files."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from evenstep_policy.errors import CheckpointError
from evenstep_policy.json_files import read_json, require_values
from evenstep_policy.model.layers import TowerConfig

LATENT_SCALE = 16  # pixels across one latent cell
FRAMES_PER_LATENT = 4
PATCH = 2  # latent cells across one token

_MODELS = {"relu2": "edge", "silu": "nano"}
# Our towers compute only these variants, so another value would give wrong actions rather than an error.
_TRANSFORMER_FIXED = {
    "attention_bias": False,
    "enable_fps_modulation": True,
    "latent_patch_size": PATCH,
    "position_embedding_type": "unified_3d_mrope",
    "qk_norm_for_diffusion": True,
    "temporal_compression_factor": FRAMES_PER_LATENT,
    "unified_3d_mrope_reset_spatial_ids": True,
    "video_temporal_causal": False,
}
# NVIDIA's Sim models have Nano's tensors. A block of their config, or their pipeline's name, tells them apart.
_SIM = re.compile(r"cosmos3_\w+_sim(?:_\w+)?|Cosmos3\w*Sim\w*Pipeline")
_CAUSAL = "marks a Sim model, which attends causally over time; only models that attend both ways are supported"
_SCHEDULE_OPTIONS = (
    "use_dynamic_shifting", "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "invert_sigmas",
    "shift_terminal",
)  # fmt: skip
_VAE_FIXED = {"attn_scales": [], "in_channels": 12, "is_residual": True, "patch_size": 2, "scale_factor_spatial": 16}


@dataclass(frozen=True)
class ModelConfig(TowerConfig):
    """Fields are named as in `transformer/config.json`."""

    hidden_act: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    rms_norm_eps: float
    rope_theta: float
    mrope_section: tuple[int, ...]
    qk_norm_for_text: bool = True
    use_und_k_norm_for_gen: bool = False
    latent_channel: int = 48
    action_gen: bool = False
    action_dim: int = 64
    num_embodiment_domains: int = 32
    sound_gen: bool = False
    sound_dim: int = 64
    sound_latent_fps: float = 25.0
    base_fps: float = 24.0
    timestep_scale: float = 0.001
    unified_3d_mrope_temporal_modality_margin: int = 15000

    @property
    def model_name(self) -> str:
        return _MODELS[self.hidden_act]

    @property
    def renorms_text_keys(self) -> bool:
        """Whether generation reads other text keys than the text itself does."""
        return self.use_und_k_norm_for_gen and not self.qk_norm_for_text

    def token_width(self, modality: str) -> int:
        return {"video": self.latent_channel * PATCH**2, "action": self.action_dim, "sound": self.sound_dim}[modality]


@dataclass(frozen=True)
class VaeConfig:
    """Fields are named as in `vae/config.json`."""

    base_dim: int
    z_dim: int
    num_res_blocks: int
    dim_mult: tuple[int, ...]
    temperal_downsample: tuple[bool, ...]  # sic
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]

    @property
    def widths(self) -> list[int]:
        """Channels before the first down block, then after each."""
        return [self.base_dim * factor for factor in (1, *self.dim_mult)]


def read_model_config(path: Path) -> ModelConfig:
    # diffusers 0.39 knows only Nano, and writes no hidden_act. Edge's tensors would not fit that guess.
    return model_config({"hidden_act": "silu"} | read_json(path), path)


def model_config(values: dict[str, Any], path: Path) -> ModelConfig:
    """Checks and reads `values`, which are named as in `transformer/config.json` and came from `path`."""
    require_values(path, values, {"_class_name": "Cosmos3OmniTransformer", **_TRANSFORMER_FIXED})
    for key, block in values.items():
        if isinstance(block, dict) and (_SIM.fullmatch(key) or block.get("video_temporal_causal")):
            raise CheckpointError(f"{path}: {key!r:.60} {_CAUSAL}")
    if str(values.get("hidden_act")) not in _MODELS:
        raise CheckpointError(f"{path}: hidden_act is {values.get('hidden_act')!r}, need relu2 (Edge) or silu (Nano)")
    scaling = values.get("rope_scaling")
    section = values.get("rope_axes_dim") or (scaling.get("mrope_section") if isinstance(scaling, dict) else None)
    config = _fill(ModelConfig, path, values | {"mrope_section": section})
    if len(config.mrope_section) != 3 or config.head_dim % 2 or config.num_attention_heads % config.num_key_value_heads:
        raise CheckpointError(f"{path}: need 3 RoPE sections, an even head_dim and whole groups of attention heads")
    return config


def refuse_causal_pipeline(path: Path) -> None:
    """Refuses a Sim model by its `model_index.json`. Nothing else there is used, so it may be absent or broken."""
    if path.is_file() and (found := _SIM.search(path.read_bytes().replace(b"\0", b"").decode(errors="replace"))):
        raise CheckpointError(f"{path}: {found[0]!r:.60} {_CAUSAL}")


def vae_config(values: dict[str, Any], path: Path) -> VaeConfig:
    require_values(path, values, {"_class_name": "AutoencoderKLWan", **_VAE_FIXED})
    config = _fill(VaeConfig, path, values)
    lengths = {"dim_mult": 4, "temperal_downsample": 3, "latents_mean": config.z_dim, "latents_std": config.z_dim}
    for name, length in lengths.items():
        if len(getattr(config, name)) != length:
            raise CheckpointError(f"{path}: {name} has {len(getattr(config, name))} values, need {length}")
    if min(config.latents_std) <= 0:
        raise CheckpointError(f"{path}: latents_std must be positive")
    return config


def read_distilled_sigmas(path: Path) -> tuple[float, ...] | None:
    """Reads the noise levels from the scheduler's file. None for an ordinary checkpoint, whose schedule is ours."""
    # An ordinary checkpoint's file is never used, so it may be missing or broken. UTF-16 has zeros between letters.
    if not path.is_file() or b"FlowMatchEulerDiscreteScheduler" not in path.read_bytes().replace(b"\0", b""):
        return None
    values = read_json(path)
    sampler, shift = values.get("fixed_step_sampler_config"), values.get("shift", 1)
    levels: Any = sampler.get("t_list") if isinstance(sampler, dict) and sampler.get("sample_type") == "sde" else None
    if not (
        levels and _fits(levels, tuple[float, ...]) and 0 < min(levels) <= max(levels) <= 1 and _fits(shift, float)
    ):
        raise CheckpointError(f"{path}: need fixed_step_sampler_config with sample_type sde and a t_list within 0 to 1")
    if option := next(filter(values.get, _SCHEDULE_OPTIONS), None):
        raise CheckpointError(f"{path}: {option} is set, and is not supported")
    return tuple(shift * level / (1 + (shift - 1) * level) for level in levels)


def _fill(kind: Any, path: Path, values: Mapping[str, Any]) -> Any:
    """Unknown keys are ignored, and null counts as absent."""
    chosen = {}
    for field in fields(kind):
        value = values.get(field.name)
        value = field.default if value is None else value
        if not _fits(value, field.type):
            got = "missing" if values.get(field.name) is None else f"{value!r:.60}"
            raise CheckpointError(f"{path}: {field.name} is {got}, which no Cosmos3 model has")
        chosen[field.name] = tuple(value) if isinstance(value, list) else value
    return kind(**chosen)


def _fits(value: Any, kind: Any, signed: bool = False) -> bool:
    if kind in (str, bool):
        return isinstance(value, kind)
    if kind in (int, float):
        is_number = type(value) in (int, kind) and math.isfinite(value)
        return is_number and (value > 0 or (signed and kind is float))
    return isinstance(value, list) and all(_fits(item, kind.__args__[0], signed=True) for item in value)
