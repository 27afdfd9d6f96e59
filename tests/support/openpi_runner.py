"""A stand-in for OpenPI's server, and a way to step a runner against it."""

import threading
import time
from contextlib import contextmanager

import numpy as np
from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.sync.server import serve

from evenstep_client.protocol.messages import IMAGE
from tests.support.recorder import OBSERVATION

PIXELS = np.arange(90, dtype=np.uint8).reshape(5, 6, 3)


def step_until(runner, condition):
    deadline = time.monotonic() + 60
    while not condition(tick := runner.step(OBSERVATION | {IMAGE: PIXELS})):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return tick


@contextmanager
def openpi_server(replies):
    """Yields a function that connects. None among the replies hangs up, and an event is a frozen server."""

    def handle(socket):
        socket.send(msgpack_numpy.packb({}))
        for _ in socket:
            reply = replies.pop(0) if len(replies) > 1 else replies[0]
            if isinstance(reply, threading.Event):
                reply.wait(60)
            if reply is None or isinstance(reply, threading.Event):
                return
            socket.send(reply if isinstance(reply, str) else msgpack_numpy.packb(reply))

    def connect():
        policies.append(WebsocketClientPolicy("127.0.0.1", server.socket.getsockname()[1]))
        return policies[-1]

    policies = []
    with serve(handle, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield connect
        for policy in policies:
            policy._ws.close()
