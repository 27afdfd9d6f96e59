"""Our answers against those of NVIDIA's policy server."""

import pytest
import torch

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from tests.support.cases import REAL_FRAMES, TOLERANCE, case, load_cases, relative_error

SMALL = case("edge-small")


def test_no_case_is_missing():
    assert len(load_cases()) == (31 if REAL_FRAMES.exists() else 27)


def on(backend, example):
    """ONNX Runtime builds and gates engines for each geometry. Those of edge-small serve many other tests too."""
    if backend == "onnxruntime":
        is_shared = (example.checkpoint, example.settings) == (SMALL.checkpoint, SMALL.settings)
        marks = [] if is_shared else [pytest.mark.system]
    else:
        marks = [] if "resolution" in example.settings else [pytest.mark.slow]  # at full size, each takes seconds
    return pytest.param(example, backend, marks=marks, id=f"{example.name}-{backend}")


@pytest.mark.parametrize(
    ("example", "backend"), [on(backend, example) for example in load_cases() for backend in ("torch", "onnxruntime")]
)
def test_the_answer_is_nvidias(example, backend, engine_cache):
    options = EngineOptions(backend, "fp32", engine_cache)
    policy = load_policy(example.checkpoint, example.settings, options, warm=False).policy
    job = policy.prepare(example.typed_observation, example.seed)
    promised, shapes = policy.remaining_shapes(job), []
    while not job.done:
        shapes.append(policy.step([job]).shape)

    assert job.caption == example.expected["caption"]
    assert list(job.tokens) == example.expected["token_ids"]
    assert job.trajectory.timesteps_run == example.expected["denoiser_timesteps"]
    assert relative_error(policy.finish(job).actions, example.expected["actions"]) <= TOLERANCE
    if example.expected["caption"]:  # otherwise one prefill serves both branches
        assert shapes == promised


@pytest.mark.parametrize("name", ["edge-resized-image", "edge-tier-256"])
def test_the_canvas_does_not_depend_on_the_number_of_threads(name, engine_cache):
    example, threads, canvases = case(name), torch.get_num_threads(), set()
    policy = load_policy(
        example.checkpoint, example.settings, EngineOptions("torch", None, engine_cache), warm=False
    ).policy
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            canvases.add(policy.prepare(example.typed_observation, 0).canvas.tobytes())
    finally:
        torch.set_num_threads(threads)
    assert len(canvases) == 1
