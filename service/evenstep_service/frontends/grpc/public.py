"""Health and reflection, which need no token.

grpcio has one limit on the size of messages for all calls, so those without the token are read one at a time.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from evenstep_service.config.access import Access
from evenstep_service.frontends.grpc.policy import authorization_of
from evenstep_service.frontends.intake import trim_heap_for

Context: TypeAlias = grpc.aio.ServicerContext

_MAX_REQUEST_BYTES = 4096  # each holds only a name
_READ_SECONDS = 10
_TURN_SECONDS = 0.5  # within the second that probes usually allow


class PublicRpcs:
    def __init__(self, access: Access, services: Sequence[str]) -> None:
        self._access, self.health = access, health.aio.HealthServicer()
        self._reflection = reflection.aio.ReflectionServicer((*services, health.SERVICE_NAME, reflection.SERVICE_NAME))
        self._health_turn, self._reflection_turn = asyncio.Lock(), asyncio.Lock()
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        status = health_pb2.HealthCheckResponse.SerializeToString
        self.services = {
            health.SERVICE_NAME: {
                "Check": unary(self._check, None, status),
                "Watch": stream(self._watch, None, status),
            },
            reflection.SERVICE_NAME: {"ServerReflectionInfo": stream(self._reflect)},
        }

    async def _check(self, _: object, context: Context) -> Any:
        return await self.health.Check(await self._health_request(context), context)

    async def _watch(self, _: object, context: Context) -> None:
        await self.health.Watch(await self._health_request(context), context)

    async def _health_request(self, context: Context) -> Any:
        """A call that gets no turn is left unread and told of the whole server, so nobody can silence the probes."""
        request = health_pb2.HealthCheckRequest
        if self._has_token(context):
            return await _read(request, context) or request()
        try:
            await asyncio.wait_for(self._health_turn.acquire(), _TURN_SECONDS)
        except TimeoutError:
            return request()
        try:
            return await _read(request, context, _READ_SECONDS) or request()
        finally:
            self._health_turn.release()

    async def _reflect(self, _: object, context: Context) -> None:
        has_token = self._has_token(context)

        async def requests() -> AsyncIterator[Any]:
            seconds = None if has_token else _READ_SECONDS
            while request := await _read(reflection_pb2.ServerReflectionRequest, context, seconds):
                yield request

        async with nullcontext() if has_token else self._reflection_turn:
            async for response in self._reflection.ServerReflectionInfo(requests(), context):
                await context.write(response.SerializeToString())

    def _has_token(self, context: Context) -> bool:
        return self._access.admits(authorization_of(context))


async def _read(kind: Any, context: Context, seconds: float | None = None) -> Any:
    """The call's next message, or None after its last."""
    with suppress(TimeoutError, DecodeError):
        async with asyncio.timeout(seconds):  # not wait_for, whose task would hold the message too
            message = await context.read()
        if message is grpc.aio.EOF:
            return None
        if (size := len(message)) <= _MAX_REQUEST_BYTES:
            return kind.FromString(message)
        del message  # the abort's traceback keeps this frame until the next garbage collection
        trim_heap_for(size)
    need = f"need a {kind.DESCRIPTOR.name} of at most {_MAX_REQUEST_BYTES} bytes, within {_READ_SECONDS} seconds"
    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, need)
