"""NVIDIA ModelOpt's FP8 exports: E4M3 weights, and one `weight_scale` and one `input_scale` for each linear layer.

The tensors say which layers are quantised. The config's `ignore` list cannot: ModelOpt 0.49 lists quantised ones too.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from evenstep_policy.checkpoint.weights import Digests, Header, Shapes, TensorFiles, Weights, check_tensors, shard_paths
from evenstep_policy.cosmos3.checkpoint.names import from_published
from evenstep_policy.cosmos3.checkpoint.schema import TRANSFORMER_UNREAD
from evenstep_policy.errors import CheckpointError
from evenstep_policy.json_files import read_json

_E4M3 = "F8_E4M3"
_CODE_TYPES = (_E4M3, "F8_E5M2", "I8", "U8")  # NVFP4 and INT4 are packed into bytes
_SCALES = ("weight_scale", "input_scale")
# NVIDIA's Cosmos3 recipe also stores the same two scales under these names, for diffusers.
_REPEATED_SCALES = ("weight_quantizer._amax", "weight_quantizer._scale", "input_quantizer._amax")


class LayerScales(NamedTuple):
    weight: float
    input: float


class ModelOptWeights:
    """Reads as any other checkpoint does, by dequantising. FP8 layers take `codes` and `scales` instead."""

    def __init__(self, origin: Path, stored: TensorFiles, unrounded_ends: tuple[int, int]) -> None:
        self.files, self._stored = stored.files, stored
        self.unrounded_ends = unrounded_ends  # how many first and last steps should keep their inputs in 16 bits
        self.unrounded_steps = sum(unrounded_ends)
        self.scales = {
            layer: LayerScales(*(_read_scale(origin, stored, f"{layer}.{name}") for name in _SCALES))
            for layer in _quantised_layers(stored.headers)
        }

    def read(self, name: str) -> torch.Tensor:
        tensor = self._stored.read(name)
        layer, _, kind = name.rpartition(".")
        return tensor.float().mul_(self.scales[layer].weight) if kind == "weight" and layer in self.scales else tensor

    def describe(self, name: str, digests: Digests) -> object:
        stored, scales = self._stored.describe(name, digests), self.scales.get(name.removesuffix(".weight"))
        return (stored, scales.weight) if scales else stored

    def codes(self, layer: str) -> torch.Tensor:
        return self._stored.read(f"{layer}.weight")


def open_transformer(folder: Path, wanted: Shapes) -> Weights:
    """The transformer of a checkpoint in the diffusers layout, whether quantised or not."""
    origin = folder / "transformer"
    stored = TensorFiles(shard_paths(origin), from_published)
    # A config may still speak of quantisation after its weights were turned back into floats.
    is_quantised = any(header.dtype in _CODE_TYPES for header in stored.headers.values())
    if not is_quantised or (declared := _fp8_config(folder)) is None:
        return stored.checked(wanted, TRANSFORMER_UNREAD)
    check_tensors(origin, _dequantised_headers(origin, stored.headers), wanted, TRANSFORMER_UNREAD)
    return ModelOptWeights(origin, stored, _unrounded_ends(*declared))


def _fp8_config(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """The quantisation config and its file, if there is one. Any format but ModelOpt's static FP8 is refused."""
    path = folder / "transformer/config.json"
    config = read_json(path).get("quantization_config")
    if config is None:
        if not (path := folder / "hf_quant_config.json").exists():
            return None
        config = read_json(path)
        config = config.get("quantization", config)  # ModelOpt nests it, and the Cosmos3 recipe does not
    if not isinstance(config, dict):
        raise CheckpointError(f"{path}: the quantisation config is {config!r:.60}, need a JSON object")
    for key, needed in (("quant_method", "modelopt"), ("quant_algo", "FP8")):
        if (found := ({"quant_method": "modelopt"} | config).get(key)) != needed:
            problem = f"{key} is {found!r:.60}, and only ModelOpt's FP8 can be served"
            raise CheckpointError(f"{path}: {problem}; use an FP8 export or the bfloat16 checkpoint")
    return path, config


def _quantised_layers(found: Mapping[str, Header]) -> list[str]:
    return [name.removesuffix(".weight") for name in found if name.endswith(".weight") and found[name].dtype == _E4M3]


def _dequantised_headers(origin: Path, found: Mapping[str, Header]) -> dict[str, Header]:
    """The tensors as `ModelOptWeights` reads them. Any scale that it would not apply stays, and so is refused."""
    headers = dict(found)
    for layer in _quantised_layers(found):
        for name in (f"{layer}.{scale}" for scale in _SCALES):
            if name not in found:
                raise CheckpointError(f"{origin}: {layer} has FP8 weights, but {name} is missing")
            if math.prod(headers.pop(name).shape) != 1:
                raise CheckpointError(f"{origin}: {name} has shape {found[name].shape}, need one scale for the layer")
        for name in _REPEATED_SCALES:
            headers.pop(f"{layer}.{name}", None)
        headers[f"{layer}.weight"] = found[f"{layer}.weight"]._replace(dtype="F32")
    return headers


def _read_scale(origin: Path, stored: Weights, name: str) -> float:
    if not 0 < (scale := float(stored.read(name))) < math.inf:
        raise CheckpointError(f"{origin}: {name} is {scale}, need a finite number above 0")
    return scale


def _unrounded_ends(path: Path, config: dict[str, Any]) -> tuple[int, int]:
    """From the `diffusion_step_policy` that vLLM-Omni and diffusers read."""
    runtime = config.get("runtime")
    match runtime.get("diffusion_step_policy") if isinstance(runtime, dict) else runtime:
        case None:
            return 0, 0
        case {
            "schema_version": 1,
            "type": "first_last_n",
            "default_mode": "native",
            "first_steps": {"count": int(first), "mode": "a16"},
            "last_steps": {"count": int(last), "mode": "a16"},
        } if min(first, last) >= 0:
            return first, last
        case other:
            raise CheckpointError(f"{path}: diffusion_step_policy is {other!r:.300}, need first_last_n of version 1")
