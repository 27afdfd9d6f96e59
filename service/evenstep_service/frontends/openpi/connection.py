"""A websocket that finds room for each message before reading it. Until there is some, its sender waits in TCP."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from websockets.asyncio.server import ServerConnection
from websockets.frames import DATA_OPCODES, Frame

from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES
from evenstep_service.frontends.intake import OWN_BYTES, Intake, Reservation, Sender

_END_OF_HANDSHAKE = b"\r\n\r\n"
_LENGTH_BYTES = {126: 2, 127: 8}  # RFC 6455, 5.2
_FINAL, _CONTROL, _MASKED = 0x80, 0x08, 0x80


class BoundedConnection(ServerConnection):
    """The library shows a frame only once it is whole, so this follows the frames' headers beside it."""

    def __init__(self, intake: Intake, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._intake, self._sender = intake, Sender(lambda: self.transport.abort())
        self._handshake: bytes | None = b""  # its last bytes, until it has ended
        self._header, self._missing = b"", 0  # of the frame in progress
        self._size = 0  # of the fragments so far, of a message that has more to come
        self._unanswered: deque[Reservation] = deque()  # the last may be arriving, or waiting for room
        self._fragmented = False
        self._held_back: bytes | None = None  # what had been read when a message had to wait

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Around the work on each message, in their order."""
        if not self._unanswered:  # the connection is lost
            yield
            return
        with self._unanswered.popleft() as reservation:
            reservation.settle()
            yield

    async def reply(self, frame: bytes | str) -> None:
        with self._intake.charge_reply(self._sender, len(frame)):
            await self.send(frame)

    def data_received(self, data: bytes) -> None:
        if self._held_back is None:
            refused = self.response is not None and self.response.status_code != HTTPStatus.SWITCHING_PROTOCOLS
            allowed = len(data) if refused else self._follow(data)
            super().data_received(data[:allowed])
            data = data[allowed:]
        if self._held_back is not None:
            self._held_back += data
            self.transport.pause_reading()

    def process_event(self, event: Any) -> None:
        if isinstance(event, Frame) and event.opcode in DATA_OPCODES:
            # The library's parser holds each frame until the next, so an idle connection would keep its last message.
            parsed, event = event, replace(event)
            parsed.data = b""
        super().process_event(event)

    def connection_lost(self, exc: Exception | None) -> None:
        while self._unanswered:
            self._unanswered.pop().release()
        self._held_back = None
        super().connection_lost(exc)

    def _go_on(self) -> None:
        if self._held_back is not None:
            data, self._held_back = self._held_back, None
            if not self.recv_messages.paused:
                self.transport.resume_reading()
            self.data_received(data)

    def _follow(self, data: bytes) -> int:
        """How many of these bytes have room."""
        position = 0 if self._handshake is None else self._skip_handshake(self._handshake, data)
        while position < len(data) and self._held_back is None:
            if self._missing:
                used = min(self._missing, len(data) - position)
                self._missing -= used
                if self._unanswered:
                    self._unanswered[-1].moved(used)
            else:
                used = min(_header_bytes(self._header) - len(self._header), len(data) - position)
                self._header += data[position : position + used]
                if len(self._header) == _header_bytes(self._header):
                    self._begin_frame()
            position += used
        return position

    def _skip_handshake(self, before: bytes, data: bytes) -> int:
        _, end, after = (before + data).partition(_END_OF_HANDSHAKE)
        self._handshake = None if end else (before + data)[-3:]
        return len(data) - len(after)

    def _begin_frame(self) -> None:
        header, self._header = self._header, b""
        length = header[1] & ~_MASKED
        self._missing = int.from_bytes(header[2 : 2 + _LENGTH_BYTES[length]]) if length in _LENGTH_BYTES else length
        if header[0] & _CONTROL or self._size + self._missing > MAX_MESSAGE_BYTES:  # the library refuses the latter
            return
        size, is_final = self._size + self._missing, bool(header[0] & _FINAL)
        if not self._fragmented or self._unanswered[-1].size < size:
            if self._fragmented:
                self._unanswered.pop().release()
            # Fragments do not say how many follow. Growing in small steps, senders could each hold what another needs.
            room = size if is_final else OWN_BYTES // 2 if size <= OWN_BYTES // 2 else MAX_MESSAGE_BYTES
            self._unanswered.append(reservation := self._intake.take_or_wait(self._sender, room, self._go_on))
            if reservation.granted is not None:
                self._held_back = b""
        elif is_final:
            self._intake.shrink(self._unanswered[-1], size)
        self._size, self._fragmented = 0 if is_final else size, not is_final


def _header_bytes(start: bytes) -> int:
    """As far as the first bytes of a frame's header tell."""
    return 2 if len(start) < 2 else 2 + _LENGTH_BYTES.get(start[1] & ~_MASKED, 0) + 4 * bool(start[1] & _MASKED)
