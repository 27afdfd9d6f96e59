"""Adds LoRA weights to each tensor as it is read, so that a merged model is never on disk or in memory twice."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from evenstep_policy.checkpoint.base import Opening
from evenstep_policy.checkpoint.files import ADAPTER_CONFIG
from evenstep_policy.checkpoint.weights import Digests, Shapes, TensorFiles, check_tensors
from evenstep_policy.errors import CheckpointError
from evenstep_policy.json_files import read_json, require_values

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"
# PEFT adds options often, each off by default. So any that is on and not known to be harmless here is refused.
_PEFT_UNDERSTOOD = {
    "auto_mapping", "base_model_name_or_path", "bias", "exclude_modules", "inference_mode", "init_lora_weights",
    "layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "modules_to_save",
    "peft_type", "peft_version", "qalora_group_size", "r", "revision", "target_modules", "task_type", "use_rslora",
}  # fmt: skip
_INITIALISATIONS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class LoraWeights:
    """`adapter` holds pairs of low-rank factors, and whole tensors that replace those of `base`. It may be `base`."""

    def __init__(
        self, base: TensorFiles, adapter: TensorFiles, wanted: Shapes, unread: tuple[str, ...], rank: int, scale: float
    ) -> None:
        self._base, self._adapter, self.scale = base, adapter, scale
        self.files = base.files | adapter.files
        origin = next(iter(adapter.files)).parent
        adapted = {name[: -len(_DOWN)] for name in adapter.headers if name.endswith((_DOWN, _UP))}
        if not adapted:
            raise CheckpointError(f"{origin} is configured for LoRA, but holds no tensor named lora_A")
        factors: Shapes = {}
        for module in sorted(adapted):
            if len(shape := wanted.get(f"{module}.weight", ())) == 2:
                factors |= {module + _DOWN: (rank, shape[1]), module + _UP: (shape[0], rank)}
        check_tensors(origin, base.headers | adapter.headers, wanted | factors, unread)

    def read(self, name: str) -> torch.Tensor:
        weight = (self._adapter if name in self._adapter.headers else self._base).read(name)
        module = name.removesuffix(".weight")
        if module + _DOWN not in self._adapter.headers:
            return weight
        up, down = (self._adapter.read(module + factor).float() for factor in (_UP, _DOWN))
        return weight.float().addmm_(up, down, alpha=self.scale)  # rounded once, to the engine's precision

    def describe(self, name: str, digests: Digests) -> object:
        weight = (self._adapter if name in self._adapter.headers else self._base).describe(name, digests)
        module = name.removesuffix(".weight")
        if module + _DOWN not in self._adapter.headers:
            return weight
        return weight, self.scale, *(self._adapter.describe(module + factor, digests) for factor in (_UP, _DOWN))


def rank_and_scale(path: Path, rank: Any, alpha: Any, rank_stabilised: bool = False) -> tuple[int, float]:
    if type(rank) is not int or rank < 1 or type(alpha) not in (int, float) or not math.isfinite(alpha):
        raise CheckpointError(f"{path}: LoRA's rank is {rank!r:.40} and its alpha {alpha!r:.40}; need two numbers")
    return rank, alpha / (math.sqrt(rank) if rank_stabilised else rank)


def find_peft_base(opening: Opening, kind: str, uses_peft: bool = False) -> tuple[Opening, tuple[int, float] | None]:
    """Finds the whole LeRobot policy of this `kind` under an adapter, and gives the adapter's rank and scale.

    A folder without an adapter is its own base. A base counts as having weights only if the adapter does too.
    """
    if not (path := opening.folder / ADAPTER_CONFIG).exists() and not uses_peft:
        return opening, None
    lora = _peft_rank_and_scale(path, peft := read_json(path))
    base = opening.find_base(peft.get("base_model_name_or_path"), peft.get("revision"), None)
    is_whole = (config := base.folder / "config.json").exists() and not (base.folder / ADAPTER_CONFIG).exists()
    if not is_whole or read_json(config).get("type") != kind:
        need = f"the whole {kind} policy that the adapter was trained on"
        raise CheckpointError(f"the base {base.folder} is not {need}; pass that as --base-checkpoint")
    return base._replace(has_weights=base.has_weights and opening.has_weights), lora


def _peft_rank_and_scale(path: Path, config: Mapping[str, Any]) -> tuple[int, float]:
    require_values(path, config, {"peft_type": "LORA", "bias": "none"})
    unsupported = [key for key, value in config.items() if value and key not in _PEFT_UNDERSTOOD]
    if config.get("init_lora_weights", True) not in _INITIALISATIONS_THAT_KEEP_THE_BASE:
        unsupported.append("init_lora_weights")
    if unsupported:
        problem = f"{unsupported[0]} is {config[unsupported[0]]!r:.60}, which is not supported"
        raise CheckpointError(f"{path}: {problem}; merge the adapter with PEFT's merge_and_unload, and serve that")
    return rank_and_scale(path, config.get("r"), config.get("lora_alpha"), bool(config.get("use_rslora")))
