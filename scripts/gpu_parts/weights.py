"""Seeded random weights that cost a start no more than real ones would: in files, or drawn once and held."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save_file

from evenstep_policy.checkpoint.weights import SINGLE_FILE, Weights
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint
from evenstep_policy.cosmos3.checkpoint.synthetic import RandomWeights

CONFORMANCE = Path(__file__).resolve().parents[2] / "tests/data/conformance"


class HeldWeights(RandomWeights):
    """Drawn in parallel at the first read. Loading and the gate would otherwise each draw billions of numbers."""

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            return dict(zip(self.shapes, pool.map(super().read, self.shapes), strict=True))

    def read(self, name: str) -> torch.Tensor:
        return self.tensors[name]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.shapes, self.seed)  # another process draws its own, if it reads any


def held(synthetic: Cosmos3Checkpoint) -> Cosmos3Checkpoint:
    return replace(synthetic, transformer=_held(synthetic.transformer))


def write_checkpoint(synthetic: Cosmos3Checkpoint, folder: Path) -> None:
    """In the published layout, with the tests' toy tokenizer. The folder appears only once it is whole."""
    draft, config = folder.with_suffix(".draft"), synthetic.config
    without_weights = shutil.ignore_patterns("*.safetensors*")
    shutil.copytree(CONFORMANCE / "checkpoints/tiny-edge", draft, ignore=without_weights, dirs_exist_ok=True)
    for part, fields, weights in (
        ("transformer", asdict(config) | {"rope_axes_dim": config.mrope_section}, synthetic.transformer),
        ("vae", asdict(synthetic.vae_config), synthetic.vae),
    ):
        (draft / part / "config.json").write_text(json.dumps(fields))
        save_file(_held(weights).tensors, draft / part / SINGLE_FILE)
    draft.rename(folder)


def _held(weights: Weights) -> HeldWeights:
    assert isinstance(weights, RandomWeights)
    return HeldWeights(weights.shapes, weights.seed)
