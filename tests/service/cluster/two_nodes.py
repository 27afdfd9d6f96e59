"""deploy/ray/serve.yaml on two Ray nodes, each with a proxy and a make-believe GPU. test_on_ray.py runs this."""

import os
import secrets
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import grpc
import psutil
import pytest
import yaml
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from evenstep_client import PolicyClient, PolicyError
from evenstep_client._errors import policy_error
from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES
from tests.service.cluster.isolation import PATIENCE_SECONDS, eventually, get, ready_replicas, require_isolation, scrape
from tests.support.cases import ROOT, TOLERANCE, case, relative_error

BIN = Path(sys.executable).parent
TOKEN = secrets.token_hex(16)
HEAD, WORKER, HTTP = (f"127.0.0.1:{port}" for port in (50051, 50052, 8000))
EXAMPLE = case("edge-small")
OBSERVATION = EXAMPLE.observation
INFER = "/evenstep.v1.PolicyService/Infer"


def is_exact(result, example=EXAMPLE):
    return relative_error(result["actions"], example.expected["actions"]) < TOLERANCE


def start_nodes():
    """Returns the cluster, and the worker node's raylet."""
    from ray.cluster_utils import Cluster

    os.environ["EVENSTEP_TOKEN"] = TOKEN
    os.environ |= {"RAY_SERVE_PROXY_USE_GRPC": "1", "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": "134217728"}
    # Only the worker's proxy reads these; on a machine of its own it would have the head's ports.
    os.environ |= {"RAY_SERVE_WORKER_PROXY_GRPC_PORT": "50052", "RAY_SERVE_WORKER_PROXY_HTTP_PORT": "8001"}
    nodes = Cluster(shutdown_at_exit=False)  # the namespace ends them
    nodes.add_node(num_gpus=1, include_dashboard=False, include_log_monitor=False, no_monitor=True)
    worker = nodes.add_node(num_gpus=1)
    return nodes, psutil.Process(worker.all_processes["raylet"][0].process.pid)


def kill(*processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require_isolation()
    folder = tmp_path_factory.mktemp("cluster")
    config = yaml.safe_load((ROOT / "deploy/ray/serve.yaml").read_text())
    flags = ["--checkpoint", str(EXAMPLE.checkpoint), *EXAMPLE.flags, "--backend", "onnxruntime", "--replicas", 2]
    flags += ["--max-rows", 2, "--prompt-buckets", 256, "--cache-dir", str(folder / "cache")]
    config["applications"][0]["args"]["flags"] = flags
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))
    nodes, worker = start_nodes()
    deploy = [BIN / "serve", "run", "--non-blocking", "--address", nodes.address, folder / "serve.yaml"]
    subprocess.run(deploy, check=True)
    for address in (HEAD, WORKER):
        with PolicyClient(address) as client:
            client.wait_until_ready(PATIENCE_SECONDS)  # from before the application exists
    eventually(lambda: len(ready_replicas(HTTP)) == 2, "two replicas")
    return SimpleNamespace(nodes=nodes, worker=worker)


@pytest.fixture
def client(cluster):
    with PolicyClient(HEAD, token=TOKEN, timeout=PATIENCE_SECONDS) as client:
        yield client


def totals(name, **labels):
    return [scrape(address).total(name, **labels) for address in ready_replicas(HTTP).values()]


def replica_on(cluster, worker_node):
    """The process of the replica on that node, and its metrics address."""
    listeners = {each.laddr.port: each.pid for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN}
    replicas = [(psutil.Process(listeners[int(at.split(":")[1])]), at) for at in ready_replicas(HTTP).values()]
    (found,) = [each for each in replicas if (cluster.worker in each[0].parents()) == worker_node]
    return found


def refusal(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    error = policy_error(raised.value)
    assert "Traceback" not in error.details() and ".py" not in error.details()
    return error.code().name, error.reason


def test_replicas_on_two_nodes_built_each_engine_once(cluster):
    assert replica_on(cluster, worker_node=True) != replica_on(cluster, worker_node=False)
    for graph in ("encode", "prefill", "denoise"):
        assert sorted(totals("evenstep_engine_builds_total", graph=graph)) == [0, 1]


def test_one_proxy_reaches_both_replicas_and_both_are_exact(client):
    def both_have_answered():
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda _: client.infer(OBSERVATION, seed=EXAMPLE.seed), range(4)))
        assert all(map(is_exact, results))
        return min(totals("evenstep_requests_total", code="OK")) > 0

    eventually(both_have_answered, "both replicas to answer")
    assert totals("evenstep_recompiles_total") == [0, 0]
    assert client.info()["settings"]["action_space"] == "joint_pos"


def test_batch_and_stream(client):
    good, bad = client.infer_batch([OBSERVATION, OBSERVATION | {"prompt": "word " * 5000}], seed=EXAMPLE.seed)
    assert is_exact(good) and bad.reason == "INVALID_INPUT"
    with client.stream() as stream:
        for step, name in enumerate(("edge-small", "edge-small-unicode", "edge-small-empty-prompt")):
            stream.push(step, case(name).observation, seed=case(name).seed)
            answered, result = stream.read(PATIENCE_SECONDS)
            assert answered == step and is_exact(result, case(name))


def test_openpi(cluster):
    assert get(f"http://{HTTP}/healthz") == "OK\n"
    robot = WebsocketClientPolicy("127.0.0.1", 8000, api_key=TOKEN)
    assert robot.get_server_metadata()["action_space"] == "joint_position"
    with pytest.raises(RuntimeError, match="prompt") as raised:
        robot.infer(OBSERVATION | {"prompt": 3})
    assert "Traceback" not in str(raised.value)
    assert is_exact(robot.infer(OBSERVATION | {"seed": EXAMPLE.seed}))
    robot._ws.close()


def test_both_frontends_need_the_token(cluster):
    with PolicyClient(HEAD, token="wrong") as stranger:
        assert refusal(stranger.infer, OBSERVATION) == refusal(stranger.info) == ("UNAUTHENTICATED",) * 2
        assert refusal(stranger.stream().read, PATIENCE_SECONDS) == ("UNAUTHENTICATED",) * 2
    for headers, status in (({}, 401), ({"Authorization": f"Bearer {TOKEN}", "Origin": "http://a.invalid"}, 403)):
        with pytest.raises(InvalidStatus) as raised:
            connect(f"ws://{HTTP}", additional_headers=headers, open_timeout=PATIENCE_SECONDS)
        assert raised.value.response.status_code == status
    assert sum(totals("evenstep_requests_total", reason="UNAUTHENTICATED")) == 5


def test_bad_messages_get_the_single_servers_statuses(cluster):
    metadata = [("authorization", f"Bearer {TOKEN}")]
    with grpc.insecure_channel(HEAD) as channel:
        infer, stream = channel.unary_unary(INFER), channel.stream_stream("/evenstep.v1.PolicyService/Stream")
        invalid = ("INVALID_ARGUMENT", "INVALID_INPUT")
        assert refusal(infer, b"\xff\xff", metadata=metadata) == refusal(infer, b"", metadata=metadata) == invalid
        assert refusal(next, stream(iter([b"\xff\xff"]), metadata=metadata)) == invalid
        large = bytes(MAX_MESSAGE_BYTES + 1)
        assert refusal(infer, large, metadata=metadata)[0] == "RESOURCE_EXHAUSTED"
        assert refusal(next, stream(iter([large]), metadata=metadata))[0] == "RESOURCE_EXHAUSTED"


def test_a_budget_or_a_bare_deadline_ends_the_work(client):
    expired = ("DEADLINE_EXCEEDED", "BUDGET_EXPIRED")
    with grpc.insecure_channel(HEAD) as channel:
        infer, metadata = channel.unary_unary(INFER), [("authorization", f"Bearer {TOKEN}")]
        budgeted = next(client._calls.infer(OBSERVATION, {"timeout": 1e-4})).message
        assert refusal(infer, budgeted, metadata=metadata) == expired
        assert sum(totals("evenstep_requests_total", reason="BUDGET_EXPIRED")) == 1
        # Quick to send and slow to run, so the replica sees that it is hopeless well before the cancellation comes.
        batch = [OBSERVATION | {"prompt": "go " * 300}] * 8
        slow = next(client._calls.infer_batch(batch, {"timeout": None, "num_steps": 100})).message
        with suppress(grpc.RpcError):  # the replica may refuse each item before the deadline comes
            channel.unary_unary(f"{INFER}Batch")(slow, metadata=metadata, timeout=3)
    eventually(lambda: totals("evenstep_queued_requests") == [0, 0], "the queues to empty")
    assert sum(totals("evenstep_requests_total", reason="BUDGET_EXPIRED")) > 1


@contextmanager
def load(addresses):
    """Eight robots for each address that call without pause. Any failed or inexact call fails the test."""
    stop, answers = threading.Event(), []

    def robot(address):
        with PolicyClient(address, token=TOKEN, timeout=PATIENCE_SECONDS) as client:
            while not stop.is_set():
                answers.append(is_exact(client.infer(OBSERVATION, seed=EXAMPLE.seed)))

    def go_on(calls):
        wanted = len(answers) + calls
        eventually(lambda: len(answers) >= wanted or any(each.done() for each in robots), "answers")

    with ThreadPoolExecutor(8 * len(addresses)) as pool:
        robots = [pool.submit(robot, address) for address in addresses * 8]
        try:
            go_on(16)
            yield
            go_on(32)
        finally:
            stop.set()
    assert [each.exception() for each in robots if each.exception()] == []
    assert all(answers)
    print(len(answers), "calls, all exact")


@pytest.fixture
def retried(monkeypatch):
    """The failures that clients have tried again after."""
    failures = []

    def noting(failure):
        failures.append((failure.code().name, failure.details()))
        return policy_error(failure)

    monkeypatch.setattr("evenstep_client.base.policy_error", noting)
    yield failures
    print(len(failures), "retried:", set(failures))


def freeze_while_busy(process, address):
    """So that its death certainly takes calls with it."""
    eventually(lambda: scrape(address).total("evenstep_queued_requests") >= 3, "a busy replica")
    process.suspend()


def test_no_new_call_goes_to_a_replica_that_has_fallen_silent(cluster, client):
    """As one on a lost node is, until Ray notices. A call sent there would outlast its timeout."""
    process, _ = replica_on(cluster, worker_node=True)
    client.info()
    process.suspend()
    try:
        for _ in range(12):
            assert client.info(timeout=15)["backend"] == "onnxruntime"
    finally:
        process.resume()


def test_killing_a_replica_loses_no_request(cluster, retried):
    before, (process, address) = ready_replicas(HTTP), replica_on(cluster, worker_node=False)
    with load([HEAD]):
        freeze_while_busy(process, address)
        kill(process)
    assert set(retried) == {("INTERNAL", "the replica was lost; try again")}
    eventually(lambda: len(now := ready_replicas(HTTP)) == 2 and now.keys() != before.keys(), "a replacement")
    assert scrape(replica_on(cluster, worker_node=False)[1]).total("evenstep_engine_builds_total") == 0


def test_killing_the_worker_node_loses_no_request(cluster, retried):
    process, address = replica_on(cluster, worker_node=True)
    with load([HEAD, [HEAD, WORKER]]):
        freeze_while_busy(process, address)
        kill(cluster.worker, *cluster.worker.children(recursive=True))
    assert retried
    with PolicyClient(WORKER, token=TOKEN) as client, pytest.raises(PolicyError):
        client.info()


def test_the_token_is_in_none_of_rays_files(cluster):
    files = [path for path in Path(os.environ["RAY_TMPDIR"], "ray").rglob("*") if path.is_file()]
    assert any("replica" in path.name for path in files)
    assert [path for path in files if TOKEN.encode() in path.read_bytes()] == []
