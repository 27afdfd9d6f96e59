"""NVIDIA's HTTP protocol over real sockets: one server without a robot, and one with."""

import base64
import io
import json
import signal
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from PIL import Image

from evenstep_client import PolicyClient
from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES
from evenstep_service.frontends.sockets import MAX_CONNECTIONS
from tests.support.cases import CONFORMANCE
from tests.support.certificates import make_certificates
from tests.support.http_cases import SMALL_DROID, body_of, check_case, encoded, relative_error, serving
from tests.support.robot_cases import HTTP_CASES
from tests.support.server import QUICK_TORCH, run_evenstep

pytestmark = pytest.mark.slow

MIXED, LIBERO = HTTP_CASES["mixed-batch"], HTTP_CASES["libero-batch"]
TOKEN = {"Authorization": "Bearer sesame"}
PIXELS = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
SMALL = {"image": encoded(PIXELS), "prompt": "lift it", "domain_name": "libero", "image_size": 32}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("http")


@pytest.fixture(scope="module")
def server(folder):
    """The first item of the case has an engine."""
    with serving(MIXED, folder, "--token", "sesame", "--http-sizes", "256x128+state") as server:
        yield server


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("http-robot")
    files = make_certificates(folder)
    flags = ["--robot", "libero", "--decode-video", "--http-400-on-error", "--record", folder / "record"]
    flags += ["--tls-cert", files.server.cert, "--tls-key", files.server.key]
    with serving(LIBERO, folder, *flags, plan=QUICK_TORCH) as server:
        server.folder, server.tls = folder, ssl.create_default_context(cafile=files.ca)
        yield server


def eager(server):
    return server.metrics().total("evenstep_eager_requests_total")


def test_items_that_differ_in_everything_get_nvidias_answers(server):
    before = eager(server)
    assert check_case(server, MIXED, TOKEN)["warnings"] == ""
    assert eager(server) - before == 2
    assert server.metrics().total("evenstep_recompiles_total") == 0


def test_the_other_ports_still_serve_droid(server):
    observation = {"observation/joint_position": np.zeros(7), "observation/gripper_position": 0.0}
    with PolicyClient(server.grpc_address, token="sesame") as client:
        assert client.infer(observation | {"prompt": "a", "observation/image": PIXELS})["actions"].shape == (8, 8)


def test_info_and_health(server):
    assert server.call("/") == (200, {"status": "ok"})
    status, info = server.call("/info", headers=TOKEN)
    wanted = {"checkpoint": "tiny-edge", "seed": 9, "num_steps": 3, "fps": 20, "raw_action_dim": 10, "guidance": 1}
    assert status == 200 and wanted.items() <= info.items()


def test_images_as_clients_encode_them(server):
    text = SMALL["image"]
    wrapped = "\r\n".join(text[start : start + 76] for start in range(0, len(text), 76))
    forms = [text, f"data:image/png;base64,{text}", wrapped, text.rstrip("=").replace("+", "-").replace("/", "_")]
    replies = [server.call("/", SMALL | {"image": form, "extra": 1}, TOKEN)[1] for form in forms]
    replies.append(server.call("/predict", b"\xef\xbb\xbf" + json.dumps(SMALL).encode(), TOKEN)[1])
    assert np.shape(replies[0]["action"]) == (8, 10) and "video" not in replies[0]
    assert all(reply == replies[0] for reply in replies)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": None}, "image: got nothing"),
        ({"image": "é"}, "image: got text that is not base64"),
        ({"image": SMALL["image"][:200]}, "image: got a damaged"),
        ({"prompt": "\ud800"}, "prompt: got text that is not valid Unicode"),
        ({"domain_name": "liberO2"}, "domain_name: got 'libero2'"),
        ({"domain_name": "999"}, "domain_name: got '999', and the checkpoint has 32"),
        ({"image_size": True}, "image_size: got True"),
        ({"image_size": 10**30}, "image_size: got 1000"),
        ({"image_size": 1000}, "image_size: it makes the image 2000x1000"),
        ({"num_samples": 2}, "num_samples: this protocol answers with one chunk"),
        ({"policy": "other"}, "policy: got 'other', and this port serves only default"),
        ({"state": [1, 2]}, "state: got shape (2,)"),
        ({"state": ["a"]}, "state: got list with text"),
        ({"state": [1e300] * 10}, "state: got NaN or infinity"),
    ],
)
def test_a_bad_field_is_named(server, change, message):
    status, reply = server.call("/predict", SMALL | change, TOKEN)
    assert (status, reply["action"], reply["reason"]) == (200, [], "INVALID_INPUT")
    assert reply["error"].startswith(message)


def test_one_bad_item_fails_its_batch(server):
    _, reply = server.call("/predict_batch", {"items": [SMALL, 3]}, TOKEN)
    assert reply["actions"] == [] and reply["error"].startswith("items[1]: request: got 3")
    assert server.call("/predict_batch", {"items": [{}] * 65}, TOKEN)[1]["error"].startswith("items: got 65")


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/next_episode", {}, TOKEN, 404),
        ("/predict", b"{", TOKEN, 400),
        ("/predict", b"[]", TOKEN, 400),
        ("/predict", b"[" * 100_000, TOKEN, 400),
        ("/predict", {"image": [[]] * 2**18}, TOKEN, 400),
        ("/predict", SMALL, TOKEN | {"Content-Type": "text/plain"}, 415),
        ("/predict", SMALL, TOKEN | {"Origin": "https://example.test"}, 403),
        ("/info", None, {}, 401),
        # These two promise a body and never send it.
        ("/predict", b"", {"Content-Length": "1000"}, 401),
        ("/predict", b"", TOKEN | {"Content-Length": str(MAX_MESSAGE_BYTES + 1)}, 413),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_refusals_before_inference(server, path, body, headers, status):
    got, reply = server.call(path, body, headers)
    assert got == status and reply["error"]


def test_a_body_of_unstated_length_is_bounded_too(server):
    with closing(server.connect()) as connection:
        chunks = (b" " * 2**20 for _ in range(MAX_MESSAGE_BYTES // 2**20 + 1))
        connection.request("POST", "/predict", chunks, TOKEN | {"Content-Type": "application/json"})
        assert connection.getresponse().status == 413


def test_connections_are_bounded(server):
    host, _, port = server.http_address.rpartition(":")
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_connection((host, port), 20)) for _ in range(MAX_CONNECTIONS + 1)]
        assert held[-1].recv(1) == b""


def test_a_client_that_hangs_up_is_dropped(server):
    def wait_for(name, **labels):
        deadline = time.monotonic() + 60
        while not server.metrics().total(name, **labels):
            assert time.monotonic() < deadline

    with closing(server.connect()) as connection:
        body = json.dumps({"items": [SMALL | {"image_size": 480}] * 64})
        connection.request("POST", "/predict_batch", body, TOKEN | {"Content-Type": "application/json"})
        wait_for("evenstep_queued_requests")
    wait_for("evenstep_requests_total", reason="CANCELLED")


def test_a_robots_own_size_runs_on_its_engines(robot):
    before, (status, reply) = eager(robot), robot.call("/predict_batch", body_of(LIBERO), tls=robot.tls)
    assert status == 200 and eager(robot) == before
    assert max(map(relative_error, reply["actions"], LIBERO["expected"]["reply"]["actions"])) <= 5e-5


def test_a_robot_has_one_domain_and_one_shape_of_image(robot):
    status, reply = robot.call("/predict", SMALL | {"domain_name": "umi"}, tls=robot.tls)
    assert status == 400 and "robot has the domain libero" in reply["error"]
    _, reply = robot.call("/predict_batch", {"items": [SMALL | {"image": encoded(PIXELS[:, :32])}]}, tls=robot.tls)
    assert "libero tiles agentview, wrist into 512x256" in reply["error"]


def test_video_reload_drain_and_replay(robot):
    """The last test of this server, which it stops."""
    _, first = robot.call("/predict", SMALL, tls=robot.tls)
    assert [Image.open(io.BytesIO(base64.b64decode(frame))).size for frame in first["video"]] == [(64, 32)] * 17

    shifted = {name: [value + 1 for value in LIBERO["statistics"]["global_raw"][name]] for name in ("q01", "q99")}
    (robot.folder / "statistics.json").write_text(json.dumps(shifted))
    robot.process.send_signal(signal.SIGHUP)
    robot.wait_for_log("swapped from")
    before = len(robot.prepared())
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(robot.call, "/predict", SMALL, tls=robot.tls)
        while len(robot.prepared()) == before and not answer.done():
            time.sleep(0.005)
        robot.process.terminate()
        second = answer.result()[1]
    assert np.allclose(second["action"], np.add(first["action"], 1), atol=1e-5)
    assert second["policy_fingerprint"] != first["policy_fingerprint"]
    assert robot.process.wait(20) == 0 and "Traceback" not in robot.log
    replays(robot.folder / "record", LIBERO, "--fingerprint", first["policy_fingerprint"])


def replays(recordings, case, *flags):
    checkpoint = CONFORMANCE / "checkpoints" / case["checkpoint"]
    flags += "--checkpoint", checkpoint, "--backend", "torch", "--cache-dir", recordings.parent / "cache"
    result = run_evenstep("replay", recordings, "--tolerance", "1e-4", *flags)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.system
def test_named_sizes_are_built_ahead_and_their_recording_replays(tmp_path):
    plan = ["--backend", "onnxruntime", "--max-rows", "1", "--prompt-buckets", "256", *SMALL_DROID]
    plan += ["--cache-dir", tmp_path / "cache", "--http-sizes", "256x128+state"]
    settings = ["--action-chunk-size", 8, "--prompt-format", "json", "--raw-action-dim", 10]
    settings += ["--action-normalization", "none"]
    built = run_evenstep("build", "--checkpoint", CONFORMANCE / "checkpoints" / "tiny-edge", *plan, *settings)
    graphs = [line.split()[0] for line in built.stdout.splitlines()]
    assert graphs == ["encode", "denoise", "encode", "prefill", "denoise"], built.stderr
    with serving(MIXED, tmp_path, "--no-build", "--record", tmp_path / "record", plan=plan) as server:
        check_case(server, MIXED)
        assert eager(server) == 2 and server.metrics().total("evenstep_recompiles_total") == 0
    replays(tmp_path / "record", MIXED)
