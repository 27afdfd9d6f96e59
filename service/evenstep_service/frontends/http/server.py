"""The HTTP frontend: uvicorn on the service's own event loop."""

import asyncio
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from evenstep_service.config.access import Access
from evenstep_service.config.options import HttpOptions
from evenstep_service.frontends import sockets
from evenstep_service.frontends.http.app import make_app
from evenstep_service.frontends.intake import Intake, Sender
from evenstep_service.frontends.sockets import MAX_CONNECTIONS
from evenstep_service.runtime.service import InferenceService

_IDLE_SECONDS = 30


class _Connection(H11Protocol):
    """uvicorn alone would take any number of connections, and wait for ever for a request's headers."""

    def __init__(self, server: uvicorn.Server, table: sockets.ConnectionTable, intake: Intake) -> None:
        self._table = table
        super().__init__(server.config, server.server_state, {"sender": Sender(intake, lambda: self.transport.abort())})

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch = self.loop.call_later(min(sockets.HANDSHAKE_SECONDS, _IDLE_SECONDS), self._close_if_idle, None)
        if self._table.refuses(len(self.connections) - 1):
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self, finished_before: object) -> None:
        cycle = self.cycle  # the latest request, if there has been one
        if cycle is finished_before:
            self.transport.abort()
        else:
            finished = cycle if cycle and cycle.response_complete else None
            self._watch = self.loop.call_later(_IDLE_SECONDS, self._close_if_idle, finished)


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """They are `run_server`'s."""
        return nullcontext()


class HttpFrontend:
    def __init__(self, service: InferenceService, access: Access, options: HttpOptions, intake: Intake) -> None:
        config = uvicorn.Config(
            make_app(service, access, options),
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",  # it warns of every port probe
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        config.load()
        self._server, self._tls = _Server(config), access.ssl_context()
        self._connection = partial(_Connection, self._server, sockets.ConnectionTable("http", service.metrics), intake)
        self._serving: asyncio.Task[None] | None = None

    async def start(self, host: str, port: int) -> int:
        """Returns the port that was bound. Until the policy is ready, clients get status 503."""
        listener = sockets.bind("--http-port", host, port)
        # uvicorn's own listener would wait a minute for a TLS handshake.
        seconds = sockets.HANDSHAKE_SECONDS if self._tls else None
        self._listening = await asyncio.get_running_loop().create_server(
            self._connection, sock=listener, backlog=MAX_CONNECTIONS, ssl=self._tls, ssl_handshake_timeout=seconds
        )
        self._serving = asyncio.create_task(self._server.serve([]))
        return int(listener.getsockname()[1])

    async def stop(self, grace_seconds: float) -> None:
        """Requests in flight get their replies within the grace."""
        if self._serving is None:
            return
        self._listening.close()
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=grace_seconds)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()  # which cancels its request
        await asyncio.wait([self._serving], timeout=1)
