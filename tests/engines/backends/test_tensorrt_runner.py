"""The runner and `CudaDevice` against strict stand-ins, and the stand-ins against the real bindings."""

import inspect
import platform
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from evenstep_engines.backends.cuda import CudaDevice
from evenstep_engines.backends.tensorrt import BACKEND
from evenstep_engines.backends.tensorrt.bindings import Bindings, TensorRTError, find_bindings
from evenstep_engines.backends.tensorrt.builder import ENGINE_FILE
from evenstep_engines.backends.tensorrt.runner import RUNTIME_CACHE_FILE, TensorRTEngine
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.errors import EngineError, OutOfMemory
from evenstep_engines.startup.candidates import blamed_on
from evenstep_policy.graphs import Shape, TensorSpec
from tests.support import fake_cuda
from tests.support.fake_cuda import FakeCuda
from tests.support.fake_tensorrt import MIRRORED, SCRATCH_BYTES, FakeTensorRT
from tests.support.requirements import import_tensorrt_rtx
from tests.support.toy_cache import flip_byte

tensorrt_rtx = import_tensorrt_rtx()

PLAN = Cosmos3Plan()
HOT, RANGED = Shape("denoise", 2, 32), Shape("denoise", 1, 2048)


def toy_spec(graph, plan=PLAN, dtype=torch.bfloat16):
    def inputs(shape):
        keys = TensorSpec((2, shape.rows, shape.capacity + 1), dtype)
        return {"keys": keys, "lengths": TensorSpec((shape.rows,), torch.int64)}

    def outputs(shape):
        return {"sums": TensorSpec((shape.rows, shape.capacity + 1), torch.float32)}

    return SimpleNamespace(graph=graph, name=graph, plan=plan, inputs=inputs, outputs=outputs)


def toy_compute(shape, feed):
    assert feed["lengths"].min() >= 0, "ran on uninitialised memory"
    return {"sums": feed["keys"].float().sum(0) + feed["lengths"][:, None]}


def toy_feed(shape, seed=0):
    random = torch.Generator().manual_seed(seed)
    specs = toy_spec(shape.graph).inputs(shape)
    return {name: torch.randint(99, spec.shape, generator=random).to(spec.dtype) for name, spec in specs.items()}


@pytest.fixture
def gpu(monkeypatch):
    return FakeCuda().install(monkeypatch)


@pytest.fixture(params=["tensorrt", "tensorrt_rtx"])
def trt(request, gpu):
    return FakeTensorRT(request.param, gpu, map(toy_spec, SCRATCH_BYTES), toy_compute)


@pytest.fixture
def load(trt, tmp_path):
    for graph in trt.specs:
        (tmp_path / graph).mkdir()
        (tmp_path / graph / ENGINE_FILE).write_text(graph)

    def load(*specs):
        built = [(spec, tmp_path / spec.graph) for spec in specs or trt.specs.values()]
        return TensorRTEngine(Bindings(trt), CudaDevice(), built)

    return load


def test_after_warming_nothing_is_specialised_captured_or_allocated(gpu, trt, load):
    engine, shapes = load(), PLAN.shapes()
    for shape in shapes:
        engine.prepare(shape)
    hot = sum(map(PLAN.is_hot, shapes))
    assert (trt.specialised, gpu.captures, gpu.replays) == (shapes, hot, 0)
    allocations = set(gpu.allocations)

    calls = [(shape, toy_feed(shape, seed)) for seed, shape in enumerate(shapes + shapes[::-1])]
    with ThreadPoolExecutor(1) as other_thread:
        results = list(other_thread.map(lambda call: engine.run(*call), calls))

    # Compared only now, so a result that a later call overwrote would show.
    for (shape, feed), result in zip(calls, results, strict=True):
        assert torch.equal(result["sums"], toy_compute(shape, feed)["sums"])
    assert (trt.specialised, gpu.captures, gpu.replays) == (shapes, hot, 2 * hot)
    assert set(gpu.allocations) == allocations


def test_memory_is_one_scratch_and_the_largest_shape_of_each_tensor(gpu, trt, load):
    engine = load(trt.specs["prefill"], trt.specs["denoise"])
    keys, sums, lengths = 2 * 4099 * 2, 4099 * 4, 8
    free, total = gpu.mem_get_info()
    assert total - free == max(SCRATCH_BYTES.values()) + 2 * (keys + sums) + (1 + 4) * lengths
    assert len(trt.scratch_addresses) == 1
    assert len(trt.contexts) == len(PLAN.profiles("prefill") + PLAN.profiles("denoise"))
    engine.close()


def test_dropping_a_graph_frees_only_its_own_once_its_work_has_finished(gpu, trt, load):
    engine, kept = load(trt.specs["prefill"], trt.specs["denoise"]), PLAN.shapes("prefill")[0]
    engine.prepare(kept)
    engine.run(HOT, toy_feed(HOT))
    engine.drop("denoise")
    assert gpu.finished == gpu.launched and len(trt.contexts) == len(PLAN.profiles("prefill"))
    free, total = gpu.mem_get_info()
    assert total - free == max(SCRATCH_BYTES.values()) + 2 * 4099 * 2 + 4099 * 4 + 8
    assert torch.equal(engine.run(kept, toy_feed(kept))["sums"], toy_compute(kept, toy_feed(kept))["sums"])


def test_close_waits_for_queued_work_and_frees_everything(gpu, trt, load):
    engine = load()
    engine.run(HOT, toy_feed(HOT))
    assert gpu.finished < gpu.launched
    engine.close()
    assert gpu.finished == gpu.launched
    assert not gpu.allocations and not trt.contexts


def test_close_frees_and_releases_everything_even_if_waiting_fails(gpu, trt, load, monkeypatch):
    def fail(stream):
        raise RuntimeError("device lost")

    engine, held_at_release = load(), []
    engine.prepare(HOT)
    monkeypatch.setattr(fake_cuda.Stream, "synchronize", fail)
    monkeypatch.setattr(gpu, "empty_cache", lambda: held_at_release.append(len(gpu.allocations)))
    with pytest.raises(RuntimeError, match="device lost"):
        engine.close()
    assert held_at_release == [0] and not trt.contexts


def test_the_host_waits_only_for_the_call_before_last(gpu, load):
    engine = load()
    engine.prepare(HOT)
    queued = []
    for _ in range(4):
        engine.run(HOT, toy_feed(HOT))
        queued.append(gpu.launched - gpu.finished)
    assert queued == [1, 2, 2, 2]


def test_work_is_ordered_against_the_callers_stream(gpu):
    device, host = CudaDevice(), torch.arange(6.0).view(2, 3).T
    with device.on_stream():
        assert gpu.waits == [(device.stream_handle, 0)]
    assert gpu.waits[1:] == [(0, device.stream_handle)]
    uploaded = device.upload(host)
    assert torch.equal(uploaded, host) and uploaded.is_contiguous()
    assert (gpu.pinned, len(gpu.waits)) == (1, 4)


def test_an_unplanned_shape_runs_only_inside_a_profile(gpu, load):
    engine, inside = load(), Shape("denoise", 1, 1500)
    feed = toy_feed(inside)
    assert torch.equal(engine.run(inside, feed)["sums"], toy_compute(inside, feed)["sums"])
    assert gpu.captures == 0
    with pytest.raises(TensorRTError, match="denoise 2x1024 is in no optimization profile"):
        engine.prepare(Shape("denoise", 2, 1024))


@pytest.mark.parametrize(
    "method",
    [
        "deserialize_cuda_engine",
        "create_runtime_config",
        "create_runtime_cache",
        "set_runtime_cache",
        "create_execution_context",
        "set_optimization_profile_async",
        "set_tensor_address",
        "set_input_shape",
        "infer_shapes",
        "get_tensor_shape",
        "is_stream_capturable",
        "execute_async_v3",
    ],
)
def test_every_reported_failure_raises_with_its_reason(trt, load, method):
    trt.failing.add(method)
    if method in ("is_stream_capturable", "create_runtime_cache", "set_runtime_cache") and not trt.is_rtx:
        load().prepare(HOT)
        return
    with pytest.raises(TensorRTError, match=f"could not .*: {method} was told to fail$"):
        load().prepare(HOT)


@pytest.mark.parametrize("method", ["empty", "capture", "throttle"])
@pytest.mark.parametrize("kind", [RuntimeError, torch.OutOfMemoryError])
def test_what_torch_raises_is_one_line_too_and_a_lack_of_memory_is_known(load, monkeypatch, method, kind):
    def fail(*arguments):
        raise kind("two\nlines")

    monkeypatch.setattr(CudaDevice, method, fail)
    with pytest.raises(EngineError, match="^tensorrt could not start: [^\n]*$") as raised, blamed_on(BACKEND, "start"):
        load().run(HOT, toy_feed(HOT))
    assert isinstance(raised.value, OutOfMemory) == (kind is torch.OutOfMemoryError)


@pytest.mark.parametrize("reason", ["Cuda Runtime (out of memory)", "OutOfMemory (no further information)"])
def test_tensorrts_own_lack_of_memory_is_known_too(trt, reason):
    bindings = Bindings(trt)
    bindings.logger.log(tensorrt_rtx.ILogger.Severity.ERROR, reason)
    with pytest.raises(OutOfMemory, match="could not load it"):
        bindings.check(False, "load it")


def test_any_subset_of_graphs_runs_and_no_context_marks_its_kernels(trt, load):
    engine, feed = load(trt.specs["encode"], trt.specs["denoise"]), toy_feed(HOT)
    assert torch.equal(engine.run(HOT, feed)["sums"], toy_compute(HOT, feed)["sums"])
    assert {context.nvtx_verbosity for context in trt.contexts} == {tensorrt_rtx.ProfilingVerbosity.NONE}


@pytest.mark.parametrize("trt", ["tensorrt_rtx"], indirect=True)
def test_a_second_start_compiles_nothing_and_a_bad_runtime_cache_only_costs_time(trt, load, tmp_path):
    def compiled_by_a_start():
        trt.compiled.clear()
        engine = load()
        for shape in PLAN.shapes():
            engine.prepare(shape)
        engine.close()
        return trt.compiled

    cache = tmp_path / "prefill" / RUNTIME_CACHE_FILE
    assert compiled_by_a_start() == PLAN.shapes()
    assert compiled_by_a_start() == []
    flip_byte(cache)
    assert compiled_by_a_start() == PLAN.shapes("prefill")
    assert compiled_by_a_start() == []
    cache.unlink()
    cache.mkdir()  # so that even root can neither read nor write it
    assert compiled_by_a_start() == PLAN.shapes("prefill")
    trt.failing |= {"deserialize", "serialize"}
    assert compiled_by_a_start() == PLAN.shapes()


def test_a_failed_change_of_shape_does_not_spoil_the_next_call(trt, load):
    engine, feed = load(), toy_feed(RANGED)
    engine.prepare(RANGED)
    trt.failing.add("set_input_shape")
    with pytest.raises(TensorRTError):
        engine.prepare(Shape("denoise", 1, 1024))
    trt.failing.clear()
    assert torch.equal(engine.run(RANGED, feed)["sums"], toy_compute(RANGED, feed)["sums"])


def test_a_wrong_engine_is_refused(load, tmp_path):
    with pytest.raises(TensorRTError, match="has 13 profiles, the plan has 4"):
        load(toy_spec("denoise", Cosmos3Plan(max_rows=1)))
    with pytest.raises(TensorRTError, match="other inputs or outputs"):
        load(toy_spec("denoise", dtype=torch.float32))
    (tmp_path / "encode" / ENGINE_FILE).write_bytes(b"")
    with pytest.raises(TensorRTError, match="cannot read the engine"):
        load()


@pytest.mark.parametrize(
    ("capability", "tensorrt_version", "chosen", "reason"),
    [
        ((9, 0), "11.4.0", "tensorrt 11.4.0", None),
        ((8, 9), None, "tensorrt_rtx", None),
        ((8, 9), "10.13", "tensorrt_rtx", None),
        ((9, 0), None, "tensorrt_rtx", "does not support Stand-in GPU (SM90); install tensorrt 11"),
        ((7, 5), "11.4.0", "tensorrt 11.4.0", "has no bfloat16"),
        (None, "11.4.0", "tensorrt_rtx", "no CUDA GPU"),
    ],
)
def test_choice_of_bindings(gpu, monkeypatch, capability, tensorrt_version, chosen, reason):
    gpu.capability = capability
    module = SimpleNamespace(__name__="tensorrt", __version__=tensorrt_version, ILogger=tensorrt_rtx.ILogger)
    monkeypatch.setitem(sys.modules, "tensorrt", module if tensorrt_version else None)
    monkeypatch.setattr("evenstep_engines.backends.tensorrt.find_bindings", find_bindings.__wrapped__)
    assert BACKEND.version().startswith(chosen)
    assert reason in BACKEND.unavailable() if reason else BACKEND.unavailable() is None


@pytest.mark.parametrize("version", ["10.13.3.9", "11.4.0.106", "11.4.1.3", "11.5.0.1", None])
def test_a_jetson_is_told_the_one_release_that_supports_it(gpu, monkeypatch, version):
    gpu.capability = (11, 0)
    module = SimpleNamespace(__name__="tensorrt", __version__=version, ILogger=tensorrt_rtx.ILogger)
    monkeypatch.setattr(platform, "release", lambda: "6.8.12-tegra")
    monkeypatch.setitem(sys.modules, "tensorrt", module if version else None)
    monkeypatch.setattr("evenstep_engines.backends.tensorrt.find_bindings", find_bindings.__wrapped__)
    reason = BACKEND.unavailable()
    assert reason is None if version == "11.4.1.3" else "install the SBSA package of TensorRT 11.4.1" in reason


def test_missing_bindings_say_what_to_install(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    monkeypatch.setattr("evenstep_engines.backends.tensorrt.find_bindings", find_bindings.__wrapped__)
    with pytest.raises(TensorRTError, match="install tensorrt 11 or tensorrt-rtx"):
        BACKEND.load([])


def public_members(cls):
    return {name: member for name, member in vars(cls).items() if not name.startswith("_")}


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.mark.parametrize("stand_in", MIRRORED)
def test_the_stand_in_has_the_names_and_signatures_of_the_real_bindings(stand_in):
    for name, member in public_members(stand_in).items():
        real = getattr(getattr(tensorrt_rtx, stand_in.__name__), name)
        assert inspect.isfunction(member) != isinstance(real, property), name
        if inspect.isfunction(member):
            # pybind11 gives signatures only in docstrings, one line for each overload.
            overloads = re.findall(rf"^(?:\d+\. )?{name}\((self: .*)\) ->", real.__doc__, re.MULTILINE)
            assert ["self", *parameters(member)] in [re.findall(r"(?:^|, )(\w+): ", line) for line in overloads], name


@pytest.mark.parametrize("stand_in", [FakeCuda, fake_cuda.Stream, fake_cuda.Event, fake_cuda.CUDAGraph])
def test_the_stand_in_has_the_names_and_signatures_of_torch_cuda(stand_in):
    real = torch.cuda if stand_in is FakeCuda else getattr(torch.cuda, stand_in.__name__)
    for name, member in public_members(stand_in).items():
        if name not in ("install", "launch", "wait_for", "memory"):
            ours = parameters(member)
            assert parameters(getattr(real, name))[: len(ours)] == ours, name
