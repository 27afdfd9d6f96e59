"""The torch backend: the modules themselves, run eagerly. It is the reference for the others."""

import platform
from collections.abc import Sequence
from pathlib import Path

import torch

from evenstep_engines.backends.base import Backend, Engine, GraphSpec, HostEngine
from evenstep_policy.graphs import Shape, Tensors


class EagerEngine(HostEngine):
    def __init__(self, specs: Sequence[GraphSpec]) -> None:
        self._modules = {spec.graph: spec.module() for spec in specs}

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        return self._modules[shape.graph](feed)

    def close(self) -> None:
        self._modules.clear()


class TorchBackend:
    name = "torch"
    precisions: tuple[str, ...] = ("fp32", "bf16")
    builds = False

    def version(self) -> str:
        return f"torch {torch.__version__}"

    def device_name(self) -> str:
        return f"CPU ({platform.machine()})"

    def unavailable(self) -> str | None:
        return None

    def build(self, spec: GraphSpec, folder: Path) -> None:
        pass

    def load(self, built: Sequence[tuple[GraphSpec, Path]]) -> Engine:
        return EagerEngine([spec for spec, _ in built])


BACKEND: Backend = TorchBackend()
