"""The gRPC port. It passes each connection on to grpcio, and finds room for each message when it starts.

grpcio alone cannot be bounded: a read, which an idle stream always has pending, takes in a whole message of a size
that Python learns only afterwards. Nor does it say when its table of connections is full.
"""

import asyncio
import socket
import ssl
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import grpc

from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES, REASON_METADATA_KEY
from evenstep_service.errors import ServingError
from evenstep_service.frontends import sockets
from evenstep_service.frontends.grpc import http2
from evenstep_service.frontends.grpc.http2 import Frame
from evenstep_service.frontends.intake import Intake, Reservation, Sender
from evenstep_service.runtime.service import InferenceService

_PREFIX_BYTES = 5  # before each message: whether it is compressed, and its length
_MAX_INFLATION = 1032  # of deflate
_MAX_CALLS = 4096  # far more than grpcio lets a client open
_MAX_UNREAD_BYTES = 2**22  # relaying pauses long before this; only our own frames can add up to it
_CLOSE_SECONDS = 1


@dataclass(eq=False)
class _Message:
    reservation: Reservation
    size: int | None  # unknown if it is compressed
    missing: int


@dataclass
class _Call:
    prefix: bytes = b""
    unread: list[_Message] = field(default_factory=list)  # by its handler; the last may still be arriving
    answering: bool = False  # the response's headers have gone out


class Relay:
    """grpcio listens on `address`, in a folder that only this user can enter, since TLS ends here."""

    def __init__(self, service: InferenceService, intake: Intake) -> None:
        self.service, self.intake = service, intake
        self.table = sockets.ConnectionTable("grpc", service.metrics)
        self.links: dict[str, Link] = {}  # by what grpcio calls their peer
        self._folder = tempfile.TemporaryDirectory(prefix="evenstep-")
        self._path, self._numbers = Path(self._folder.name, "grpc"), count()
        self.address = f"unix:{self._path}"
        self._server: asyncio.Server | None = None

    async def start(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        if tls is not None:
            tls.set_alpn_protocols(["h2"])
        self._server = await sockets.accept(listener, lambda: Link(self), tls)

    def stop_accepting(self) -> None:
        if self._server is not None:
            self._server.close()

    async def close(self) -> None:
        """After grpcio has stopped. Its last replies may still be on their way through."""
        if self.links:
            await asyncio.wait([link.closed for link in self.links.values()], timeout=_CLOSE_SECONDS)
        for link in list(self.links.values()):
            link.sender.drop()
        self._folder.cleanup()

    def dial(self) -> tuple[str, socket.socket]:
        """A socket with a name of its own, by which a handler finds its link."""
        inner, name = socket.socket(socket.AF_UNIX), self._path.with_name(str(next(self._numbers)))
        try:
            inner.setblocking(False)
            inner.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)
            inner.bind(str(name))
            name.unlink()
            inner.connect(str(self._path))
        except OSError:
            inner.close()
            raise
        return f"unix:{name}", inner


class _End(asyncio.Protocol):
    """One of a link's two sockets. It is read only as fast as the other is written."""

    transport: asyncio.Transport
    other: "_End"

    def __init__(self, pass_on: Callable[[Frame], None]) -> None:
        self._pass_on, self._splitter = pass_on, http2.Splitter()
        self._outgoing: list[bytes | memoryview] = []

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        try:
            for frame in self._splitter.split(data):
                self._pass_on(frame)
        except http2.FramingError:
            self.transport.abort()
        self.other.flush()
        self.flush()

    def send(self, frame: Frame) -> None:
        self._outgoing += frame.header(), frame.payload

    def flush(self) -> None:
        if self._outgoing and not self.transport.is_closing():
            self.transport.write(b"".join(self._outgoing))
        self._outgoing.clear()

    def pause_writing(self) -> None:
        self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        self.other.transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self.other.transport.close()
        asyncio.get_running_loop().call_later(_CLOSE_SECONDS, self.other.transport.abort)  # if its client never reads


class Link(_End):
    """A client's connection."""

    def __init__(self, relay: Relay) -> None:
        super().__init__(self._from_client)
        self._relay, self._loop = relay, asyncio.get_running_loop()
        self.other = _End(self._from_server)
        self.other.other = self
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._calls: dict[int, _Call] = {}
        self._last_stream = 0
        self._peer: str | None = None
        self._opening: bytes | None = b""  # what has come before grpcio is connected
        self._dialing: asyncio.Task[None] | None = None

    def connection_made(self, transport: Any) -> None:
        self.transport, self.sender = transport, Sender(transport.abort)
        self._handshake = self._loop.call_later(sockets.HANDSHAKE_SECONDS, transport.abort)
        if self._relay.table.refuses(len(self._relay.links)):
            transport.abort()
            return
        try:
            self._peer, inner = self._relay.dial()
        except OSError as error:
            self._relay.service.refusal(error)
            transport.abort()
            return
        self._relay.links[self._peer] = self
        transport.pause_reading()
        self._dialing = self._loop.create_task(self._connect(inner))

    async def _connect(self, inner: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self.other, sock=inner)
        if self.closed.done():
            self.other.transport.abort()
        else:
            self._dialing = None
            self.transport.resume_reading()
            self.data_received(b"")

    def data_received(self, data: bytes) -> None:
        if self._opening is not None:
            self._opening += data
            if self._dialing is not None or len(self._opening) < len(http2.PREFACE):
                return
            if not self._opening.startswith(http2.PREFACE):
                self.transport.close()
                return
            data, self._opening = self._opening[len(http2.PREFACE) :], None
            self.other.transport.write(http2.PREFACE)
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._handshake.cancel()
        self.closed.set_result(None)
        for stream in list(self._calls):
            self._forget(stream)
        if self._peer is not None:
            del self._relay.links[self._peer]
            if self._dialing is None:
                self.other.transport.abort()

    def hand_over(self, size: int) -> Reservation | None:
        """The room of a message that a handler has read, which the handler must release. None if its call is over.

        A handler does not know its stream's number, and messages of one size are as good as each other.
        """
        for wanted in (size, None):
            for call in self._calls.values():
                if call.unread and (first := call.unread[0]).size == wanted and not first.missing:
                    del call.unread[0]
                    self._relay.intake.shrink(first.reservation, size)
                    first.reservation.settle()
                    return first.reservation
        return None

    def _from_client(self, frame: Frame) -> None:
        self._handshake.cancel()  # its first frame, the settings, ends the handshake
        if frame.kind == http2.DATA:
            self._pass_data_on(frame)
            return
        self.other.send(frame)
        if frame.kind == http2.HEADERS and frame.stream > self._last_stream:
            if len(self._calls) >= _MAX_CALLS:
                raise http2.FramingError
            self._last_stream, self._calls[frame.stream] = frame.stream, _Call()
        elif frame.kind == http2.RST_STREAM:
            self._forget(frame.stream)

    def _pass_data_on(self, frame: Frame) -> None:
        if frame.stream in self._calls:
            self._follow(frame.stream, frame.content)
        if frame.stream in self._calls:
            self.other.send(frame)
        elif frame.payload:  # grpcio never sees the rest of a call that is over, so its window is refilled here
            self._tell_client(Frame(http2.WINDOW_UPDATE, 0, 0, len(frame.payload).to_bytes(4)))

    def _tell_client(self, frame: Frame) -> None:
        if self.transport.get_write_buffer_size() > _MAX_UNREAD_BYTES:
            raise http2.FramingError
        self.send(frame)

    def _from_server(self, frame: Frame) -> None:
        self.send(frame)
        if frame.kind == http2.RST_STREAM or (frame.kind == http2.HEADERS and frame.flags & http2.END_STREAM):
            self._forget(frame.stream)
        elif frame.kind == http2.HEADERS and frame.stream in self._calls:
            self._calls[frame.stream].answering = True

    def _follow(self, stream: int, content: bytes | memoryview) -> None:
        call = self._calls[stream]
        while content and stream in self._calls:
            if call.unread and (message := call.unread[-1]).missing:
                used = min(message.missing, len(content))
                message.missing -= used
                message.reservation.moved(used)
            else:
                used = _PREFIX_BYTES - len(call.prefix)
                call.prefix += content[:used]
                if len(call.prefix) == _PREFIX_BYTES:
                    self._begin_message(stream, call)
            content = content[used:]

    def _begin_message(self, stream: int, call: _Call) -> None:
        compressed, size, call.prefix = call.prefix[0], int.from_bytes(call.prefix[1:]), b""
        if size > MAX_MESSAGE_BYTES:
            self._refuse(stream, f"Received message larger than max ({size} vs. {MAX_MESSAGE_BYTES})", {})
            return
        room = min(size * _MAX_INFLATION, MAX_MESSAGE_BYTES) if compressed else size
        try:
            call.unread.append(_Message(self._relay.intake.take(self.sender, room), None if compressed else size, size))
        except ServingError as failure:
            self._refuse(stream, self._relay.service.refusal(failure).problem, {REASON_METADATA_KEY: failure.reason})

    def _refuse(self, stream: int, details: str, metadata: dict[str, str]) -> None:
        """grpcio is told that the client has cancelled."""
        fields = {} if self._calls[stream].answering else {":status": "200", "content-type": "application/grpc"}
        fields |= {"grpc-status": str(grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]), "grpc-message": details}
        self._tell_client(http2.trailers(stream, fields | metadata))
        self.send(http2.reset(stream, http2.NO_ERROR))
        self.other.send(http2.reset(stream, http2.CANCEL))
        self._forget(stream)

    def _forget(self, stream: int) -> None:
        with suppress(KeyError):
            for message in self._calls.pop(stream).unread:
                message.reservation.release()
