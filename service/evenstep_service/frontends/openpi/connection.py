"""A websocket on which a large message waits for its turn. Until then, its sender waits in TCP."""

import asyncio
from dataclasses import replace
from typing import Any

from websockets.asyncio.server import ServerConnection
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import State

from evenstep_service.frontends.intake import Intake, Sender

_LONG_FRAME = b"\xff"  # a header's second byte, if the next eight give the length (RFC 6455, 5.2)


class BoundedConnection(ServerConnection):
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
