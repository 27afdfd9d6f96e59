"""What runs in Ray Serve's gRPC proxy, the only place that has the call's own context.

Ray gives a replica no deadline, drops the trailing metadata of a stream that fails, and tells the client about its
actors when one dies. Its handlers are wrapped here to put that right, through an attribute that Ray does not document.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

from evenstep_client._wire import MAX_MESSAGE_BYTES, REASON_METADATA_KEY
from evenstep_service.grpc_door import SERVICE_NAME

logger = logging.getLogger(__name__)

Unary = Callable[[Any, Any], Awaitable[bytes]]
Streaming = Callable[[Any, Any], AsyncIterator[bytes]]

_Health = health_pb2.HealthCheckResponse
_CHECK, _WATCH = (f"/{health.SERVICE_NAME}/{method}" for method in ("Check", "Watch"))
_PROBE_INTERVAL_SECONDS = 1
_PROBE_TIMEOUT_SECONDS = 5
_PROBE_LIFE_SECONDS = 30  # one waits in Ray's queue while replicas load, and Ray logs a traceback when it is cancelled
_NOT_READY = grpc.StatusCode.UNAVAILABLE, "NOT_READY", "no replica is ready; wait for health to report SERVING"
# The codes of Ray's own failures, and what a client is told instead: code, reason, details.
_RAY_FAILURES = {
    grpc.StatusCode.NOT_FOUND: _NOT_READY,  # the application is not deployed yet
    grpc.StatusCode.UNAVAILABLE: _NOT_READY,
    grpc.StatusCode.RESOURCE_EXHAUSTED: (grpc.StatusCode.RESOURCE_EXHAUSTED, "QUEUE_FULL", "every replica is full"),
    grpc.StatusCode.INTERNAL: (grpc.StatusCode.INTERNAL, None, "the replica was lost; try again"),
}


def add_services(_servicer: object, server: Any) -> None:
    """For Serve's `grpc_servicer_functions`. Messages stay bytes, for a replica to parse once it has seen the token."""
    ray_handler, replicas = server.service_handler_factory, _ReplicaHealth()

    def handler(service_method: str, streaming_type: Any) -> Any:
        forward = ray_handler(service_method=service_method, streaming_type=streaming_type)
        if service_method in (_CHECK, _WATCH):
            probe = ray_handler(service_method=_CHECK, streaming_type=type(streaming_type).UNARY_UNARY)
            return replicas.check(probe) if service_method == _CHECK else replicas.watch(probe)
        if service_method == f"/{SERVICE_NAME}/Stream":
            return _streaming(forward)
        return _unary(forward) if service_method.startswith(f"/{SERVICE_NAME}/") else forward

    server.service_handler_factory = handler
    unary, parse = grpc.unary_unary_rpc_method_handler, health_pb2.HealthCheckRequest.FromString
    policy = {name: unary(None) for name in ("Infer", "InferBatch", "GetPolicyInfo")}
    policy["Stream"] = grpc.stream_stream_rpc_method_handler(None)
    probes = {"Check": unary(None, parse), "Watch": grpc.unary_stream_rpc_method_handler(None, parse)}
    for service, methods in ((SERVICE_NAME, policy), (health.SERVICE_NAME, probes)):
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])


def _unary(forward: Unary) -> Unary:
    async def handle(message: bytes, context: Any) -> bytes:
        if len(message) > MAX_MESSAGE_BYTES:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, _too_large(message))
        response = await forward((message, context.time_remaining()), context)
        _translate_ray_failure(context)
        return response

    return handle


def _streaming(forward: Streaming) -> Streaming:
    async def handle(messages: AsyncIterator[bytes], context: Any) -> AsyncIterator[bytes]:
        refusals = []

        async def within_limit() -> AsyncIterator[bytes]:
            async for message in messages:
                if len(message) > MAX_MESSAGE_BYTES:
                    refusals.append(_too_large(message))
                    return
                yield message

        responses: Any = forward(within_limit(), context)
        async with aclosing(responses):
            async for response in responses:
                if response:  # an empty one only carries the status
                    yield response
        _translate_ray_failure(context)
        if refusals:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, refusals[0])

    return handle


def _too_large(message: bytes) -> str:
    return f"request: got {len(message)} bytes, need at most {MAX_MESSAGE_BYTES}"


def _translate_ray_failure(context: Any) -> None:
    """A replica's own failures have a reason, and are left alone."""
    metadata = tuple(context.trailing_metadata() or ())
    if context.code() in _RAY_FAILURES and REASON_METADATA_KEY not in dict(metadata):
        code, reason, details = _RAY_FAILURES[context.code()]
        logger.debug("Ray failed a call: %s", context.details())
        context.set_code(code)
        context.set_details(details)
        if reason is not None:
            context.set_trailing_metadata((*metadata, (REASON_METADATA_KEY, reason)))


class _ReplicaHealth:
    """SERVING while a replica answers. A watch stays here: on a replica it would count as load, and die with it."""

    def __init__(self) -> None:
        self._probe: asyncio.Future[bytes] | None = None  # all callers share it
        self._probed = 0.0

    def check(self, probe: Unary) -> Unary:
        async def handle(request: Any, context: Any) -> bytes:
            status = await self._status(probe, request, context)
            if status == _Health.SERVICE_UNKNOWN:
                await context.abort(grpc.StatusCode.NOT_FOUND, "")
            context.set_code(grpc.StatusCode.OK)
            context.set_details("")
            return _Health(status=status).SerializeToString()

        return handle

    def watch(self, probe: Unary) -> Streaming:
        async def handle(request: Any, context: Any) -> AsyncIterator[bytes]:
            reported = None
            while True:
                if (status := await self._status(probe, request, context)) != reported:
                    reported = status
                    yield _Health(status=status).SerializeToString()
                await asyncio.sleep(_PROBE_INTERVAL_SECONDS)

        return handle

    async def _status(self, probe: Unary, request: Any, context: Any) -> Any:
        if request.service not in (health.OVERALL_HEALTH, SERVICE_NAME):
            return _Health.SERVICE_UNKNOWN
        if self._probe is None or self._is_stale(self._probe):
            if self._probe is not None:
                self._probe.cancel()
            self._probe, self._probed = asyncio.ensure_future(probe(b"", context)), time.monotonic()
        asking = self._probe
        await asyncio.wait([asking], timeout=_PROBE_TIMEOUT_SECONDS)
        answer = asking.result() if asking.done() and not asking.cancelled() else b""
        return _Health.SERVING if _Health.FromString(answer).status == _Health.SERVING else _Health.NOT_SERVING

    def _is_stale(self, probe: asyncio.Future[bytes]) -> bool:
        return time.monotonic() - self._probed > (_PROBE_INTERVAL_SECONDS if probe.done() else _PROBE_LIFE_SECONDS)
