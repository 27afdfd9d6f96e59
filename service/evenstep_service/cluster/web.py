"""What a replica answers on Ray Serve's HTTP port: OpenPI's websocket, /healthz, and where the metrics are."""

import asyncio
import json
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError
from ray.experimental import internal_kv as store
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from evenstep_service.frontends.openpi.session import Frame
from evenstep_service.frontends.sockets import join_address

_NAMESPACE = b"evenstep-metrics-v1"  # actor's name: JSON of [replica id, its node's address, port]
_LOOPBACK = ("127.0.0.1", "::1")


def web_application() -> Starlette:
    routes = [Route("/healthz", _healthz), Route("/metrics-targets", _metrics_targets)]
    return Starlette(routes=[*routes, WebSocketRoute("/{path:path}", _openpi)])


def announce(replica_id: str, port: int) -> None:
    """Keeps a replica's metrics port in Ray's own store."""
    actor, value = ray.get_runtime_context().get_actor_name(), [replica_id, ray.util.get_node_ip_address(), port]
    store._internal_kv_put(actor, json.dumps(value), namespace=_NAMESPACE)


def _replica() -> Any:
    return serve.get_replica_context().servable_object


async def _healthz(request: Request) -> Response:
    return PlainTextResponse(*_replica().sessions.screen("/healthz", request.headers.getlist, 0))


async def _metrics_targets(request: Request) -> Response:
    return JSONResponse(await asyncio.to_thread(_targets, request.url.hostname))


def _targets(asked_host: str | None) -> list[dict[str, Any]]:
    """Lists the live replicas for Prometheus's HTTP discovery. Those on loopback get the host that the caller asked."""
    actors = store._internal_kv_list(b"", namespace=_NAMESPACE)
    # Asked second, so that no newcomer is taken for dead.
    alive = {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)}
    found = []
    for actor in sorted(actors):
        if actor.decode() not in alive:
            store._internal_kv_del(actor, namespace=_NAMESPACE)
        elif value := store._internal_kv_get(actor, namespace=_NAMESPACE):
            replica_id, host, port = json.loads(value)
            address = join_address(asked_host if asked_host and host in _LOOPBACK else host, port)
            found.append({"targets": [address], "labels": {"replica": replica_id}})
    return found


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
