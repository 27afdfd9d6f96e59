"""PolicyClient through a real socket, against a servicer that has no model."""

import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from evenstep_client import PolicyClient, PolicyError, _wire
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_client.v1 import policy_pb2_grpc

ACTIONS = np.arange(16, dtype=np.float32).reshape(2, 8)
OBSERVATION = {"prompt": "wave", _wire.IMAGE: np.zeros((5, 6, 3), np.uint8), _wire.JOINTS: [0] * 7, _wire.GRIPPER: 0}


class Recorder(policy_pb2_grpc.PolicyServiceServicer):
    def __init__(self):
        self.health = health.HealthServicer()
        self.requests, self.deadlines, self.failure = [], [], None

    def Infer(self, request, context):
        self.requests.append(request)
        self.deadlines.append(context.time_remaining())
        if self.failure:
            code, details, metadata = self.failure
            context.set_trailing_metadata(metadata)
            context.abort(code, details)
        return _wire.reply_to_proto(_wire.Reply(ACTIONS, "joint_pos", 15.0, 7, {"total": 0.5}, 40, 8, "print", "id"))

    def GetPolicyInfo(self, request, context):
        return pb.GetPolicyInfoResponse(family="edge", settings={"action_space": pb.ACTION_SPACE_END_EFFECTOR_POSE})


@pytest.fixture
def servicer():
    return Recorder()


@pytest.fixture
def client(servicer):
    server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.max_receive_message_length", _wire.MAX_MESSAGE_BYTES)])
    policy_pb2_grpc.add_PolicyServiceServicer_to_server(servicer, server)
    health_pb2_grpc.add_HealthServicer_to_server(servicer.health, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with PolicyClient(f"127.0.0.1:{port}") as connected:
        yield connected
    server.stop(None).wait()


def test_the_result_has_the_documented_keys(client):
    result = client.infer(OBSERVATION)
    np.testing.assert_array_equal(result.pop("actions"), ACTIONS, strict=True)
    assert result == {
        "action_space": "joint_pos",
        "rate_hz": 15.0,
        "seed": 7,
        "prompt_tokens": 40,
        "forward_passes": 8,
        "policy_fingerprint": "print",
        "request_id": "id",
        "server_timing": {"total_ms": 500.0, "infer_ms": 500.0},
    }


def test_options_left_out_are_the_servers_choice(client, servicer):
    client.infer(OBSERVATION)
    assert [field.name for field, _ in servicer.requests[0].ListFields()] == ["observation"]


def test_arguments_reach_the_server_and_override_the_dict(client, servicer):
    client.infer(OBSERVATION | {"seed": 5}, seed=0, timeout=100, num_steps=2, guidance=0, shift=3.5)
    (request,) = servicer.requests
    request.ClearField("observation")
    sampling = pb.SamplingOptions(num_steps=2, guidance=0, shift=3.5)
    assert request == pb.InferRequest(seed=0, time_budget={"seconds": 100}, sampling=sampling)
    assert servicer.deadlines[0] < 102  # gRPC rounds a deadline up


def test_a_picture_above_grpcs_default_limit_gets_through(client, servicer):
    client.infer(OBSERVATION | {_wire.IMAGE: np.zeros((1080, 1920, 3), np.uint8)})
    assert len(servicer.requests[0].observation.composite_image.raw.rgb) == 1080 * 1920 * 3


@pytest.mark.parametrize(
    ("name", "value"),
    [("seed", -1), ("seed", "1"), ("timeout", 0), ("timeout", 1e30), ("num_steps", 0), ("guidance", float("inf"))],
)
def test_a_bad_argument_is_refused_before_it_is_sent(client, servicer, name, value):
    with pytest.raises(PolicyError, match=f"^INVALID_ARGUMENT: {name}: got") as caught:
        client.infer(OBSERVATION, **{name: value})
    assert (caught.value.reason, servicer.requests) == ("INVALID_INPUT", [])


@pytest.mark.parametrize(
    ("metadata", "reason"), [([("evenstep-reason", "NOT_READY")], "NOT_READY"), ([], "UNAVAILABLE")]
)
def test_a_refusal_keeps_its_code_text_and_reason(client, servicer, metadata, reason):
    servicer.failure = (grpc.StatusCode.UNAVAILABLE, "café: still warming", metadata)
    with pytest.raises(grpc.RpcError) as caught:
        client.infer(OBSERVATION)
    error = pickle.loads(pickle.dumps(caught.value))  # as from a worker process
    assert (error.code(), error.details(), error.reason) == (grpc.StatusCode.UNAVAILABLE, "café: still warming", reason)
    servicer.failure = None
    assert client.infer(OBSERVATION)["seed"] == 7


def test_info_keeps_fields_that_are_false_or_unset(client):
    info = client.info()
    assert info["family"] == "edge"
    wanted = {"action_space": "midtrain", "use_state": False, "history_length": 0, "guidance_interval": None}
    assert {name: info["settings"][name] for name in wanted} == wanted


def test_waiting_ends_only_when_health_says_serving(client, servicer):
    servicer.health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
    with pytest.raises(PolicyError, match="not ready within 0.2 s") as caught:
        client.wait_until_ready(0.2)
    assert caught.value.reason == "NOT_READY"
    servicer.health.set("", health_pb2.HealthCheckResponse.SERVING)
    client.wait_until_ready(60)


def test_an_absent_server_is_an_error_and_not_a_hang():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # bound but not listening, so nothing else can take the port
        with PolicyClient(f"127.0.0.1:{reserved.getsockname()[1]}") as client:
            with pytest.raises(PolicyError, match="^UNAVAILABLE"):
                client.infer(OBSERVATION)
            with pytest.raises(PolicyError, match="it does not answer"):
                client.wait_until_ready(0.2)
