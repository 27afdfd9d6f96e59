"""What a replica answers on Ray Serve's HTTP port: OpenPI's websocket, /healthz, and where the metrics are."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from ray import serve
from ray.exceptions import RayActorError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from evenstep_service.cluster import discovery
from evenstep_service.frontends.openpi.session import Frame


def web_application() -> Starlette:
    routes = [Route("/healthz", _healthz), Route("/metrics-targets", _metrics_targets)]
    return Starlette(routes=[*routes, WebSocketRoute("/{path:path}", _openpi)])


def _replica() -> Any:
    return serve.get_replica_context().servable_object


async def _healthz(request: Request) -> Response:
    return PlainTextResponse(*_replica().sessions.screen("/healthz", request.headers.getlist, 0))


async def _metrics_targets(request: Request) -> Response:
    return JSONResponse(await asyncio.to_thread(discovery.targets, request.url.hostname))


async def _openpi(socket: WebSocket) -> None:
    replica, path, header = _replica(), socket.url.path, socket.headers.getlist
    if refusal := replica.sessions.screen(path, header, replica.websockets):
        return await socket.send_denial_response(PlainTextResponse(*refusal))
    replica.websockets += 1
    try:
        with suppress(WebSocketDisconnect, RayActorError):  # the client has gone, or its proxy
            await socket.accept()
            closing = await replica.sessions.serve(path, header, partial(_receive, socket), partial(_send, socket))
            if socket.client_state is WebSocketState.CONNECTED:
                await socket.close(*closing)
    finally:
        replica.websockets -= 1


async def _receive(socket: WebSocket) -> Frame | None:
    message = await socket.receive()
    return message.get("text") if message.get("bytes") is None else message["bytes"]  # a disconnect has neither


async def _send(socket: WebSocket, frame: Frame) -> None:
    await (socket.send_text(frame) if isinstance(frame, str) else socket.send_bytes(frame))
