"""Each known OpenPI client's side of the conversation, over a real socket."""

import socket
from contextlib import ExitStack
from http.client import HTTPConnection

import grpc
import msgpack
import numpy as np
import pytest
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.msgpack_numpy import packb, unpackb
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from evenstep_client.protocol.openpi import request_from_dict
from evenstep_client.protocol.proto import reply_from_proto, request_to_proto
from evenstep_client.v1.policy_pb2_grpc import PolicyServiceStub
from evenstep_service.frontends.sockets import MAX_CONNECTIONS
from tests.support.cases import TOLERANCE, case, relative_error
from tests.support.server import QUICK_TORCH, Server, run_evenstep

SMALL = case("edge-small")
TOKEN = "a-secret-for-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
VLLM_OMNI = "/v1/realtime/robot/openpi"
IMAGE, WRIST = "observation/image", "observation/wrist_image_left"
STATE = {key: value for key, value in SMALL.observation.items() if "image" not in key} | {"seed": 7}
IMAGES = np.random.default_rng(0).integers(0, 256, (3, 360, 640, 3), np.uint8)


def views(first, images=IMAGES):
    exterior = {f"observation/exterior_image_{first + index}_left": images[1 + index] for index in (0, 1)}
    return STATE | {WRIST: images[0]} | exterior


def healthz(server):
    connection = HTTPConnection(server.openpi_address, timeout=30)
    connection.request("GET", "/healthz")
    with connection.getresponse() as response:
        return response.status


def dial(server, path="", headers=BEARER, **options):
    return connect(f"ws://{server.openpi_address}{path}", additional_headers=headers, proxy=None, **options)


def ask(connection, message, pack=packb):
    connection.send(pack(message))
    frame = connection.recv(60)
    return frame if isinstance(frame, str) else unpackb(frame)


@pytest.fixture(scope="module")
def server():
    flags = ["--checkpoint", SMALL.checkpoint, *SMALL.flags, *QUICK_TORCH]
    with Server(*flags, env={"EVENSTEP_TOKEN": TOKEN}, wait_ready=False) as server:
        server.early_health = healthz(server)
        with dial(server) as early:
            early.recv(300)
            server.health_when_greeted = healthz(server)
        yield server


@pytest.fixture
def connection(server):
    with dial(server) as connection:
        connection.metadata = unpackb(connection.recv(60))
        yield connection


@pytest.fixture
def omni(server):
    with dial(server, f"{VLLM_OMNI}?model=any") as connection:
        connection.recv(60)
        yield connection


def test_a_client_that_connects_during_warm_up_is_greeted_once_the_server_is_ready(server):
    assert (server.early_health, server.health_when_greeted) == (503, 200)


@pytest.mark.filterwarnings("ignore:connect:DeprecationWarning")  # how openpi-client calls websockets
def test_openpis_own_client_and_broker_get_nvidias_actions(server):
    policy = WebsocketClientPolicy(f"ws://{server.openpi_address}", api_key=TOKEN)
    observation, expected = SMALL.observation | {"seed": SMALL.seed}, SMALL.expected["actions"]
    reply = policy.infer(observation)
    assert relative_error(reply["actions"], expected) <= TOLERANCE
    assert reply["seed"] == SMALL.seed and reply["server_timing"]["infer_ms"] > 0
    assert all(isinstance(value, float) for value in reply["server_timing"].values())
    broker = ActionChunkBroker(policy, len(expected))
    assert relative_error([broker.infer(observation)["actions"] for _ in expected], expected) <= TOLERANCE
    policy._ws.close()


def test_robolab_reads_action_for_environments_that_share_a_socket(connection):
    composite = np.concatenate([IMAGES[0], IMAGES[1, :180]])
    extras = {IMAGE: composite, "env_ids": np.arange(3), "scene": {"objects": ["cup", None], "t": np.float32(1)}}
    first, second = (ask(connection, STATE | extras | {"session_id": f"env-{index}"}) for index in range(2))
    assert first["action"].shape == (32, 8) and first["action"].dtype == np.float32
    np.testing.assert_array_equal(first["action"], first["actions"])
    assert relative_error(second["action"], first["action"]) <= TOLERANCE


def test_roboarena_gets_exactly_its_metadata_and_one_frame_for_each_reset(connection):
    assert connection.metadata == {
        "image_resolution": [360, 640],
        "needs_wrist_camera": True,
        "n_external_cameras": 2,
        "needs_stereo_camera": False,
        "needs_session_id": False,
        "action_space": "joint_position",
    }
    for sessions in ({"session_id": "a"}, {"session_ids": [str(index) for index in range(2000)]}):
        assert ask(connection, {"endpoint": "reset"} | sessions) == {"status": "reset successful"}
        assert ask(connection, views(1) | {"endpoint": "infer"})["actions"].shape == (32, 8)
    assert ask(connection, views(1) | {"endpoint": "rest"}) == "endpoint: got 'rest', need infer or reset"


def test_roboarenas_self_test_sends_black_images_from_cameras_0_and_1(connection):
    observation = views(0, np.zeros_like(IMAGES)) | {"observation/joint_position": np.zeros(7)}
    assert np.isfinite(ask(connection, observation | {"endpoint": "infer"})["actions"]).all()


def test_vllm_omni_gets_a_bare_array_from_stacked_frames(connection, omni):
    stacks = np.stack([np.zeros_like(IMAGES), IMAGES], axis=1)
    steps = {"sampling_params": {"num_inference_steps": 2}}
    actions = ask(omni, views(0, stacks) | steps)
    assert relative_error(actions, ask(connection, views(1) | steps)["actions"]) <= TOLERANCE
    assert relative_error(actions, ask(connection, views(1))["actions"]) > TOLERANCE


@pytest.mark.parametrize("option", [{"num_steps": 2}, {"guidance": 1.5}, {"shift": 2.0}])
def test_a_sampling_option_in_the_map_changes_the_actions(connection, option):
    usual, changed = (ask(connection, views(1) | each)["actions"] for each in ({}, option))
    assert relative_error(changed, usual) > TOLERANCE


def test_vllm_omni_may_pack_arrays_as_msgpack_numpy_does(omni):
    def encode(value):
        entries = {b"nd": isinstance(value, np.ndarray), b"type": value.dtype.str, b"data": value.tobytes()}
        return entries | ({b"kind": b"", b"shape": value.shape} if entries[b"nd"] else {})

    observation = SMALL.observation | {"seed": np.int64(SMALL.seed)}
    actions = ask(omni, observation, lambda message: msgpack.packb(message, default=encode))
    assert relative_error(actions, SMALL.expected["actions"]) <= TOLERANCE


def test_vllm_omni_gets_errors_as_a_binary_map_naming_its_own_key(omni):
    key = "observation/exterior_image_0_left"
    error = ask(omni, views(0) | {key: b"\x89PNG cut off"})
    assert error.keys() == {"type", "message"} and error["type"] == "error" and error["message"].startswith(key)


def test_the_droid_example_is_refused_for_its_one_view_and_its_velocities(connection):
    error = ask(connection, views(1) | {"observation/exterior_image_2_left": None})
    assert "exterior" in error and "velocit" in error


def test_both_frontends_give_the_same_actions_for_one_seed(server, connection):
    request = request_to_proto(request_from_dict(views(1)))
    ask(connection, views(1))  # so that both find the prompt cached
    with grpc.insecure_channel(server.grpc_address) as channel:
        reply = PolicyServiceStub(channel).Infer(request, metadata=[("authorization", f"Bearer {TOKEN}")])
    np.testing.assert_array_equal(reply_from_proto(reply).actions, ask(connection, views(1))["actions"])


def test_requests_sent_without_waiting_or_in_fragments_are_answered_in_order(connection):
    for seed in range(3):
        message = packb(SMALL.observation | {"seed": seed})
        connection.send([message[:100], message[100:]])
    assert [unpackb(connection.recv(60))["seed"] for _ in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("headers", [{}, {"Authorization": f"Bearer {TOKEN}x"}, [*BEARER.items(), *BEARER.items()]])
def test_a_handshake_without_the_token_is_refused_and_counted(server, headers):
    before = server.metrics().total("evenstep_requests_total", reason="UNAUTHENTICATED")
    with pytest.raises(InvalidStatus, match="401"):
        dial(server, headers=headers).close()
    assert server.metrics().total("evenstep_requests_total", reason="UNAUTHENTICATED") == before + 1
    assert TOKEN not in server.log


def test_a_web_page_from_another_site_is_refused(server):
    for origin in ("https://example.com", "null"):
        with pytest.raises(InvalidStatus, match="403"):
            dial(server, origin=origin).close()
    with dial(server, origin=f"http://{server.openpi_address}") as connection:
        assert connection.recv(60)


def test_connections_are_bounded_and_health_still_answers(server):
    with ExitStack() as stack:
        connections = [stack.enter_context(dial(server, ping_interval=None)) for _ in range(MAX_CONNECTIONS)]
        with pytest.raises(InvalidStatus, match="503"):
            dial(server).close()
        assert healthz(server) == 200
        connections[0].close()
        healthz(server)  # by now the server has seen that close
        assert stack.enter_context(dial(server)).recv(60)


@pytest.mark.slow
def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_evenstep("serve", "--checkpoint", SMALL.checkpoint, "--openpi-port", taken.getsockname()[1])
    assert result.returncode and "--openpi-port" in result.stderr and "Traceback" not in result.stderr
