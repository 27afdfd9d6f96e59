"""Launches the Triton kernels on tensors. Import it late, because a CPU build of torch has no Triton."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from evenstep_engines.backends import cuda
from evenstep_engines.backends.torch.triton_kernels import activation_kernel, heads_kernel, norm_kernel, up_kernel
from evenstep_policy.model.fp8 import E4M3

Format = torch.dtype | Tensor  # of a result: a type, or the scale of FP8 codes

# Shared memory is (M + N) * K * 2 bytes a stage. Only datacentre GPUs have more than 99 KiB of it for a block.
_LARGE_TILES = {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 64, "num_warps": 8, "num_stages": 3}
_SMALL_TILES = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32, "num_warps": 8, "num_stages": 4}
_TILES_IN_A_BAND = 8  # of rows; a band's inputs stay in L2 while its columns are computed
_NORM_CELLS, _ACTIVATION_CELLS = 2048, 1024  # for one program of 128 threads, which each load 16 bytes at a time

triton.knobs.runtime.jit_post_compile_hook = lambda **_: cuda.specialisations.add()


def norm(
    stream: Tensor, added: Tensor | None, weight: Tensor, eps: float, to: Format, mean: bool = True, silu: bool = False,
    gate: Tensor | None = None, shift: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """RMSNorm of the last axis, after `added` is added to `stream` in place. Without `mean` it is the L2 norm.

    An adaptive norm multiplies `added` by `gate`, and adds `shift` to the result.
    """
    (result, scale), width = _empty(stream, stream.shape[-1], to), stream.shape[-1]
    rows, lanes = stream.numel() // width, triton.next_power_of_2(width)
    together = max(_NORM_CELLS // lanes, 1)
    norm_kernel[(triton.cdiv(rows, together),)](
        stream, added, weight, result, scale, gate, shift, eps, rows, width, width if mean else 1, silu, together, lanes
    )
    return result


def activation(x: Tensor, kind: str, to: Format, column_scales: Tensor | None = None) -> Tensor:
    """Overwrites the contiguous `x` if the result has its type."""
    width = x.shape[-1] // 2 if kind in ("silu", "gelu") else x.shape[-1]
    result, scale = (x[..., :width], None) if to is x.dtype else _empty(x, width, to)
    strides = x.shape[-1], x.shape[-1] if to is x.dtype else width
    programs = x.numel() // x.shape[-1] * triton.cdiv(width, _ACTIVATION_CELLS)
    activation_kernel[(programs,)](x, column_scales, result, scale, kind, width, *strides, _ACTIVATION_CELLS)
    return result


def heads(
    product: Tensor, tables: Sequence[Tensor], weights: Sequence[Tensor | None], eps: float,
    past: Sequence[Tensor], key_count: int, groups: int, first_query: int, first_key: int,
    query_scale: float = 1.0, column_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Queries [B, N, groups, KV, d], and keys and values [B, key_count, KV, d]: the product's, the past's, then zeros.

    `product` is [B, N, heads * d], and has no queries if `first_query` is beyond its heads. `tables` are RoPE's cosines
    and sines, `weights` those of the query and key norms, and `past` is keys and values [B, KV, capacity, d].
    """
    (rows, tokens, width), (_, shared, capacity, size) = product.shape, past[0].shape
    if past[0].stride() != past[1].stride() or past[0].stride(3) != 1 or any(x % size for x in past[0].stride()[:3]):
        past = [x.clone(memory_format=torch.contiguous_format) for x in past]
    keys, values = (product.new_empty((rows, key_count, shared, size)) for _ in range(2))
    queries = product.new_empty((rows, tokens, groups, shared, size))
    heads_kernel[key_count, rows](
        product, column_scales, *(x.contiguous() for x in tables), *weights, *past, queries, keys, values,
        eps, query_scale, tokens, capacity, width // size, first_query, first_key,
        *(past[0].stride(axis) // size for axis in (0, 2, 1)),
        shared, groups, size // 2, triton.next_power_of_2(shared), triton.next_power_of_2(size // 2),
    )  # fmt: skip
    return queries, keys, values


def up_then_activation(x: Tensor, weight: Tensor) -> Tensor:
    """relu(x @ weight.T) squared, by cuBLAS and then a kernel of ours."""
    return activation(F.linear(x, weight), "relu2", x.dtype)


def fused_up(x: Tensor, weight: Tensor) -> Tensor:
    """Computes `up_then_activation` in one kernel."""
    tiles = _LARGE_TILES if (cuda.compute_capability() or (0, 0))[0] in (9, 10) else _SMALL_TILES
    (width, depth), (result, _) = weight.shape, _empty(x, len(weight), x.dtype)
    if depth % tiles["BLOCK_K"]:
        raise ValueError(f"fused-up: got a depth of {depth}, need a multiple of {tiles['BLOCK_K']}")
    rows = x.numel() // depth
    programs = triton.cdiv(rows, tiles["BLOCK_M"]) * triton.cdiv(width, tiles["BLOCK_N"])
    up_kernel[(programs,)](x.contiguous(), weight.contiguous(), result, rows, width, depth, _TILES_IN_A_BAND, **tiles)
    return result


def _empty(like: Tensor, width: int, to: Format) -> tuple[Tensor, Tensor | None]:
    dtype, scale = (E4M3, to) if isinstance(to, Tensor) else (to, None)
    return like.new_empty((*like.shape[:-1], width), dtype=dtype), scale
