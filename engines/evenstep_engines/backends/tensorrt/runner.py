"""Runs built engines: a context for each profile, fixed buffers, one scratch area, a CUDA graph for each hot shape."""

import mmap
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from evenstep_engines.backends.cuda import CudaDevice
from evenstep_engines.backends.cuda_engine import BoundCall, CudaEngine, GraphBuffers
from evenstep_engines.backends.tensorrt.bindings import Bindings, TensorRTError, torch_dtype
from evenstep_engines.backends.tensorrt.builder import ENGINE_FILE
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.store import read_kernel_cache, write_kernel_cache
from evenstep_policy.graphs import Shape, TensorSpec

RUNTIME_CACHE_FILE = "runtime.cache"


class TensorRTEngine(CudaEngine):
    def __init__(self, bindings: Bindings, gpu: CudaDevice, built: Sequence[tuple[GraphSpec, Path]]) -> None:
        super().__init__(gpu)
        with gpu.on_stream():
            self._runtime = bindings.trt.Runtime(bindings.logger)  # must outlive its engines
            engines = [_deserialize(bindings, self._runtime, folder / ENGINE_FILE) for _, folder in built]
            # At least one byte, because an empty tensor has a null address.
            scratch = gpu.empty((max([1, *(engine.device_memory_size_v2 for engine in engines)]),), torch.uint8)
            for (spec, folder), engine in zip(built, engines, strict=True):
                self._graphs[spec.name] = _Graph(bindings, gpu, spec, engine, scratch, folder / RUNTIME_CACHE_FILE)


class _Graph:
    """One engine with its contexts and buffers."""

    def __init__(
        self, bindings: Bindings, gpu: CudaDevice, spec: GraphSpec, engine: Any, scratch: torch.Tensor, cache_file: Path
    ) -> None:
        self._contexts: dict[int, Any] = {}  # first, since attributes are freed in order and these use the others
        self._bindings, self._gpu, self._spec, self._engine, self._scratch = bindings, gpu, spec, engine, scratch
        self._profiles = spec.plan.profiles(spec.name)
        largest = [profile.max for profile in self._profiles]
        self._check_engine({**spec.inputs(largest[0]), **spec.outputs(largest[0])})
        self._buffers = GraphBuffers(gpu, spec, largest)
        self._runtime_config = _runtime_config(bindings, engine)
        self._runtime_cache = _RuntimeCache(bindings, self._runtime_config, cache_file) if bindings.is_rtx else None
        self._not_run = set(spec.plan.shapes(spec.name))
        # A new context starts on profile 0, and a profile may have only one, so profile 0 is claimed last.
        self._contexts = {index: self._create_context(index) for index in reversed(range(len(self._profiles)))}
        self._context_shapes: dict[int, Shape] = {}

    def prepare(self, shape: Shape) -> BoundCall:
        index = self._profile_index(shape)
        return self._buffers.bind(shape, lambda *_: self._enqueue(index, shape), partial(self._warmed, index, shape))

    def _warmed(self, index: int, shape: Shape) -> None:
        self._not_run.discard(shape)
        if self._runtime_cache is not None and not self._not_run:
            self._runtime_cache.save()
        if self._bindings.is_rtx and self._spec.plan.is_hot(shape):
            capturable = self._contexts[index].is_stream_capturable(self._gpu.stream_handle)
            self._bindings.check(capturable, f"capture {shape} as a CUDA graph")

    def _check_engine(self, tensors: Mapping[str, TensorSpec]) -> None:
        engine = self._engine
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        found = {name: torch_dtype(engine.get_tensor_dtype(name)) for name in names}
        if found != {name: tensor.dtype for name, tensor in tensors.items()}:
            raise TensorRTError(f"the {self._spec.graph} engine has other inputs or outputs than its graph; rebuild it")
        if engine.num_optimization_profiles != len(self._profiles):
            raise TensorRTError(
                f"the {self._spec.graph} engine has {engine.num_optimization_profiles} profiles, "
                f"the plan has {len(self._profiles)}; rebuild it"
            )

    def _create_context(self, index: int) -> Any:
        check, label = self._bindings.check, f"profile {index} of {self._spec.graph}"
        context = self._engine.create_execution_context(self._runtime_config)
        check(context is not None, f"create a context for {label}")
        context.nvtx_verbosity = self._bindings.trt.ProfilingVerbosity.NONE  # the build's DETAILED slows each enqueue
        with self._bindings.attempting(f"select {label}"):
            check(context.set_optimization_profile_async(index, self._gpu.stream_handle), f"select {label}")
        context.set_device_memory(self._scratch.data_ptr(), self._scratch.numel())
        for name, buffer in self._buffers.tensors.items():
            check(context.set_tensor_address(name, buffer.data_ptr()), f"bind {name} in {label}")
        return context

    def _profile_index(self, shape: Shape) -> int:
        for index, profile in enumerate(self._profiles):
            low, high = profile.min, profile.max
            if low.rows <= shape.rows <= high.rows and low.capacity <= shape.capacity <= high.capacity:
                return index
        raise TensorRTError(f"{shape} is in no optimization profile of this engine")

    def _enqueue(self, index: int, shape: Shape) -> None:
        context = self._contexts[index]
        if self._context_shapes.get(index) != shape:
            self._context_shapes.pop(index, None)  # a failure part of the way through leaves a mix of two shapes
            with self._bindings.attempting(f"set the shapes of {shape}"):
                self._set_shape(context, shape)
            self._context_shapes[index] = shape
        self._bindings.check(context.execute_async_v3(self._gpu.stream_handle), f"run {shape}")

    def _set_shape(self, context: Any, shape: Shape) -> None:
        check = self._bindings.check
        for name, tensor in self._spec.inputs(shape).items():
            check(context.set_input_shape(name, tuple(tensor.shape)), f"set {name} to {tensor.shape} for {shape}")
        # Each input was checked alone; only inference shows that they agree with each other.
        check(not context.infer_shapes(), f"infer the output shapes of {shape}")
        for name, tensor in self._spec.outputs(shape).items():
            found = tuple(context.get_tensor_shape(name))
            check(found == tuple(tensor.shape), f"give {name} of {shape} the shape {tensor.shape}, only {found}")


class _RuntimeCache:
    """The kernels that TensorRT-RTX compiled for one engine on this GPU, kept for the next start."""

    def __init__(self, bindings: Bindings, config: Any, path: Path) -> None:
        self._path, self._cache = path, config.create_runtime_cache()
        bindings.check(self._cache is not None, "create a runtime cache")
        if stored := read_kernel_cache(path):
            self._cache.deserialize(stored)  # it stays empty if the driver or the GPU does not match
            bindings.forget_error()
        bindings.check(config.set_runtime_cache(self._cache), "use a runtime cache")

    def save(self) -> None:
        serialized = self._cache.serialize()
        if serialized is not None and (content := bytes(serialized)) != read_kernel_cache(self._path):
            write_kernel_cache(self._path, content)


def _deserialize(bindings: Bindings, runtime: Any, path: Path) -> Any:
    try:
        # Mapped, so that gigabytes of weights are not copied on their way to the GPU.
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as serialized:
            engine = runtime.deserialize_cuda_engine(serialized)
    except (OSError, ValueError) as error:
        raise TensorRTError(f"cannot read the engine {path}: {error}") from error
    bindings.check(engine is not None, f"load {path}")
    return engine


def _runtime_config(bindings: Bindings, engine: Any) -> Any:
    trt = bindings.trt
    config = engine.create_runtime_config()
    bindings.check(config is not None, "create a runtime configuration")
    config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    if bindings.is_rtx:
        # The default compiles in the background while serving, and a captured graph would keep the generic kernels.
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
    return config
