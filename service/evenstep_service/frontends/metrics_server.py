"""/metrics, /livez and /readyz, on threads of their own so that they answer whatever the server is doing."""

import io
import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import BaseServer, ThreadingTCPServer
from typing import Any

from prometheus_client.exposition import choose_encoder

from evenstep_service.frontends import sockets
from evenstep_service.observability.metrics import Metrics

logger = logging.getLogger(__name__)

_MAX_REQUEST_BYTES = 2**16  # the library alone would take a hundred lines of this size


class MonitoringServer(ThreadingTCPServer):
    """Listens from construction until `stop`."""

    daemon_threads = True

    def __init__(self, host: str, port: int, metrics: Metrics, is_ready: Callable[[], bool]) -> None:
        BaseServer.__init__(self, (host, port), _Handler)  # its subclass would make a socket of its own
        self.socket = sockets.bind("--metrics-port", host, port)
        self.port, self.registry, self.is_ready = self.socket.getsockname()[1], metrics.registry, is_ready
        self.unheard: dict[socket.socket, float] = {}  # those whose request is not whole, oldest first: when to close
        self._table = sockets.ConnectionTable("metrics", metrics)
        threading.Thread(target=self.serve_forever, args=(0.1,), name="monitoring", daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def process_request(self, request: Any, client_address: Any) -> None:
        """At a full port the oldest silent connection makes way, since a failed probe would restart the server."""
        unheard = list(self.unheard)
        if self._table.refuses(len(unheard)):
            self._hang_up(unheard[0])
        self.unheard[request] = time.monotonic() + sockets.HANDSHAKE_SECONDS
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self.unheard.pop(request, None)
        super().shutdown_request(request)

    def service_actions(self) -> None:
        for request, deadline in self.unheard.copy().items():
            if deadline < time.monotonic():
                self._hang_up(request)

    def _hang_up(self, request: socket.socket) -> None:
        self.unheard.pop(request, None)
        with suppress(OSError):
            request.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.debug("a monitoring request failed", exc_info=True)  # probes often hang up early


class _Handler(BaseHTTPRequestHandler):
    server: MonitoringServer
    timeout = 10  # seconds that a silent client may hold a thread

    def handle(self) -> None:
        head = bytearray()
        while line := self.rfile.readline(_MAX_REQUEST_BYTES - len(head)):
            head += line
            if not line.strip():
                self.server.unheard.pop(self.request, None)
                self.rfile.close()
                self.rfile = io.BytesIO(head)
                return super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0].rstrip("/")
        if path == "/metrics":
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            self._reply(HTTPStatus.OK, encode(self.server.registry), content_type)
        elif path == "/readyz" and not self.server.is_ready():
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, b"not ready\n")
        elif path in ("/livez", "/readyz"):
            self._reply(HTTPStatus.OK, b"ok\n")
        else:
            self._reply(HTTPStatus.NOT_FOUND, b"this port serves /metrics, /livez and /readyz\n")

    do_HEAD = do_GET

    def _reply(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A line for every scrape would bury the rest of the log."""
