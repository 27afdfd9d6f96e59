"""Our kernels in real CUDA graphs. It imports nothing that a machine with only torch would lack."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from evenstep_engines.backends import get_backend
from evenstep_engines.backends.cuda import specialisations
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.observer import Observer, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_engines.startup.sharing import Shared
from evenstep_policy.cosmos3.checkpoint.synthetic import tiny_checkpoint
from evenstep_policy.cosmos3.model.quantised import layer_paths
from evenstep_policy.observation import Observation
from evenstep_policy.settings import MAX_PROMPT_TOKENS
from tests.support.parity import compare

pytestmark = pytest.mark.gpu

SMALL = {"resolution": "128x96", "image_height": 96, "image_width": 128}


def observe(words):
    image = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    return Observation(
        "go " * words, image, state={"joint_position": np.zeros((1, 7)), "gripper_position": np.zeros((1, 1))}
    )


def load(folder, seed=0, shared=None):
    options = EngineOptions("torch", cache_dir=folder, max_rows=2, prompt_buckets=(256,))
    return load_policy(tiny_checkpoint(seed), SMALL, options, shared=shared)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    policy = load(tmp_path_factory.mktemp("cache"))
    yield policy
    policy.close()


def test_bfloat16_is_the_default_and_passes_the_gate(loaded):
    assert (loaded.precision, loaded.graphs.device.type) == ("bf16", "cuda")
    assert [verdict.passed for verdict in loaded.verdicts.values()] == [True] * 3


def test_new_prompt_lengths_compile_nothing_on_another_thread(loaded):
    with ThreadPoolExecutor(1) as device_thread:
        chunks = list(device_thread.map(lambda words: loaded.policy.infer(observe(words), 0), range(1, 450, 30)))
        assert device_thread.submit(lambda: specialisations.count).result() == 0
    assert len({chunk.actions.tobytes() for chunk in chunks}) == 15


@pytest.mark.parametrize("words", [7, 700], ids=["captured", "long"])
def test_no_step_waits_for_its_own_result(loaded, words):
    job = loaded.policy.prepare(observe(words), 0)
    torch.cuda.set_sync_debug_mode("error")  # waiting for an event, as `throttle` does, is allowed
    try:
        while not job.done:
            loaded.policy.step([job])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(loaded.policy.finish(job).actions).all()


def test_a_second_policy_leaves_the_first_as_it_was(loaded, tmp_path):
    first = loaded.policy.infer(observe(3), 0).actions
    other = load(tmp_path, seed=1)
    assert not np.allclose(other.policy.infer(observe(3), 0).actions, first)
    other.close()
    np.testing.assert_array_equal(loaded.policy.infer(observe(3), 0).actions, first)


def test_a_borrower_answers_the_same_once_its_lenders_memory_is_reused(tmp_path):
    lender = load(tmp_path, shared=(shared := Shared()))
    expected = lender.policy.infer(observe(3), 0).actions
    borrower = load(tmp_path, shared=shared)
    lender.close()
    borrower.policy.cache.clear()  # so that the borrowed text tower runs
    others = [torch.full((2**22,), 7.0, device="cuda") for _ in range(16)]
    np.testing.assert_array_equal(borrower.policy.infer(observe(3), 0).actions, expected)
    assert all((each == 7).all() for each in others)
    borrower.close()


@pytest.mark.parametrize("precision", ["fp16", "fp32", "fp8"])
def test_other_precisions_pass_the_gate(loaded, precision):
    backend = get_backend("torch")
    if precision not in backend.precisions:
        pytest.skip(f"this GPU has no {precision}")
    spec = replace(
        loaded.graphs.specs["denoise"], plan=Cosmos3Plan(buckets=(), max_rows=1, batched_up_to=MAX_PROMPT_TOKENS)
    )
    if precision == "fp8":
        spec = replace(spec, scales=dict.fromkeys(layer_paths(spec.checkpoint.config.num_hidden_layers), 0.125))
    else:
        spec = replace(spec, precision=precision)
    engine = backend.load([(spec, Path())])
    verdict = compare(engine, spec, Observer(), run_here)
    engine.close()
    assert verdict.passed, verdict.worst
