"""FP8 layers: their arithmetic, their export, and the engines made from it."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from evenstep_engines.backends import get_backend
from evenstep_engines.backends.onnx_export import MODEL_FILE
from evenstep_engines.backends.tensorrt.builder import ENGINE_FILE, LOG_FILE
from evenstep_engines.cosmos3.graphs import graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import build_engines, load_policy
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.cosmos3.model.quantised import ROLES, layer_paths
from evenstep_policy.model import fp8
from evenstep_policy.model.layers import Source
from tests.support.cases import TINY_EDGE, case, relative_error

SMALL = {"resolution": "128x96", "image_height": 96, "image_width": 128}
GEOMETRY = Geometry(96, 128, (("video", 24), ("action", 9)))


class OneWeight:
    def __init__(self, weight):
        self.read = lambda name: weight


def layer(weight, input_scale=1.0, dtype=torch.float32, device="cpu"):
    return fp8.Fp8Linear.rounding(Source(OneWeight(weight), dtype, torch.device(device)), "w", input_scale=input_scale)


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture(scope="module")
def spec():
    checkpoint = open_checkpoint(TINY_EDGE)
    paths = layer_paths(checkpoint.config.num_hidden_layers)
    scales = {path: 2.0 ** -(index % 5) for index, path in enumerate(paths)}
    return graph_spec(
        "denoise", checkpoint, GEOMETRY, Cosmos3Plan(buckets=(32,), max_rows=1, batched_up_to=32), "bf16", scales
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inputs_round_to_three_bits_with_ties_to_even_and_saturate(dtype):
    x = torch.tensor([[1.0, 1.0625, 1.1875, -0.3, 224.0, 1e6, -1e6, 2.0**-12]])
    assert layer(torch.eye(8), 0.5, dtype)(x).tolist() == [[1.0, 1.0, 1.25, -0.3125, 224.0, 224.0, -224.0, 0.0]]


def test_nan_is_not_hidden():
    assert layer(torch.eye(2))(torch.tensor([[torch.nan, 1.0]])).isnan().all()
    assert layer(torch.tensor([[torch.inf, 1.0]]))(torch.ones(1, 2)).isnan().all()


def test_scales_are_the_smallest_powers_of_two_that_fit():
    assert [fp8.scale_for(value) for value in (448.0, 449.0, 1.0)] == [1.0, 2.0, 2.0**-8]
    assert layer(torch.zeros(2, 2), fp8.scale_for(0.0))(torch.zeros(1, 2)).tolist() == [[0.0, 0.0]]


def test_weights_do_not_depend_on_the_precision_around_them():
    weight = seeded(64, 64)  # float32, so that rounding through bfloat16 would change some codes
    exact, rounded = layer(weight), layer(weight, dtype=torch.bfloat16)
    assert torch.equal(exact.weight.float(), rounded.weight.float())
    assert exact.weight_scale == rounded.weight_scale
    assert 0 < relative_error(exact.weight.float() * exact.weight_scale, weight) < 2**-4


def test_layers_made_one_at_a_time_have_their_own_scales(spec):
    tower = replace(spec, precision="fp32").module(resident=False)
    for index in range(spec.checkpoint.config.num_hidden_layers):
        made = tower.make_layer(index)
        for role in ROLES:
            assert made.get_submodule(role).input_scale == spec.scales[f"layers.{index}.{role}"]


@pytest.mark.gpu
def test_the_gpu_kernel_agrees_with_the_emulation():
    if torch.cuda.get_device_capability() < fp8.FIRST_CAPABILITY:
        pytest.skip("needs SM89 or later")
    weight, x = seeded(96, 64), seeded(2, 33, 64).bfloat16()
    on_gpu = layer(weight, 2.0**-5, torch.bfloat16, "cuda")
    assert on_gpu.has_kernel
    assert relative_error(on_gpu(x.cuda()).float().cpu(), layer(weight, 2.0**-5)(x)) < 2**-8


@pytest.mark.system
@pytest.mark.usefixtures("tensorrt_rtx")
def test_tensorrt_multiplies_in_fp8_and_still_fuses_attention(spec, tmp_path):
    get_backend("tensorrt").build(spec, tmp_path)
    log = (tmp_path / LOG_FILE).read_text()
    passes = spec.checkpoint.config.num_hidden_layers * len(spec.plan.profiles("denoise"))
    assert (tmp_path / ENGINE_FILE).stat().st_size > 10_000
    assert len(re.findall(r"^Name: \w*mha\w*, LayerType", log, re.MULTILINE)) == passes
    both_in_fp8 = r"^Name: .*LayerType: gemm, Inputs: [^}]*Datatype: FP8.*Constants: [^}]*Datatype: FP8"
    assert len(re.findall(both_in_fp8, log, re.MULTILINE)) == passes * len(ROLES)


@pytest.mark.system
def test_onnx_runtime_runs_the_same_scales_and_passes_the_gate(engine_cache):
    calibration, observation = [case("edge-three-views").typed_observation], case("edge-small").typed_observation
    options = EngineOptions("onnxruntime", "fp8", engine_cache)
    loaded = load_policy(TINY_EDGE, SMALL, options, warm=False, calibration=calibration)
    assert loaded.verdicts["denoise"].passed
    assert loaded.identities["denoise"]["precision"] == "fp8 in fp32"

    exact = load_policy(TINY_EDGE, SMALL, EngineOptions("torch", "fp32", engine_cache), warm=False)
    actions, expected = (each.policy.infer(observation, seed=0).actions for each in (loaded, exact))
    assert 1e-3 < relative_error(actions, expected) < 0.1

    scales = loaded.graphs.specs["denoise"].scales
    (entry,) = build_engines(TINY_EDGE, SMALL, options, calibration=calibration)[2:]
    graph = onnx.load(entry.path / MODEL_FILE).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    exported = [np.float32(constants[node.input[1]]) for node in graph.node if node.op_type == "QuantizeLinear"]
    assert exported == [scales[path] for path in layer_paths(loaded.checkpoint.config.num_hidden_layers)]
    assert Counter(node.op_type for node in graph.node)["DequantizeLinear"] == 2 * len(scales)
