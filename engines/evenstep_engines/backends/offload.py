"""Keeps the text tower on the host, and streams it through the device a layer at a time. Only new prompts need it."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import cast

import torch
from torch import Tensor, nn

from evenstep_engines.backends import cuda
from evenstep_engines.graph_spec import GraphSpec
from evenstep_policy.graphs import Tensors
from evenstep_policy.model.tower import Tower

_ALIGNMENT = 256  # bytes; cuBLAS takes slower kernels for weights that are aligned to less


class StreamedTower:
    """Runs on the caller's stream, on our kernels with `triton` and otherwise on eager torch.

    Every layer's weights are views of one window on the device, which is filled just before that layer runs. The copy
    takes far longer than the arithmetic, so there is nothing to gain by overlapping them. The device must have finished
    with it before it is freed.
    """

    def __init__(self, spec: GraphSpec, device: torch.device, triton: bool = False) -> None:
        self._fused = spec.fused_by_layer if triton else None
        self._tower = cast(Tower, spec.module(device, resident=False))
        self._window = torch.empty(0, dtype=torch.uint8, device=device)
        self._layers: list[tuple[nn.Module, Tensor]] = []
        with ExitStack() as pins:
            for index in range(self._tower.config.num_hidden_layers):
                layer = self._tower.make_layer(index)
                stored = self._move_to_window(layer).to("cpu", copy=True)
                if device.type == "cuda":
                    pins.enter_context(cuda.page_locked(stored))
                self._layers.append((layer, stored))
            weakref.finalize(self, pins.pop_all().close)

    def __call__(self, feed: Tensors) -> Tensors:
        if self._fused:
            with cuda.selected(self._window.device):
                return self._fused(self._tower, self._in_turn(), feed)
        return self._tower(feed, self._in_turn())

    def _in_turn(self) -> Iterator[nn.Module]:
        for layer, stored in self._layers:
            self._window[: len(stored)].copy_(stored, non_blocking=True)
            yield layer

    def _move_to_window(self, layer: nn.Module) -> Tensor:
        """Returns the part of the window that the layer takes."""
        weights = [(part, *each) for part in layer.modules() for each in part.named_buffers(recurse=False)]
        sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for _, _, tensor in weights]
        if not self._layers:  # no later layer is larger
            self._window = self._window.new_empty(sum(sizes))
        used = self._window[: sum(sizes)]
        for (part, name, tensor), room in zip(weights, used.split(sizes), strict=True):
            setattr(part, name, room[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor))
        return used
