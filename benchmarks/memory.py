"""How much the server grows when 64 connections send the largest message: `python -m benchmarks.memory`.

Each case has a server of its own around a policy that only sleeps, since a server keeps the memory that it frees.
"""

import asyncio
import json
import re
import resource
import sys
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from openpi_client.msgpack_numpy import packb

from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES
from evenstep_client.v1 import policy_pb2 as pb
from tests.support.server import Server

TOKEN = "a-secret"
QUEUED_BYTES, MAX_GROWTH, MEMORY_CAP = 100_000_000, 400_000_000, 2**30
CASES = ("Infer", "InferBatch", "Stream", "Health", "Reflection", "openpi", "http", "metrics")
# With the token, each of these may hold a message, so their growth has no bound but the connections.
ONE_ON_EACH_CONNECTION = ("Infer", "Stream", "Health", "Reflection")
_PATHS = {
    "Health": "/grpc.health.v1.Health/Check",
    "Reflection": "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
}
_PIECE = 2**18
_SIZE = MAX_MESSAGE_BYTES - 1024  # with room for the rest of the message
# The sleeping policy cannot answer over HTTP, so a body there is read and parsed, and then gets an error.
# Nobody is dropped for being slow, which on a busy machine would only flatter the result.
_SERVER = """
from evenstep_service.frontends import intake, sockets
from evenstep_service.runtime import loader
from tests.support import sleeping
intake._STALL_SECONDS = sockets.HANDSHAKE_SECONDS = 600
loader.Loader._load = lambda *_: (loader.load_source(), None, None)
sleeping.main()
"""
COMMAND = [sys.executable, "-c", _SERVER, 1, 0.01, 1]


def allowed_growth(case, token):
    """grpcio reads a batch before the queue can refuse it, and holds three copies of it meanwhile."""
    return MAX_GROWTH + (3 * MAX_MESSAGE_BYTES if token and case == "InferBatch" else 0)


def start_server(queued_bytes=QUEUED_BYTES):
    flags = "--max-queued-bytes", queued_bytes, "--token", TOKEN, "--limits", "none", "--http-port", 0
    return Server(*flags, command=COMMAND)


def status(server, name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


@cache
def _protobuf(method):
    request = pb.InferRequest()
    request.observation.prompt = "lift"  # not the large part, since the sleeping policy keeps every prompt
    request.observation.composite_image.encoded = bytes(_SIZE)
    wrapped = {"InferBatch": pb.InferBatchRequest(requests=[request]), "Stream": pb.StreamRequest(request=request)}
    return wrapped.get(method, request).SerializeToString()


def _frame(kind, flags, stream, length):
    return length.to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4)


async def open_call(address, path, token):
    """A gRPC call by hand, because grpcio would copy the message for each sender."""
    reader, writer = await asyncio.open_connection(*address.split(":"))
    fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "a", "te": "trailers"}
    fields |= {"content-type": "application/grpc"} | ({"authorization": f"Bearer {token}"} if token else {})
    block = b"".join(b"\0%c%s%c%s" % (len(k), k.encode(), len(v), v.encode()) for k, v in fields.items())
    writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(4, 0, 0, 0) + _frame(1, 4, 1, len(block)) + block)
    return reader, writer


def data_frame(content):
    return _frame(0, 0, 1, len(content)) + content


async def _grpc(server, method, token):
    path = _PATHS.get(method, f"/evenstep.v1.PolicyService/{method}")
    reader, writer = await open_call(server.grpc_address, path, token)
    message, sent = memoryview(_protobuf(method)), 0
    writer.write(data_frame(b"\0" + len(message).to_bytes(4)))
    windows, initial = {0: 65530, 1: 65530}, 65535
    while True:
        while size := max(0, min(*windows.values(), 2**14, len(message) - sent)):
            writer.write(data_frame(message[sent : sent + size]))
            sent, windows = sent + size, {stream: left - size for stream, left in windows.items()}
            await writer.drain()
        head = await reader.readexactly(9)
        kind, flags, body = head[3], head[4], await reader.readexactly(int.from_bytes(head[:3]))
        if kind == 0 or (kind == 1 and flags & 1):  # a response, or the status
            return writer, "QUEUE_FULL" if b"QUEUE_FULL" in body else "read" if sent == len(message) else "refused"
        if kind == 8:
            windows[int.from_bytes(head[5:])] += int.from_bytes(body)
        elif kind == 6 and not flags:
            writer.write(_frame(6, 1, 0, 8) + body)
        elif kind == 4 and not flags:
            settings = {int.from_bytes(body[i : i + 2]): body[i + 2 : i + 6] for i in range(0, len(body), 6)}
            if 4 in settings:
                windows[1], initial = windows[1] + int.from_bytes(settings[4]) - initial, int.from_bytes(settings[4])
            writer.write(_frame(4, 1, 0, 0))


async def _send(writer, message):
    for start in range(0, len(message), _PIECE):
        writer.write(memoryview(message)[start : start + _PIECE])
        await writer.drain()


@cache
def _msgpack():
    return packb({"prompt": "lift", "observation/image": np.zeros((8, 8, 3), "u1"), "depth": np.zeros(_SIZE, "u1")})


async def open_websocket(address, token):
    """Also returns whether the server let it in, and has greeted it."""
    reader, writer = await asyncio.open_connection(*address.split(":"))
    writer.write(
        b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
        b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nAuthorization: Bearer %s\r\n\r\n" % (token or "").encode()
    )
    if admitted := b" 101 " in await reader.readuntil(b"\r\n\r\n"):
        await reader.readexactly(int.from_bytes((await reader.readexactly(4))[2:]))
    return reader, writer, admitted


def websocket_header(size):
    return b"\x82\xff" + size.to_bytes(8) + bytes(4)  # a mask of zeros changes nothing


async def _openpi(server, _, token):
    reader, writer, admitted = await open_websocket(server.openpi_address, token)
    with suppress(ConnectionError):
        writer.write(websocket_header(len(_msgpack())))
        await _send(writer, _msgpack())
        if admitted and await reader.read(1) == b"\x82":
            return writer, "answered"
    return writer, "closed" if admitted else "refused"


@cache
def _json():
    return json.dumps({"prompt": "lift", "depth": "x" * _SIZE}).encode()


async def _http(server, case, token):
    address = server.metrics_address if case == "metrics" else server.wait_for_log(r"HTTP on http://(\S+)")[1]
    reader, writer = await asyncio.open_connection(*address.split(":"))
    head = f"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nAuthorization: Bearer {token}\r\n"
    writer.write(f"{head}Content-Length: {len(_json())}\r\n\r\n".encode())
    status = asyncio.ensure_future(reader.readline())
    with suppress(ConnectionError):
        await _send(writer, _json())
    with suppress(ConnectionError):
        return writer, (await status)[9:12].decode() or "closed"
    return writer, "closed"


def flood(server, case, token, connections, rounds=1):
    """(bytes by which the server's peak memory grew, how the messages ended). Connections stay open until the end."""
    send = {"openpi": _openpi, "http": _http, "metrics": _http}.get(case, _grpc)

    async def run():
        results = []
        for _ in range(rounds):
            results += await asyncio.gather(*(send(server, case, token) for _ in range(connections)))
        for writer, _ in results:
            writer.transport.abort()
        return Counter(outcome for _, outcome in results)

    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak, which an earlier flood has set
    before = status(server, "VmRSS")
    cap = status(server, "VmData") + MEMORY_CAP, resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, cap)
    outcomes = asyncio.run(run())
    return status(server, "VmHWM") - before, outcomes


def main():
    is_over = False
    for case in sys.argv[1:] or CASES:
        for token in (None,) if case in ONE_ON_EACH_CONNECTION else (None, TOKEN):
            with start_server() as server:
                grown, outcomes = flood(server, case, token, 64, rounds=1 if case in ("openpi", "http") else 3)
            print(
                f"{case:10} {'with' if token else 'without':7} the token: {grown / 1e6:4.0f} MB  {dict(outcomes)}",
                flush=True,
            )
            is_over |= grown > allowed_growth(case, token)
    sys.exit(is_over)


if __name__ == "__main__":
    main()
