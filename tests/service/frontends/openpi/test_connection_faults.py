"""Faults about connections: the real OpenPI frontend and service, around a policy whose step waits for the test."""

import asyncio
import gc
import socket
import threading
from contextlib import asynccontextmanager
from functools import wraps
from types import SimpleNamespace

import numpy as np
import pytest
from openpi_client.msgpack_numpy import packb, unpackb
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from evenstep_service.config.access import Access
from evenstep_service.config.options import ServingOptions
from evenstep_service.frontends.intake import Intake
from evenstep_service.frontends.openpi.server import OpenPiFrontend
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.service import InferenceService
from tests.support.sleeping import SleepingPolicy, until


def request(prompt, side=8):
    return packb({"prompt": prompt, "observation/image": np.zeros((side, side, 3), np.uint8)})


def synchronous(test):
    return wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


@asynccontextmanager
async def serving(**options):
    gate = threading.Event()
    policy = SleepingPolicy(1, 0.001, sleep=lambda _: gate.wait(60))
    service = InferenceService(Metrics(), ServingOptions(limits="none", **options))
    service.metrics.describe_policy = lambda name, loaded: None
    service.models.install(policy.loaded())
    frontend = OpenPiFrontend(service, Access(), Intake(service.options, service.metrics))
    port = await frontend.start("127.0.0.1", 0)

    async def dial(prompt=None):
        connection = await connect(f"ws://127.0.0.1:{port}", proxy=None, ping_interval=None)
        await connection.recv()
        if prompt is not None:
            await connection.send(request(prompt))
        return connection

    def queued():
        return service.metrics.registry.get_sample_value("evenstep_queued_requests")

    try:
        yield SimpleNamespace(gate=gate, policy=policy, frontend=frontend, port=port, dial=dial, queued=queued)
    finally:
        gate.set()
        await frontend.stop(0)
        service.close(10)


async def assert_answered(connection):
    assert unpackb(await connection.recv())["actions"].shape == (32, 8)


@synchronous
async def test_a_slow_inference_blocks_neither_pings_nor_health_nor_new_clients():
    async with serving() as server:
        slow = await server.dial("slow")
        await until(lambda: server.policy.calls)
        await (await slow.ping())
        await server.dial()
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(b"GET /healthz HTTP/1.1\r\nHost: robot\r\n\r\n")
        assert b" 200 " in await reader.readline()
        writer.close()
        server.gate.set()
        await assert_answered(slow)


@synchronous
async def test_a_client_frozen_for_an_hour_keeps_its_socket():
    async with serving() as server:
        server.gate.set()
        frozen, loop = await server.dial(), asyncio.get_running_loop()
        frozen.transport.pause_reading()
        clock, skipped = loop.time, 0
        for _ in range(10):  # the clock jumps, which fires any time-out that the server has set
            skipped += 360
            loop.time = lambda skipped=skipped: clock() + skipped
            await asyncio.sleep(0.005)
        frozen.transport.resume_reading()
        await frozen.send(request("awake"))
        await assert_answered(frozen)
        (accepted,) = server.frontend._admitted
        assert accepted.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


@synchronous
async def test_a_dropped_socket_drops_its_request():
    async with serving() as server:
        running = await server.dial("running")
        await until(lambda: server.policy.calls)
        dropped = await server.dial("dropped")
        await until(lambda: server.queued() == 2)
        dropped.transport.abort()
        await until(lambda: server.queued() == 1)
        live = await server.dial("live")
        server.gate.set()
        await assert_answered(running)
        await assert_answered(live)
        assert server.policy.calls == [["running"], ["live"]]


@synchronous
async def test_a_full_queue_makes_a_client_wait_rather_than_ending_its_run():
    async with serving(max_queued_requests=1) as server:
        connections = [await server.dial(str(index)) for index in range(4)]
        await (await connections[-1].ping())
        assert server.queued() == 1
        server.gate.set()
        for connection in connections:
            await assert_answered(connection)


@pytest.mark.parametrize("finishes", [True, False])
@synchronous
async def test_stopping_answers_within_the_grace_and_sends_close_frames(finishes):
    async with serving() as server:
        idle, busy = await server.dial(), await server.dial("busy")
        await until(lambda: server.policy.calls)
        stopping = asyncio.create_task(server.frontend.stop(60 if finishes else 0.05))
        await idle.wait_closed()
        if finishes:
            server.gate.set()
            await assert_answered(busy)
        with pytest.raises(ConnectionClosed):
            await busy.recv()
        await stopping
        assert (idle.close_code, busy.close_code) == (1001, 1001)


@pytest.mark.system
@synchronous
async def test_memory_is_flat_over_ten_thousand_prompts_and_dropped_sockets():
    async def episodes(numbers):
        for episode in numbers:
            connection = await server.dial()
            for index in range(100):
                await connection.send(request(f"task {episode} {index}"))
                await connection.recv()
            await connection.send(request("abandoned", side=128))
            connection.transport.abort()
        await until(lambda: not server.queued())
        await asyncio.sleep(0.05)
        server.policy.calls.clear()
        gc.collect()
        return len(gc.get_objects())

    async with serving() as server:
        server.gate.set()
        before = await episodes(range(5))
        assert await episodes(range(5, 105)) - before < 100  # less than one object for each socket
