"""What a client can make the server hold: memory, connections, and its log."""

import asyncio
import random
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from openpi_client.msgpack_numpy import packb, unpackb
from websockets.asyncio.client import connect

from benchmarks import memory
from evenstep_client import PolicyClient
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_service.config.access import Access
from evenstep_service.config.http import HttpOptions
from evenstep_service.config.options import ServingOptions
from evenstep_service.frontends import intake, sockets
from evenstep_service.frontends.grpc import http2
from evenstep_service.frontends.grpc.server import GrpcFrontend
from evenstep_service.frontends.http.server import HttpFrontend
from evenstep_service.frontends.metrics_server import MonitoringServer
from evenstep_service.frontends.openpi.server import OpenPiFrontend
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.service import InferenceService
from tests.support import sleeping
from tests.support.sleeping import until

INFER, MIB = "/evenstep.v1.PolicyService/Infer", 2**20
OBSERVATION = {"prompt": "lift", "observation/image": np.zeros((540, 640, 3), np.uint8)}


@asynccontextmanager
async def serving():
    metrics = Metrics()
    service = InferenceService(metrics, ServingOptions(limits="none", max_queued_bytes=100_000_000))
    service.install(sleeping.SleepingPolicy(1, 0).loaded())
    room, access = intake.Intake(100_000_000, metrics), Access()
    frontends = {
        "grpc": GrpcFrontend(service, access, None, room),
        "openpi": OpenPiFrontend(service, access, room),
        "http": HttpFrontend(service, access, HttpOptions(), room),
    }
    monitoring = MonitoringServer("127.0.0.1", 0, metrics.registry, bool, sockets.ConnectionTable("metrics", metrics))
    ports = {name: await each.start("127.0.0.1", 0) for name, each in frontends.items()} | {"metrics": monitoring.port}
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


async def stall_a_large_message(server):
    reader, writer = await memory.open_call(server.grpc, INFER, None)
    writer.write(memory.data_frame(b"\0" + (60 * MIB).to_bytes(4) + b"a start"))
    await until(lambda: server.value("evenstep_message_bytes") > 60 * MIB)
    return reader, writer


@pytest.mark.system
def test_the_largest_messages_take_bounded_memory_on_every_port():
    """Fewer connections than the benchmark has, but twice as many bytes as the bound."""
    for cases in (["Infer", "InferBatch", "Stream", "Health"], ["openpi"], ["http", "metrics"]):
        with memory.start_server() as server:
            for case in cases:
                assert memory.flood(server, case, None, 12)[0] < memory.MAX_GROWTH
                grown, outcomes = memory.flood(server, case, memory.TOKEN, 12)
                assert grown < memory.MAX_GROWTH
                assert case == "metrics" or outcomes.keys() & {"read", "answered", "200"}


def test_a_large_message_is_counted_from_its_start_and_leaves_room_for_robots(monkeypatch):
    monkeypatch.setattr(intake, "_STALL_SECONDS", 600)

    async def run():
        async with serving() as server, grpc.aio.insecure_channel(server.grpc) as channel:
            _, writer = await stall_a_large_message(server)
            with pytest.raises(grpc.aio.AioRpcError) as refusal:
                await channel.unary_unary(INFER)(bytes(30 * MIB))
            assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert "QUEUE_FULL" in [value for _, value in refusal.value.trailing_metadata()]
            assert await channel.unary_unary("/grpc.health.v1.Health/Check")(b"")
            assert len(await over_grpc(server)) == 32
            assert len(await over_grpc(server, OBSERVATION | {"observation/image": np.zeros((1440, 1920, 3), "u1")}))
            writer.transport.abort()
            await until(lambda: server.value("evenstep_message_bytes") == 0)

    asyncio.run(run())


@pytest.mark.parametrize("fragments", [1, 30])
def test_a_stalled_sender_makes_way_for_an_openpi_client_that_waits(monkeypatch, fragments):
    monkeypatch.setattr(intake, "_STALL_SECONDS", 0.5)
    message = packb(OBSERVATION | {"depth": np.zeros(20 * MIB, np.uint8)})
    step = len(message) // fragments + 1

    async def run():
        async with serving() as server, connect(f"ws://{server.openpi}", proxy=None) as robot:
            await robot.recv()
            _kept = await stall_a_large_message(server)
            await robot.send(
                [message[i : i + step] for i in range(0, len(message), step)] if fragments > 1 else message
            )
            assert unpackb(await robot.recv())["actions"].shape == (32, 8)
            assert server.value("evenstep_stalled_connections_total") == 1
            await until(lambda: server.value("evenstep_message_bytes") == 0)

    asyncio.run(run())


def test_a_compressed_message_is_read_and_its_room_is_given_back():
    async def run():
        async with serving() as server, grpc.aio.insecure_channel(server.grpc) as channel:
            stream = channel.stream_stream("/evenstep.v1.PolicyService/Stream")(compression=grpc.Compression.Gzip)
            await stream.write(
                pb.StreamRequest(step=7, request={"observation": {"prompt": "x" * MIB}}).SerializeToString()
            )
            assert pb.StreamResponse.FromString(await stream.read()).step == 7
            await until(lambda: server.value("evenstep_message_bytes") == 0)

    asyncio.run(run())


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
                starts = b"", http2.PREFACE[:9], b"GET / HTTP/1.1\r\nHo"
                await asyncio.gather(*(is_closed(port, sent) for port in server.ports.values() for sent in starts))
                assert channel.get_state() == grpc.ChannelConnectivity.READY
            await (await idle.ping())

    asyncio.run(run())


@pytest.mark.parametrize("port", ["grpc", "http", "metrics"])
def test_a_full_port_is_logged_once_and_counted(monkeypatch, caplog, port):
    monkeypatch.setattr(sockets, "MAX_CONNECTIONS", 8)
    monkeypatch.setattr(sockets, "HANDSHAKE_SECONDS", 600)

    async def run():
        async with serving() as server:
            _kept = [await asyncio.open_connection("127.0.0.1", server.ports[port]) for _ in range(11)]
            await until(lambda: server.value("evenstep_refused_connections_total", {"port": port}) == 3)

    asyncio.run(run())
    assert caplog.text.count(f"the {port} port is full with 8 connections") == 1


@pytest.mark.parametrize("seed", range(20))
def test_frames_keep_their_content_and_flow_control_however_they_are_cut(seed):
    draw = random.Random(seed)
    content = draw.randbytes(300)
    frames = [
        http2.Frame(http2.HEADERS, 0, 1, b"head"),
        http2.Frame(http2.CONTINUATION, http2.END_HEADERS, 1, b"more"),
        http2.Frame(http2.DATA, 8, 1, b"\x05" + content[:100] + bytes(5)),
        http2.Frame(http2.DATA, 8 | http2.END_STREAM, 1, b"\x00" + content[100:]),
        http2.reset(1, http2.CANCEL),
    ]
    wire = b"".join(frame.header() + frame.payload for frame in frames)
    cuts, splitter = [0, *sorted(draw.sample(range(len(wire)), 15 * seed)), len(wire)], http2.Splitter()
    found = [frame for start, end in zip(cuts, cuts[1:], strict=False) for frame in splitter.split(wire[start:end])]
    data = found[2:-1]
    assert found[:2] + found[-1:] == frames[:2] + frames[-1:]
    assert b"".join(frame.content for frame in data) == content
    assert sum(len(frame.payload) for frame in data) == 307
    assert [frame.flags & http2.END_STREAM for frame in data] == [0] * (len(data) - 1) + [1]


@pytest.mark.slow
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
    metrics = Metrics()
    (family,) = (each for each in metrics.registry.collect() if each.name == "evenstep_request_duration_seconds")
    edges = [float(sample.labels["le"]) for sample in family.samples if "le" in sample.labels]

    def bucket(seconds):
        index = np.searchsorted(edges, seconds)
        return np.array(edges[index - 1 : index + 1])

    for seconds in (*np.geomspace(0.05, 2.2, 2000).clip(0.05, 2.2), 0.05, 2.2):
        assert abs(bucket(seconds) / seconds - 1).max() <= 0.15
    assert bucket(1.01).max() < 32 / 15 / 2  # where EvenstepSlowReplies fires for DROID
