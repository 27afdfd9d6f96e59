"""The numbers that replayed graphs give, on a stand-in for CUDA that computes. tests/null_gpu checks the calls.

The modules are the plain ones, since the stand-in cannot record Triton's kernels.
"""

import pytest
import torch

from evenstep_engines.backends.cuda import CudaDevice
from evenstep_engines.backends.torch import CudaGraphEngine
from evenstep_engines.backends.torch.attention import aligned_attention
from evenstep_engines.cosmos3.graphs import graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.observer import Observer, run_here
from evenstep_engines.runner import GraphRunner
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.kv_cache import PromptCache
from evenstep_policy.cosmos3.policy import Cosmos3Policy, policy_geometry
from evenstep_policy.cosmos3.tokenizer import load_tokenizer
from tests.support.cases import TOLERANCE, case, relative_error
from tests.support.fake_cuda import FakeCuda
from tests.support.parity import compare

PLAN = Cosmos3Plan(buckets=(32,), max_rows=2, batched_up_to=1024)
EXAMPLE = case("edge-small")


@pytest.fixture
def gpu(monkeypatch):
    return FakeCuda(record_operators=True).install(monkeypatch)


def load(precision="fp32"):
    checkpoint = open_checkpoint(EXAMPLE.checkpoint)
    settings = checkpoint.resolve_settings(EXAMPLE.settings)
    geometry = policy_geometry(checkpoint.config, settings)
    specs = [graph_spec(graph, checkpoint, geometry, PLAN, precision) for graph in ("encode", "prefill", "denoise")]
    engine = CudaGraphEngine(CudaDevice(), [(spec, spec.module("cpu", aligned_attention)) for spec in specs])
    graphs = GraphRunner(engine, specs, Observer())
    for shape in PLAN.shapes():
        graphs.warm(shape)
    return Cosmos3Policy(checkpoint.config, settings, load_tokenizer(checkpoint), graphs, PromptCache(2**24))


def test_replayed_graphs_give_nvidias_actions(gpu):
    policy, replays = load(), gpu.replays
    chunk = policy.infer(EXAMPLE.typed_observation, EXAMPLE.seed)
    assert relative_error(chunk.actions, EXAMPLE.expected["actions"]) < TOLERANCE
    assert gpu.replays > replays


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_route_passes_the_gate(gpu, precision):
    graphs = load(precision).graphs
    assert all(compare(graphs.engine, spec, Observer(), run_here).passed for spec in graphs.specs.values())


def test_results_outlive_the_next_call(gpu):
    graphs, shape = load().graphs, PLAN.shapes("denoise")[0]
    feed = graphs.specs["denoise"].zeros(shape)
    first = graphs.run(shape, feed)["action_velocity"]
    kept = first.clone()
    second = graphs.run(shape, feed | {"action": feed["action"] + 1})["action_velocity"]
    assert torch.equal(first, kept) and not torch.equal(first, second)
