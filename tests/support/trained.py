"""SmolLM2's trained weights in both towers, and arithmetic that makes them affordable on a CPU.

It is a fair text tower and a rough denoiser. What it shares with Cosmos3, and random weights lack, is a few huge
activations, which make rounding errors heavy-tailed.
"""

import re
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from unittest.mock import patch

import tokenizers
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from evenstep_engines.backends.base import Engine
from evenstep_policy.cosmos3.checkpoint import schema
from evenstep_policy.cosmos3.checkpoint.config import ModelConfig
from evenstep_policy.cosmos3.checkpoint.synthetic import RandomWeights, tiny_checkpoint
from evenstep_policy.cosmos3.model.generation import GenerationTower
from evenstep_policy.cosmos3.model.text import TextTower
from evenstep_policy.model import fp8
from evenstep_policy.model.layers import Linear

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = ModelConfig(
    "silu", 576, 1536, 30, 9, 3, 64, 49152, 1e-5, 1e5, (12, 10, 10), qk_norm_for_text=False, action_gen=True
)
_RENAMES = {r"_moe_gen": "", r"to_(add_)?out": "o_proj", r"to_([qkv])\b": r"\1_proj", r"add_([qkv])_proj": r"\1_proj"}
_splits_products = ContextVar("splits_products", default=False)


@dataclass(frozen=True)
class RenamedWeights:
    """Random where a language model has nothing: the ways in and out of the generation tower, and its q/k norms."""

    path: str
    rest: RandomWeights
    files = {}

    def read(self, name):
        theirs = f"model.{name}"
        for ours, replacement in _RENAMES.items():
            theirs = re.sub(ours, replacement, theirs)
        if not name.startswith(("layers.", "embed_tokens.", "norm_moe_gen.")) or ".norm_added_" in name:
            return self.rest.read(name)
        return _tensors(self.path)[theirs]


_tensors = cache(load_file)


def trained_checkpoint(layers):
    """The first `layers` of 30."""
    config = replace(CONFIG, num_hidden_layers=layers)
    rest = RandomWeights(schema.transformer_shapes(config), 0)
    weights = RenamedWeights(hf_hub_download(REPOSITORY, "model.safetensors"), rest)
    return replace(tiny_checkpoint(), name=f"SmolLM2, {layers} layers", config=config, transformer=weights)


class ShortTokenizer:
    """SmolLM2's own, cut off after `most` tokens."""

    digest = "short"

    def __init__(self, most):
        self._most, self._tokenizer = (
            most,
            tokenizers.Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")),
        )

    def encode(self, caption, system=None):
        return tuple(self._tokenizer.encode(f"<|im_start|>{caption}").ids[: self._most])


class SplitProductEngine(Engine):
    """Correct, but rounds unlike eager torch, and more often: it sums each product in two halves, as split-K does."""

    def __init__(self, specs):
        super().__init__({spec.name: spec.module() for spec in specs})

    def run(self, shape, feed):
        token = _splits_products.set(True)
        try:
            return super().run(shape, feed)
        finally:
            _splits_products.reset(token)


@contextmanager
def emulated_products():
    """A 16-bit or FP8 product becomes a float32 one with one rounding, as on a GPU. Each layer is read only once."""
    layers = {}

    def remembered(make_layer):
        def make(tower, index):
            key = make_layer, tower.source.weights.path, tower.source.dtype, bool(getattr(tower, "scales", None)), index
            if key not in layers:
                layers[key] = make_layer(tower, index)
            return layers[key]

        return make

    def linear(layer, x):
        return _product(layer, x.to(layer.weight.dtype), layer.weight.dtype, layer.bias)

    def fp8_linear(layer, x):
        codes = fp8.quantise(x.to(layer.dtype), layer.input_scale)
        return _product(layer, codes, layer.dtype) * (layer.input_scale * layer.weight_scale).to(layer.dtype)

    with ExitStack() as stack:
        for tower in (TextTower, GenerationTower):
            stack.enter_context(patch.object(tower, "make_layer", remembered(tower.make_layer)))
        stack.enter_context(patch.object(Linear, "forward", linear))
        stack.enter_context(patch.object(fp8.Fp8Linear, "forward", fp8_linear))
        yield


def _product(layer, x, dtype, bias=None):
    if "halves" not in vars(layer):
        layer.halves = [half.float().contiguous() for half in layer.weight.chunk(2, 1)]
        if torch.backends.mkldnn.is_available():  # packed once, a product of few rows takes half the time
            layer.halves = [torch.ops.mkldnn._reorder_linear_weight(half, 16) for half in layer.halves]
    first, second = map(_float32_product, x.float().chunk(2, -1), layer.halves)
    first = first if bias is None else first + bias
    return first.to(dtype) + second.to(dtype) if _splits_products.get() else (first + second).to(dtype)


def _float32_product(x, weight):
    if not weight.is_mkldnn:
        return F.linear(x, weight)
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")
