"""Linear layers whose inputs and weights are rounded to FP8 (E4M3), with one scale for each tensor.

Our own scales are powers of two. That costs a floating-point format no accuracy, and makes scaling exact in every type,
so all backends round the same values to the same codes. An export's scales are any float32, and stay in float32.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from evenstep_policy.model.layers import Linear, Module, Source

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
FIRST_CAPABILITY = (8, 9)  # of GPUs that multiply in FP8
QUERY_SCALE = 2.0**-4  # of FP8 attention, whose queries come divided by the root of their size

_ONNX_E4M3 = 17  # TensorProto.FLOAT8E4M3FN
_KERNEL_TILE = 16  # both sides of a weight must be multiples of this for the GPU kernel
_SMALLEST_MAGNITUDE = 2.0**-40  # so that a tensor of zeros has a scale, and a product of two scales is not zero

Scales = Mapping[str, float]  # input scales, by path in a tower; a layer without one is not rounded


def scale_for(magnitude: float) -> float:
    """The smallest power of two under which `magnitude` does not saturate."""
    if not math.isfinite(magnitude):
        return math.nan  # spreads to the output, which is checked
    return 2.0 ** math.ceil(math.log2(max(magnitude, _SMALLEST_MAGNITUDE) / LARGEST))


def quantise(x: Tensor, scale: Tensor | float) -> Tensor:
    """Saturates, as ONNX does; the cast alone may give NaN."""
    return (x.float() / scale).clamp(-LARGEST, LARGEST).to(E4M3)


class Fp8Linear(Module):
    """Stands in for a `Linear` without bias. `parts` are the codes and the weight scale of each layer that it fuses.

    Parts keep their separate scales, which multiply the product's columns. So the product itself has one scale for each
    tensor, the only form that both TensorRT and torch have on every GPU with FP8.
    """

    is_fast = False  # see `accumulate_fast`

    def __init__(
        self, source: Source, parts: Sequence[tuple[Tensor, float]], input_scale: float, is_exported: bool = True
    ) -> None:
        super().__init__()
        if source.dtype == torch.float16:
            raise ValueError("FP8 needs bfloat16 or float32 around it: float16 cannot hold its scales")
        is_fused = len(parts) > 1
        weight = (torch.cat([codes for codes, _ in parts]) if is_fused else parts[0][0]).to(source.device)
        columns = torch.cat([torch.full((len(codes),), scale) for codes, scale in parts])
        self.dtype, self.has_kernel = source.dtype, _has_kernel(source, weight)
        # In ONNX, scales take the type of the values, and bfloat16 would move an export's by up to 0.4%.
        self.scale_dtype = torch.float32 if is_exported else source.dtype
        self.hold(
            weight=weight,
            weight_scale=torch.tensor(1.0 if is_fused else parts[0][1], device=source.device),
            column_scales=columns.to(source.device) if is_fused else None,
            input_scale=torch.tensor(input_scale, device=source.device),
        )

    @classmethod
    def rounding(cls, source: Source, *names: str, input_scale: float) -> Self:
        """Makes one from weights that are not quantised yet."""
        weight = Linear(source.float32(), *names).weight  # the codes must not depend on the type around them
        scale = scale_for(float(weight.abs().max()))
        return cls(source, [(quantise(weight, scale), scale)], input_scale, is_exported=False)

    def forward(self, x: Tensor) -> Tensor:
        x, wide = x.to(self.dtype), self.scale_dtype
        if torch.onnx.is_in_onnx_export():  # the pattern that TensorRT turns into one FP8 product
            input_scale, weight_scale = self.input_scale.to(wide), self.weight_scale.to(wide)
            product = F.linear(_through_fp8(x.to(wide), input_scale), _dequantise(self.weight, weight_scale))
        else:
            product = self._product(quantise(x, self.input_scale))
        return (product if self.column_scales is None else product * self.column_scales).to(self.dtype)

    def product(self, codes: Tensor) -> Tensor:
        """Multiplies FP8 codes, and leaves `column_scales` to the caller."""
        return self._product(codes).to(self.dtype)

    def _product(self, codes: Tensor) -> Tensor:
        scales = self.input_scale, self.weight_scale
        if not self.has_kernel:
            product = F.linear(codes.to(self.dtype), self.weight.to(self.dtype))
            return product.to(self.scale_dtype) * (scales[0] * scales[1]).to(self.scale_dtype)
        rows = codes.reshape(-1, codes.shape[-1]).contiguous()
        product = torch._scaled_mm(rows, self.weight.t(), *scales, out_dtype=self.dtype, use_fast_accum=self.is_fast)
        return product.unflatten(0, codes.shape[:-1])


def fitted_to_fp8(values: Tensor) -> tuple[Tensor, Tensor]:
    """Attention's values [B, K, KV, d] over a power of two for each row, so that none saturates, and that power.

    Queries and keys need none, because their norms bound them.
    """
    largest = values.abs().amax((1, 2, 3), keepdim=True).float().clamp(min=_SMALLEST_MAGNITUDE)
    scale = (2.0 ** (largest / LARGEST).log2().ceil()).to(values.dtype)
    return values / scale, scale


def as_onnx_codes(x: Tensor, scale: float) -> Tensor:
    """`x` through FP8 and back, as ONNX nodes."""
    return _through_fp8(x, torch.tensor(scale, dtype=x.dtype))


def accumulate_fast(tower: torch.nn.Module) -> None:
    """Makes the GPU kernel keep its sums in the tensor cores' few bits, and never move them to float32."""
    for layer in tower.modules():
        if isinstance(layer, Fp8Linear):
            layer.is_fast = True


def _has_kernel(source: Source, weight: Tensor) -> bool:
    """In float32 a layer is the reference, which must not share the kernel that it checks."""
    return (
        source.device.type == "cuda"
        and source.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(source.device) >= FIRST_CAPABILITY
        and not any(size % _KERNEL_TILE for size in weight.shape)
    )


def _through_fp8(x: Tensor, scale: Tensor) -> Tensor:
    attributes: dict[str, Any] = {"output_dtype": _ONNX_E4M3}
    codes = torch.onnx.ops.symbolic("QuantizeLinear", (x, scale), attributes, dtype=E4M3, shape=x.shape)
    return _dequantise(codes, scale)


def _dequantise(codes: Tensor, scale: Tensor) -> Tensor:
    return torch.onnx.ops.symbolic("DequantizeLinear", (codes, scale), dtype=scale.dtype, shape=codes.shape)
