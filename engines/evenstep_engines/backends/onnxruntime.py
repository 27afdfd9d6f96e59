"""The ONNX Runtime backend: the graphs that TensorRT compiles, exported in float32 and run on the CPU."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from evenstep_engines.backends.base import Backend, Engine
from evenstep_engines.backends.onnx_export import MODEL_FILE, export_onnx
from evenstep_engines.graph_spec import GraphSpec
from evenstep_policy.graphs import Tensors
from evenstep_policy.model.layers import grouped_attention


def fused_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """ONNX Runtime's flash attention, which never holds the matrix of scores but takes neither a mask nor groups.

    So heads that share keys become extra queries, and the mask becomes one more feature of the keys, which meets a 1
    in every query.
    """
    if mask.shape[2] != 1:  # causal, and so a short chunk of text
        return grouped_attention(queries, keys, values, mask)
    heads, (batch, _, count, size) = keys.shape[1], queries.shape
    queries = (
        F.pad(queries, (0, 1), value=1.0).unflatten(1, (heads, -1)).permute(0, 2, 3, 1, 4).flatten(1, 2).flatten(2)
    )
    keys = torch.cat([keys, mask.transpose(2, 3).expand(-1, heads, -1, -1)], 3)
    mixed = torch.onnx.ops.symbolic(
        "com.microsoft::MultiHeadAttention",
        (queries, keys.transpose(1, 2).flatten(2), values.transpose(1, 2).flatten(2)),
        {"num_heads": heads, "scale": 1.0},
        dtype=queries.dtype,
        shape=(batch, queries.shape[1], heads * size),
        version=1,
    )
    return mixed.unflatten(2, (heads, size)).unflatten(1, (-1, count)).permute(0, 2, 3, 1, 4).flatten(2)


def _run(session: Any, feed: Tensors) -> Tensors:
    names = [output.name for output in session.get_outputs()]
    results = session.run(names, {name: tensor.numpy() for name, tensor in feed.items()})
    return {name: torch.from_numpy(result) for name, result in zip(names, results, strict=True)}


def _session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # so that OMP_NUM_THREADS governs every backend
    # Each graph has its own threads, and spinning ones would take the cores from the graph that runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # its fused kernels are for integers, not FP8
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class OnnxRuntimeBackend(Backend):
    name = label = "onnxruntime"
    precisions: tuple[str, ...] = ("fp32", "fp8")  # fp8 shows its rounding, and is no faster

    def version(self) -> str:
        return f"onnxruntime {version('onnxruntime')}"

    def unavailable(self) -> str | None:
        return None if find_spec("onnxruntime") else "onnxruntime is not installed"

    def build(self, spec: GraphSpec, folder: Path) -> None:
        export_onnx(spec, folder, fused_attention)

    def load(self, built: Sequence[tuple[GraphSpec, Path]]) -> Engine:
        return Engine({spec.name: partial(_run, _session(folder / MODEL_FILE)) for spec, folder in built})


BACKEND: Backend = OnnxRuntimeBackend()
