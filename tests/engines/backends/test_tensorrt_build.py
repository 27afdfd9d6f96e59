"""`evenstep build` with the real TensorRT-RTX builder, which needs no GPU. Its log is the evidence."""

import json
import re
from contextlib import ExitStack

import pytest

from evenstep_engines.backends.tensorrt import BACKEND, PLAIN_BACKEND
from evenstep_engines.backends.tensorrt.builder import ENGINE_FILE, LOG_FILE
from evenstep_engines.cache.build_process import Builder
from evenstep_engines.cache.engines import EngineCache
from evenstep_engines.cache.identity import differing_field, execution_identity
from evenstep_engines.cosmos3.graphs import graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.observer import Observer
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.policy import policy_geometry
from tests.support.cases import TINY_EDGE, TINY_NANO
from tests.support.server import run_evenstep
from tests.support.tensorrt_build import build

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("tensorrt_rtx")]


def logged_profiles(log, tensor):
    """[(min, opt, max)], as TensorRT itself reports them."""
    (line,) = re.findall(rf"Name: {tensor}, IOMode: Input.*", log)
    found = re.findall(r"MinShape: (\[.*?\]), OptShape: (\[.*?\]), MaxShape: (\[.*?\])", line)
    return [tuple(map(json.loads, shapes)) for shapes in found]


def fused_attention_kernels(log):
    return len(re.findall(r"^Name: \w*mha\w*, LayerType", log, re.MULTILINE))


@pytest.mark.parametrize("checkpoint", [TINY_EDGE, TINY_NANO], ids=lambda path: path.name)
def test_every_graph_builds_with_the_plans_profiles_and_fused_attention(checkpoint, engine_cache):
    folders, plan, config = build(checkpoint, engine_cache), Cosmos3Plan(), open_checkpoint(checkpoint).config
    assert list(folders) == ["encode", "prefill", "denoise"]
    assert all((folder / ENGINE_FILE).stat().st_size > 10_000 for folder in folders.values())

    logs = {graph: (folder / LOG_FILE).read_text() for graph, folder in folders.items()}
    kv = [config.num_hidden_layers, config.num_key_value_heads]
    for graph in ("prefill", "denoise"):
        planned = [
            tuple([shape.rows] * (graph == "denoise") + [*kv, shape.capacity, config.head_dim] for shape in bounds)
            for bounds in ((profile.min, profile.opt, profile.max) for profile in plan.profiles(graph))
        ]
        assert logged_profiles(logs[graph], "values") == planned
    assert fused_attention_kernels(logs["denoise"]) == config.num_hidden_layers * len(plan.profiles("denoise"))
    # TensorRT fuses two linear layers that read one norm into one kernel, which NVIDIA switches off as unsafe.
    products = re.findall(r"^Name: .*LayerType: gemm.*", logs["prefill"], re.MULTILINE)
    assert max(len(set(re.findall(r"ONNX Layer: (node_linear\w*)", line))) for line in products) == 1
    assert "Name: values, IOMode: Input, DataType: BFloat16" in logs["denoise"]
    assert "Name: rope_cos, IOMode: Input, DataType: Float," in logs["denoise"]


def tiny_spec(graph, checkpoint=TINY_EDGE):
    opened = open_checkpoint(checkpoint)
    geometry = policy_geometry(opened.config, opened.resolve_settings({}))
    return graph_spec(graph, opened, geometry, Cosmos3Plan(buckets=(32,), max_rows=2, batched_up_to=32), "bf16")


def test_the_plainer_graph_is_another_engine_with_no_attention_node_and_fuses_all_the_same(tmp_path):
    cache = EngineCache(tmp_path, Observer())
    with ExitStack() as stack:
        builder = Builder(stack)
        for spec in map(tiny_spec, ("encode", "prefill", "denoise")):
            identity = execution_identity(spec, PLAIN_BACKEND, tmp_path)
            assert differing_field(identity, execution_identity(spec, BACKEND, tmp_path)) == "backend_version"
            folder = cache.fetch(spec, identity, builder).path
            assert not (folder / "export").exists()
    log = (folder / LOG_FILE).read_text()
    assert re.search(r"Opset version: +20", log) and "[Softmax]" in log and "[Attention]" not in log
    assert fused_attention_kernels(log) == spec.checkpoint.config.num_hidden_layers * len(spec.plan.profiles("denoise"))


def test_float32_is_refused():
    done = run_evenstep("build", "--checkpoint", TINY_EDGE, "--backend", "tensorrt", "--precision", "fp32")
    assert done.returncode == 1
    assert re.fullmatch(r"error: precision: got 'fp32', backend tensorrt has bf16.*\n", done.stderr)
