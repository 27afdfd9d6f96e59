"""Exports a graph to ONNX, with the rows and the KV capacity left open."""

from pathlib import Path

import torch
from torch import Tensor, nn

from evenstep_engines.graph_spec import GraphSpec
from evenstep_policy.graphs import Shape
from evenstep_policy.model.kernel_layout import KernelLayout
from evenstep_policy.model.layers import Attention, grouped_attention

MODEL_FILE = "model.onnx"
OPSET = 25  # the first whose Attention takes a [batch, 1, 1, keys] mask in both TensorRT and ONNX Runtime
PLAIN_OPSET = 20  # has no Attention or RMSNormalization, so both are written out in basic operators


class _Positional(nn.Module):
    def __init__(self, module: nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.module, self.inputs, self.outputs = module, inputs, outputs

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        result = self.module(dict(zip(self.inputs, tensors, strict=True)))
        return [result[name] for name in self.outputs]


def export_onnx(
    spec: GraphSpec,
    folder: Path,
    attention: Attention = grouped_attention,
    opset: int = OPSET,
    layout: KernelLayout | None = None,
) -> Path:
    """Writes the model and, beside it, its weights. Without a `layout`, its layers are the stock ones."""
    module = spec.module(attention=attention)
    if layout is not None:
        spec.apply_layout(module, layout)
    example = Shape(spec.graph, rows=2, capacity=7)  # the tracer would take a size of 1 for a constant
    feed, outputs = spec.zeros(example), list(spec.outputs(example))
    open_axes: list[dict[int, str]] = [{} for _ in feed]
    for name, other in (("rows", example._replace(rows=3)), ("capacity", example._replace(capacity=8))):
        for axes, tensor, changed in zip(open_axes, feed.values(), spec.inputs(other).values(), strict=True):
            axes |= {axis: name for axis, size in enumerate(changed.shape) if size != tensor.shape[axis]}
    program = torch.onnx.export(
        _Positional(module, list(feed), outputs).eval(),
        (list(feed.values()),),
        input_names=list(feed),
        output_names=outputs,
        dynamic_shapes=(open_axes,) if any(open_axes) else None,
        opset_version=opset,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    program.save(folder / MODEL_FILE, external_data=True)
    return folder / MODEL_FILE
