"""Attention by key length, from torch's own kernels. Each is a `LengthAttention` over folded heads.

On the CPU a plain loop stands where a GPU kernel takes offsets, and reads the same offsets.
"""

from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from evenstep_engines.kernel_names import FLASH3_MODULE, FP8_ATTENTION, Kernels, attention_in
from evenstep_policy.model import fp8
from evenstep_policy.model.kernel_layout import KernelLayout, masked_attention
from evenstep_policy.model.layers import HIDDEN_LOGIT, additive_mask, folded_attention

KEY_ALIGNMENT = 16  # fused GPU kernels read the mask in vectors, so each of its rows must start on one
# Flash takes a mask only on the CPU. Without MATH, no kernel can quietly spell out gigabytes of scores.
FUSED_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]


def torch_layout(kernels: Kernels) -> KernelLayout:
    name = attention_in(kernels) or "masked"
    attend = flash3_in_fp8 if FP8_ATTENTION in kernels else globals()[name]
    return KernelLayout(attend, key_alignment=KEY_ALIGNMENT if name == "masked" else 1)


def aligned_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """The plain modules' attention on a GPU, which takes a mask and not lengths."""
    if extra := -keys.shape[2] % KEY_ALIGNMENT:
        keys, values = F.pad(keys, (0, 0, 0, extra)), F.pad(values, (0, 0, 0, extra))
        mask = F.pad(mask, (0, extra), value=HIDDEN_LOGIT)
    with sdpa_kernel(FUSED_KERNELS, set_priority=True):
        return folded_attention(queries, keys, values, mask)


def masked(queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, tokens: int) -> Tensor:
    with sdpa_kernel(FUSED_KERNELS, set_priority=True):
        return masked_attention(queries, keys, values, lengths, tokens)


def flash(queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, tokens: int) -> Tensor:
    return _by_offsets("flash", queries, keys, values, _row_starts(queries), _row_starts(keys), lengths)


def flash3(queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, tokens: int) -> Tensor:
    return _by_offsets("flash3", queries, keys, values, _row_starts(queries), _row_starts(keys), lengths)


def flash3_in_fp8(queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, tokens: int) -> Tensor:
    values, scale = fp8.fitted_to_fp8(values)
    codes = fp8.quantise(queries, fp8.QUERY_SCALE), fp8.quantise(keys, 1.0), fp8.quantise(values, 1.0)
    return flash3(*codes, lengths, tokens) * scale


def cudnn(queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, tokens: int) -> Tensor:
    """Attends with cuDNN. Its sequences lie end to end, so the padding between rows is one that has no queries."""
    index = torch.arange(2 * len(queries), device=queries.device)
    query_starts = (index + 1) // 2 * queries.shape[1]
    key_starts = index // 2 * keys.shape[1] + index % 2 * lengths[index // 2]
    return _by_offsets("cudnn", queries, keys, values, query_starts.int(), key_starts.int(), None)


def split(queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, tokens: int) -> Tensor:
    """Attends to the text apart, so that only its few keys are masked, and mixes the two by their softmax's shares."""
    padding = (0, 0, 0, 0, 0, -(keys.shape[1] - tokens) % KEY_ALIGNMENT)
    text_keys, text_values = F.pad(keys[:, tokens:], padding), F.pad(values[:, tokens:], padding)
    visible = torch.arange(text_keys.shape[1], device=keys.device)[None] < lengths[:, None] - tokens
    media, media_sums = _with_log_sums(queries, keys[:, :tokens], values[:, :tokens], None)
    text, text_sums = _with_log_sums(queries, text_keys, text_values, additive_mask(visible, keys.dtype)[:, None, None])
    return torch.lerp(media.float(), text.float(), (text_sums - media_sums).sigmoid()).to(queries.dtype)


def _with_log_sums(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    heads = [x.transpose(1, 2) for x in (queries, keys, values)]
    if queries.is_cuda:
        result = torch.ops.aten._scaled_dot_product_cudnn_attention(*heads, mask, True, scale=1.0)
    else:
        result = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*heads, attn_mask=mask, scale=1.0)
    return result[0].transpose(1, 2), result[1].reshape(*heads[0].shape[:3], 1).transpose(1, 2)


def _row_starts(x: Tensor) -> Tensor:
    return torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]


def _by_offsets(
    kernel: str,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    lengths: Tensor | None,
) -> Tensor:
    """Sequence i has the tokens from starts[i] to starts[i + 1], counted through all rows; `lengths` cut its keys."""
    q, k, v = (x.contiguous().flatten(0, 1) for x in (queries, keys, values))
    layout = query_starts, key_starts, queries.shape[1], keys.shape[1]
    scale = fp8.QUERY_SCALE if q.dtype == fp8.E4M3 else 1.0
    if not q.is_cuda:
        q, k, v = (x.bfloat16() if x.dtype == fp8.E4M3 else x for x in (q, k, v))
        lengths = key_starts.diff() if lengths is None else lengths
        mixed = _one_by_one(q * scale, k, v, query_starts, key_starts, lengths)
    elif kernel == "flash":
        mixed = torch.ops.aten._flash_attention_forward(
            q, k, v, *layout, 0.0, False, False, scale=1.0, seqused_k=lengths
        )[0]
    elif kernel == "cudnn":
        mixed = torch.ops.aten._cudnn_attention_forward(q, k, v, None, *layout, True, scale=1.0)[0]
    else:
        mixed = import_module(FLASH3_MODULE).flash_attn_varlen_func(
            q, k, v, *layout, seqused_k=lengths, softmax_scale=scale
        )
    return mixed.contiguous().view(queries.shape)


def _one_by_one(q: Tensor, k: Tensor, v: Tensor, query_starts: Tensor, key_starts: Tensor, lengths: Tensor) -> Tensor:
    parts = []
    for index, length in enumerate(lengths.tolist()):
        first, end = query_starts[index : index + 2].tolist()
        seen = slice(start := int(key_starts[index]), start + length)
        if end > first:
            queries, keys, values = (x[None].transpose(1, 2) for x in (q[first:end], k[seen], v[seen]))
            parts.append(F.scaled_dot_product_attention(queries, keys, values, scale=1.0)[0].transpose(0, 1))
    return torch.cat(parts)
