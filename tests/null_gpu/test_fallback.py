"""Each step of `auto`'s chain on a GPU, provoked by the errors that torch really raises there."""

import json
import subprocess
import sys

import pytest
import torch

from evenstep_engines import backends
from evenstep_engines.backends import torch as torch_backend
from evenstep_engines.backends.cuda import CudaDevice
from evenstep_engines.backends.torch import gpu_module
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup import candidates
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.graphs import Shape
from tests.null_gpu import card
from tests.support.cases import TINY_EDGE, case
from tests.support.server import environment

EXAMPLE = case("edge-small")
CHAIN = ["tensorrt", "tensorrt-opset20", "torch", "torch-uncompiled"]


def spoil_the_capture():
    if torch.cuda.is_current_stream_capturing():
        torch.zeros(1, device="cuda").item()


def run_out_of_memory():
    hoard = []
    while True:
        hoard.append(torch.empty(2**28, dtype=torch.uint8, device="cuda"))


class StandIn(torch_backend.TorchBackend):
    """For TensorRT, which cannot use the null GPU, and for any backend that is to fail."""

    def __init__(self, label, fault):
        super().__init__(uses_triton=False)
        self.label, self._fault = label, fault

    def load(self, built):
        engine = super().load(built)
        denoise = engine._graphs["denoise"].module
        engine._graphs["denoise"].module = lambda feed: (self._fault(built), denoise(feed))[1]
        return engine


class Fallbacks(Observer):
    def __init__(self):
        self.seen = []

    def fell_back(self, backend, reason):
        self.seen.append(backend)


def serve(monkeypatch, folder, faults):
    """The policy that `auto` ends with, once it has answered, and the backends that were given up."""
    stand_ins = {label: StandIn(label, faults.get(label, lambda _: None)) for label in {*CHAIN[:2], *faults}}
    monkeypatch.setattr(candidates, "get_backend", lambda label: stand_ins.get(label) or backends.get_backend(label))
    observer, options = Fallbacks(), EngineOptions(cache_dir=folder, max_rows=1, prompt_buckets=(256,), kernels="stock")
    with card.memory_limit(card.memory().used_bytes + 2**31):
        loaded = load_policy(EXAMPLE.checkpoint, EXAMPLE.settings, options, observer)
        assert loaded.policy.infer(EXAMPLE.typed_observation, EXAMPLE.seed).actions.shape[1] == 8
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        assert torch.cuda.mem_get_info()[0] > 2**30, "a failed backend kept its memory"
    return loaded, observer.seen


@pytest.mark.parametrize("fault", [spoil_the_capture, run_out_of_memory])
@pytest.mark.parametrize("failing", [1, 2, 3], ids=CHAIN[:3])
def test_the_next_backend_answers(failing, fault, monkeypatch, tmp_path, caplog):
    loaded, given_up = serve(monkeypatch, tmp_path, dict.fromkeys(CHAIN[:failing], lambda _: fault()))
    assert (given_up, loaded.backend) == (CHAIN[:failing], CHAIN[failing])
    last = [record.message for record in caplog.records if record.levelname == "ERROR"][-1]
    assert last.startswith(f"FALLING BACK from {CHAIN[failing - 1]} to {CHAIN[failing]}: ") and "\n" not in last
    assert ("ran out of memory" in last) == (fault is run_out_of_memory)
    loaded.close()


def test_random_numbers_can_be_drawn_after_a_spoiled_capture():
    gpu = CudaDevice()
    with pytest.raises(RuntimeError, match="capture"), gpu.on_stream():
        gpu.capture(spoil_the_capture)
    assert torch.randn(4, device="cuda").shape == (4,)


def test_when_every_backend_runs_out_of_memory_the_text_tower_is_offloaded(monkeypatch, tmp_path):
    def unless_offloaded(built):
        if any(spec.graph == "prefill" for spec, _ in built):
            run_out_of_memory()

    loaded, given_up = serve(monkeypatch, tmp_path, dict.fromkeys(CHAIN, unless_offloaded))
    assert (given_up, loaded.backend, loaded.graphs.specs["prefill"].offloaded) == (CHAIN, "tensorrt", True)
    loaded.close()


def test_without_triton_or_a_compiler_nothing_is_compiled(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "/no/such/compiler")
    monkeypatch.setattr(torch, "compile", None)
    options = EngineOptions(cache_dir=tmp_path, max_rows=1, prompt_buckets=(256,), kernels="stock")
    loaded = load_policy(EXAMPLE.checkpoint, EXAMPLE.settings, options)
    before = card.counts()
    loaded.policy.infer(EXAMPLE.typed_observation, EXAMPLE.seed)
    assert loaded.backend == "torch-uncompiled" and (card.counts() - before).replays
    timed = loaded.graphs.timer.take_finished()
    assert timed[0][0] == Shape("encode") and all(seconds > 0 for _, seconds in timed)
    loaded.close()


def test_weights_are_uploaded_on_a_stream_that_no_request_waits_for(monkeypatch, tmp_path):
    uploaded = []

    def counted(spec, *more):
        before = card.counts()
        module = gpu_module(spec, *more)
        uploaded.append((card.counts() - before).default_stream_upload_bytes)
        return module

    monkeypatch.setattr(torch_backend, "gpu_module", counted)
    options = EngineOptions("torch-uncompiled", cache_dir=tmp_path, max_rows=1, prompt_buckets=(256,))
    load_policy(EXAMPLE.checkpoint, EXAMPLE.settings, options, warm=False).close()
    assert uploaded == [0, 0, 0]


def test_doctor_names_the_card_the_backend_and_what_would_fix_the_others():
    command = [sys.executable, "-m", "evenstep_service", "doctor", "--json", "--checkpoint", TINY_EDGE]
    variables = environment({"NULL_GPU_MIB": "4", "NULL_GPU_SM": "89", "CC": "/no/such/compiler"})
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    report = json.loads(result.stdout)
    assert (report["gpu"]["compute_capability"], report["gpu"]["memory_bytes"]) == ("8.9", 4 * 2**20)
    assert (report["backend"], list(report["backends"])) == ("torch-uncompiled", CHAIN)
    problems = [(each["severity"], each["problem"].partition(":")[0], each["fix"]) for each in report["problems"]]
    assert problems[:2] == [
        ("warning", "tensorrt, tensorrt-opset20", "pip install '.[tensorrt]'"),
        ("warning", "torch", "apt-get install gcc"),
    ]
    assert problems[2][:2] == ("error", "GPU memory") and result.returncode == 1
