"""The TensorRT backend, on either `tensorrt` 11 or `tensorrt-rtx`."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from evenstep_engines import cuda
from evenstep_engines.backends.base import Backend, Engine, GraphSpec
from evenstep_engines.backends.tensorrt.bindings import TensorRTError, find_bindings
from evenstep_engines.backends.tensorrt.builder import build_engine
from evenstep_engines.backends.tensorrt.runner import TensorRTEngine
from evenstep_policy.model import fp8

_FIRST_WITH_BFLOAT16 = (8, 0)


class TensorRTBackend:
    name = "tensorrt"
    precisions: tuple[str, ...] = ("bf16", "fp16", "fp8")  # fp32 has no fused attention kernel
    builds = True
    is_eager = False

    def version(self) -> str:
        return find_bindings().version

    def device_name(self) -> str:
        return cuda.gpu_name() if cuda.compute_capability() else "no GPU"

    def unavailable(self) -> str | None:
        """Why engines cannot run here. TensorRT-RTX can build them all the same."""
        capability = cuda.compute_capability()
        if capability is None:
            return "torch sees no CUDA GPU"
        if capability < _FIRST_WITH_BFLOAT16:
            return f"{cuda.gpu_name()} has no bfloat16, which needs SM80 or later"
        try:
            bindings = find_bindings()
        except TensorRTError as error:
            return str(error)
        if bindings.is_rtx and not hasattr(bindings.trt.ComputeCapability, "SM{}{}".format(*capability)):
            return f"{bindings.version} does not support {cuda.gpu_name()}; install tensorrt 11"
        return None

    def build(self, spec: GraphSpec, folder: Path) -> None:
        from evenstep_engines.export import export_onnx  # the exporter is slow to import, and serving never needs it

        _check_fp8(spec)
        bindings = find_bindings()
        if not bindings.is_rtx and cuda.compute_capability() is None:
            raise TensorRTError(f"{bindings.version} needs a GPU to build; tensorrt-rtx builds without one")
        # The export holds a second copy of the weights, which the engine does not need.
        with TemporaryDirectory(dir=folder) as export_folder:
            build_engine(bindings, spec, export_onnx(spec, Path(export_folder)), folder)

    def load(self, built: Sequence[tuple[GraphSpec, Path]]) -> Engine:
        if reason := self.unavailable():
            raise TensorRTError(f"TensorRT engines cannot run here: {reason}")
        for spec, _ in built:
            _check_fp8(spec)
        return TensorRTEngine(find_bindings(), cuda.CudaDevice(), built)


def _check_fp8(spec: GraphSpec) -> None:
    capability = cuda.compute_capability()
    if spec.scales is not None and capability is not None and capability < fp8.FIRST_CAPABILITY:
        raise TensorRTError(f"fp8 needs SM89 or later, and this GPU is {cuda.gpu_name()}; use bf16")


BACKEND: Backend = TensorRTBackend()
