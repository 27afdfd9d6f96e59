"""The torch backend: our kernels in CUDA graphs on a GPU, and the plain modules on the CPU."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import cast
from weakref import WeakValueDictionary

import torch
from torch import nn

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Backend, Engine
from evenstep_engines.backends.cuda import CudaDevice
from evenstep_engines.backends.cuda_engine import BoundCall, CudaEngine, GraphBuffers
from evenstep_engines.backends.torch.attention import aligned_attention, torch_layout
from evenstep_engines.errors import EngineError
from evenstep_engines.graph_spec import Forward, GraphSpec, Loaded
from evenstep_engines.kernel_names import attention_in
from evenstep_policy.graphs import Shape, Tensors
from evenstep_policy.model import fp8

# In torch 2.13, destroying a CUDA graph frees its stream's cuBLAS workspace, to which that stream's other graphs
# still write. So they all stay until the last engine on the stream closes; torch has only 32 streams to hand out.
_replays_by_stream: WeakValueDictionary[int, deque[Callable[[], None]]] = WeakValueDictionary()


class EagerEngine(Engine):
    def __init__(self, specs: Sequence[GraphSpec]) -> None:
        loaded: Loaded = {}
        super().__init__({spec.name: with_its_kernels(spec, spec.module(loaded=loaded)) for spec in specs})


class CudaGraphEngine(CudaEngine):
    """Hot shapes replay a CUDA graph. The others launch the same kernels one by one, straight from their inputs."""

    def __init__(self, gpu: CudaDevice, modules: Sequence[tuple[GraphSpec, Forward]]) -> None:
        super().__init__(gpu)
        self._replays = _replays_by_stream.setdefault(gpu.stream_handle, deque())
        self._hot: dict[Shape, tuple[int, ...]] = {}  # with their sizes
        with gpu.on_stream():
            for spec, module in modules:
                hot = list(filter(spec.plan.is_hot, spec.plan.shapes(spec.name)))
                self._hot |= {shape: (spec.activation_bytes(shape), shape.rows, shape.capacity) for shape in hot}
                self._graphs[spec.name] = _Graph(spec, module, GraphBuffers(gpu, spec, hot), gpu.device)

    def prepare(self, shape: Shape) -> None:
        if shape in self._calls or shape not in self._hot:
            return super().prepare(shape)
        if shape != (largest := max(self._hot, key=self._hot.__getitem__)):
            self.prepare(largest)  # the graphs' pool never shrinks, and only smaller graphs can reuse its blocks
        super().prepare(shape)
        self._replays.append(cast(BoundCall, self._calls[shape]).launch)

    def close(self) -> None:
        self._replays = deque()
        super().close()


@dataclass
class _Graph:
    spec: GraphSpec
    module: Forward
    buffers: GraphBuffers
    device: torch.device

    def prepare(self, shape: Shape) -> Forward:
        if self.spec.plan.is_hot(shape):
            return self.buffers.bind(shape, self._run_into)
        self.module(self.spec.zeros(shape, self.device))
        return self.module

    def _run_into(self, inputs: Tensors, outputs: Tensors) -> None:
        """Nothing stays alive in the memory that the graphs share, so they can be replayed in any order."""
        for name, result in self.module(inputs).items():
            outputs[name].copy_(result)


class TorchBackend(Backend):
    name = "torch"
    builds = False

    def __init__(self, uses_triton: bool = True) -> None:
        self.uses_triton = uses_triton  # without, it needs neither Triton nor a compiler
        self.label = "torch" if uses_triton else "torch-uncompiled"

    @property
    def precisions(self) -> tuple[str, ...]:
        capability = cuda.compute_capability()
        if capability is None:
            return "fp32", "bf16", "fp16", "fp8"
        return ("bf16", "fp16", "fp32", "fp8") if capability >= fp8.FIRST_CAPABILITY else ("bf16", "fp16", "fp32")

    def version(self) -> str:
        if not self.uses_gpu:
            return f"torch {torch.__version__}"
        cudnn = f"cuDNN {torch.backends.cudnn.version()}"
        if not self.uses_triton:
            return f"torch {torch.__version__}, uncompiled, {cudnn}"
        return f"torch {torch.__version__}, fused kernels, {cudnn}, Triton {_triton_version()}"

    def unavailable(self) -> str | None:
        capability = cuda.compute_capability()
        if capability is None:
            return None
        if capability < cuda.FIRST_WITH_BFLOAT16:
            return f"{cuda.gpu_name()} has no bfloat16, which needs SM80 or later; CUDA_VISIBLE_DEVICES='' uses the CPU"
        if not self.uses_triton:
            return None
        if _triton_version() is None:
            return "the GPU's kernels need Triton; install the `triton` package that matches your torch"
        compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
        if any(map(shutil.which, compilers)):
            return None
        return f"Triton needs a C compiler, and there is no {' or '.join(compilers)}; install one, or name it in CC"

    def load(self, built: Sequence[tuple[GraphSpec, Path]]) -> Engine:
        if reason := self.unavailable():
            raise EngineError(f"the torch backend cannot run here: {reason}")
        specs = [spec for spec, _ in built]
        if self.is_eager:
            return EagerEngine(specs)
        gpu = cuda.CudaDevice()
        loaded: Loaded = {}
        return CudaGraphEngine(gpu, [(spec, gpu_module(spec, gpu.device, loaded, self.uses_triton)) for spec in specs])


def has_our_kernels(backend: Backend, device: torch.device) -> bool:
    return backend.label == "torch" and device.type == "cuda"


def gpu_module(spec: GraphSpec, device: torch.device, loaded: Loaded | None = None, triton: bool = True) -> Forward:
    """Loads a graph to run on our kernels, or without `triton` as the plain module."""
    module = spec.module(device, aligned_attention, loaded=loaded)
    return partial(_run, device, spec.fused(module) if triton else module)


def with_its_kernels(spec: GraphSpec, module: nn.Module) -> nn.Module:
    """Gives `module` its named attention in place. On the CPU, that shows what the kernel does to the numbers."""
    if attention_in(spec.kernels):
        spec.apply_layout(module, torch_layout(spec.kernels))
    return module


def _run(device: torch.device, module: Forward, feed: Tensors) -> Tensors:
    """Triton launches on the current GPU. With TF32, convolutions in fp32 would keep 10 bits."""
    with cuda.selected(device), torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return module(feed)


def _triton_version() -> str | None:
    try:
        return str(import_module("triton").__version__)
    except (ImportError, OSError):
        return None


BACKEND: Backend = TorchBackend()
UNCOMPILED_BACKEND: Backend = TorchBackend(uses_triton=False)
