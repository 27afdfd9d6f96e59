"""Addresses, listening on them, and how many connections a port takes."""

import logging
import math
import resource
import socket
import time
from typing import Any

from evenstep_policy.errors import SettingsError
from evenstep_service.observability.metrics import Metrics

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 256  # on each port
HANDSHAKE_SECONDS = 10.0  # for TLS, and then again for the protocol above it
_OPEN_FILES = 2**16
_SECONDS_BETWEEN_WARNINGS = 60
# A frozen client's kernel still answers these probes, unlike pings. A dead peer is dropped after two minutes.
_TCP_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


class ConnectionTable:
    """Says when a port is full, which its clients may see only as a closed socket."""

    def __init__(self, port: str, metrics: Metrics) -> None:
        self._port, self._refused = port, metrics.refused_connections.labels(port)
        self._warned = -math.inf

    def refuses(self, others: int) -> bool:
        """Whether a new connection is one too many."""
        if others < MAX_CONNECTIONS:
            return False
        self._refused.inc()
        if time.monotonic() - self._warned >= _SECONDS_BETWEEN_WARNINGS:
            self._warned = time.monotonic()
            logger.warning("the %s port is full with %d connections, and turns others away", self._port, others)
        return True


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """The socket address to bind. A name with both kinds of address, such as localhost, gets its IPv4 one."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise SettingsError(f"--host: got {host!r:.80}, need an address of this machine, such as 127.0.0.1") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address


def bind(flag: str, host: str, port: int) -> socket.socket:
    """Listens, with options that accepted connections inherit."""
    family, address = resolve(host, port)
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)  # asyncio sets TCP_NODELAY only then
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_KEEPALIVE.items():
            if hasattr(socket, name):
                listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        listener.bind(address)
        listener.listen(MAX_CONNECTIONS)
    except OSError as error:
        listener.close()
        where, cause = join_address(host, port), error.strerror
        raise SettingsError(f"cannot listen on {where}: {cause}; choose another {flag} or --host") from None
    return listener


def raise_open_file_limit() -> None:
    """Raises the soft limit, whose usual 1,024 is no more than the connections of the four ports."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
