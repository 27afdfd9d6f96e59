"""The `prefill` graph: the pictures' tokens and then the text's, all of which see each other."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evenstep_policy.graphs import Tensors
from evenstep_policy.model.layers import Source, additive_mask
from evenstep_policy.model.tower import State, Tower
from evenstep_policy.pi05.checkpoint.schema import EPS, GEMMA_NORMS, LANGUAGE, Pi05Config, Stack
from evenstep_policy.pi05.model.gemma import GemmaLayer, Rope

PICTURE = -1  # among the tokens, where the input is that place of `seen`


class PrefixLayer(GemmaLayer):
    def __init__(self, source: Source, stack: Stack, keys_only: bool) -> None:
        super().__init__(source, stack, keys_only)
        input_norm, mlp_norm = (1 + source.float32().get(f"{name}.weight") for name in GEMMA_NORMS)
        self.hold(input_norm=input_norm, mlp_norm=mlp_norm)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        width = self.input_norm.shape
        keys, values, *queries = self.heads(F.rms_norm(x.float(), width, self.input_norm, EPS), cos, sin)
        if not self.keys_only:
            x = x + self.out(self.attend(queries[0], keys, values, mask))
            x = x + self.mlp(F.rms_norm(x.float(), width, self.mlp_norm, EPS))
        return x, keys, values


class PrefixTower(Tower):
    """Only keys and values leave it, so its last layer computes nothing else."""

    config: Stack

    def __init__(self, source: Source, config: Pi05Config, positions: int, resident: bool = True) -> None:
        super().__init__(source, config.language, resident)
        self.rope = Rope(source, config.language, positions)
        # The table is larger than any layer, so a tower that saves memory leaves it on the host as it is stored.
        self.hold(embedding=(source.get if resident else source.weights.read)(config.table))

    def make_layer(self, index: int) -> nn.Module:
        source = self.source.at(f"{LANGUAGE}.layers.{index}")
        return PrefixLayer(source, self.config, keys_only=index == self.config.num_hidden_layers - 1)

    def enter(self, feed: Tensors) -> State:
        tokens, source = feed["tokens"], self.source
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        words = F.embedding(tokens.clamp(min=0).to(self.embedding.device), self.embedding).to(tokens.device)
        x = torch.where((tokens == PICTURE)[..., None], feed["seen"], words.float() * self.config.width**0.5)
        is_real = positions < feed["valid_length"][:, None]
        return {
            "x": x.to(source.residual_dtype),
            "rope": self.rope(positions),
            "mask": additive_mask(is_real, source.dtype)[:, None, None],
            "is_real": is_real[:, None, :, None],
            "results": [],
        }

    def advance(self, state: State, index: int, layer: nn.Module) -> None:
        state["x"], *result = layer(state["x"], *state["rope"], state["mask"])
        state["results"].append(result)

    def leave(self, state: State) -> dict[str, Tensor]:
        keys, values = (torch.cat(layers, 1) for layers in zip(*state["results"], strict=True))
        zero = keys.new_zeros(())  # a mask does not stop NaN in the padding from reaching the actions
        return {
            "keys": torch.where(state["is_real"], keys, zero),
            "values": torch.where(state["is_real"], values, zero),
        }
