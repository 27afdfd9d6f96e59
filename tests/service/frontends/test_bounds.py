"""What a client can make the server hold: memory, connections, and its log."""

import asyncio
import resource
import shutil
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub
from openpi_client.msgpack_numpy import packb, unpackb
from websockets.asyncio.client import connect
from websockets.sync.client import connect as sync_connect

from benchmarks import memory
from evenstep_client import PolicyClient
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_client.protocol.proto import request_to_proto
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_client.v1.policy_pb2_grpc import PolicyServiceStub
from evenstep_service.config.access import Access
from evenstep_service.config.options import HttpOptions, ServingOptions
from evenstep_service.frontends import intake, sockets
from evenstep_service.frontends.grpc import server as grpc_server
from evenstep_service.frontends.grpc.server import GrpcFrontend
from evenstep_service.frontends.http.server import HttpFrontend
from evenstep_service.frontends.metrics_server import MonitoringServer
from evenstep_service.frontends.openpi.server import OpenPiFrontend
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.service import InferenceService
from tests.support import sleeping
from tests.support.server import Server
from tests.support.sleeping import until

INFER, MIB = "/evenstep.v1.PolicyService/Infer", 2**20
BATCH, NO_RETRIES = f"{INFER}Batch", ("grpc.enable_retries", 0)
POST = b"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
OBSERVATION = {"prompt": "lift", "observation/image": np.zeros((540, 640, 3), np.uint8)}


@asynccontextmanager
async def serving(token=None, **options):
    metrics = Metrics()
    service = InferenceService(metrics, ServingOptions(limits="none", max_queued_bytes=100_000_000, **options))
    service.models.install(sleeping.SleepingPolicy(1, 0).loaded())
    turns, access = intake.Intake(service.options, metrics), Access(token)
    frontends = {
        "grpc": GrpcFrontend(service, access),
        "openpi": OpenPiFrontend(service, access, turns),
        "http": HttpFrontend(service, access, HttpOptions(), turns),
    }
    monitoring = MonitoringServer("127.0.0.1", 0, metrics, bool)
    ports = {name: await each.start("127.0.0.1", 0) for name, each in frontends.items()} | {"metrics": monitoring.port}
    await frontends["grpc"].set_serving()
    addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
    try:
        yield SimpleNamespace(**addresses, ports=ports, value=metrics.registry.get_sample_value)
    finally:
        await asyncio.gather(*(each.stop(0) for each in frontends.values()))
        monitoring.stop()
        service.close(10)


async def over_grpc(server, observation=OBSERVATION):
    with PolicyClient(server.grpc, timeout=60) as client:
        return (await asyncio.to_thread(client.infer, observation))["actions"]


async def stall(server, path):
    """Starts a message, and returns once the server has begun to read it, which widens the call's window."""
    reader, writer = await memory.open_call(server.grpc, path, None)
    writer.write(memory.data_frame(b"\0" + (60 * MIB).to_bytes(4) + b"a start"))
    await reader.readuntil(b"\0\0\4\x08\0\0\0\0\1")
    return writer


@pytest.mark.system
def test_the_largest_messages_take_bounded_memory_on_every_port():
    """Fewer senders than the benchmark has, but more bytes than the bound."""
    for cases in (["InferBatch", "Health", "Reflection"], ["openpi"], ["http", "metrics"]):
        with memory.start_server() as server:
            for case in cases:
                assert memory.flood(server, case, None, 12)[0] < memory.MAX_GROWTH
                if case not in memory.ONE_ON_EACH_CONNECTION:
                    grown, outcomes = memory.flood(server, case, memory.TOKEN, 12)
                    assert grown < memory.allowed_growth(case, memory.TOKEN), case
                    assert case == "metrics" or outcomes.keys() & {"read", "answered", "200"}


@pytest.mark.slow
def test_calls_without_the_token_cost_almost_nothing():
    with memory.start_server() as server:
        for case in ("Infer", "InferBatch", "Stream"):
            grown, outcomes = memory.flood(server, case, None, 32)
            assert grown < 32_000_000 and outcomes == {"refused": 32}


@pytest.mark.slow
def test_one_connections_many_calls_take_turns_to_be_read():
    message, token = bytes(60 * MIB), [("authorization", f"Bearer {memory.TOKEN}")]
    with memory.start_server() as server, grpc.insecure_channel(server.grpc_address, [NO_RETRIES]) as channel:
        before = memory.status(server, "VmRSS")
        calls = [channel.unary_unary(INFER).future(message, metadata=token) for _ in range(10)]
        assert {call.code().name for call in calls} <= {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}
        assert memory.status(server, "VmHWM") - before < 8 * len(message)


def test_batches_wait_for_stalled_batches_and_robots_do_not():
    async def run():
        async with serving() as server, grpc.aio.insecure_channel(server.grpc) as channel:
            stalled = [await stall(server, path) for path in (BATCH, INFER, INFER)]
            batch = channel.unary_unary(BATCH)(b"")
            assert len(await over_grpc(server)) == 32 and not batch.done()
            stalled[0].transport.abort()
            assert "need from 1 to 64" in await batch.details()

    asyncio.run(run())


def test_a_grpc_message_that_never_ends_loses_its_turn(monkeypatch):
    monkeypatch.setattr(grpc_server, "_STALL_SECONDS", 1)

    async def run():
        async with serving() as server, grpc.aio.insecure_channel(server.grpc) as channel:
            _kept = await stall(server, BATCH)
            assert "need from 1 to 64" in await channel.unary_unary(BATCH)(b"", timeout=60).details()

    asyncio.run(run())


def test_health_and_reflection_need_no_token_and_a_stalled_check_silences_no_probe():
    async def run():
        async with serving("sesame") as server, grpc.aio.insecure_channel(server.grpc) as channel:
            health = health_pb2_grpc.HealthStub(channel)
            assert (await health.Check(HealthCheckRequest(service="absent")).code()).name == "NOT_FOUND"
            assert "at most 4096" in await health.Check(HealthCheckRequest(service="x" * 5000)).details()
            assert (await health.Watch(HealthCheckRequest()).read()).status == HealthCheckResponse.SERVING
            listing = ServerReflectionStub(channel).ServerReflectionInfo([ServerReflectionRequest(list_services="")])
            assert "evenstep.v1.PolicyService" in str([each async for each in listing])
            _kept = await stall(server, "/grpc.health.v1.Health/Check")
            assert (await health.Check(HealthCheckRequest(), timeout=9)).status == HealthCheckResponse.SERVING

    asyncio.run(run())


def test_the_flag_lowers_the_size_of_messages_on_every_port():
    async def run():
        async with serving(max_message_bytes=MIB // 2) as server, grpc.aio.insecure_channel(server.grpc) as channel:
            info = await PolicyServiceStub(channel).GetPolicyInfo(pb.GetPolicyInfoRequest())
            assert info.limits.max_message_bytes == MIB // 2
            for compression in (None, grpc.Compression.Gzip):
                assert (
                    "larger than max" in await channel.unary_unary(INFER)(bytes(MIB), compression=compression).details()
                )
            async with connect(f"ws://{server.openpi}", proxy=None) as robot:
                await robot.recv()
                robot.transport.write(memory.websocket_header(MIB))
                await robot.wait_closed()
                assert robot.close_code == 1009
            reader, writer = await asyncio.open_connection("127.0.0.1", server.ports["http"])
            writer.write(POST % MIB)
            assert b" 413 " in await reader.readline()

    asyncio.run(run())


@pytest.mark.parametrize("fragments", [1, 30])
def test_a_stalled_sender_makes_way_for_an_openpi_client_that_waits(monkeypatch, fragments):
    monkeypatch.setattr(intake, "_STALL_SECONDS", 0.5)
    message = packb(OBSERVATION | {"depth": np.zeros(20 * MIB, np.uint8)})
    step = len(message) // fragments + 1

    async def run():
        async with serving() as server, connect(f"ws://{server.openpi}", proxy=None) as robot:
            await robot.recv()
            _, stalled = await asyncio.open_connection("127.0.0.1", server.ports["http"])
            stalled.write(POST % (60 * MIB) + bytes(12 * MIB))
            await until(lambda: server.value("evenstep_message_bytes") == 12 * MIB)
            await robot.send(
                [message[i : i + step] for i in range(0, len(message), step)] if fragments > 1 else message
            )
            assert unpackb(await robot.recv())["actions"].shape == (32, 8)
            assert server.value("evenstep_stalled_connections_total") == 1
            await until(lambda: server.value("evenstep_message_bytes") == 0)

    asyncio.run(run())


def test_many_robots_that_compress_are_all_answered():
    noise = np.random.default_rng(0).integers(0, 16, (540, 640, 3), np.uint8)
    request = request_to_proto(request_from_dict(OBSERVATION | {"observation/image": noise}))

    async def ask(address):
        options = [("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(address, options, grpc.Compression.Gzip) as channel:
            return len((await PolicyServiceStub(channel).Infer(request)).actions)

    async def run():
        async with serving() as server:
            assert await asyncio.gather(*(ask(server.grpc) for _ in range(12))) == [32] * 12

    asyncio.run(run())


@pytest.mark.slow
def test_a_server_needs_no_tmpdir_raises_its_file_limit_and_logs_who_called(tmp_path):
    (folder := tmp_path / ("josé's " * 20)).mkdir()
    command = ["sh", "-c", 'ulimit -Sn 512 && exec "$@"', "sh", *memory.COMMAND]
    with Server("--http-port", 0, command=command, env={"TMPDIR": str(folder)}) as server:
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)[0] > 1024
        shutil.rmtree(folder)
        with grpc.insecure_channel(server.grpc_address) as channel:
            assert channel.unary_unary(INFER).future(b"").code().name == "INVALID_ARGUMENT"
        with sync_connect(f"ws://{server.openpi_address}", proxy=None) as robot:
            robot.recv(), robot.send(b"\xc1"), robot.recv()
            server.wait_for_log(rf"refused: .* \(from 127\.0\.0\.1:{robot.local_address[1]}\)")
        with socket.create_connection(server.wait_for_log(r"HTTP on http://(\S+):(\d+)").groups()) as robot:
            robot.sendall(POST % 1 + b"{")
            server.wait_for_log(rf"invalid JSON.* \(from 127\.0\.0\.1:{robot.getsockname()[1]}\)")
        server.wait_for_log(r"observation: missing.* \(from 127\.0\.0\.1:\d+\)")


@pytest.mark.slow
def test_unfinished_handshakes_are_closed_and_idle_clients_stay(monkeypatch):
    monkeypatch.setattr(sockets, "HANDSHAKE_SECONDS", 3)

    async def is_closed(port, sent):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(sent)
        with suppress(ConnectionError):
            await asyncio.wait_for(reader.read(), 60)
        writer.close()

    async def run():
        async with serving() as server, connect(f"ws://{server.openpi}", proxy=None) as idle:
            async with grpc.aio.insecure_channel(server.grpc) as channel:
                await channel.channel_ready()
                starts = b"", b"PRI * HTT", b"GET / HTTP/1.1\r\nHo"
                await asyncio.gather(*(is_closed(port, sent) for port in server.ports.values() for sent in starts))
                assert channel.get_state() == grpc.ChannelConnectivity.READY
            await (await idle.ping())

    asyncio.run(run())


@pytest.mark.parametrize("port", ["http", "metrics"])
def test_a_full_port_is_logged_once_and_counted(monkeypatch, caplog, port):
    monkeypatch.setattr(sockets, "MAX_CONNECTIONS", 8)
    monkeypatch.setattr(sockets, "HANDSHAKE_SECONDS", 600)

    async def run():
        async with serving() as server:
            _kept = [await asyncio.open_connection("127.0.0.1", server.ports[port]) for _ in range(11)]
            await until(lambda: server.value("evenstep_refused_connections_total", {"port": port}) == 3)

    asyncio.run(run())
    assert caplog.text.count(f"the {port} port is full with 8 connections") == 1


def test_a_full_grpc_port_turns_the_next_connection_away(monkeypatch):
    monkeypatch.setattr(sockets, "MAX_CONNECTIONS", 2)

    async def run():
        async with serving() as server:
            kept = [await stall(server, INFER) for _ in range(2)]
            reader, writer = await asyncio.open_connection("127.0.0.1", server.ports["grpc"])
            assert await asyncio.wait_for(reader.read(1), 8) == b"" and not kept[0].is_closing()

    asyncio.run(run())


def test_a_log_that_nobody_reads_costs_lines_and_its_last_ones_get_out():
    script = """
import logging, sys
from evenstep_service.observability.logs import configure_logging, never_waiting_for_the_log
configure_logging()
dropped = []
with never_waiting_for_the_log(lambda: dropped.append(1)):
    for number in range(3000):
        logging.warning("%d %s", number, "x" * 1000)
    print(len(dropped), flush=True)
    sys.stdin.readline()
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as process:
        dropped = int(process.stdout.readline())
        lines = process.communicate("\n")[1].splitlines()
    assert dropped > 1000 and len(lines) == 3000 - dropped and " 2999 " in lines[-1]


def test_a_percentile_is_right_within_15_percent():
    """Prometheus puts a percentile somewhere between the edges of its bucket."""
    (metrics := Metrics()).add_policy("arm")
    (family,) = (each for each in metrics.registry.collect() if each.name == "evenstep_request_duration_seconds")
    edges = [float(sample.labels["le"]) for sample in family.samples if "le" in sample.labels]

    def bucket(seconds):
        index = np.searchsorted(edges, seconds)
        return np.array(edges[index - 1 : index + 1])

    for seconds in (*np.geomspace(0.05, 2.2, 2000).clip(0.05, 2.2), 0.05, 2.2):
        assert abs(bucket(seconds) / seconds - 1).max() <= 0.15
    assert bucket(1.01).max() < 32 / 15 / 2  # where EvenstepSlowReplies fires for DROID
