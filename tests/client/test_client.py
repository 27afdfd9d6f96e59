"""PolicyClient through a real socket, against a servicer that has no model."""

import io
import pickle
import socket
import subprocess

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2
from PIL import Image

from evenstep_client import PolicyClient, PolicyError
from evenstep_client.protocol.droid import EXTERIOR_1, EXTERIOR_2, JOINTS, WRIST
from evenstep_client.protocol.messages import IMAGE
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_client.protocol.proto import request_to_proto
from evenstep_client.v1 import policy_pb2 as pb
from tests.support.recorder import ACTIONS, OBSERVATION, recording


@pytest.fixture
def servicer():
    with recording() as started:
        yield started


@pytest.fixture
def client(servicer):
    with PolicyClient(servicer.address) as connected:
        yield connected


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
        "limit_violations": "",
        "clamped": False,
        "warnings": "",
        "policy": "",
        "policy_id": "",
        "columns": "[]",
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


def test_an_image_above_grpcs_default_limit_gets_through(client, servicer):
    client.infer(OBSERVATION | {IMAGE: np.zeros((1080, 1920, 3), np.uint8)})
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


NOISE = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)


@pytest.mark.parametrize(
    "changes",
    [
        {IMAGE: NOISE[::-1, ::2, ::-1]},
        {IMAGE: NOISE.transpose(2, 0, 1) / 255},
        {IMAGE: b"\x89PNG and so on"},
        {IMAGE: None, WRIST: NOISE, EXTERIOR_1: NOISE[:9], EXTERIOR_2: b"file"},
        {IMAGE: None},
        {"committed_actions": ACTIONS, "on_limit": "clamp", JOINTS: np.ones((3, 7))},
    ],
)
def test_the_server_reads_the_message_that_protobuf_would_have_built(client, servicer, changes):
    client.infer(OBSERVATION | changes)
    assert servicer.requests == [request_to_proto(request_from_dict(OBSERVATION | changes))]


def test_the_clients_options_apply_to_every_call(servicer):
    red = np.full((64, 48, 3), (200, 30, 10), np.uint8)
    with PolicyClient(servicer.address, timeout=50, jpeg_quality=90, token="secret\n") as client:
        client.infer(OBSERVATION | {IMAGE: red}, on_limit="refuse")
        client.infer(OBSERVATION, timeout=70)
    first = servicer.requests[0]
    assert [request.time_budget.seconds for request in servicer.requests] == [50, 70]
    assert (first.on_limit, servicer.metadata["authorization"]) == (pb.ON_LIMIT_REFUSE, "Bearer secret")
    np.testing.assert_allclose(Image.open(io.BytesIO(first.observation.composite_image.encoded)), red, atol=3)


@pytest.mark.parametrize(
    "option",
    [{"address": []}, {"address": ["a", "b"]}, {"timeout": 0}, {"jpeg_quality": 0.9}, {"token": ""}, {"tls_cert": "c"}],
)
def test_a_bad_client_option_is_named(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}"):
        PolicyClient(**option)


def test_a_misspelt_option_is_not_ignored(client):
    with pytest.raises(TypeError, match="unknown option 'sead'"):
        client.infer(OBSERVATION, sead=1)


def test_each_item_of_a_batch_succeeds_or_fails_alone(client):
    batch = [OBSERVATION | {"seed": 1}, {}, OBSERVATION | {"prompt": "full"}, OBSERVATION | {"seed": 4}]
    first, invalid, full, last = client.infer_batch(batch)
    assert (first["seed"], invalid.reason, last["seed"]) == (1, "INVALID_INPUT", 4)
    assert (full.code(), full.reason, full.details()) == (grpc.StatusCode.RESOURCE_EXHAUSTED, "QUEUE_FULL", "no room")
    assert client.infer_batch([]) == []


def test_an_items_own_options_beat_its_batchs_and_an_argument_beats_one_observations(client, servicer):
    own = OBSERVATION | {"seed": 0, "sampling_params": {"num_inference_steps": 2}}
    client.infer_batch([own, OBSERVATION], seed=5, num_steps=3, shift=4)
    client.infer(own, seed=5)
    sent = [(each.seed, each.sampling.num_steps, each.sampling.shift) for each in servicer.requests]
    assert sent == [(0, 2, 4), (5, 3, 4), (5, 2, 0)]


def test_a_stream_outlives_a_refusal_but_not_its_call(client, servicer):
    with client.stream() as stream:
        assert stream.read(0) is None
        stream.push(0, OBSERVATION | {"prompt": "full"})
        assert stream.read(60)[1].reason == "QUEUE_FULL"
        stream.push(np.int64(5), OBSERVATION, seed=3)
        step, result = stream.read(60)
        assert (step, result["seed"]) == (5, 3)
        servicer.fail("UNAVAILABLE", "NOT_READY")
        stream.push(6, OBSERVATION)
        for use in (stream.read, stream.read, lambda: stream.push(7, OBSERVATION)):
            with pytest.raises(PolicyError, match="^UNAVAILABLE: refused"):
                use()


def test_pushing_to_a_stalled_server_does_not_block_and_every_step_is_answered(client, servicer):
    servicer.reading.clear()
    with client.stream() as stream:
        for step in range(60):
            stream.push(step, OBSERVATION | {IMAGE: np.zeros((540, 640, 3), np.uint8)})
        servicer.reading.set()
        outcomes = dict(stream.read(60) for _ in range(60))
    assert sorted(outcomes) == list(range(60))
    assert outcomes[59]["seed"] == 7
    assert {each.reason for each in outcomes.values() if isinstance(each, PolicyError)} == {"SUPERSEDED"}


def test_openpis_broker_takes_it_for_a_policy(client, servicer):
    broker = pytest.importorskip("openpi_client.action_chunk_broker").ActionChunkBroker(client, action_horizon=2)
    rows = [broker.infer(OBSERVATION)["actions"] for _ in range(3)]
    broker.reset()
    np.testing.assert_array_equal([*rows, broker.infer(OBSERVATION)["actions"]], ACTIONS[[0, 1, 0, 0]])
    assert (len(servicer.requests), client.get_server_metadata()["family"]) == (3, "edge")


@pytest.mark.slow
def test_mutual_tls_checks_both_ends(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    names = "subjectAltName=DNS:localhost,DNS:policy.test"
    subprocess.run([*command.split(), names, "-out", cert, "-keyout", key], check=True, capture_output=True)
    pair = key.read_bytes(), cert.read_bytes()
    cert.write_bytes(cert.read_text().replace("\n", "\r\n").encode("utf-16"))  # as PowerShell saves it
    mutual = {"tls_ca": cert, "tls_cert": cert, "tls_key": key}
    with recording(grpc.ssl_server_credentials([pair], pair[1], require_client_auth=True)) as servicer:
        numeric, named = servicer.address, servicer.address.replace("127.0.0.1", "localhost")
        for address, name in [(named, None), ([named, numeric], None), (numeric, "policy.test")]:
            with PolicyClient(address, tls_server_name=name, **mutual) as client:
                assert client.infer(OBSERVATION)["seed"] == 7
        for address, options in [(numeric, mutual), (named, {"tls_ca": cert})]:
            with PolicyClient(address, **options) as client, pytest.raises(PolicyError, match="^UNAVAILABLE"):
                client.infer(OBSERVATION)


def test_a_deadline_that_grpc_notices_has_the_servers_reason(client, servicer):
    servicer.reading.clear()  # or the answer may beat gRPC's timer, which counts in milliseconds
    with pytest.raises(PolicyError) as unary:
        client.infer(OBSERVATION, timeout=1e-6)
    servicer.reading.set()
    servicer.fail("DEADLINE_EXCEEDED")
    with client.stream() as stream, pytest.raises(PolicyError) as streamed:
        stream.push(0, OBSERVATION)
        stream.read(60)
    for error in (unary.value, streamed.value):
        assert (error.code().name, error.reason) == ("DEADLINE_EXCEEDED", "BUDGET_EXPIRED")


def test_a_server_from_before_names_is_not_taken_for_a_named_policy(servicer):
    with PolicyClient(servicer.address, policy="arm") as client, client.stream() as stream:
        for call in (client.info, lambda: client.infer(OBSERVATION), lambda: client.infer_batch([OBSERVATION])):
            with pytest.raises(PolicyError, match="got 'arm', and the server answered with its only one"):
                call()
        stream.push(0, OBSERVATION)
        assert stream.read(60)[1].reason == "UNKNOWN_POLICY"
        assert {request.policy for request in servicer.requests} == {"arm"}
        assert "actions" in client.infer(OBSERVATION, policy="default")


@pytest.mark.parametrize("option", [{"noise": ACTIONS}, {"num_samples": 2}, {"previous_actions": ACTIONS}])
def test_an_answer_from_a_server_that_ignores_an_option_is_not_used(client, servicer, option):
    with pytest.raises(PolicyError, match=f"^UNIMPLEMENTED: {next(iter(option))}: the server is too old"):
        client.infer(OBSERVATION, **option)
    refused, plain = client.infer_batch([OBSERVATION | option, OBSERVATION])
    with client.stream() as stream:
        stream.push(0, OBSERVATION | option)
        assert (stream.read(60)[1].reason, refused.reason, plain["seed"]) == ("UNIMPLEMENTED", "UNIMPLEMENTED", 7)
    servicer.name = "default"
    assert client.infer(OBSERVATION, **option)["seed"] == 7
