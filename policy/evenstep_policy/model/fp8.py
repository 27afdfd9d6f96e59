"""Linear layers whose inputs and weights are rounded to FP8 (E4M3), with one scale for each tensor.

Scales are powers of two. That costs a floating-point format no accuracy, and makes scaling exact in every type, so all
backends round the same values to the same codes.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from evenstep_policy.model.layers import Linear, Module, Source

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
FIRST_CAPABILITY = (8, 9)  # of GPUs that multiply in FP8
ROLES = ("qkv", "out", "mlp.up", "mlp.down")  # the layers that are quantised, as paths in a generation layer

_ONNX_E4M3 = 17  # TensorProto.FLOAT8E4M3FN
_KERNEL_TILE = 16  # both sides of a weight must be multiples of this for the GPU kernel
_SMALLEST_MAGNITUDE = 2.0**-40  # so that a tensor of zeros has a scale, and a product of two scales is not zero

Scales = Mapping[str, float]  # input scales, by the linear layer's path in the generation tower


def layer_paths(layers: int) -> list[str]:
    return [f"layers.{index}.{role}" for index in range(layers) for role in ROLES]


def scale_for(magnitude: float) -> float:
    """The smallest power of two under which `magnitude` does not saturate."""
    if not math.isfinite(magnitude):
        return math.nan  # spreads to the output, which is checked
    return 2.0 ** math.ceil(math.log2(max(magnitude, _SMALLEST_MAGNITUDE) / LARGEST))


def quantise(x: Tensor, scale: Tensor | float) -> Tensor:
    """Saturates, as ONNX does; the cast alone may give NaN."""
    return (x.float() / scale).clamp(-LARGEST, LARGEST).to(E4M3)


class Fp8Linear(Module):
    """Stands in for a `Linear` without bias."""

    def __init__(self, source: Source, *names: str, input_scale: float) -> None:
        super().__init__()
        if source.dtype == torch.float16:
            raise ValueError("FP8 needs bfloat16 or float32 around it: float16 cannot hold its scales")
        weight = Linear(source.float32(), *names).weight  # the codes must not depend on the type around them
        weight_scale = scale_for(float(weight.abs().max()))
        self.dtype = source.dtype
        # In float32 this layer is the reference, which must not share the kernel that it checks.
        self.has_kernel = (
            source.device.type == "cuda"
            and source.dtype == torch.bfloat16
            and torch.cuda.get_device_capability(source.device) >= FIRST_CAPABILITY
            and not any(size % _KERNEL_TILE for size in weight.shape)
        )
        # Tensors rather than numbers, or torch.compile would compile each layer anew.
        self.hold(
            weight=quantise(weight, weight_scale),
            weight_scale=torch.tensor(weight_scale, device=source.device),
            input_scale=torch.tensor(input_scale, device=source.device),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        if torch.onnx.is_in_onnx_export():
            return self._as_onnx(x)
        codes = quantise(x, self.input_scale)
        if self.has_kernel:
            rows = codes.reshape(-1, codes.shape[-1]).contiguous()
            product = torch._scaled_mm(rows, self.weight.t(), self.input_scale, self.weight_scale, out_dtype=self.dtype)
            return product.unflatten(0, x.shape[:-1])
        product = F.linear(codes.to(self.dtype), self.weight.to(self.dtype))
        return product * (self.input_scale * self.weight_scale).to(self.dtype)

    def _as_onnx(self, x: Tensor) -> Tensor:
        """The pattern that TensorRT turns into one FP8 product."""
        input_scale, weight_scale = self.input_scale.to(self.dtype), self.weight_scale.to(self.dtype)
        attributes: dict[str, Any] = {"output_dtype": _ONNX_E4M3}
        codes = torch.onnx.ops.symbolic("QuantizeLinear", (x, input_scale), attributes, dtype=E4M3, shape=x.shape)
        return F.linear(_dequantise(codes, input_scale), _dequantise(self.weight, weight_scale))


def _dequantise(codes: Tensor, scale: Tensor) -> Tensor:
    return torch.onnx.ops.symbolic("DequantizeLinear", (codes, scale), dtype=scale.dtype, shape=codes.shape)
