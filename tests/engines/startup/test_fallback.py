"""Whatever a backend raises, the next one serves. tests/null_gpu has the same for the GPU's chain."""

import logging
import shutil

import pytest
import torch

from evenstep_engines import memory
from evenstep_engines.backends import cuda, get_backend
from evenstep_engines.backends.base import Backend
from evenstep_engines.backends.torch import TorchBackend
from evenstep_engines.build_spec import make_build_spec
from evenstep_engines.errors import EngineError, OutOfMemory
from evenstep_engines.family import open_family
from evenstep_engines.memory import DoesNotFit, graph_weight_bytes
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.candidates import Candidate, start_first
from evenstep_engines.startup.launch import Launcher
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.checkpoint.synthetic import synthetic_checkpoint
from evenstep_policy.errors import CheckpointError
from tests.support.cases import TINY_EDGE, TINY_NANO, TOLERANCE, case, load_cases, relative_error

EXAMPLE = case("edge-small")
SMALL_PLAN = {"max_rows": 2, "prompt_buckets": (256,)}
ERRORS = [RuntimeError("CUDA error:\nan unknown error"), torch.OutOfMemoryError("Tried to allocate 2 GiB")]


class Failing(Backend):
    """Eager torch under another name, which raises `error` at one stage."""

    name = label = "onnxruntime"
    precisions, builds, is_eager = ("fp32",), False, False

    def __init__(self, stage, error):
        self._stage, self._error, self.closed = stage, error, False

    def reach(self, stage):
        if stage == self._stage:
            raise self._error

    def unavailable(self):
        return None

    def version(self):
        self.reach("start")
        return "failing"

    def load(self, built):
        self.reach("load its engines")
        engine = TorchBackend().load(built)
        engine.prepare = lambda shape: self.reach("get through the parity gate")
        engine.close = self.close
        return engine

    def close(self):
        self.closed = True
        raise RuntimeError("nor can it close")


@pytest.mark.slow
@pytest.mark.parametrize("error", ERRORS, ids=["RuntimeError", "out of memory"])
@pytest.mark.parametrize("stage", ["start", "load its engines", "get through the parity gate"])
def test_any_error_is_one_line_and_under_auto_the_next_backend_answers(stage, error, monkeypatch, tmp_path, caplog):
    failing = Failing(stage, error)
    monkeypatch.setattr("evenstep_engines.backends.onnxruntime.BACKEND", failing)
    with pytest.raises(OutOfMemory if error is ERRORS[1] else EngineError) as raised:
        load_policy(TINY_EDGE, EXAMPLE.settings, EngineOptions("onnxruntime", cache_dir=tmp_path, **SMALL_PLAN))
    assert str(raised.value).startswith(f"onnxruntime could not {stage}: ") and "\n" not in str(raised.value)
    assert failing.closed == stage.endswith("gate")

    loaded = load_policy(TINY_EDGE, EXAMPLE.settings, EngineOptions(cache_dir=tmp_path, **SMALL_PLAN), warm=False)
    actions = loaded.policy.infer(EXAMPLE.typed_observation, EXAMPLE.seed).actions
    assert loaded.backend == "torch" and relative_error(actions, EXAMPLE.expected["actions"]) <= TOLERANCE
    loud = [record.message for record in caplog.records if record.levelno == logging.ERROR]
    assert loud == [f"FALLING BACK from onnxruntime to torch: {raised.value}"]


def test_a_lost_gpu_names_the_backend_to_restart_with(monkeypatch):
    def load(candidate):
        raise RuntimeError("an illegal memory access was encountered")

    candidates = [Candidate(get_backend(label), EngineOptions()) for label in ("torch", "torch-uncompiled")]
    monkeypatch.setattr(cuda, "is_lost", lambda: True)
    with pytest.raises(EngineError, match="illegal memory access.*start with --backend torch-uncompiled$"):
        start_first(candidates, load, Observer())


@pytest.mark.slow
def test_too_little_memory_is_refused_before_anything_is_built(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "available_host_bytes", lambda: 8 * 2**30)
    checkpoint, options = synthetic_checkpoint("edge"), EngineOptions(cache_dir=tmp_path)
    build = make_build_spec(open_family(checkpoint, {}), options, get_backend("onnxruntime"), None)
    with pytest.raises(DoesNotFit, match=r"^the model needs about 1\d\.\d GiB of memory, and 8.0 GiB is free$"):
        Launcher(Observer()).launch(build)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("folder", [TINY_EDGE, TINY_NANO], ids=["edge", "nano"])
def test_the_estimate_counts_the_weights_that_each_graph_holds(folder):
    checkpoint = open_checkpoint(folder)
    for spec in open_family(checkpoint, {}).specs(EngineOptions(), get_backend("torch"), None):
        held = sum(buffer.nbytes for buffer in spec.module().buffers())
        assert graph_weight_bytes(spec) == pytest.approx(held, rel=0.05), spec.graph


@pytest.mark.parametrize("example", load_cases(), ids=lambda example: example.name)
@pytest.mark.system
def test_offloading_the_text_tower_leaves_the_conformance_cases_passing(example, tmp_path):
    options = EngineOptions("torch", cache_dir=tmp_path, offload_text=True)
    loaded = load_policy(example.checkpoint, example.settings, options, warm=False)
    assert type(loaded.graphs.engine.own.modules["prefill"]).__name__ == "StreamedTower"
    actions = loaded.policy.infer(example.typed_observation, example.seed).actions
    assert relative_error(actions, example.expected["actions"]) <= TOLERANCE
    loaded.close()


@pytest.mark.slow
def test_an_offloaded_text_tower_is_not_built_and_passes_the_gate_beside_engines(engine_cache):
    options = EngineOptions("onnxruntime", cache_dir=engine_cache, offload_text=True)
    loaded = load_policy(TINY_EDGE, EXAMPLE.settings, options, warm=False)
    assert loaded.identities["prefill"]["backend_version"].endswith("offloaded") and loaded.verdicts["prefill"].passed
    actions = loaded.policy.infer(EXAMPLE.typed_observation, EXAMPLE.seed).actions
    assert relative_error(actions, EXAMPLE.expected["actions"]) <= TOLERANCE


@pytest.mark.slow
def test_a_checkpoint_that_goes_during_a_build_is_no_fault_of_the_backend(tmp_path):
    folder, fallbacks = shutil.copytree(TINY_EDGE, tmp_path / "step", copy_function=shutil.copyfile), []

    class Trainer(Observer):
        def progress(self, phase, done, total):
            if phase == "building engines":
                (folder / "vae/diffusion_pytorch_model.safetensors").unlink(missing_ok=True)

        def fell_back(self, backend, reason):
            fallbacks.append(backend)

    with pytest.raises(CheckpointError, match=r"cannot read .*vae"):
        load_policy(folder, {}, EngineOptions(cache_dir=tmp_path / "cache"), Trainer())
    assert not fallbacks and not (tmp_path / "cache/failures").exists()
