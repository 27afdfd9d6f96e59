"""The generation tower with other outputs. Each of these wraps a loaded tower, and shares its weights."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from evenstep_policy.cosmos3.checkpoint.config import FRAMES_PER_LATENT, ModelConfig
from evenstep_policy.cosmos3.model.generation import GenerationTower, Modality
from evenstep_policy.graphs import Tensors
from evenstep_policy.model.layers import Module
from evenstep_policy.model.tower import State, Tower

_ACTION_WEIGHTS = (1 / 6, 2 / 6, 2 / 6, 1 / 6)  # of the four actions that a latent frame spans


class _Wrapped(Tower):
    config: ModelConfig

    def __init__(self, tower: GenerationTower) -> None:
        super().__init__(tower.source, tower.config, resident=False)
        self.tower = tower
        self.layers.extend(self._wrap(index, layer) for index, layer in enumerate(tower.layers))

    def make_layer(self, index: int) -> nn.Module:
        return self._wrap(index, self.tower.make_layer(index))

    def _wrap(self, index: int, layer: nn.Module) -> nn.Module:
        raise NotImplementedError


class ScoringTower(_Wrapped):
    """Also gives `attention` [B, layers, frames, positions]: what each future frame's own actions pay to its tokens."""

    def __init__(self, tower: GenerationTower, frames: int, positions: int, action_rows: int) -> None:
        self._sizes = frames, positions, action_rows  # first, because the base class wraps the layers
        super().__init__(tower)

    def enter(self, feed: Tensors) -> State:
        return self.tower.enter(feed) | {"attention": []}

    def advance(self, state: State, index: int, layer: nn.Module) -> None:
        self.tower.advance(state, index, layer)
        state["x"], attention = state["x"]
        state["attention"].append(attention)

    def leave(self, state: State) -> dict[str, Tensor]:
        return self.tower.leave(state) | {"attention": torch.stack(state["attention"], 1)}

    def _wrap(self, index: int, layer: nn.Module) -> nn.Module:
        return _ScoringLayer(layer, *self._sizes, self.source.device)


class _ScoringLayer(Module):
    def __init__(self, layer: Any, frames: int, positions: int, action_rows: int, device: torch.device) -> None:
        super().__init__()
        self.layer, self.frames, self.positions, self.action_rows = layer, frames, positions, action_rows
        # [actions, frames, 1], and 0 wherever an action belongs to another frame.
        weights = torch.kron(torch.eye(frames), torch.tensor(_ACTION_WEIGHTS)[:, None])[..., None]
        self.hold(weights=weights.to(device))

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, text_keys: Tensor, text_values: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        queries, keys, values = self.layer.heads(x, cos, sin, text_keys, text_values)
        paid = self.paid(queries, keys, mask)
        return self.layer.update(x, queries, keys, values, mask), self.score(paid)

    def paid(self, queries: Tensor, keys: Tensor, mask: Tensor, after: int = 0) -> Tensor:
        """[B, actions, frames, positions]. `queries` end with the action rows', and `after` more keys follow theirs."""
        actions, future = self.frames * FRAMES_PER_LATENT, self.frames * self.positions
        # Fused attention does not give its weights, so those of the few action queries are computed again.
        asking = queries[:, :, -actions:].unflatten(1, (keys.shape[1], -1)).flatten(2, 3)
        paid = (asking.float() @ keys.float().transpose(2, 3) + mask).softmax(-1)
        paid = paid[..., -future - self.action_rows - after : -self.action_rows - after]
        return paid.reshape(keys.shape[0], -1, actions, self.frames, self.positions).mean(1)

    def score(self, paid: Tensor) -> Tensor:
        return (paid * self.weights).sum(1)


class TrimmedTower(_Wrapped):
    """Gives only the action rows' velocity, so in the last layer the other tokens need only keys and values."""

    def __init__(self, tower: GenerationTower, action_rows: int) -> None:
        self.action_rows = action_rows
        super().__init__(tower)

    def enter(self, feed: Tensors) -> State:
        return self.tower.enter(feed)

    def advance(self, state: State, index: int, layer: nn.Module) -> None:
        self.tower.advance(state, index, layer)

    def leave(self, state: State) -> dict[str, Tensor]:
        end = cast(Modality, self.tower.modalities["action"])
        return {"action_velocity": end.project_out(self.tower.norm(state["x"]), state["domain"]).float()}

    def _wrap(self, index: int, layer: nn.Module) -> nn.Module:
        return _TrimmedLayer(layer, self.action_rows) if index == self.config.num_hidden_layers - 1 else layer


class _TrimmedLayer(Module):
    def __init__(self, layer: Any, action_rows: int) -> None:
        super().__init__()
        self.layer, self.action_rows = layer, action_rows

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, text_keys: Tensor, text_values: Tensor, mask: Tensor
    ) -> Tensor:
        queries, keys, values = self.layer.heads(x, cos, sin, text_keys, text_values)
        rows = slice(-self.action_rows, None)
        return self.layer.update(x[:, rows], queries[:, :, rows].contiguous(), keys, values, mask)
