"""The calls that the torch backend makes on a GPU. tests/engines/backends/test_torch_cuda.py checks their numbers."""

import gc
import sys
from contextlib import closing

import pytest
import torch

from evenstep_engines.backends import cuda, get_backend
from evenstep_engines.errors import EngineError
from evenstep_engines.observer import Observer
from evenstep_policy.graphs import Shape
from tests.null_gpu import card
from tests.null_gpu.small_policy import EXAMPLE, load


def test_hot_shapes_are_captured_once_and_replayed_with_one_call_always_queued(tmp_path):
    before = card.counts()
    loaded = load(tmp_path)
    policy, plan, started = loaded.policy, loaded.graphs.plan, card.counts()
    hot = [shape for shape in plan.shapes() if plan.is_hot(shape)]
    assert (started - before).captures == len(hot) < len(plan.shapes())
    observation = EXAMPLE.typed_observation
    job, queued = policy.prepare(observation, EXAMPLE.seed), [started.replays] * 2
    while not job.done:
        policy.step([job])
        queued.append(card.counts().replays)
        assert card.counts().awaited_replays == queued[-3]  # the call before last, and no further
    served, in_all = card.counts() - started, card.counts() - before
    assert (served.captures, served.host_syncs, served.replays) == (0, 0, len(queued) - 2)
    assert in_all.pinned_bytes and (in_all.illegal_calls, in_all.default_stream_replays) == (0, 0)
    loaded.close()


def test_closing_waits_for_the_queue_and_gives_the_memory_back(tmp_path):
    def held():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # torch keeps one for each stream
        return torch.cuda.memory_allocated()

    before, loaded = held(), load(tmp_path)
    graphs, shape = loaded.graphs, loaded.graphs.plan.shapes("denoise")[0]
    del loaded  # and with it the policy's own tensors
    graphs.run(shape, graphs.specs["denoise"].zeros(shape, "cuda"))
    assert card.counts().awaited_replays < card.counts().replays and held() > before
    on_card = card.memory().used_bytes
    graphs.engine.close()
    assert card.counts().awaited_replays == card.counts().replays
    assert held() == before and card.memory().used_bytes < on_card


def test_reloading_again_and_again_takes_no_more_memory(tmp_path):
    serving, held = load(tmp_path), []
    for _ in range(4):
        old, serving = serving, load(tmp_path)
        old.close()
        del old
        gc.collect()
        held.append(torch.cuda.memory_allocated())
    serving.close()
    assert held == held[:1] * 4


def test_an_unwarmed_shape_a_capture_and_a_triton_compile_each_count_as_a_recompile(tmp_path):
    class Recompiles(Observer):
        count = 0

        def recompiled(self, shape):
            self.count += 1

    def counted(shape, **changed):
        before = observer.count
        graphs.run(shape, graphs.specs["denoise"].zeros(shape, "cuda") | changed)
        return observer.count - before

    with closing(load(tmp_path)) as loaded:
        graphs, shapes = loaded.graphs, loaded.graphs.plan.shapes("denoise")
        graphs.observers.append(observer := Recompiles())
        hot, long, unplanned = shapes[0], shapes[-1], Shape("denoise", 1, 4001)
        assert graphs.plan.is_hot(hot) and not graphs.plan.is_hot(long)
        before = cuda.specialisations.count
        assert [counted(shape) for shape in (hot, long, unplanned, unplanned)] == [0, 0, 1, 0]
        assert cuda.specialisations.count == before
        del graphs.engine.own._calls[hot]
        assert [counted(hot), counted(hot)] == [1, 0]
        size = graphs.specs["denoise"].inputs(long)["rope_cos"].shape
        unaligned = torch.zeros(torch.Size(size).numel() + 1, device="cuda")[1:].view(size)
        assert [counted(long, rope_cos=unaligned), counted(long, rope_cos=unaligned)] == [1, 0]


def test_a_start_a_request_and_fp8_import_neither_dynamo_nor_inductor(tmp_path):
    code = f"""
import sys
from dataclasses import replace
from pathlib import Path
from evenstep_engines.backends import get_backend
from evenstep_policy.cosmos3.model.quantised import layer_paths
from tests.null_gpu.small_policy import EXAMPLE, load
loaded = load(Path({str(tmp_path)!r}))
loaded.policy.infer(EXAMPLE.typed_observation, 0)
spec = replace(loaded.graphs.specs["denoise"], scales=dict.fromkeys(layer_paths(1), 1.0))
get_backend("torch").load([(spec, Path())]).prepare(spec.plan.shapes("denoise")[0])
print([name for name in ("torch._dynamo", "torch._inductor", "triton") if name in sys.modules])
"""
    assert card.run_python(code) == "['triton']\n"


def test_each_path_has_its_own_identity_and_default(monkeypatch):
    def describe(label):
        backend = get_backend(label)
        return backend.version(), backend.device_name(), backend.precisions[0], backend.is_eager

    on_gpu, uncompiled = describe("torch"), describe("torch-uncompiled")
    assert "fp8" in get_backend("torch").precisions
    assert on_gpu[1:] == uncompiled[1:] == ("Null GPU (SM90)", "bf16", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    eager = describe("torch")
    assert len({eager[0], on_gpu[0], uncompiled[0]}) == 3 and eager[2:] == ("fp32", True)


def test_an_older_card_has_no_fp8_and_one_without_bfloat16_is_refused():
    code = """
from evenstep_engines.backends import cuda, get_backend
print(get_backend("torch").precisions)
try:
    get_backend("torch").load([])
except Exception as error:
    print(repr(error))
"""
    assert card.run_python(code, NULL_GPU_SM="86") == "('bf16', 'fp16', 'fp32')\n"
    refusal = card.run_python(code, NULL_GPU_SM="75")
    assert "EngineError" in refusal and "needs SM80" in refusal


@pytest.mark.parametrize(
    ("has_triton", "reason"), [(False, "need Triton"), (True, "needs a C compiler, and there is no /no/such/compiler")]
)
def test_what_triton_lacks_is_named(monkeypatch, has_triton, reason):
    if not has_triton:
        monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("CC", "/no/such/compiler")
    with pytest.raises(EngineError, match=reason):
        get_backend("torch").load([])
    assert get_backend("torch-uncompiled").unavailable() is None
