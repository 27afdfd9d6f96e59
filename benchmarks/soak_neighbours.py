"""The soak test's bad neighbours: clients that are greedy, careless or silent beside the robots.

Each takes the server's addresses, and gives what happened to it in the words of `EXPECTED`.
"""

import socket
from contextlib import ExitStack, suppress

import grpc
from openpi_client import msgpack_numpy
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES, PINNED, REASON_METADATA_KEY
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_client.protocol.proto import request_to_proto

TOKEN = "the-soak-tests-own-token"
AUTHORIZATION = [("authorization", f"Bearer {TOKEN}")]
SILENCE_SECONDS = 60  # a request without an answer or a status by then counts as lost
SILENT_SOCKETS = 20  # on each port


def channel_to(address):
    return grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])  # a socket of its own


def websocket_to(address, headers=AUTHORIZATION):
    return connect(f"ws://{address}", additional_headers=headers, proxy=None, compression=None, open_timeout=60)


def grpc_status(server, message, metadata=AUTHORIZATION):
    with channel_to(server.grpc_address) as channel:
        call = channel.unary_unary("/evenstep.v1.PolicyService/Infer").future(message, SILENCE_SECONDS, metadata)
        return call.code().name, dict(call.trailing_metadata() or ()).get(REASON_METADATA_KEY)


def openpi_status(server, message, headers=AUTHORIZATION):
    try:
        with websocket_to(server.openpi_address, headers) as websocket:
            websocket.recv(SILENCE_SECONDS)
            websocket.send(message)
            return "refused" if isinstance(websocket.recv(SILENCE_SECONDS), str) else "answered"
    except InvalidStatus as refusal:
        return f"HTTP {refusal.response.status_code}"
    except ConnectionClosed:
        return "closed"


def oversized(server, observation):
    message = bytes(MAX_MESSAGE_BYTES + 2**20)
    outcome = openpi_status(server, message)
    return grpc_status(server, message)[0], "refused" if outcome == "closed" else outcome


def tokenless(server, observation):
    message = bytes(MAX_MESSAGE_BYTES // 2)
    return grpc_status(server, message, [])[0], openpi_status(server, message, [])


def wrong_pin(server, observation):
    pinned = observation | {PINNED: "another-policy"}
    message = request_to_proto(request_from_dict(pinned)).SerializeToString()
    return grpc_status(server, message)[1], openpi_status(server, msgpack_numpy.packb(pinned))


def silent_sockets(server, observation):
    """Raises TimeoutError unless the server closes them all."""
    with ExitStack() as stack:
        addresses = [address.rsplit(":", 1) for address in (server.grpc_address, server.openpi_address)]
        sockets = [
            stack.enter_context(socket.create_connection(address, SILENCE_SECONDS))
            for address in addresses * SILENT_SOCKETS
        ]
        for each in sockets:
            with suppress(ConnectionResetError):
                while each.recv(4096):
                    pass
    return "closed"


EXPECTED = {
    oversized: ("RESOURCE_EXHAUSTED", "refused"),
    tokenless: ("UNAUTHENTICATED", "HTTP 401"),
    wrong_pin: ("POLICY_MISMATCH", "refused"),
    silent_sockets: "closed",
}
