"""Sets gRPC up: where the servers are, how it balances and retries among them, and TLS."""

import asyncio
import ipaddress
import json
import logging
import os
import re
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from evenstep_client._errors import PolicyError
from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES

SERVICE = "evenstep.v1.PolicyService"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
File = str | os.PathLike[str]

_log = logging.getLogger("evenstep_client")
_OPTIONS = {
    "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    # gRPC silently stops retrying a request that is larger than this buffer, which is 256 KiB by default.
    "grpc.per_rpc_retry_buffer_size": 2 * MAX_MESSAGE_BYTES,
    # By default gRPC waits up to two minutes before it tries a restarted server again.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # A server knows a robot by its connection, and by default all clients in a process would share one.
    "grpc.use_local_subchannel_pool": 1,
}
# A host that freezes or loses power closes no socket. Seconds of silence before a ping, then to wait for its answer.
# With no other server to turn to, it is better to sit out a stall of the network.
_PINGS_ALONE_S, _PINGS_AMONG_SEVERAL_S = (10, 10), (2, 3)
_HEARTBEAT_S = 2.0


def open_channel(
    api: Any, addresses: Sequence[str], credentials: grpc.ChannelCredentials | None, server_name: str | None
) -> tuple[Any, int]:
    """The channel, and how many addresses it is known to have. `api` is `grpc` or `grpc.aio`."""
    several = len(addresses) > 1
    options = _OPTIONS | {"grpc.service_config": _service_config(several)}
    silence, patience = _PINGS_AMONG_SEVERAL_S if several else _PINGS_ALONE_S
    options["grpc.keepalive_time_ms"] = 1000 * silence
    options["grpc.keepalive_timeout_ms"] = options["grpc.http2.ping_timeout_ms"] = 1000 * patience
    target = _address_list(addresses) if several else addresses[0]
    if several or _is_loopback(target):  # a proxy would take a list for one host, and loopback for its own
        options["grpc.enable_http_proxy"] = 0
    if several or server_name:
        options["grpc.default_authority"] = server_name or addresses[0]
    if credentials is None:
        return api.insecure_channel(target, list(options.items())), target.count(",") + 1
    return api.secure_channel(target, credentials, list(options.items())), target.count(",") + 1


class Heartbeat:
    """Asks each server for its health now and then, for the sake of the reply alone.

    A server with gRPC's default policy, such as Ray's proxy, hangs up at the fourth ping since it last sent anything.
    That would end idle streams and slow calls.
    """

    def __init__(self, channel: Any, servers: int) -> None:
        self._check, self._servers = channel.unary_unary(HEALTH_CHECK), servers
        self._in_event_loop = isinstance(channel, grpc.aio.Channel)
        self._started, self._stopped = threading.Lock(), threading.Event()
        self._calls: list[Any] = []  # gRPC cancels a call that nothing refers to

    def start(self) -> None:
        """Only the first call does anything."""
        if not self._started.acquire(blocking=False):
            return
        if self._in_event_loop:
            asyncio.get_running_loop().call_later(_HEARTBEAT_S, self._beat_in_event_loop)
        else:
            threading.Thread(target=self._beat_in_thread, name="evenstep-heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _beat_in_thread(self) -> None:
        with suppress(ValueError):  # the channel was closed a moment ago
            while not self._stopped.wait(_HEARTBEAT_S):
                self._calls = [self._check.future(b"", timeout=_HEARTBEAT_S) for _ in range(self._servers)]

    def _beat_in_event_loop(self) -> None:
        if not self._stopped.is_set():
            self._calls = [self._check(b"", timeout=_HEARTBEAT_S) for _ in range(self._servers)]
            asyncio.get_running_loop().call_later(_HEARTBEAT_S, self._beat_in_event_loop)


def tls_credentials(tls: bool, ca: File | None, cert: File | None, key: File | None) -> grpc.ChannelCredentials | None:
    if (cert is None) != (key is None):
        raise ValueError("tls_cert and tls_key: got one of them, need both for mutual TLS")
    if not tls and ca is None and cert is None:
        return None
    return grpc.ssl_channel_credentials(_pem("tls_ca", ca), _pem("tls_key", key), _pem("tls_cert", cert))


def token_metadata(token: str | None) -> tuple[tuple[str, str], ...]:
    if token is None:
        return ()
    token = token.strip()  # secrets read from files end in a newline
    if not (token and token.isascii() and token.isprintable()):
        raise ValueError("token: need at least one character, and only printable ASCII")
    return (("authorization", f"Bearer {token}"),)


def _is_loopback(target: str) -> bool:
    address = re.sub(r"^(dns:(//[^/]*/)?|ipv[46]:/*)", "", target)
    host = re.sub(r":\d+$", "", address).strip("[]").lower().removesuffix(".")
    try:
        ip = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return ip.is_loopback or ip.is_unspecified


def _pem(name: str, path: File | None) -> bytes | None:
    if path is None:
        return None
    data = Path(path).read_bytes()
    text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", errors="replace")
    if "-----BEGIN " not in text:
        raise ValueError(f"{name}: {path} holds no '-----BEGIN' line, need a PEM file")
    return text.encode()


def _service_config(several: bool) -> str:
    retries = {
        "maxAttempts": 5,
        "initialBackoff": "0.02s",
        "maxBackoff": "0.5s",
        "backoffMultiplier": 3,
        # Asking a server with a full queue again would only add to its load.
        "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"] if several else ["UNAVAILABLE"],
    }
    # Not Stream: retrying it would replay old observations.
    methods = [
        {"service": SERVICE, "method": each} for each in ("Infer", "InferBatch", "GetPolicyInfo", "ListPolicies")
    ]
    config: dict[str, Any] = {
        "loadBalancingConfig": [{"round_robin": {}}],
        "methodConfig": [{"name": methods, "retryPolicy": retries}],
    }
    if several:  # a lone server is asked anyway, so that the caller gets its own account of what is wrong
        config["healthCheckConfig"] = {"serviceName": ""}
    return json.dumps(config)


def _address_list(addresses: Sequence[str]) -> str:
    """gRPC's resolvers take one host name, or a list of numeric addresses of one family."""
    endpoints: list[Any] = []
    for address in addresses:
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise ValueError(f"address: got {address!r}, need 'host:port'")
        try:
            endpoints += [found[4][:2] for found in socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)]
        except socket.gaierror as error:
            _log.warning("leaving out %s, which does not resolve: %s", address, error)
    if not endpoints:
        raise PolicyError(grpc.StatusCode.UNAVAILABLE, f"none of {', '.join(addresses)} resolves", "UNAVAILABLE")
    # gRPC reaches an IPv4-mapped address over IPv4, even on a host without IPv6.
    unique = dict.fromkeys(f"[{ip}]:{port}" if ":" in ip else f"[::ffff:{ip}]:{port}" for ip, port in endpoints)
    return "ipv6:" + ",".join(unique)
