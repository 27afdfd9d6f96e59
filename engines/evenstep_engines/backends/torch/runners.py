"""The two ways in which torch runs a policy's graphs."""

from collections.abc import Sequence
from functools import partial

import torch

from evenstep_engines.backends.base import Engine
from evenstep_engines.backends.buffers import BoundCall, GraphBuffers
from evenstep_engines.backends.cuda import CudaDevice
from evenstep_engines.backends.torch.layouts import with_its_kernels
from evenstep_engines.graph_spec import Forward, GraphSpec, Loaded
from evenstep_policy.graphs import Shape, Tensors


class EagerEngine(Engine):
    def __init__(self, specs: Sequence[GraphSpec]) -> None:
        loaded: Loaded = {}
        self._modules = {spec.name: with_its_kernels(spec, spec.module(loaded=loaded)) for spec in specs}

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        return self._modules[shape.name](feed)

    def drop(self, name: str) -> None:
        del self._modules[name]

    def close(self) -> None:
        self._modules.clear()


class CudaGraphEngine(Engine):
    """Hot shapes replay a CUDA graph. The others launch the same kernels one by one, straight from their inputs."""

    def __init__(self, gpu: CudaDevice, modules: Sequence[tuple[GraphSpec, Forward]]) -> None:
        self.device, self._gpu = gpu.device, gpu
        self._specs = {spec.name: spec for spec, _ in modules}
        self._modules = {spec.name: module for spec, module in modules}
        with gpu.on_stream():
            self._buffers = {
                name: GraphBuffers(gpu, spec, filter(spec.plan.is_hot, spec.plan.shapes(name)))
                for name, spec in self._specs.items()
            }
        self._prepared: dict[Shape, BoundCall | None] = {}
        hot = {
            shape: (spec.activation_bytes(shape), shape.rows, shape.capacity)
            for spec, _ in modules
            for shape in filter(spec.plan.is_hot, spec.plan.shapes(spec.name))
        }
        self._largest = max(hot, key=hot.__getitem__, default=None)

    def prepare(self, shape: Shape) -> None:
        if shape in self._prepared:
            return
        spec = self._specs[shape.name]
        if spec.plan.is_hot(shape) and self._largest is not None and shape != self._largest:
            self.prepare(self._largest)  # the graphs' pool never shrinks, and only smaller graphs can reuse its blocks
        with self._gpu.on_stream():
            if spec.plan.is_hot(shape):
                self._prepared[shape] = self._buffers[shape.name].bind(
                    shape, partial(_run_into, self._modules[shape.name])
                )
            else:
                self._modules[shape.name](spec.zeros(shape, self.device))
                self._prepared[shape] = None

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        self.prepare(shape)
        captured = self._prepared[shape]
        self._gpu.throttle()
        with self._gpu.on_stream():
            return (captured or self._modules[shape.name])(feed)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._gpu.upload(tensor)

    def synchronize(self) -> None:
        self._gpu.synchronize()

    def drop(self, name: str) -> None:
        self._gpu.synchronize()
        for shape in self._specs[name].plan.shapes(name):
            self._prepared.pop(shape, None)
        del self._modules[name], self._buffers[name]
        self._gpu.release_memory()

    def close(self) -> None:
        try:
            self._gpu.synchronize()  # queued work still uses the weights and the buffers
        finally:
            self._prepared.clear()
            self._modules.clear()
            self._buffers.clear()
        self._gpu.release_memory()


def _run_into(module: Forward, inputs: Tensors, outputs: Tensors) -> None:
    """Nothing stays alive in the memory that the graphs share, so they can be replayed in any order."""
    for name, result in module(inputs).items():
        outputs[name].copy_(result)
