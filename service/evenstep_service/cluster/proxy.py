"""What runs in Ray Serve's gRPC proxy, the only place that has the call's own context.

Ray gives a replica no deadline, drops the trailing metadata of a stream that fails, and tells the client about its
actors when one dies. Its handlers are wrapped here to put that right, through an attribute that Ray does not document.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2
from ray.serve.grpc_util import RayServegRPCContext

from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES, POLICY_HEALTH, REASON_METADATA_KEY
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_service.frontends.grpc.server import SERVICE_NAME

logger = logging.getLogger(__name__)

Unary = Callable[[Any, Any], Awaitable[bytes]]
Streaming = Callable[[Any, Any], AsyncIterator[bytes]]

_Health = health_pb2.HealthCheckResponse
_CHECK, _WATCH = (f"/{health.SERVICE_NAME}/{method}" for method in ("Check", "Watch"))
_PROBE_INTERVAL_SECONDS = 1
_MAX_PROBES = 4
_PATIENCE_SECONDS = 5  # how long an answer counts, and then how long to wait for another
_POLL_SECONDS = 0.1
# A client sends nothing else to a server that is not serving, and Ray hangs up on pings into a silence.
_REPEAT_SECONDS = 20
_NOT_READY = grpc.StatusCode.UNAVAILABLE, "NOT_READY", "no replica is ready; wait for health to report SERVING"
# The codes of Ray's own failures, and what a client is told instead: code, reason, details.
_RAY_FAILURES = {
    grpc.StatusCode.NOT_FOUND: _NOT_READY,  # the application is not deployed yet
    grpc.StatusCode.UNAVAILABLE: _NOT_READY,
    grpc.StatusCode.RESOURCE_EXHAUSTED: (grpc.StatusCode.RESOURCE_EXHAUSTED, "QUEUE_FULL", "every replica is full"),
    grpc.StatusCode.INTERNAL: (grpc.StatusCode.INTERNAL, None, "the replica was lost; try again"),
}


def add_services(_servicer: object, server: Any) -> None:
    """Registers the RPCs, for Serve's `grpc_servicer_functions`. Messages stay bytes until a replica has the token."""
    ray_handler, replicas = server.service_handler_factory, _ReplicaHealth()

    def handler(service_method: str, streaming_type: Any) -> Any:
        forward = ray_handler(service_method=service_method, streaming_type=streaming_type)
        if service_method in (_CHECK, _WATCH):
            probe = ray_handler(service_method=_CHECK, streaming_type=type(streaming_type).UNARY_UNARY)
            return replicas.check(probe) if service_method == _CHECK else replicas.watch(probe)
        service, _, rpc = service_method.rpartition("/")
        if service != f"/{SERVICE_NAME}":
            return forward
        return _streaming(forward) if rpc == "Stream" else _unary(rpc, forward)

    server.service_handler_factory = handler
    unary, parse = grpc.unary_unary_rpc_method_handler, health_pb2.HealthCheckRequest.FromString
    policy = {name: unary(None) for name in ("Infer", "InferBatch", "GetPolicyInfo", "ListPolicies")}
    policy["Stream"] = grpc.stream_stream_rpc_method_handler(None)
    probes = {"Check": unary(None, parse), "Watch": grpc.unary_stream_rpc_method_handler(None, parse)}
    for service, methods in ((SERVICE_NAME, policy), (health.SERVICE_NAME, probes)):
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])


def _unary(rpc: str, forward: Unary) -> Unary:
    async def handle(message: bytes, context: Any) -> bytes:
        if len(message) > MAX_MESSAGE_BYTES:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, _too_large(message))
        response = await forward((rpc, message, context.time_remaining(), context.peer()), context)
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
        self._probes: set[asyncio.Future[bytes]] = set()  # all callers share them
        self._probed = self._answered = -math.inf
        self._policies: set[str] = set()  # every replica serves the same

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
            reported, repeat_at = None, math.inf
            while True:
                status = await self._status(probe, request, context)
                if status != reported or (status != _Health.SERVING and time.monotonic() > repeat_at):
                    reported, repeat_at = status, time.monotonic() + _REPEAT_SECONDS
                    yield _Health(status=status).SerializeToString()
                await asyncio.sleep(_PROBE_INTERVAL_SECONDS)

        return handle

    async def _status(self, probe: Unary, request: Any, context: Any) -> Any:
        name = request.service.removeprefix(POLICY_HEALTH) if request.service.startswith(POLICY_HEALTH) else ""
        if not name and request.service not in (health.OVERALL_HEALTH, SERVICE_NAME):
            return _Health.SERVICE_UNKNOWN
        give_up = time.monotonic() + (_PATIENCE_SECONDS if self._has_served else _POLL_SECONDS)
        while True:
            self._probe_if_due(probe, context)
            if time.monotonic() - self._answered < _PATIENCE_SECONDS:
                return _Health.SERVING if not name or name in self._policies else _Health.SERVICE_UNKNOWN
            if time.monotonic() > give_up:
                return _Health.NOT_SERVING
            await asyncio.sleep(_POLL_SECONDS)

    @property
    def _has_served(self) -> bool:
        return self._answered > -math.inf

    def _probe_if_due(self, probe: Unary, context: Any) -> None:
        """Probes overlap, since one may have gone to a dying replica. Until a replica has loaded, one waits for it."""
        room = len(self._probes) < (_MAX_PROBES if self._has_served else 1)
        if room and time.monotonic() - self._probed >= _PROBE_INTERVAL_SECONDS:
            # A copy, because the probe may outlive this call, and asking a finished call for its peer is a segfault.
            self._probed, task = time.monotonic(), asyncio.ensure_future(probe(b"", RayServegRPCContext(context)))
            self._probes.add(task)
            task.add_done_callback(self._note_answer)

    def _note_answer(self, task: asyncio.Future[bytes]) -> None:
        self._probes.discard(task)
        if not task.cancelled() and (policies := pb.ListPoliciesResponse.FromString(task.result()).policies):
            self._answered, self._policies = time.monotonic(), {each.policy for each in policies}
