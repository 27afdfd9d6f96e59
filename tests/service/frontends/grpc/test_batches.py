"""InferBatch and committed actions with a real policy, and draining."""

import signal
import time
from dataclasses import replace

import grpc
import numpy as np
import pytest

from evenstep_client.protocol import proto
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_client.v1 import policy_pb2_grpc
from tests.support import sleeping
from tests.support.cases import TINY_EDGE, TOLERANCE, case, relative_error
from tests.support.server import Server

EXAMPLE = case("edge-small-plain-prompt")


def request(**changes):
    return proto.request_to_proto(replace(request_from_dict(EXAMPLE.observation), **{"seed": EXAMPLE.seed} | changes))


def actions(response):
    return proto.reply_from_proto(response).actions


@pytest.fixture(scope="module")
def server():
    with Server("--checkpoint", TINY_EDGE, "--backend", "torch", *EXAMPLE.flags) as server:
        yield server


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield policy_pb2_grpc.PolicyServiceStub(channel)


def test_mixed_lengths_and_seeds_share_calls_and_each_equals_its_solo_answer(server, stub):
    words = [0, 1, 3, 8, 20, 35, 50, 2, 200, 5, 30, 0]
    requests = [request(prompt="lift " * count, seed=seed, num_steps=3 + seed % 3) for seed, count in enumerate(words)]
    results = stub.InferBatch(pb.InferBatchRequest(requests=[*requests, request()])).results
    metrics = server.metrics()
    assert metrics.total("evenstep_batch_rows_bucket", le="2.0") < metrics.total("evenstep_batch_rows_count")
    assert len({result.response.prompt_token_count for result in results}) >= 11
    for each, result in zip(requests, results, strict=False):
        assert relative_error(actions(result.response), actions(stub.Infer(each))) <= TOLERANCE
    assert relative_error(actions(results[-1].response), EXAMPLE.expected["actions"]) <= TOLERANCE
    assert server.metrics().total("evenstep_recompiles_total") == 0


def test_each_item_of_a_batch_fails_alone(stub):
    requests = [request(image=None), request(), request(num_steps=101)]
    missing, good, long = stub.InferBatch(pb.InferBatchRequest(requests=requests)).results
    assert (missing.error.code, missing.error.reason) == (3, "INVALID_INPUT")
    assert "observation/image" in missing.error.message and "num_steps" in long.error.message
    assert relative_error(actions(good.response), EXAMPLE.expected["actions"]) <= TOLERANCE


def test_a_streamed_chunk_begins_with_the_committed_actions(stub):
    committed = np.linspace(0, 0.5, 48).reshape(6, 8)
    (answer,) = stub.Stream(iter([pb.StreamRequest(step=40, request=request(committed_actions=committed))]))
    assert answer.step == 40
    np.testing.assert_allclose(actions(answer.response)[:6], committed, atol=1e-5)


@pytest.mark.slow
def test_sigterm_answers_the_requests_in_flight_and_exits_cleanly():
    """The policy only sleeps, since on a busy machine a real one could outlast the grace."""
    with Server(command=sleeping.command(5, 0.05)) as doomed, grpc.insecure_channel(doomed.grpc_address) as channel:
        stub = policy_pb2_grpc.PolicyServiceStub(channel)
        calls = [stub.Infer.future(request()) for _ in range(4)]
        while doomed.metrics().total("evenstep_queued_requests") + sum(call.done() for call in calls) < len(calls):
            time.sleep(0.01)
        doomed.process.send_signal(signal.SIGTERM)
        assert [len(call.result().actions) for call in calls] == [32] * 4
        assert doomed.process.wait(30) == 0
