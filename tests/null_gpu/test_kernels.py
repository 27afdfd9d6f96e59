"""Our Triton kernels: their numbers, their bytes, and the code that they compile to."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from evenstep_engines.backends import cuda
from evenstep_engines.backends.torch import gpu_module, operations
from evenstep_engines.cosmos3.graphs import graph_spec
from evenstep_policy.cosmos3.checkpoint.synthetic import synthetic_checkpoint
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.cosmos3.model.quantised import layer_paths
from evenstep_policy.graphs import Shape
from tests.null_gpu.glue_bytes import SETUPS, layer_megabytes
from tests.support.edge_layer import SHAPE, UnsetWeights, edge_spec

GPU = torch.device("cuda")
SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 120: 99}  # for one block


def test_the_kernels_match_plain_torch_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("interpreted.py")]
    settings = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(("setup", "ceiling"), [("bf16", 220), ("bf16, fused-up", 110), ("fp8", 250)])
def test_the_bytes_that_an_edge_layer_moves_outside_products_and_attention(setup, ceiling):
    moved = layer_megabytes(*SETUPS[setup])
    assert {"heads_kernel", "norm_kernel"} <= set(moved) and 100 < sum(moved.values()) <= ceiling, moved


@pytest.fixture
def launches(monkeypatch):
    """Kernels are noted here instead of being compiled and run."""
    noted = []

    def note(kernel, *arguments, grid, warmup, **options):
        noted.append((kernel, [triton.MockTensor(x.dtype) if torch.is_tensor(x) else x for x in arguments], options))

    monkeypatch.setattr(JITFunction, "run", note)
    return noted


def run_published(name, in_fp8):
    """Every graph at the published widths, in bfloat16."""
    checkpoint = synthetic_checkpoint(name, 2)
    blank = {part: UnsetWeights(getattr(checkpoint, part).shapes, 0) for part in ("transformer", "vae")}
    spec = replace(edge_spec(()), checkpoint=replace(checkpoint, **blank))
    runs = [
        (spec, SHAPE),
        (graph_spec("prefill", spec.checkpoint, spec.geometry, spec.plan, spec.precision), Shape("prefill", 1, 128)),
    ]
    runs += [(graph_spec("encode", spec.checkpoint, spec.geometry, spec.plan, spec.precision), Shape("encode"))] * (
        name == "edge"
    )
    runs += [(replace(spec, kernels=("fused-up",)), SHAPE)] * (name == "edge")
    for each, shape in runs:
        gpu_module(each, GPU)(each.zeros(shape, GPU))
    if in_fp8:
        spec, loaded = replace(spec, scales=dict.fromkeys(layer_paths(2), 1.0)), {}
        run = gpu_module(spec, GPU, loaded)
        last = loaded["denoise", False].layers[-1]
        for linear in (last.qkv, last.mlp.up)[: 1 + last.mlp.gated]:  # as an export's fused products have
            linear.column_scales = torch.empty(len(linear.weight), device=GPU)
        run(spec.zeros(SHAPE, GPU))


@pytest.mark.parametrize("sm", SHARED_MEMORY_KIB)
def test_every_kernel_that_edge_and_nano_launch_compiles_without_spills(sm, launches, monkeypatch, tmp_path):
    monkeypatch.setattr(cuda, "compute_capability", lambda: divmod(sm, 10))
    for name in ("edge", "nano"):
        run_published(name, in_fp8=sm > 80)
    backend, sources = make_backend(target := GPUTarget("cuda", sm, 32)), {}
    for kernel, arguments, options in launches:  # specialised as a launch would do it
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **options)
        options, *described = kernel._pack_args(backend, options, *bound)
        sources[kernel.__name__, str(bound[1])] = ASTSource(kernel, *described), options
    assert {name for name, _ in sources} == {"norm_kernel", "activation_kernel", "heads_kernel", "up_kernel"}
    for key, (source, options) in sources.items():
        compiled, cubin = triton.compile(source, target=target, options=vars(options)), tmp_path / "cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        assert re.search(r"REG:\d+ STACK:0 SHARED:\d+ LOCAL:0", usage), (key, usage)
        assert compiled.metadata.shared <= 1024 * SHARED_MEMORY_KIB[sm]
        assert re.search(r"(ld|st)\.global\.v[24]", compiled.asm["ptx"]), f"{key} moves single values"


@pytest.mark.parametrize("kernels", [(), ("flash", "fused-up")], ids=["masked", "fused-up"])
def test_no_token_count_or_capacity_compiles_a_kernel_again(kernels):
    spec = edge_spec(kernels, 1, UnsetWeights)
    run = gpu_module(spec, GPU)
    run(spec.zeros(SHAPE, GPU))
    before = cuda.specialisations.count
    for rows, tokens, capacity in ((1, 1, 1), (1, 16, 16), (3, 17, 4098), (1, 250_000, 7)):  # 2**31 cells in the MLP
        other = replace(spec, geometry=Geometry(0, 0, (("video", tokens),)))
        run(other.zeros(Shape("denoise", rows, capacity), GPU))
    assert cuda.specialisations.count == before
    operations.activation(torch.empty((1, 48 + len(kernels)), device=GPU), "relu2", torch.float32)  # another width
    assert cuda.specialisations.count == before + 1
