"""The contract that every backend keeps. Building an engine is separate from running it."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from evenstep_engines.backends import cuda
from evenstep_engines.graph_spec import Forward, GraphSpec
from evenstep_engines.options import CPU_BACKENDS
from evenstep_policy.graphs import Shape, Tensors


class Engine:
    """The loaded graphs of one policy. One thread at a time may use it.

    This class calls its `modules` as they are, which suits the CPU, where a call has finished by the time it returns.
    """

    def __init__(self, modules: Mapping[str, Forward] | None = None, device: torch.device | str = "cpu") -> None:
        self.modules, self.device = dict(modules or {}), torch.device(device)  # by `Shape.name`

    def prepare(self, shape: Shape) -> None:
        """Compiles or captures whatever `shape` needs."""

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        """Leaves `feed` unchanged. The caller owns the result, which the device may still be computing."""
        return self.modules[shape.name](feed)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def synchronize(self) -> None:
        pass

    def drop(self, name: str) -> None:
        """Frees the graph with this `Shape.name`. The others go on working, and another thread may be running them."""
        self.modules.pop(name, None)

    def close(self) -> None:
        self.modules.clear()


class Backend(ABC):
    name: str  # the runtime
    label: str  # as `--backend` takes it: the runtime, and for a fallback what sets it apart
    builds = True  # False if it runs straight from the checkpoint
    needs_gpu = False  # its engines are made for a GPU, even on a machine that has none
    has_own_scratch = False  # a loaded engine holds the memory for its activations

    @property
    @abstractmethod
    def precisions(self) -> tuple[str, ...]:
        """The default comes first."""

    @property
    def uses_gpu(self) -> bool:
        return self.name not in CPU_BACKENDS and cuda.compute_capability() is not None

    @property
    def is_eager(self) -> bool:
        """True if it calls the torch modules as they are."""
        return not self.builds and not self.uses_gpu

    def device_name(self) -> str:
        if self.uses_gpu:
            return cuda.gpu_name()
        return "no GPU" if self.needs_gpu else f"CPU ({platform.machine()})"

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def unavailable(self) -> str | None:
        """Why it cannot run here."""

    def build(self, spec: GraphSpec, folder: Path) -> None:
        """Writes an engine into an empty folder."""
        raise NotImplementedError(f"{self.label} builds no engines")

    @abstractmethod
    def load(self, built: Sequence[tuple[GraphSpec, Path]]) -> Engine: ...
