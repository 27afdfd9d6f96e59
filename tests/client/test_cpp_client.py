"""The installed C++ client, against two real servers and against one that records what it is sent."""

import json
import subprocess
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from grpc_health.v1 import health, health_pb2

from evenstep_client import PolicyClient
from evenstep_client.protocol.messages import Reply, Sample, Violation
from evenstep_client.protocol.proto import reply_to_proto, request_from_proto
from evenstep_client.v1 import policy_pb2 as pb
from tests.support.cases import TINY_EDGE, case
from tests.support.certificates import make_certificates
from tests.support.cpp import arguments, built, running
from tests.support.recorder import ACTIONS, recording
from tests.support.relay import relay
from tests.support.robot_cases import two_arms
from tests.support.server import QUICK_TORCH, Server

pytestmark = pytest.mark.system

SMALL, TOKEN = case("edge-small"), "a-secret-for-tests"
CAMERAS, STATE = ["head", "left_wrist", "right_wrist"], [10.5, -20, 30, -40, 50, -60, 20] * 2
ARMS = {"prompt": "plie la serviette à carreaux", "cameras": CAMERAS, "state": STATE, "seed": 3}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """`with client(...) as call:` gives a function that makes one call, and returns the line that tells its outcome."""
    program = built(tmp_path_factory) / "programs/ask"

    @contextmanager
    def start(env=None, **settings):
        with running([program, *arguments(**{"timeout": 120} | settings)], env=env) as process:

            def call(name="infer"):
                print(name, file=process.stdin, flush=True)
                return process.stdout.readline().strip()

            yield call

    start.program = program
    return start


@pytest.fixture(scope="module")
def ask(client):
    def once(call="infer", **settings):
        command = [client.program, *arguments(**{"timeout": 120} | settings)]
        return subprocess.run(command, input=call, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    return once


@pytest.fixture(scope="module")
def site(client, tmp_path_factory):
    """Two servers with different policies, behind a token and mutual TLS."""
    folder = tmp_path_factory.mktemp("site")
    files = make_certificates(folder)
    (folder / "robot.json").write_text(json.dumps(two_arms()))
    flags = [*QUICK_TORCH, "--token", TOKEN, "--tls-cert", files.server.cert, "--tls-key", files.server.key]
    flags += ["--tls-client-ca", files.ca]
    access = {"token": TOKEN, "tls_ca": files.ca, "tls_cert": files.client.cert, "tls_key": files.client.key}
    with (
        Server("--checkpoint", TINY_EDGE, "--robot", folder / "robot.json", *flags) as arms,
        Server("--checkpoint", SMALL.checkpoint, *SMALL.flags, *flags) as droid,
        PolicyClient(arms.grpc_address, **access) as python,
    ):
        both = access | {"addresses": [droid.grpc_address, arms.grpc_address]}
        one = access | {"addresses": arms.grpc_address}
        yield SimpleNamespace(droid=droid, python=python, one=one, both=both, policy_id=python.info()["policy_id"])


def image(camera):
    return (len(camera) + 2 * np.arange(90)).astype(np.uint8).reshape(5, 6, 3)


def test_the_public_headers_need_neither_grpc_nor_protobuf(tmp_path_factory):
    headers = list((built(tmp_path_factory) / "prefix/include").rglob("*.h"))
    needed = subprocess.run(["c++", "-std=c++17", "-M", "-xc++", f"-I{headers[0].parents[1]}", *headers],
                            capture_output=True, text=True, check=True).stdout  # fmt: skip
    assert "evenstep/runner.h" in needed and "/grpc" not in needed and "/protobuf" not in needed


def test_any_robot_gets_the_actions_that_python_gets(ask, site):
    observation = {f"observation.images.{name}": image(name) for name in CAMERAS}
    expected = site.python.infer(observation | {"task": ARMS["prompt"], "observation.state": STATE}, seed=3)
    parts = {"left_arm": STATE[:6], "left_gripper": STATE[6], "right_arm": STATE[7:13], "right_gripper": STATE[13]}
    for form in ({}, {"bgr": True}, {"state": None, "columns": list(parts), **parts}):
        outcome, label, *values = ask(**site.one, **ARMS | form).split()
        assert (outcome, label) == ("ok", f"{site.policy_id}/absolute/10/3")
        np.testing.assert_allclose(np.float32(values), expected["actions"].ravel(), rtol=1e-6)


def test_info_says_what_to_send(ask, site):
    columns = "left_arm@0<90 left_gripper@6 right_arm@7<90 right_gripper@13"
    assert ask("wait info", **site.one) == f"ok\nok {site.policy_id} 8 14 {' '.join(CAMERAS)} {columns}"


@pytest.mark.parametrize(
    ("change", "start", "named"),
    [
        ({"token": "wrong"}, "UNAUTHENTICATED UNAUTHENTICATED", ""),
        ({"token": None}, "UNAUTHENTICATED UNAUTHENTICATED", ""),
        ({"tls_cert": None, "tls_key": None}, "UNAVAILABLE UNAVAILABLE", ""),
        ({"tls_cert": None, "tls_key": None, "tls_ca": None}, "UNAVAILABLE UNAVAILABLE", ""),
        ({"tls_server_name": "another.test"}, "UNAVAILABLE UNAVAILABLE", ""),
        ({"cameras": CAMERAS[:2]}, "INVALID_ARGUMENT INVALID_INPUT", "right_wrist"),
        ({"prompt": None}, "INVALID_ARGUMENT INVALID_INPUT", "prompt"),
        ({"prompt": "Latin-1: \udce0"}, "INVALID_ARGUMENT", ""),
        ({"pinned_policy_id": "another"}, "FAILED_PRECONDITION POLICY_MISMATCH", "another"),
        ({"policy": "another"}, "NOT_FOUND UNKNOWN_POLICY", "need one of default"),
    ],
)
def test_a_refusal_has_the_servers_reason(ask, site, change, start, named):
    answer = ask(**site.one | ARMS | change)
    assert answer.startswith(start) and named in answer, answer


def test_secrets_work_as_users_save_them(ask, site, tmp_path):
    saved = {"token": f" {TOKEN}\r\n"}
    for name, encoding in (("tls_ca", "utf-16"), ("tls_cert", "utf-8-sig"), ("tls_key", "utf-8-sig")):
        saved[name] = tmp_path / name
        saved[name].write_text(site.one[name].read_text(), encoding, newline="\r\n")
    assert ask("info", **site.one | saved).startswith("ok")


def reach_both(call):
    deadline, seen = time.monotonic() + 120, set()
    while len(seen) < 2:
        answer = call("info")
        assert answer.startswith("ok") and time.monotonic() < deadline, answer
        seen.add(answer)


def test_a_pin_finds_its_server_and_no_call_is_lost_when_the_other_dies(client, site):
    with client(**site.both, **ARMS, pinned_policy_id=site.policy_id) as pinned, client(**site.both, **ARMS) as free:
        reach_both(pinned), reach_both(free)
        assert all(pinned().startswith(f"ok {site.policy_id}/") for _ in range(4))
        assert site.droid.metrics().total("evenstep_requests_total", reason="POLICY_MISMATCH") > 0
        site.droid.process.kill()
        assert all(free().startswith(f"ok {site.policy_id}/") for _ in range(4))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"addresses": []}, "addresses: got none"),
        ({"addresses": ["127.0.0.1:1", "127.0.0.1"]}, "addresses: got '127.0.0.1', need 'host:port'"),
        ({"timeout": "nan"}, "timeout_s: got nan"),
        ({"token": "two\nlines"}, "token: need at least one character"),
        ({"pinned_policy_id": ""}, "pinned_policy_id: got ''"),
        ({"policy": ""}, "policy: got ''"),
        ({"tls_cert": __file__}, "tls_cert and tls_key: got one of them"),
        ({"tls_ca": TINY_EDGE / "absent.pem"}, "tls_ca: cannot read"),
        ({"tls_ca": __file__}, "need a PEM file"),
    ],
)
def test_a_bad_option_is_named(ask, settings, message):
    answer = ask("", **{"addresses": "127.0.0.1:1"} | settings)
    assert answer.startswith("invalid_argument") and message in answer, answer


def test_a_server_from_before_names_is_not_taken_for_a_named_policy(ask):
    with recording() as server:
        for call in ("infer", "info"):
            assert ask(call, addresses=server.address, prompt="", policy="arm").startswith("NOT_FOUND UNKNOWN_POLICY")
        assert server.requests[-1].policy == "arm"
        assert ask(addresses=server.address, prompt="", policy="default").startswith("ok")


def test_info_says_which_cameras_are_optional_and_whether_the_state_is_its_own(ask):
    with recording() as server:
        server.robot = {"cameras": [{"name": "top"}, {"name": "hand", "optional": True}], "state_width": 8}
        assert ask("info", addresses=server.address).endswith(" top hand? state:8")


def test_every_option_reaches_the_server(ask):
    pose = {"position": {"x_m": 1, "y_m": 2, "z_m": 3}, "orientation": {"z": 0.6, "w": 0.8}}
    joints, row = {"joint_positions_rad": [1, 2, 3, 4, 5, 6, 7]}, [1, 2, 3, 0, 0, 0.6, 0.8, 0.5]
    forms = {1: {"joint_positions_rad": row[:7]}, 2: {"end_effector_pose": pose}}
    forms = {space: form | {"gripper_closed_fraction": 0.5} for space, form in forms.items()} | {3: {"values": row}}
    history = [joints | {"end_effector_pose": pose, "gripper_closed_fraction": 0.25}]
    with recording() as server:
        for space, action in forms.items():
            committed = {"committed": row, "committed_width": 8, "committed_space": space}
            ask(addresses=server.address, prompt="", seed=0, timeout=99.5, everything=True, **committed)
            assert server.requests[-1] == pb.InferRequest(
                observation={"prompt": "", "state": {}, "history": history},
                seed=0,
                time_budget={"seconds": 99, "nanos": 500_000_000},
                sampling={"num_steps": 3, "guidance": 1.5, "shift": 2},
                committed_actions=[action],
                on_limit=pb.ON_LIMIT_CLAMP,
                robot_id="arm",
                episode_id="first",
                capture_time={"seconds": 1000, "nanos": 500_000_000},
            )
            assert server.deadlines[-1] < 101


def test_noise_and_guidance_reach_the_server_and_samples_come_back(ask):
    samples = Sample(ACTIONS), Sample(ACTIONS + 1, (Violation("range", 0, 0, 0.1),), clamped=True)
    reply = reply_to_proto(Reply(ACTIONS, "joint_pos", 15.0, 0, samples=samples, spread=ACTIONS / 2, policy="default"))
    with recording() as server:
        server._answer = lambda request, _: server.requests.append(request) or reply
        answer = ask(addresses=server.address, prompt="", sampled=True)
    assert answer.endswith(" 15 | 15 0 0 | 16 1 1 | 16 7.5")
    sent = request_from_proto(server.requests[-1])
    assert (sent.noise.tolist(), sent.num_samples) == ([[[0.5, -1]], [[2, 3]]], 2)
    assert (sent.previous_actions.tolist(), sent.inference_delay, sent.execution_horizon) == ([[1, 2], [3, 4]], 0, 5)
    assert (sent.prefix_attention_schedule, sent.max_guidance_weight) == ("exp", 2.5)


def test_an_answer_from_a_server_that_ignores_noise_is_not_used(ask):
    with recording() as server:
        assert ask(addresses=server.address, prompt="", sampled=True).startswith("UNIMPLEMENTED UNIMPLEMENTED noise: ")


def test_a_deadline_ends_a_call_and_a_wait(ask):
    with recording() as server:
        server.reading.clear()
        server.health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
        late, unready = ask("infer wait", addresses=server.address, timeout=0.2).splitlines()
    assert late.startswith("DEADLINE_EXCEEDED BUDGET_EXPIRED") and unready.startswith("DEADLINE_EXCEEDED NOT_READY")


@pytest.mark.parametrize(
    ("failure", "outcome", "requests"),
    [
        (("UNAVAILABLE", "DEVICE_LOST"), "ok", 3),
        (("INTERNAL", None), "ok", 3),
        (("INTERNAL", "INTERNAL_ERROR"), "INTERNAL INTERNAL_ERROR refused", 1),
        (("RESOURCE_EXHAUSTED", "QUEUE_FULL"), "RESOURCE_EXHAUSTED QUEUE_FULL refused", 1),
    ],
)
def test_a_lone_server_is_asked_again_as_python_asks_it(ask, failure, outcome, requests):
    with recording() as server:
        server.fail(*failure, times=2)
        assert ask(addresses=server.address).startswith(outcome) and len(server.requests) == requests


def test_a_list_passes_over_a_full_queue_and_a_server_that_is_not_serving(ask):
    with recording() as warming, recording() as ready:
        warming.health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
        ready.fail("RESOURCE_EXHAUSTED", "QUEUE_FULL", times=1)
        addresses = [warming.address, ready.address.replace("127.0.0.1", "localhost")]
        answers = ask("wait infer infer infer", addresses=addresses).splitlines()
    assert [each[:2] for each in answers] == ["ok"] * 4 and (len(warming.requests), len(ready.requests)) == (0, 4)


def test_a_frozen_server_leaves_the_rotation(client):
    with (
        recording() as frozen,
        recording() as well,
        relay(frozen.address) as (address, flowing),
        client(addresses=[address, well.address], timeout=40) as call,
    ):
        while not (frozen.requests and well.requests):
            assert call().startswith("ok")
        flowing.clear()
        assert all(call().startswith("ok") for _ in range(6))


def test_every_server_is_asked_for_its_health_during_a_slow_call(ask, monkeypatch):
    """Without those replies, a server with gRPC's default policy would hang up on the client's pings."""
    asked, check = set(), health.HealthServicer.Check

    def answer_once_both_are_asked(self, request, context):
        asked.add(self)
        if len(asked) == 2:
            one.reading.set(), other.reading.set()
        return check(self, request, context)

    monkeypatch.setattr(health.HealthServicer, "Check", answer_once_both_are_asked)
    with recording() as one, recording() as other:
        one.reading.clear(), other.reading.clear()
        assert ask(addresses=[one.address, other.address]).startswith("ok")
        assert asked == {one.health, other.health}


def test_a_server_that_ignores_the_pin_is_refused(ask):
    with recording() as server:
        answer = ask(addresses=server.address, pinned_policy_id="ours")
    assert answer.startswith("FAILED_PRECONDITION POLICY_MISMATCH") and "no policy_id" in answer


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "dns:///127.0.0.1"])
def test_loopback_never_goes_through_a_proxy(client, host):
    with recording() as server, recording() as no_proxy:
        address = server.address.replace("127.0.0.1", host)
        with client(env={"http_proxy": f"http://{no_proxy.address}"}, addresses=address) as call:
            assert call().startswith("ok")
