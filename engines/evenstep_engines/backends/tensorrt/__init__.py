"""The TensorRT backend, on either `tensorrt` 11 or `tensorrt-rtx`."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from evenstep_engines import store
from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Backend, Engine
from evenstep_engines.backends.tensorrt.bindings import TensorRTError, find_bindings, tensorrt_package
from evenstep_engines.backends.tensorrt.builder import MIN_WORKSPACE_BYTES, build_engine
from evenstep_engines.backends.tensorrt.layouts import tensorrt_layout
from evenstep_engines.backends.tensorrt.runner import TensorRTEngine
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.options import PLAIN_MARK

# Raise this when engines should be built again though the graphs compute the same, which keeps calibrations valid.
_BUILD_REVISION = 2
_EXPORT_FOLDER = "export"


class TensorRTBackend(Backend):
    name = "tensorrt"
    precisions: tuple[str, ...] = ("bf16", "fp16", "fp8")  # fp32 has no fused attention kernel
    needs_gpu = has_own_scratch = True

    def __init__(self, plain: bool = False) -> None:
        """`plain` spells attention as MatMul and Softmax, for a TensorRT that has no kernel for the Attention node."""
        self._plain = plain
        self.label = "tensorrt-opset20" if plain else "tensorrt"

    def version(self) -> str:
        return f"{find_bindings().version}, build revision {_BUILD_REVISION}{PLAIN_MARK if self._plain else ''}"

    def unavailable(self) -> str | None:
        """Why engines cannot run here. TensorRT-RTX can build them all the same."""
        capability = cuda.compute_capability()
        if capability is None:
            return "torch sees no CUDA GPU"
        if capability < cuda.FIRST_WITH_BFLOAT16:
            return f"{cuda.gpu_name()} has no bfloat16, which needs SM80 or later"
        try:
            bindings = find_bindings()
        except TensorRTError as error:
            return str(error)
        if bindings.is_rtx and not hasattr(bindings.trt.ComputeCapability, "SM{}{}".format(*capability)):
            return f"{bindings.version} does not support {cuda.gpu_name()}; install {tensorrt_package()}"
        return None

    def build(self, spec: GraphSpec, folder: Path) -> None:
        """Exports and compiles here. `Builder` gives each step a process, since an exporter never frees the weights."""
        self.export(spec, folder)
        self.compile(spec, folder)

    def export(self, spec: GraphSpec, folder: Path) -> None:
        from evenstep_engines.backends import onnx_export  # the exporter is slow to import, and serving never needs it

        bindings = find_bindings()
        if not bindings.is_rtx and cuda.compute_capability() is None:
            raise TensorRTError(f"{bindings.version} needs a GPU to build; tensorrt-rtx builds without one")
        (folder / _EXPORT_FOLDER).mkdir()
        opset = onnx_export.PLAIN_OPSET if self._plain else onnx_export.OPSET
        onnx_export.export_onnx(spec, folder / _EXPORT_FOLDER, opset=opset, layout=tensorrt_layout(spec.kernels))

    def compile(self, spec: GraphSpec, folder: Path, cache_folder: Path | None = None) -> None:
        """Turns the export in `folder` into the engine. Kernel timings are kept in `cache_folder`."""
        try:
            (onnx_file,) = (folder / _EXPORT_FOLDER).glob("*.onnx")
            bindings, timings = find_bindings(), None
            if cache_folder is not None and not bindings.is_rtx:  # TensorRT-RTX times no kernels
                timings = cache_folder / store.TIMINGS_FOLDER / store.digest(bindings.version, self.device_name())
            # The plainer graph is for where attention may not fuse, and then its scores are in memory.
            needs = [spec.workspace_bytes(shape, with_scores=self._plain) for shape in spec.plan.shapes(spec.name)]
            build_engine(bindings, spec, onnx_file, folder, max(MIN_WORKSPACE_BYTES, *needs), timings)
        finally:
            shutil.rmtree(folder / _EXPORT_FOLDER)  # a second copy of the weights, which the engine does not need

    def load(self, built: Sequence[tuple[GraphSpec, Path]]) -> Engine:
        if reason := self.unavailable():
            raise TensorRTError(f"TensorRT engines cannot run here: {reason}")
        return TensorRTEngine(find_bindings(), cuda.CudaDevice(), built)


BACKEND: Backend = TensorRTBackend()
PLAIN_BACKEND: Backend = TensorRTBackend(plain=True)
