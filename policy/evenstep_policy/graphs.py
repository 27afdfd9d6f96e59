"""The tensor graphs that a policy drives, and the interface behind which backends run them."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

import torch

Tensors = Mapping[str, torch.Tensor]
# A family names each graph after the stage for which replies and metrics report its time: images, prompt, actions.
GraphName = Literal["encode", "prefill", "denoise"]


PRUNED = "pruned"  # the variant of a graph that has dropped some of its tokens


class Shape(NamedTuple):
    """The sizes that vary between calls of one graph."""

    graph: GraphName
    rows: int = 1
    capacity: int = 0  # text tokens that the padded KV cache can hold; 0 for a graph that reads no text
    variant: str = ""  # selects another engine for the same graph

    @property
    def name(self) -> str:
        """Of the engine that runs it. Engines are keyed by name, and timings and metrics by graph."""
        return f"{self.graph}-{self.variant}" if self.variant else self.graph

    def __str__(self) -> str:
        return self.name if (self.rows, self.capacity) == (1, 0) else f"{self.name} {self.rows}x{self.capacity}"


class Graphs(Protocol):
    """A backend, ready to run. One thread at a time may use it."""

    @property
    def plan(self) -> Any:
        """The family's own, which says how text is padded and batched."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """The type of text keys and values. Every other floating-point input and output is float32."""

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        """Inputs are contiguous and on `device`, and are left unchanged. The caller owns the outputs."""

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """A host tensor on `device`, without waiting for the device's queued work."""


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32


Specs = dict[str, TensorSpec]
