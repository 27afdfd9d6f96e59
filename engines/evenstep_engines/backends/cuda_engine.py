"""What torch's and TensorRT's engines have in common on a GPU: one stream, fixed buffers, and prepared calls."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch

from evenstep_engines.backends.base import Engine
from evenstep_engines.backends.cuda import CudaDevice
from evenstep_engines.graph_spec import Forward, GraphSpec
from evenstep_policy.graphs import Shape, Tensors, TensorSpec


class LoadedGraph(Protocol):
    def prepare(self, shape: Shape) -> Forward:
        """Does everything that is slow the first time, and returns the call. Both run on the engine's stream."""


class CudaEngine(Engine):
    """Runs its graphs on one stream, which lets them share scratch memory. Any `modules` run on the caller's."""

    def __init__(self, gpu: CudaDevice) -> None:
        super().__init__(device=gpu.device)
        self._gpu = gpu
        self._graphs: dict[str, LoadedGraph] = {}  # by `Shape.name`
        self._calls: dict[Shape, Forward] = {}

    def prepare(self, shape: Shape) -> None:
        if shape not in self._calls and shape.name not in self.modules:
            with self._gpu.on_stream():
                self._calls[shape] = self._graphs[shape.name].prepare(shape)

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        if shape.name in self.modules:
            return super().run(shape, feed)
        self.prepare(shape)
        self._gpu.throttle()
        with self._gpu.on_stream():
            return self._calls[shape](feed)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._gpu.upload(tensor)

    def synchronize(self) -> None:
        self._gpu.synchronize()

    def drop(self, name: str) -> None:
        self._free({name})

    def close(self) -> None:
        self._free({*self._graphs, *self.modules})

    def _free(self, names: set[str]) -> None:
        try:
            self.synchronize()  # queued work still uses the weights and the buffers
        finally:
            for shape in list(self._calls):  # a copy, since another thread may be running the other graphs
                if shape.name in names:
                    del self._calls[shape]
            for name in names:
                self._graphs.pop(name, None)
                self.modules.pop(name, None)
            self._gpu.release_memory()


@dataclass(frozen=True)
class BoundCall:
    """A prepared shape: views of its graph's buffers, and what queues the work between them."""

    inputs: Tensors
    outputs: Tensors
    launch: Callable[[], None]

    def __call__(self, feed: Tensors) -> Tensors:
        torch._foreach_copy_(list(self.inputs.values()), [feed[name] for name in self.inputs])  # one call from Python
        self.launch()
        return {name: buffer.clone() for name, buffer in self.outputs.items()}


class GraphBuffers:
    """Each tensor has one buffer, as large as any of `shapes` needs, and every shape uses the start of it.

    So memory does not grow with the number of shapes, and addresses are bound once. Use it on the device's stream.
    """

    def __init__(self, gpu: CudaDevice, spec: GraphSpec, shapes: Iterable[Shape]) -> None:
        self._gpu, self._spec = gpu, spec
        sizes = [{**spec.inputs(shape), **spec.outputs(shape)} for shape in shapes]
        self.tensors = {
            name: gpu.empty((max(math.prod(each[name].shape) for each in sizes),), tensor.dtype)
            for name, tensor in (sizes[0] if sizes else {}).items()
        }

    def bind(
        self, shape: Shape, work: Callable[[Tensors, Tensors], None], warmed: Callable[[], None] = lambda: None
    ) -> BoundCall:
        """Runs `work(inputs, outputs)` once, calls `warmed`, and then captures it if `shape` is hot."""
        inputs, outputs = self._views(self._spec.inputs(shape)), self._views(self._spec.outputs(shape))
        for buffer in inputs.values():
            buffer.zero_()  # a leftover index could point outside its table
        launch = partial(work, inputs, outputs)
        launch()  # the first run compiles, tunes kernels and allocates, none of which a capture allows
        self._gpu.synchronize()
        warmed()
        return BoundCall(inputs, outputs, self._gpu.capture(launch) if self._spec.plan.is_hot(shape) else launch)

    def _views(self, specs: Mapping[str, TensorSpec]) -> Tensors:
        return {name: self.tensors[name][: math.prod(spec.shape)].view(spec.shape) for name, spec in specs.items()}
