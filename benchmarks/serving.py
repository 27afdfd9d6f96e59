"""What the server adds around a policy that only sleeps. Run `python -m benchmarks.serving [PART ...]`."""

import asyncio
import random
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial

import grpc
import numpy as np
from websockets.asyncio.server import serve
from websockets.sync.client import connect

from evenstep_client import PolicyClient
from evenstep_client.protocol.droid import GRIPPER, JOINTS
from evenstep_client.protocol.messages import IMAGE
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_client.protocol.proto import request_to_proto
from evenstep_client.v1 import policy_pb2_grpc
from tests.support import sleeping
from tests.support.server import Server

STEPS, STEP_SECONDS, CLIENTS = 4, 0.05, 8
REQUEST_SECONDS = STEPS * STEP_SECONDS
OBSERVATION = {
    "prompt": "pick up the cup",
    IMAGE: np.random.default_rng(0).integers(0, 256, (540, 640, 3), np.uint8),
    JOINTS: np.array(sleeping.POSE),
    GRIPPER: 0.0,
}
REQUEST = request_to_proto(request_from_dict(OBSERVATION))


async def timed(call):
    started = time.perf_counter()
    await call
    return time.perf_counter() - started


async def health(channel, stub):
    async def robot():
        while True:
            await stub.Infer(REQUEST)

    robots, check = [asyncio.create_task(robot()) for _ in range(CLIENTS)], "/grpc.health.v1.Health/Check"
    seconds = [await asyncio.sleep(0.02) or await timed(channel.unary_unary(check)(b"")) for _ in range(500)]
    for each in robots:
        each.cancel()
    print("health under load: p50 {:.1f} ms, p99 {:.1f} ms".format(*np.percentile(seconds, (50, 99)) * 1000))


async def abandoned(channel, stub):
    alone, delays = np.median([await timed(stub.Infer(REQUEST)) for _ in range(5)]), []
    for trial in range(20):
        calls = [stub.Infer(REQUEST) for _ in range(CLIENTS - 1)]
        await asyncio.sleep(0.06 + trial * STEP_SECONDS / 20)
        for call in calls:
            call.cancel()
        delays.append(await timed(stub.Infer(REQUEST)) - alone)
    median, worst = np.percentile(delays, (50, 100)) * 1000
    print(f"delay behind 7 abandoned requests: median {median:.0f} ms, worst {worst:.0f} ms")


async def overload(channel, stub, duration=30, deadline=1.0):
    """Poisson arrivals at twice the capacity, whatever became of earlier requests."""
    arrivals, started, on_time = random.Random(0), time.perf_counter(), []

    async def ask(at):
        await asyncio.sleep(at - (time.perf_counter() - started))
        with suppress(grpc.RpcError):
            if await timed(stub.Infer(REQUEST, timeout=deadline)) <= deadline:
                on_time.append(time.perf_counter() - started)

    count = int(2 * duration / REQUEST_SECONDS)
    await asyncio.gather(*(ask(arrivals.uniform(0, duration)) for _ in range(count)))
    share = sum(at <= duration for at in on_time) * REQUEST_SECONDS / duration
    print(f"2x overload: {share:.1%} of capacity went to replies within their {deadline:g} s deadline")


async def with_sleeping_policy(part):
    max_rows = 1 if part is abandoned else 4  # unshared, so that the step in progress is always STEP_SECONDS long
    with Server(command=sleeping.command(STEPS, STEP_SECONDS, max_rows)) as server:
        async with grpc.aio.insecure_channel(server.grpc_address) as channel:
            await part(channel, policy_pb2_grpc.PolicyServiceStub(channel))


async def echo(reply_bytes):
    async def unary(message, context):
        return message[:reply_bytes]

    async def socket(connection):
        async for message in connection:
            await connection.send(message[:reply_bytes])

    server, handlers = grpc.aio.server(), {"Echo": grpc.unary_unary_rpc_method_handler(unary)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("echo", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with serve(socket, "127.0.0.1", 0, compression=None, max_size=None) as websocket:
        print(port, websocket.sockets[0].getsockname()[1], flush=True)
        await server.wait_for_termination()


@contextmanager
def echo_server(reply_bytes=2**30):
    """A function for each transport that makes one round trip. The server sends back the start of what it got."""
    command = [sys.executable, "-m", __spec__.name, "echo", str(reply_bytes)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        grpc_port, socket_port = map(int, process.stdout.readline().split())
        try:
            with (
                grpc.insecure_channel(f"127.0.0.1:{grpc_port}") as channel,
                websocket_to(f"127.0.0.1:{socket_port}") as socket,
            ):
                yield channel.unary_unary("/echo/Echo"), socket
        finally:
            process.kill()


@contextmanager
def websocket_to(address, greets=False):
    with connect(f"ws://{address}", compression=None, max_size=None, proxy=None) as connection:
        if greets:
            connection.recv()
        yield lambda message: connection.send(message) or connection.recv()


def round_trip(blocks=100):
    from openpi_client import msgpack_numpy

    packed, serialized = msgpack_numpy.packb(OBSERVATION), REQUEST.SerializeToString()
    with (
        Server(command=sleeping.command(1, 0)) as server,
        echo_server() as (grpc_echo, socket_echo),
        echo_server(2400) as (grpc_sink, socket_sink),  # about the size of a chunk of actions
        grpc.insecure_channel(server.grpc_address) as channel,
        websocket_to(server.openpi_address, greets=True) as socket,
        PolicyClient(server.grpc_address) as client,
    ):
        variants = {
            "gRPC echo": partial(grpc_echo, serialized),
            "gRPC echo of only 2.4 kB": partial(grpc_sink, serialized),
            "gRPC frontend": partial(channel.unary_unary("/evenstep.v1.PolicyService/Infer"), serialized),
            "gRPC frontend through PolicyClient": partial(client.infer, OBSERVATION),
            "websocket echo": partial(socket_echo, packed),
            "websocket echo of only 2.4 kB": partial(socket_sink, packed),
            "websocket frontend": partial(socket, packed),
        }
        seconds = {name: [] for name in variants}
        for block in range(blocks):
            for name in random.Random(block).sample(list(variants), len(variants)):
                for _ in range(10):
                    started = time.perf_counter()
                    variants[name]()
                    seconds[name].append(time.perf_counter() - started)
        assert server.metrics().total("evenstep_requests_total", code="OK") == 3 * blocks * 10
    for name, samples in seconds.items():
        ratio = np.median(samples) / np.median(seconds[f"{name.split()[0]} echo"])
        print(f"1 MB round trip, {name}: median {np.median(samples) * 1000:.2f} ms, {ratio:.2f}x the echo")


if __name__ == "__main__":
    if sys.argv[1:2] == ["echo"]:
        asyncio.run(echo(int(sys.argv[2])))
    for name in sys.argv[1:] or ("health", "abandoned", "overload", "round_trip"):
        round_trip() if name == "round_trip" else asyncio.run(with_sleeping_policy(globals()[name]))
