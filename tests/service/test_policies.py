"""One server with two robots, two families and two sizes of Cosmos3, asked by name on every port."""

import asyncio
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from mcap.reader import make_reader
from openpi_client.msgpack_numpy import packb, unpackb
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from typer.testing import CliRunner
from websockets.sync.client import connect

from evenstep_client import PolicyClient, PolicyError
from evenstep_policy.errors import SettingsError
from evenstep_service.commands import app
from evenstep_service.storage.recording.reading import Recording
from tests.support import pi05
from tests.support.cases import TINY_EDGE, TINY_NANO, TOLERANCE, case, relative_error
from tests.support.commands import run_here
from tests.support.robot_cases import LEROBOT_CASES, ROBOTS, lerobot_observation
from tests.support.server import Server
from tests.support.sleeping import until

pytestmark = pytest.mark.slow

EDGE, NANO, SO101 = case("edge-small"), case("nano-small"), LEROBOT_CASES["lerobot-so101"]
PI05 = pi05.CASES["so101-usual"]
ASKED = {
    "edge": (EDGE.observation | {"seed": EDGE.seed}, EDGE.expected["actions"]),
    "nano-v1.2": (NANO.observation | {"seed": NANO.seed}, NANO.expected["actions"]),
    "pi05": (PI05.request | {"seed": PI05.seed}, PI05.expected["actions"]),
    "so101": (lerobot_observation(SO101) | {"seed": SO101["seed"]}, SO101["expected"]["actions"]),
}
NAMES = "need one of edge, nano-v1.2, pi05, so101"
SMALL = "prompt-buckets = [256]\nimage-height = 96\nimage-width = 128\nresolution = 256"
CONFIG = f"""
backend = "torch"
max-rows = 2
cache-dir = "cache"
record = "recorded"

[policies.edge]
checkpoint = "{TINY_EDGE}"
{SMALL}

[policies."nano-v1.2"]
checkpoint = "{TINY_NANO}"
limits = "none"
{SMALL}

[policies.pi05]
checkpoint = "{PI05.checkpoint}"

[policies.so101]
checkpoint = "{ROBOTS}/checkpoints/tiny-lerobot-so101"
prompt-buckets = [256]

[policies.strict]
checkpoint = "{TINY_EDGE}"
on-limit = "refuse"
{SMALL}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    (config := tmp_path_factory.mktemp("policies") / "evenstep.toml").write_text(CONFIG)
    with Server("--config", config) as server, PolicyClient(server.grpc_address) as client:
        yield SimpleNamespace(server=server, client=client, config=config, url=f"ws://{server.openpi_address}")


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def check(name, reply):
    assert reply["policy"] == name and relative_error(reply["actions"], ASKED[name][1]) <= TOLERANCE


def test_each_matches_its_conformance_case_under_mixed_load_and_replay_follows_the_names(site, tmp_path):
    def by_field(name):
        with PolicyClient(site.server.grpc_address, policy=name) as client, client.stream() as stream:
            stream.push(0, ASKED[name][0])
            check(name, stream.read(120)[1])

    def by_path(name):
        check(name, WebsocketClientPolicy(f"{site.url}/policies/{name}").infer(ASKED[name][0]))

    def by_key():
        client = WebsocketClientPolicy(site.url)
        for name, (observation, _) in ASKED.items():
            check(name, client.infer(observation | {"policy": name}))

    def in_a_batch():
        replies = site.client.infer_batch([observation | {"policy": name} for name, (observation, _) in ASKED.items()])
        for name, reply in zip(ASKED, replies, strict=True):
            check(name, reply)

    with ThreadPoolExecutor(10) as pool:
        robots = [pool.submit(ask, name) for name in ASKED for ask in (by_field, by_path)]
        for each in [*robots, pool.submit(by_key), pool.submit(in_a_batch)]:
            each.result()
    assert site.server.metrics().total("evenstep_recompiles_total") == 0

    asyncio.run(until(lambda: site.server.metrics().total("evenstep_recorded_requests_total") == 16))
    files = sorted(shutil.copytree(site.config.parent / "recorded", tmp_path / "kept").iterdir())
    entries = [entry for file in files for entry in Recording(file).entries()]
    assert len(files) <= 2 and sorted(record.policy for _, record in entries) == sorted([*ASKED] * 4)
    assert all(policy.info.policy == record.policy for policy, record in entries)
    status, report = command("replay", *files, "--server", site.server.grpc_address, "--json")
    assert (status, len(report["requests"])) == (0, 16)
    status, report = command("replay", *files, "--config", site.config, "--policy", "so101", "--json")
    assert (status, len(report["requests"])) == (0, 4)
    edge = ["--fingerprint", site.client.info(policy="edge")["policy_fingerprint"]]
    status, report = command(
        "replay", *files, *edge, "--server", site.server.grpc_address, "--policy=nano-v1.2", "--json"
    )
    assert (status, [each["passed"] for each in report["requests"]]) == (1, [False] * 4)
    with pytest.raises(SettingsError, match="cannot run as the recorded policy .*--fingerprint"):
        command("replay", *files, "--checkpoint", TINY_EDGE, "--backend", "torch")

    assert run_here("export", *files, "--output", view := tmp_path / "view.mcap")[0] == 0
    with view.open("rb") as file:
        logs = {channel.topic: message.data for _, channel, message in make_reader(file).iter_messages()}
    for name in ASKED:
        assert f"| policy {name}".encode() in logs[f"/robot_{name.replace('.', '_')}/log"]


@pytest.mark.parametrize(
    ("name", "reason", "message"),
    [(None, "INVALID_INPUT", "has no default"), ("Edge", "UNKNOWN_POLICY", "'Edge' is not served here")],
)
def test_a_request_without_a_known_name_is_refused_with_the_names(site, name, reason, message):
    for call in (lambda: site.client.infer(EDGE.observation, policy=name), lambda: site.client.info(policy=name)):
        with pytest.raises(PolicyError, match=f"{message}; {NAMES}") as refusal:
            call()
        assert refusal.value.reason == reason
    client = WebsocketClientPolicy(site.url + (f"/policies/{name}" if name else ""))
    assert client.get_server_metadata() == {"policies": [*ASKED, "strict"]}
    with pytest.raises(RuntimeError, match=f"{message}; {NAMES}"):
        client.infer(EDGE.observation)


@pytest.mark.parametrize(
    ("path", "key", "message"),
    [
        ("/policies/edge", "so101", "got 'so101', and 'edge' in the connection's path"),
        ("/policies/", "edge", "got '', need a name"),
        ("/policies/edge/x", None, "got 'edge/x', need a name"),
        ("/", "a\nb", r"got 'a\\nb', need a name"),
        ("/", 7, "got int, need a name"),
    ],
)
def test_a_path_or_a_key_that_names_no_one_policy_is_refused(site, path, key, message):
    with pytest.raises(RuntimeError, match=message):
        WebsocketClientPolicy(site.url + path).infer(EDGE.observation | {"policy": key})


def test_a_named_path_has_its_own_greeting_and_may_go_on_as_vllm_omnis(site):
    with connect(f"{site.url}/policies/so101/v1/realtime/robot/openpi", proxy=None) as socket:
        assert unpackb(socket.recv())["robot"]["width"] == 6
        socket.send(packb(ASKED["so101"][0] | {"policy": np.zeros((1, 9))}))  # Isaac Lab's group of observations
        assert relative_error(unpackb(socket.recv()), ASKED["so101"][1]) <= TOLERANCE


def test_each_has_its_own_limits_even_on_equal_weights(site):
    far = EDGE.observation | {"observation/joint_position": np.full(7, 3.0)}
    assert site.client.infer(far, policy="edge")["limit_violations"]
    assert not site.client.infer(far, policy="nano-v1.2")["limit_violations"]
    with pytest.raises(PolicyError) as refusal:
        site.client.infer(far, policy="strict")
    assert refusal.value.reason == "LIMIT_EXCEEDED"


def test_info_health_and_the_list_answer_for_each(site):
    listed = site.client.policies()
    described = [(listed[name]["family"], listed[name]["on_limit"]) for name in ("edge", "nano-v1.2", "strict")]
    assert described == [("edge", "report"), ("nano", "report"), ("edge", "refuse")]
    assert list(listed) == [*ASKED, "strict"]
    with grpc.insecure_channel(site.server.grpc_address) as channel:
        health = HealthStub(channel)
        for name, info in listed.items():
            assert site.client.info(policy=name) | {"is_default": False} == info
            assert health.Check(HealthCheckRequest(service=f"policies/{name}")).status == HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(HealthCheckRequest(service="policies/other"))
    served = command("info", "--server", site.server.grpc_address, "--policy", "so101")
    assert served == command("info", "--config", site.config, "--policy", "so101")
    assert served[1] == json.loads(listed["so101"]["robot_json"])


def test_doctor_and_build_take_them_all(site):
    status, report = command("doctor", "--config", site.config, "--json")
    ids = {name: each["checkpoint"]["policy_id"] for name, each in report["policies"].items()}
    assert status == 0 and ids == {name: each["policy_id"] for name, each in site.client.policies().items()}
    flags = ["--config", str(site.config), "--policy", "edge", "--policy", "lost=./absent"]
    result = CliRunner().invoke(app, ["doctor", *flags])
    assert result.exit_code == 1 and "Policy edge, on torch" in result.stdout and "ERROR: policy lost:" in result.stdout
    result = CliRunner().invoke(app, ["build", *flags])
    assert "policy edge: this backend has no engines" in result.stdout and "policy lost: " in str(result.exception)


@pytest.mark.system
def test_a_signal_swaps_every_policy(site):
    site.config.write_text(CONFIG + "num-steps = 1")
    site.server.process.send_signal(signal.SIGHUP)
    for name in (*ASKED, "strict"):
        site.server.wait_for_log(f"policy {name}: swapped from")
    assert "need a restart: policies" in site.server.log
    check("so101", site.client.infer(ASKED["so101"][0], policy="so101"))
