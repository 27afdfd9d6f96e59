"""The answers of NVIDIA's policy server, through a socket, from servers with every policy setting at its default."""

import pytest

from evenstep_client import PolicyClient
from tests.support.cases import TINY_EDGE, TINY_NANO, TOLERANCE, load_cases, relative_error
from tests.support.server import QUICK_TORCH, Server


def default_cases(checkpoint):
    examples = [example for example in load_cases() if example.checkpoint == checkpoint and not example.settings]
    assert examples
    return pytest.mark.parametrize("example", examples, ids=lambda example: example.name)


@pytest.fixture(scope="module")
def edge(engine_cache):
    without_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    with (
        Server("--checkpoint", TINY_EDGE, cache_dir=engine_cache, env=without_gpu) as server,
        PolicyClient(server.grpc_address) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def nano():
    with Server("--checkpoint", TINY_NANO, *QUICK_TORCH) as server, PolicyClient(server.grpc_address) as client:
        yield client


def check(client, example):
    reply = client.infer(example.observation, seed=example.seed)
    assert relative_error(reply["actions"], example.expected["actions"]) <= TOLERANCE
    assert reply["prompt_tokens"] == len(example.expected["token_ids"])
    assert reply["forward_passes"] == len(example.expected["denoiser_timesteps"])
    assert (reply["seed"], reply["action_space"], reply["rate_hz"]) == (example.seed, "joint_pos", 15)


@pytest.mark.system
def test_the_default_backend_without_a_gpu_is_onnxruntime(edge):
    assert edge.info()["backend"] == "onnxruntime"


@default_cases(TINY_EDGE)
@pytest.mark.system
def test_edge_answers_as_nvidias_server_does(edge, example):
    check(edge, example)


@pytest.mark.slow
@default_cases(TINY_NANO)
def test_nano_answers_as_nvidias_server_does(nano, example):
    check(nano, example)
