"""Graphs of another geometry, beside a text tower that is already loaded: from their own engine, or on eager torch."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import cast

import torch

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Backend, Engine, GraphSpec
from evenstep_engines.backends.devices import SpreadEngine, selected
from evenstep_engines.backends.torch.forms import Forward, gpu_module, has_our_kernels
from evenstep_engines.memory import require_memory
from evenstep_engines.plan import Plan
from evenstep_engines.runner import GraphRunner
from evenstep_policy.graphs import GraphName, Shape, Tensors, VariantPlan

logger = logging.getLogger(__name__)


class JoinedGraphs:
    """`text` runs the prefill graph, and `media` the others. `plan` may differ from the text's in rows and variants."""

    def __init__(self, text: GraphRunner, media: Callable[[Shape, Tensors], Tensors], plan: Plan | None = None) -> None:
        self._text, self._media = text, media
        self.plan = plan or replace(text.plan, variants=VariantPlan())
        self.device, self.dtype, self.upload = text.device, text.dtype, text.upload

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        return (self._text.run if shape.graph == "prefill" else self._media)(shape, feed)


class EagerGraphs:
    """One module of each graph takes any size, and compiles nothing. They are loaded when first asked for.

    Where `backend` has our kernels they use those, which the text tower has warmed, and so share its engines' weights.
    Each of the `further` devices gets modules too, and takes its share of the rows of a call.
    """

    def __init__(
        self,
        text: GraphRunner,
        backend: Backend,
        specs: list[GraphSpec],
        further: Sequence[torch.device] = (),
        plan: Plan | None = None,
    ) -> None:
        self._text, self._specs, self._devices, self._plan = text, specs, [text.device, *further], plan
        self.has_our_kernels = has_our_kernels(backend, text.device)
        self._engines: list[Engine] = []
        self._loading = threading.Lock()

    def joined(self) -> JoinedGraphs:
        """Any thread but the device's may call it."""
        with self._loading:
            engines = self._engines = self._engines or [self._load(device) for device in self._devices]
        return JoinedGraphs(self._text, (SpreadEngine(engines) if engines[1:] else engines[0]).run, self._plan)

    def close(self) -> None:
        self._engines = []

    def _load(self, device: torch.device) -> Engine:
        logger.info("loading the generation tower for geometries that were not planned")
        on_gpu = device.type == "cuda"
        load: Callable[..., Forward] = gpu_module if self.has_our_kernels else GraphSpec.module
        with selected(device):
            require_memory(self._specs, on_gpu)  # or the kernel would end the robots' server
            with cuda.loading() if on_gpu else nullcontext():
                modules = {spec.graph: load(spec, device, loaded={}) for spec in self._specs}
        return cast(Engine, _Modules(device, modules))


@dataclass(frozen=True)
class _Modules:
    """As much of an engine as running it takes."""

    device: torch.device
    modules: Mapping[GraphName, Forward]

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        return self.modules[shape.graph](feed)
