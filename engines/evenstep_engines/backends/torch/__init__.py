"""The torch backend: our kernels in CUDA graphs on a GPU, and the plain modules on the CPU."""

import os
import shutil
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import torch

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Backend, Engine
from evenstep_engines.backends.torch.layouts import gpu_module
from evenstep_engines.backends.torch.runners import CudaGraphEngine, EagerEngine
from evenstep_engines.errors import EngineError
from evenstep_engines.graph_spec import GraphSpec, Loaded
from evenstep_policy.model import fp8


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


def _triton_version() -> str | None:
    try:
        return str(import_module("triton").__version__)
    except (ImportError, OSError):
        return None


BACKEND: Backend = TorchBackend()
UNCOMPILED_BACKEND: Backend = TorchBackend(uses_triton=False)
