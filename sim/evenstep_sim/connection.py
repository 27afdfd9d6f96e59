"""How the simulator reaches a server: gRPC, OpenPI's websocket, and /metrics."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import msgpack
import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import InvalidStatus, InvalidURI, WebSocketException
from websockets.sync.client import ClientConnection, connect

from evenstep_client import PolicyClient, PolicyError
from evenstep_sim.controllers import Policy

TIMEOUT_SECONDS = 60
_METRICS_TIMEOUT_SECONDS = 5
_CLOSING_SECONDS = 1
_BUSY_REASONS = ("QUEUE_FULL", "LIMIT_EXCEEDED")
_OUTAGE_CODES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED", "CANCELLED", "INTERNAL")


class Refused(Exception):
    """An OpenPI server said no. Its protocol gives only words, so there is no telling whether to ask again."""


SERVER_ERRORS = (PolicyError, Refused, ConnectionError, TimeoutError)


def is_one_off(error: Exception) -> bool:
    """Says whether the server is there, and may well answer the next request."""
    return isinstance(error, PolicyError) and error.reason in _BUSY_REASONS


def is_outage(error: Exception) -> bool:
    if isinstance(error, PolicyError):
        return error.code().name in _OUTAGE_CODES
    return isinstance(error, ConnectionError | TimeoutError)


@contextmanager
def open_policy(address: str, token: str | None, **tls: Any) -> Iterator[Policy]:
    """Connects to HOST:PORT by gRPC, or to a ws:// or wss:// URL by OpenPI. `tls` has `PolicyClient`'s TLS options."""
    if "://" not in address:
        with PolicyClient(address, token=token, timeout=TIMEOUT_SECONDS, **tls) as client:
            yield client
        return
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with _open_websocket(address, headers, _websocket_tls(address, tls)) as socket:
            socket.recv(TIMEOUT_SECONDS)  # the metadata, which comes once the server is ready
            yield _OpenPIPolicy(socket)
    except WebSocketException as error:
        raise ConnectionError(str(error)) from error


def _websocket_tls(url: str, tls: dict[str, Any]) -> dict[str, Any]:
    if not any(tls.values()):
        return {}
    if not url.startswith("wss://"):
        raise Refused("ws:// has no TLS; need wss://HOST:PORT")
    context = ssl.create_default_context(cafile=tls.get("tls_ca"))
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # trusts an intermediate authority, as gRPC does
    if tls.get("tls_cert"):
        context.load_cert_chain(tls["tls_cert"], tls["tls_key"], password="")  # never prompt for one
    return {"ssl": context, "server_hostname": tls.get("tls_server_name") or urlsplit(url).hostname}


def _open_websocket(url: str, headers: dict[str, str], tls: dict[str, Any]) -> ClientConnection:
    try:
        return connect(url, additional_headers=headers, compression=None, proxy=None, **tls)
    except InvalidStatus as error:
        raise (ConnectionError if error.response.status_code >= 500 else Refused)(str(error)) from None
    except ssl.SSLCertVerificationError as error:
        raise Refused(str(error)) from None
    except (InvalidURI, ValueError):
        raise Refused("need HOST:PORT or ws://HOST:PORT") from None
    except OSError as error:  # includes a name that does not resolve while its container restarts
        raise ConnectionError(str(error)) from error


class _OpenPIPolicy:
    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket

    def infer(self, observation: dict[str, Any]) -> dict[str, Any]:
        self._socket.send(msgpack.packb(observation, default=_pack_array))
        frame = self._socket.recv(TIMEOUT_SECONDS)
        if isinstance(frame, str):
            with suppress(TimeoutError):  # a server that refused because it is stopping closes next, which raises
                self._socket.recv(_CLOSING_SECONDS)
            raise Refused(frame)
        reply = msgpack.unpackb(frame, object_hook=_unpack_array)
        if not isinstance(reply, dict) or "actions" not in reply:
            raise Refused("got a reply without `actions`; use the server's root path")
        return reply


def _pack_array(array: Any) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _unpack_array(entries: dict[Any, Any]) -> Any:
    if b"__ndarray__" in entries:
        return np.frombuffer(entries[b"data"], entries[b"dtype"]).reshape(entries[b"shape"])
    return entries


def read_recompiles(url: str) -> int | None:
    """The server's count since it started, or None if `url` does not give it."""
    try:
        page = url if urlsplit(url).path.strip("/") else f"{url.rstrip('/')}/metrics"
        with build_opener(ProxyHandler({})).open(page, timeout=_METRICS_TIMEOUT_SECONDS) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples]
    except (OSError, ValueError, HTTPException):
        return None
    counts = [sample.value for sample in samples if sample.name == "evenstep_recompiles_total"]
    return int(sum(counts)) if counts else None
