"""The skeleton that towers share."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from evenstep_policy.graphs import Tensors
from evenstep_policy.model.layers import Module, Source, TowerConfig

State = dict[str, Any]


class Tower(Module):
    """A pass is `enter`, then `advance` through each layer, then `leave`.

    With `resident` false the tower holds no layers, and the caller makes them one at a time with `make_layer`. That
    runs a model which does not fit in memory.
    """

    def __init__(self, source: Source, config: TowerConfig, resident: bool) -> None:
        super().__init__()
        self.source, self.config = source, config
        self.layers = nn.ModuleList(self.make_layer(index) for index in range(config.num_hidden_layers * resident))

    def make_layer(self, index: int) -> nn.Module:
        raise NotImplementedError

    def enter(self, feed: Tensors) -> State:
        raise NotImplementedError

    def advance(self, state: State, index: int, layer: nn.Module) -> None:
        raise NotImplementedError

    def leave(self, state: State) -> dict[str, Tensor]:
        raise NotImplementedError

    def forward(self, feed: Tensors, layers: Iterable[nn.Module] | None = None) -> dict[str, Tensor]:
        state = self.enter(feed)
        for index, layer in enumerate(self.layers if layers is None else layers):
            self.advance(state, index, layer)
        return self.leave(state)
