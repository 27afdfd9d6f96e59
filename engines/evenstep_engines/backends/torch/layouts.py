"""Turns a graph's spec into what torch runs."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from evenstep_engines.backends.base import Backend
from evenstep_engines.backends.devices import selected
from evenstep_engines.backends.torch import attention
from evenstep_engines.graph_spec import Forward, GraphSpec, Loaded
from evenstep_engines.kernel_names import FP8_ATTENTION, Kernels, attention_in
from evenstep_policy.graphs import Tensors
from evenstep_policy.model.kernel_layout import KernelLayout
from evenstep_policy.model.layers import HIDDEN_LOGIT, folded_attention


def has_our_kernels(backend: Backend, device: torch.device) -> bool:
    return backend.label == "torch" and device.type == "cuda"


def gpu_module(spec: GraphSpec, device: torch.device, loaded: Loaded | None = None, triton: bool = True) -> Forward:
    """Loads a graph to run on our kernels, or without `triton` as the plain module."""
    module = spec.module(device, aligned_attention, loaded=loaded)
    return partial(_run, device, spec.fused(module) if triton else module)


def with_its_kernels(spec: GraphSpec, module: nn.Module) -> nn.Module:
    """Gives `module` its named attention in place. On the CPU, that shows what the kernel does to the numbers."""
    if attention_in(spec.kernels):
        spec.apply_layout(module, torch_layout(spec.kernels))
    return module


def torch_layout(kernels: Kernels) -> KernelLayout:
    name = attention_in(kernels) or "masked"
    attend = attention.flash3_in_fp8 if FP8_ATTENTION in kernels else getattr(attention, name)
    return KernelLayout(attend, key_alignment=attention.KEY_ALIGNMENT if name == "masked" else 1)


def aligned_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    if extra := -keys.shape[2] % attention.KEY_ALIGNMENT:
        keys, values = F.pad(keys, (0, 0, 0, extra)), F.pad(values, (0, 0, 0, extra))
        mask = F.pad(mask, (0, extra), value=HIDDEN_LOGIT)
    with sdpa_kernel(attention.FUSED_KERNELS, set_priority=True):
        return folded_attention(queries, keys, values, mask)


def _run(device: torch.device, module: Forward, feed: Tensors) -> Tensors:
    """Triton launches on the current GPU. With TF32, convolutions in fp32 would keep 10 bits."""
    with selected(device), torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return module(feed)
