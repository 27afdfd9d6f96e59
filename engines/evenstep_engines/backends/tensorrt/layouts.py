"""The token-major block as it is exported for TensorRT."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from evenstep_engines.kernel_names import FP8_ATTENTION, Kernels, attention_in
from evenstep_policy.model import fp8
from evenstep_policy.model.kernel_layout import KernelLayout, masked_attention

_SOFTMAX_SCALE = np.array([2.0**-8], np.float32)  # TensorRT reads it during the build, so it must stay alive


def tensorrt_layout(kernels: Kernels) -> KernelLayout | None:
    """Returns the layout that these kernels need, or None for the stock block."""
    if (name := attention_in(kernels)) is None:
        return None
    attend = masked_attention if name == "masked" else _attend_in_fp8 if FP8_ATTENTION in kernels else _attend_by_length
    return KernelLayout(attend, folded=name == "folded")


def round_attention_weights(trt: Any, network: Any) -> None:
    """Gives FP8 attention the scale of its softmax's output, for which the exported graph has no place."""
    scale = network.add_constant((), _SOFTMAX_SCALE).get_output(0)
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer
            if (attention := layer.attention).key_value_lengths is not None:  # a variant's other layers are stock
                attention.normalization_quantize_to_type = trt.DataType.FP8
                attention.normalization_quantize_scale = scale


def _attend_by_length(queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, tokens: int) -> Tensor:
    return _attention_node([x.transpose(1, 2) for x in (queries, keys, values)], lengths)


def _attend_in_fp8(queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, tokens: int) -> Tensor:
    values, value_scale = fp8.fitted_to_fp8(values)
    scaled = (queries, fp8.QUERY_SCALE), (keys, 1.0), (values, 1.0)
    return _attention_node([fp8.as_onnx_codes(x.transpose(1, 2), scale) for x, scale in scaled], lengths) * value_scale


def _attention_node(heads: list[Tensor], lengths: Tensor) -> Tensor:
    """TensorRT's own node, which does not scale. It would drop the lengths of ONNX's `Attention` without an error."""
    inputs = (*heads, None, None, lengths)  # no mask, and no query lengths
    return torch.onnx.ops.symbolic("TRT_Attention", inputs, dtype=heads[0].dtype, shape=heads[0].shape).transpose(1, 2)
