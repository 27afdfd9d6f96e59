"""The OpenPI frontend: a websocket, and /healthz on the same port."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from weakref import WeakSet

from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.protocol import State

from evenstep_client.protocol.messages import InputError
from evenstep_service.config.access import Access
from evenstep_service.errors import ServingError, shutting_down
from evenstep_service.frontends import sockets
from evenstep_service.frontends.intake import Intake
from evenstep_service.frontends.openpi.connection import BoundedConnection
from evenstep_service.frontends.openpi.session import serve_connection
from evenstep_service.frontends.sockets import MAX_CONNECTIONS, bind
from evenstep_service.observability.logs import peer
from evenstep_service.runtime.service import InferenceService

logger = logging.getLogger(__name__)
# The library logs a traceback for every port probe, and at DEBUG the Authorization header.
_library_logger = logging.getLogger(f"{__name__}.websockets")
_library_logger.setLevel(logging.CRITICAL)

_CLOSE_SECONDS = 1  # a client that is busy or frozen does not answer a close frame
_MAX_FRAGMENTS = 2**16  # empty ones do not count towards the size of a message


class OpenPiFrontend:
    def __init__(self, service: InferenceService, access: Access, intake: Intake | None = None) -> None:
        self._service, self._access = service, access
        self._intake = intake or Intake(service.options, service.metrics)
        self._table = sockets.ConnectionTable("openpi", service.metrics)
        self._server: Server | None = None
        self._admitted: WeakSet[ServerConnection] = WeakSet()
        self._handlers: set[asyncio.Task[None]] = set()

    async def start(self, host: str, port: int) -> int:
        """Returns the port that was bound. Clients may connect at once, and are greeted when the policy is ready."""
        listener = bind("--openpi-port", host, port)
        self._server = await serve(
            self._handle,
            sock=listener,
            backlog=MAX_CONNECTIONS,
            ssl=self._access.ssl_context(),
            create_connection=partial(BoundedConnection, self._intake),  # type: ignore[arg-type]
            open_timeout=sockets.HANDSHAKE_SECONDS,
            process_request=self._screen,
            compression=None,
            max_size=self._service.options.max_message_bytes,
            max_queue=1,
            ping_interval=None,
            close_timeout=_CLOSE_SECONDS,
            server_header=None,
            logger=_library_logger,
        )
        return int(listener.getsockname()[1])

    async def stop(self, grace_seconds: float) -> None:
        """Requests in flight get their replies within the grace; then every client gets a close frame."""
        if self._server is None:
            return
        self._service.stop_admitting()
        if self._handlers:
            await asyncio.wait(self._handlers, timeout=grace_seconds)
        self._server.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._server.wait_closed(), _CLOSE_SECONDS)
        for connection in list(self._admitted):
            connection.transport.abort()

    def _screen(self, connection: ServerConnection, request: Request) -> Response | None:
        """Answers /healthz and those who may not connect. None lets the handshake go on."""
        peer.set(connection.remote_address and sockets.join_address(*connection.remote_address[:2]))
        if request.path.partition("?")[0] == "/healthz":
            if self._service.ready:
                return connection.respond(HTTPStatus.OK, "OK\n")
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "not ready\n")
        if refusal := self._access.check_headers(request.headers.get_all):
            return self._refuse(connection, *refusal)
        if self._service.stopping.is_set():
            return self._refuse(connection, HTTPStatus.SERVICE_UNAVAILABLE, shutting_down())
        if self._table.refuses(sum(other.state is not State.CLOSED for other in self._admitted)):
            full = ServingError("QUEUE_FULL", f"the server has {MAX_CONNECTIONS} connections; try again or elsewhere")
            return self._refuse(connection, HTTPStatus.SERVICE_UNAVAILABLE, full)
        self._admitted.add(connection)
        return None

    def _refuse(self, connection: ServerConnection, status: HTTPStatus, failure: ServingError) -> Response:
        response = connection.respond(status, f"{self._service.refusal(failure)}\n")
        if status == HTTPStatus.UNAUTHORIZED:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    async def _handle(self, connection: ServerConnection) -> None:
        task = asyncio.current_task()
        assert task is not None and connection.request is not None and isinstance(connection, BoundedConnection)
        self._handlers.add(task)
        try:
            receive, path = partial(self._receive, connection), connection.request.path
            await serve_connection(self._service, path, receive, connection.send, connection.sender.answering)
            await connection.close(CloseCode.GOING_AWAY, shutting_down().problem)
        except ConnectionClosed:
            pass
        except Exception:
            logger.exception("an OpenPI connection failed")
            raise
        finally:
            self._handlers.discard(task)

    async def _receive(self, connection: ServerConnection) -> bytes | None:
        """Text stays undecoded, and is refused for not being msgpack."""
        fragments: list[bytes] = []
        try:
            async for fragment in connection.recv_streaming(decode=False):
                fragments.append(fragment)
                if len(fragments) == _MAX_FRAGMENTS + 1:
                    connection.transport.abort()  # its close frame would wait behind the rest of them
                    self._service.refusal(
                        InputError("request", f"got more than {_MAX_FRAGMENTS} fragments, need fewer")
                    )
                    return None
        except ConnectionClosed as closed:
            if closed.sent is not None and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
                most = self._service.options.max_message_bytes
                self._service.refusal(InputError("request", f"got more than {most} bytes, need fewer"))
            return None
        return fragments[0] if len(fragments) == 1 else b"".join(fragments)
