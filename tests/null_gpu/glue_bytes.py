"""Prints the bytes that one Edge layer moves outside its products and attention, counted from its launches.

A kernel, ours or torch's, counts the whole of each tensor that it is given, and twice if it reads and writes it.
A layer is what a tower of two layers launches beyond a tower of one.
"""

from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from evenstep_engines.backends.torch import gpu_module
from evenstep_policy.cosmos3.model.quantised import layer_paths
from tests.support.edge_layer import MB, SHAPE, UnsetWeights, edge_spec

SETUPS = {"bf16": ((), False), "bf16, fused-up": (("fused-up",), False), "fp8": ((), True)}
PRODUCTS = ("up_kernel", "mm", "addmm_", "_scaled_mm")
ALLOCATIONS = ("empty", "empty_like", "new_empty", "_unsafe_view")


class TorchsBytes(TorchDispatchMode):
    def __init__(self, moved):
        super().__init__()
        self.moved = moved

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result, name = operator(*arguments, **options or {}), operator.overloadpacket.__name__
        if not operator.is_view and name not in ALLOCATIONS and "attention" not in name:
            self.moved[name] += sum(x.nbytes for x in tree_leaves((arguments, result)) if torch.is_tensor(x))
        return result


def tower_bytes(kernels, in_fp8, layers):
    spec, moved, launch = edge_spec(kernels, layers, UnsetWeights), Counter(), JITFunction.run
    spec = replace(spec, scales=dict.fromkeys(layer_paths(layers), 1.0) if in_fp8 else None)
    run, feed = gpu_module(spec, torch.device("cuda")), spec.zeros(SHAPE, "cuda")

    def counted(kernel, *arguments, **options):
        given = {name: x for name, x in zip(kernel.arg_names, arguments, strict=False) if torch.is_tensor(x)}
        rewritten = given["stream"].nbytes if "added" in given else 0
        moved[kernel.__name__] += sum(x.nbytes for x in given.values()) + rewritten
        return launch(kernel, *arguments, **options)

    with patch.object(JITFunction, "run", counted), TorchsBytes(moved):
        run(feed)
    return moved


def layer_megabytes(kernels, in_fp8):
    """By kernel."""
    moved = tower_bytes(kernels, in_fp8, 2) - tower_bytes(kernels, in_fp8, 1)
    return {name: size / MB for name, size in moved.most_common() if name not in PRODUCTS}


if __name__ == "__main__":
    for label, setup in SETUPS.items():
        layer = layer_megabytes(*setup)
        print(f"{label}: {sum(layer.values()):.1f} MB")
        for name, size in layer.items():
            print(f"  {size:6.1f}  {name}", flush=True)
