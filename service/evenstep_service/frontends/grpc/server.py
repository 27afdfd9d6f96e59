"""The gRPC frontend, with standard health and reflection."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import starmap
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES, REASON_METADATA_KEY
from evenstep_client.protocol.world import SERVICE as WORLD_SERVICE
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_service.config.access import Access
from evenstep_service.errors import ServingError
from evenstep_service.frontends.grpc.policy import PolicyRpcs, status_details
from evenstep_service.frontends.grpc.relay import Relay
from evenstep_service.frontends.grpc.world import RPCS, WorldRpcs
from evenstep_service.frontends.intake import OWN_BYTES, Intake, let_go
from evenstep_service.frontends.sockets import bind
from evenstep_service.runtime.service import InferenceService

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["PolicyService"].full_name
_JOB_STALL_SECONDS = 120  # a client that stops reading must not keep its place among the jobs
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_concurrent_streams", 256),
    # A client may ping every second, to notice a frozen server or a dead link. Half of that allows for jitter.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
    # Frees the connection and the work of a robot that lost its power or its link.
    ("grpc.keepalive_time_ms", 60_000),
)


class GrpcFrontend:
    def __init__(
        self, service: InferenceService, access: Access, world: WorldRpcs | None = None, intake: Intake | None = None
    ) -> None:
        self._service, self._access = service, access
        self._relay = Relay(service, intake or Intake(service.options.max_queued_bytes, service.metrics))
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=_OPTIONS)
        rpcs = PolicyRpcs(service)
        methods = {
            "Infer": self._unary(rpcs.infer),
            "InferBatch": self._unary(rpcs.infer_batch),
            "Stream": self._stream(rpcs.stream),
            "GetPolicyInfo": self._unary(rpcs.get_policy_info),
        }
        self._services = {SERVICE_NAME: methods}
        if world is not None:
            self._services[WORLD_SERVICE] = {rpc: self._job(partial(world.serve, rpc)) for rpc in RPCS}
        self._server.add_generic_rpc_handlers(
            list(starmap(grpc.method_handlers_generic_handler, self._services.items()))
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            (*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME), self._server
        )

    async def start(self, host: str, port: int) -> int:
        """Listens, with health NOT_SERVING. Returns the port that was bound."""
        listener = bind("--grpc-port", host, port, dual_stack=True)
        self._server.add_insecure_port(self._relay.address)
        await self._set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
        await self._server.start()
        await self._relay.start(listener, self._access.ssl_context())
        return int(listener.getsockname()[1])

    async def set_serving(self) -> None:
        await self._set_health(health_pb2.HealthCheckResponse.SERVING)

    async def stop(self, grace_seconds: float) -> None:
        await self._health.enter_graceful_shutdown()
        self._relay.stop_accepting()
        await self._server.stop(grace_seconds)
        await self._relay.close()

    async def _set_health(self, status: int) -> None:
        for service in (health.OVERALL_HEALTH, *self._services):
            await self._health.set(service, status)

    def _unary(self, rpc: Callable[[bytes, float | None, str], Awaitable[Any]]) -> grpc.RpcMethodHandler:
        """Takes bytes: they are parsed off the event loop, and a malformed message is the caller's mistake.

        On the wire it is a stream of one message. As a unary handler it would get that before it could check the token.
        """

        async def handle(_: object, context: grpc.aio.ServicerContext) -> bytes:
            try:
                self._authenticate(context)
                message = await self._only_message(context)
                with self._room_of(message, context):
                    reply = (await rpc(message, context.time_remaining(), context.peer())).SerializeToString()
            except ServingError as failure:
                message = b""  # the abort's traceback keeps this frame until the next garbage collection
                await _abort(context, failure)
            if len(reply) > OWN_BYTES and (link := self._relay.links.get(context.peer())):  # it has a video
                reservation = self._relay.intake.charge_reply(link.sender, len(reply))
                context.add_done_callback(lambda _: reservation.release())
            return reply

        return grpc.stream_unary_rpc_method_handler(handle)

    def _stream(self, rpc: Callable[[AsyncIterator[bytes], str], Any]) -> grpc.RpcMethodHandler:
        async def messages(context: grpc.aio.ServicerContext) -> AsyncIterator[bytes]:
            # In a list, because a variable would keep an idle stream's last message.
            while (latest := [await context.read()])[0] is not grpc.aio.EOF:
                with self._room_of(latest[0], context):  # the next is asked for once the queue counts this one
                    yield latest.pop()

        async def handle(_: object, context: grpc.aio.ServicerContext) -> None:
            try:
                self._authenticate(context)
                await _write_all(rpc(messages(context), context.peer()), context, None)
            except ServingError as failure:
                await _abort(context, failure)

        return grpc.stream_stream_rpc_method_handler(handle)

    def _job(self, rpc: Callable[[bytes, str], Any]) -> grpc.RpcMethodHandler:
        async def handle(_: object, context: grpc.aio.ServicerContext) -> None:
            try:
                self._authenticate(context)
                message = await self._only_message(context)
                with self._room_of(message, context):
                    await _write_all(rpc(message, context.peer()), context, _JOB_STALL_SECONDS)
            except ServingError as failure:
                message = b""
                await _abort(context, failure)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _only_message(self, context: grpc.aio.ServicerContext) -> bytes:
        message: bytes = await context.read()
        if message is grpc.aio.EOF:
            raise ServingError("INVALID_INPUT", "got no message, need one", "request")
        return message

    def _room_of(self, message: bytes, context: grpc.aio.ServicerContext) -> AbstractContextManager[object]:
        link = self._relay.links.get(context.peer())
        return (link and link.hand_over(len(message))) or nullcontext()

    def _authenticate(self, context: grpc.aio.ServicerContext) -> None:
        try:
            self._access.check(dict(context.invocation_metadata() or ()).get("authorization"))
        except ServingError as failure:
            raise self._service.refusal(failure) from None


async def _write_all(responses: Any, context: grpc.aio.ServicerContext, stall_seconds: float | None) -> None:
    try:
        async for response in responses:
            async with asyncio.timeout(stall_seconds):
                await context.write(response.SerializeToString())
    except TimeoutError:
        raise ServingError("CANCELLED", "the client stopped reading") from None
    finally:
        await responses.aclose()


async def _abort(context: grpc.aio.ServicerContext, failure: ServingError) -> NoReturn:
    let_go(failure)
    reason = ((REASON_METADATA_KEY, failure.reason),)
    await context.abort(grpc.StatusCode[failure.code], status_details(failure), reason)
    raise AssertionError("abort always raises")
