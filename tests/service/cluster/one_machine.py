"""`evenstep serve --replicas`, from its start to its end. test_on_ray.py runs this."""

import os
import secrets
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from websockets.exceptions import ConnectionClosedOK
from websockets.sync.client import connect

from evenstep_client import PolicyClient, PolicyError
from tests.service.cluster.isolation import PATIENCE_SECONDS, eventually, ready_replicas, require_isolation
from tests.support.cases import TOLERANCE, case, relative_error
from tests.support.server import EVENSTEP, QUICK_TORCH

TOKEN = secrets.token_hex(16)
EXAMPLE, NANO = case("edge-small"), case("nano-small")
HTTP = "127.0.0.1:8000"


def test_it_serves_grows_and_drains(tmp_path):
    require_isolation()
    flags = ["--checkpoint", EXAMPLE.checkpoint, *EXAMPLE.flags, *QUICK_TORCH, "--host", "0.0.0.0", "--token", TOKEN]
    flags += ["--replicas", "1", "--max-replicas", "2", "--robots-per-replica", "1", "--record", "recordings"]
    flags += ["--policy", f"nano={NANO.checkpoint}"]
    log = tmp_path / "log"
    with log.open("w") as output:
        server = subprocess.Popen([*EVENSTEP, "serve", *flags], cwd=tmp_path, stdout=output, stderr=output)
    with ExitStack() as stack:
        stack.callback(lambda: print(log.read_text()))
        eventually(lambda: "INFO ready" in log.read_text() or server.poll() is not None, "the server")
        assert server.poll() is None and "without TLS" in log.read_text()
        client = stack.enter_context(PolicyClient(token=TOKEN))
        headers = {"Authorization": f"Bearer {TOKEN}"}
        robots = [stack.enter_context(connect(f"ws://{HTTP}", additional_headers=headers)) for _ in range(3)]
        stream = stack.enter_context(client.stream())
        stream.push(0, EXAMPLE.observation, seed=EXAMPLE.seed)
        for result in (stream.read(PATIENCE_SECONDS)[1], client.infer(EXAMPLE.observation, seed=EXAMPLE.seed)):
            assert relative_error(result["actions"], EXAMPLE.expected["actions"]) < TOLERANCE
        result = client.infer(NANO.observation, seed=NANO.seed, policy="nano")
        assert relative_error(result["actions"], NANO.expected["actions"]) < TOLERANCE
        assert list(client.policies()) == ["default", "nano"]
        with pytest.raises(PolicyError, match="need one of default, nano"):
            client.info(policy="other")
        with PolicyClient() as stranger, pytest.raises(PolicyError, match="no token"):
            stranger.info()

        # Each of these is answered at once, and some leave a probe of the replicas behind.
        with grpc.insecure_channel("127.0.0.1:50051") as channel:
            for _ in range(6):
                assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
                time.sleep(0.5)
            named = HealthStub(channel).Check(HealthCheckRequest(service="policies/nano"))
            assert named.status == HealthCheckResponse.SERVING
            with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
                HealthStub(channel).Check(HealthCheckRequest(service="policies/other"))
        assert "Segmentation fault" not in log.read_text()

        server.send_signal(signal.SIGHUP)
        eventually(lambda: len(ready_replicas(HTTP)) == 2, "a second replica")
        assert sorted(ready_replicas(HTTP).values()) == ["127.0.0.1:9464", "127.0.0.1:9465"]
        assert "SIGHUP is ignored" in log.read_text()

        started = psutil.Process(server.pid).children(recursive=True)
        server.terminate()
        with pytest.raises(PolicyError) as ended:
            stream.read(PATIENCE_SECONDS)
        assert ended.value.reason == "NOT_READY"
        for robot in robots:
            robot.recv()  # the greeting
            with pytest.raises(ConnectionClosedOK, match="shutting down"):
                robot.recv(PATIENCE_SECONDS)
        assert server.wait(PATIENCE_SECONDS) == 0
        eventually(lambda: not any(each.is_running() for each in started), "Ray's processes to end")

    # MCAP's magic bytes end a file only once it has been closed.
    recordings = list((tmp_path / "recordings").glob("*.mcap"))
    assert recordings and all(path.read_bytes().endswith(b"\x89MCAP0\r\n") for path in recordings)
    files = [log, *(path for path in Path(os.environ["RAY_TMPDIR"], "ray").rglob("*") if path.is_file())]
    assert [path for path in files if TOKEN.encode() in path.read_bytes()] == []
