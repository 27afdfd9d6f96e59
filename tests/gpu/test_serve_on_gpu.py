"""The main job: `evenstep serve` at Edge's width, with default flags, answers robots through gRPC.

A real GPU checks the actions and gives the time. The null GPU, where every result is zero, counts the calls.
"""

import json
import math
import shutil
import statistics
import time
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from evenstep_engines.cosmos3.graphs import graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.observer import Observer
from evenstep_engines.runner import GraphRunner
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.checkpoint.weights import SINGLE_FILE
from evenstep_policy.cosmos3.checkpoint import schema
from evenstep_policy.cosmos3.checkpoint.synthetic import PUBLISHED, PUBLISHED_VAE, RandomWeights
from evenstep_policy.cosmos3.kv_cache import PromptCache
from evenstep_policy.cosmos3.policy import Cosmos3Policy, policy_geometry
from evenstep_policy.cosmos3.tokenizer import load_tokenizer
from tests.null_gpu import card

pytestmark = pytest.mark.gpu

LAYERS = 2
EXTRA_WORDS = (*range(13), 100, 600, 3000)
SYNCS_AFTER_THE_LAST_PASS = 3  # the scheduler waits for the engine's stream and its own, then reads the actions


@pytest.fixture(scope="module")
def cases():
    """Imported late, because this folder must load where there is little more than torch."""
    for needed in ("PIL", "grpc", "typer", "prometheus_client"):
        pytest.importorskip(needed)
    from tests.support import cases

    return cases


@pytest.fixture(scope="module")
def example(cases, tmp_path_factory):
    """A real DROID frame, or else a drawn one, and random weights of Edge's width with the toy tokenizer."""
    folder = tmp_path_factory.mktemp("edge-width") / "checkpoint"
    shutil.copytree(cases.TINY_EDGE, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = replace(PUBLISHED["edge"], num_hidden_layers=LAYERS, vocab_size=512)
    for part, fields, shapes in (
        ("transformer", asdict(config) | {"rope_axes_dim": config.mrope_section}, schema.transformer_shapes(config)),
        ("vae", asdict(PUBLISHED_VAE), schema.encoder_shapes(PUBLISHED_VAE)),
    ):
        weights = RandomWeights(shapes, seed=0)
        (folder / part / "config.json").write_text(json.dumps(fields))
        save_file({name: weights.read(name) for name in shapes}, folder / part / SINGLE_FILE)
    name = "edge-droid-composite" if cases.REAL_FRAMES.exists() else "edge-default"
    yield replace(cases.case(name), checkpoint=folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def served(example, tmp_path_factory):
    """The frame with its own prompt, then with 15 longer ones."""
    from evenstep_client import PolicyClient
    from tests.support.server import Server

    folder = tmp_path_factory.mktemp("served")
    counters, observation, requests = folder / "counters", example.observation, []

    def counts():
        return card.counts(counters) if card.ON_NULL_GPU else None

    caches = {"EVENSTEP_CACHE_DIR": str(folder / "engines"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    env = caches | {"NULL_GPU_COUNTERS": str(counters)}
    with (
        Server("--checkpoint", example.checkpoint, env=env, timeout=540) as server,
        PolicyClient(server.grpc_address) as client,
    ):
        for words in EXTRA_WORDS:
            prompt = observation["prompt"] + " the" * words
            before, started = counts(), time.perf_counter()
            answer = client.infer(observation | {"prompt": prompt}, seed=example.seed)
            seconds = time.perf_counter() - started
            requests.append(SimpleNamespace(answer=answer, seconds=seconds, before=before, after=counts()))
        return SimpleNamespace(requests=requests, metrics=server.metrics(), log=server.log, folder=folder)


def test_a_frame_and_15_new_prompt_lengths_are_answered_with_no_recompile(served):
    assert f"torch, bf16, on {torch.cuda.get_device_name()}" in served.log and "FALLING BACK" not in served.log
    answers = [request.answer for request in served.requests]
    assert all(answer["actions"].shape == (32, 8) and np.isfinite(answer["actions"]).all() for answer in answers)
    lengths = {answer["prompt_tokens"] for answer in answers}
    assert len(lengths) == 16 and min(lengths) <= Cosmos3Plan().batched_up_to < max(lengths)
    assert served.metrics.total("evenstep_requests_total", code="OK") == 16
    assert served.metrics.total("evenstep_recompiles_total") == 0


def test_inductors_cache_stays_empty(served):
    assert not [path for path in (served.folder / "inductor").rglob("*") if path.is_file()]


@pytest.mark.skipif(not card.ON_NULL_GPU, reason="only the null GPU counts calls")
def test_a_request_replays_graphs_and_waits_only_after_its_last_pass(served):
    for request in served.requests:
        counted, answer, syncs = request.after - request.before, request.answer, SYNCS_AFTER_THE_LAST_PASS
        prefills = math.ceil(answer["prompt_tokens"] / Cosmos3Plan().prefill_chunk)
        if prefills > 2:  # bulk work, whose encode, prefills and passes each end before a robot's step could begin
            syncs += 2 * (prefills + answer["forward_passes"])
        assert (counted.host_syncs, counted.captures) == (syncs, 0) and counted.replays > 0
    whole_run = served.requests[-1].after
    assert whole_run.captures > 0 == whole_run.illegal_calls == whole_run.default_stream_replays


def eager_actions(example, precision):
    """From the plain modules, with no kernel of ours and no capture."""
    checkpoint = open_checkpoint(example.checkpoint)
    settings = checkpoint.resolve_settings({})
    geometry = policy_geometry(checkpoint.config, settings)
    specs = [
        graph_spec(graph, checkpoint, geometry, Cosmos3Plan(), precision) for graph in ("encode", "prefill", "denoise")
    ]
    modules = {spec.graph: spec.module("cuda") for spec in specs}
    engine = SimpleNamespace(
        device=torch.device("cuda"), upload=torch.Tensor.cuda, run=lambda shape, feed: modules[shape.graph](feed)
    )
    graphs = GraphRunner(engine, specs, Observer())
    policy = Cosmos3Policy(checkpoint.config, settings, load_tokenizer(checkpoint), graphs, PromptCache(0))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return policy.infer(example.typed_observation, example.seed).actions


def test_the_actions_are_as_close_to_float32_as_bfloat16_allows(cases, example, served, record_testsuite_property):
    exact, eager = eager_actions(example, "fp32"), eager_actions(example, "bf16")
    if card.ON_NULL_GPU:
        pytest.skip("the references run, but the null GPU has no numbers to compare")
    first, *later = served.requests
    error, eager_error = (cases.relative_error(actions, exact) for actions in (first.answer["actions"], eager))
    measured = {
        "observation": example.name,
        "layers": LAYERS,
        "error": error,
        "eager_error": eager_error,
        "first_request_seconds": first.seconds,
        "new_prompt_seconds": statistics.median(request.seconds for request in later),
    }
    for name, value in measured.items():
        record_testsuite_property(name, json.dumps(value))  # for the report of `make gpu-check`
    assert error <= 3 * eager_error
