"""The GPU path's calls, against a stand-in for CUDA. Blocks stay eager, since a stand-in cannot record Inductor's."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from evenstep_engines.backends import get_backend
from evenstep_engines.backends.base import GraphSpec
from evenstep_engines.backends.torch.blocks import fused_attention
from evenstep_engines.backends.torch.runners import CudaGraphEngine
from evenstep_engines.cuda import CudaDevice
from evenstep_engines.errors import EngineError
from evenstep_engines.events import Observer, run_here
from evenstep_engines.graphs import PlannedGraphs
from evenstep_engines.parity.compare import compare
from evenstep_engines.plan import Plan
from evenstep_engines.recipe import chosen_settings
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.policy import Policy, policy_geometry
from evenstep_policy.prompts import PromptCache
from evenstep_policy.tokenizer import load_tokenizer
from tests.support.cases import TOLERANCE, case, relative_error
from tests.support.fake_cuda import FakeCuda

PLAN = Plan(buckets=(32,), max_rows=2, batched_up_to=1024)
EXAMPLE = case("edge-small")


@pytest.fixture
def gpu(monkeypatch):
    return FakeCuda(record_operators=True).install(monkeypatch)


def load(precision="fp32"):
    checkpoint = open_checkpoint(EXAMPLE.checkpoint)
    settings = chosen_settings(checkpoint, EXAMPLE.settings)
    geometry = policy_geometry(checkpoint.config, settings)
    specs = [GraphSpec(graph, checkpoint, geometry, PLAN, precision) for graph in ("encode", "prefill", "denoise")]
    engine = CudaGraphEngine(CudaDevice(), [(spec, spec.module("cpu", fused_attention)) for spec in specs])
    graphs = PlannedGraphs(engine, specs, Observer())
    for shape in PLAN.shapes():
        graphs.warm(shape)
    return Policy(checkpoint.config, settings, load_tokenizer(checkpoint), graphs, PromptCache(2**24))


def test_replayed_graphs_give_nvidias_actions_with_one_call_always_queued(gpu):
    policy = load()
    hot = [shape for shape in PLAN.shapes() if PLAN.is_hot(shape)]
    assert gpu.captures == len(hot) < len(PLAN.shapes())
    job, replays, launched = policy.prepare(EXAMPLE.typed_observation, EXAMPLE.seed), gpu.replays, [gpu.launched] * 2
    while not job.done:
        policy.step([job])
        launched.append(gpu.launched)
        assert gpu.finished == launched[-3]  # the host has waited for the call before last, and no further
    assert (gpu.captures, gpu.replays - replays) == (len(hot), len(launched) - 2)
    assert gpu.pinned
    assert relative_error(policy.finish(job).actions, EXAMPLE.expected["actions"]) < TOLERANCE


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_route_passes_the_gate(gpu, precision):
    graphs = load(precision).graphs
    assert all(compare(graphs.engine, spec, Observer(), run_here).passed for spec in graphs.specs.values())


def test_results_outlive_the_next_call_and_closing_frees_the_buffers(gpu):
    graphs, shape = load().graphs, PLAN.shapes("denoise")[0]
    feed = graphs.specs["denoise"].zeros(shape)
    first = graphs.run(shape, feed)["action_velocity"]
    kept = first.clone()
    second = graphs.run(shape, feed | {"action": feed["action"] + 1})["action_velocity"]
    assert torch.equal(first, kept) and not torch.equal(first, second)
    assert gpu.allocations
    graphs.engine.close()
    assert gpu.finished == gpu.launched and not gpu.allocations


def test_each_path_has_its_own_identity_and_default(monkeypatch):
    def describe(compiled):
        backend = get_backend("torch", compiled)
        return backend.version(), backend.device_name(), backend.precisions[0], backend.is_eager

    gpu = FakeCuda(None).install(monkeypatch)
    eager, compiled = describe(False), describe(True)
    gpu.capability = (9, 0)
    on_gpu = describe(False)
    assert len({eager[0], compiled[0], on_gpu[0]}) == 3 and on_gpu == describe(True)
    assert (eager[2:], compiled[2:]) == (("fp32", True), ("fp32", False))
    assert on_gpu[1:] == ("Stand-in GPU (SM90)", "bf16", False)
    assert "fp8" in get_backend("torch").precisions
    gpu.capability = (8, 6)
    assert "fp8" not in get_backend("torch").precisions


@pytest.mark.parametrize(
    ("capability", "has_triton", "reason"),
    [
        (None, False, "needs a C\\+\\+ compiler, and there is no /no/such/compiler"),
        ((7, 5), True, "needs SM80"),
        ((9, 0), False, "needs Triton"),
        ((9, 0), True, "needs a C compiler, and there is no /no/such/compiler"),
    ],
)
def test_what_compiling_lacks_is_named(monkeypatch, capability, has_triton, reason):
    FakeCuda(capability).install(monkeypatch)
    triton = SimpleNamespace(__spec__=ModuleSpec("triton", None), __version__="3.6")
    monkeypatch.setitem(sys.modules, "triton", triton if has_triton else None)
    for variable in ("CC", "CXX"):
        monkeypatch.setenv(variable, "/no/such/compiler")
    with pytest.raises(EngineError, match=reason):
        get_backend("torch", True).load([])
