"""The OpenPI frontend: a websocket, and /healthz on the same port."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import DATA_OPCODES, CloseCode, Frame
from websockets.http11 import Request, Response
from websockets.protocol import State

from evenstep_client.protocol.messages import InputError
from evenstep_service.config.access import Access
from evenstep_service.frontends import sockets
from evenstep_service.frontends.intake import Intake, Sender
from evenstep_service.frontends.openpi.session import Sessions
from evenstep_service.frontends.sockets import MAX_CONNECTIONS, bind
from evenstep_service.observability.logs import peer
from evenstep_service.runtime.service import InferenceService

logger = logging.getLogger(__name__)
# The library logs a traceback for every port probe, and at DEBUG the Authorization header.
_library_logger = logging.getLogger(f"{__name__}.websockets")
_library_logger.setLevel(logging.CRITICAL)

_CLOSE_SECONDS = 1  # a client that is busy or frozen does not answer a close frame
_MAX_FRAGMENTS = 2**16  # empty ones do not count towards the size of a message
_LONG_FRAME = b"\xff"  # a header's second byte, if the next eight give the length (RFC 6455, 5.2)


class _Connection(ServerConnection):
    """A websocket on which a large message waits for its turn. Until then, its sender waits in TCP."""

    def __init__(self, intake: Intake, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.sender = Sender(intake, lambda: self.transport.abort())
        self._waiting: asyncio.Task[None] | None = None
        self._held_back = b""  # from the library, which would resume reading after each fragment

    def data_received(self, data: bytes) -> None:
        if self.state is not State.CONNECTING:  # as one without the token stays; the library discards its bytes
            if data[1:2] == _LONG_FRAME:
                self.sender.announce(int.from_bytes(data[2:10]))
            self.sender.count(len(data))
        if self._waiting is None and not self.sender.needs_turn:
            return super().data_received(data)
        self._held_back += data
        self.transport.pause_reading()
        self._waiting = self._waiting or self.loop.create_task(self._wait_for_turn())

    def process_event(self, event: Any) -> None:
        if isinstance(event, Frame) and event.opcode in DATA_OPCODES:
            # The library's parser holds each frame until the next, so an idle connection would keep its last message.
            parsed, event = event, replace(event)
            parsed.data = b""
        super().process_event(event)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._waiting is not None:
            self._waiting.cancel()
        self.sender.release()
        super().connection_lost(exc)

    async def _wait_for_turn(self) -> None:
        await self.sender.take_turn()
        data, self._held_back, self._waiting = self._held_back, b"", None
        if not self.recv_messages.paused:
            self.transport.resume_reading()
        super().data_received(data)


class OpenPiFrontend:
    def __init__(self, service: InferenceService, access: Access, intake: Intake) -> None:
        self._service, self._access, self._intake = service, access, intake
        self._sessions = Sessions(service, access)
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
            create_connection=partial(_Connection, self._intake),  # type: ignore[arg-type]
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
        others = sum(other.state is not State.CLOSED for other in self._admitted)
        if (answer := self._sessions.screen(request.path, request.headers.get_all, others)) is None:
            self._admitted.add(connection)
            return None
        text, status, headers = answer
        (response := connection.respond(status, text)).headers.update(headers)
        return response

    async def _handle(self, connection: ServerConnection) -> None:
        task, request = asyncio.current_task(), connection.request
        assert task is not None and request is not None and isinstance(connection, _Connection)
        self._handlers.add(task)
        try:
            exchange = partial(self._receive, connection), connection.send, connection.sender.answering
            await connection.close(*await self._sessions.serve(request.path, request.headers.get_all, *exchange))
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
                    self._refuse_excess(f"{_MAX_FRAGMENTS} fragments")
                    return None
        except ConnectionClosed as closed:
            if closed.sent is not None and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
                self._refuse_excess(f"{self._service.options.max_message_bytes} bytes")
            return None
        return fragments[0] if len(fragments) == 1 else b"".join(fragments)

    def _refuse_excess(self, limit: str) -> None:
        self._service.refusal(InputError("request", f"got more than {limit}, need fewer"))
