"""The fixed buffers that CUDA graphs and TensorRT contexts read and write."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from evenstep_engines.backends.cuda import CudaDevice
from evenstep_engines.graph_spec import GraphSpec
from evenstep_policy.graphs import Shape, Tensors, TensorSpec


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
