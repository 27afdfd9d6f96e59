"""The gRPC port. grpcio reads a message whole, so this decides when: after the token, and a few at a time."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from itertools import starmap
from operator import methodcaller
from typing import Any
from urllib.parse import unquote
from weakref import WeakValueDictionary

import grpc
from grpc_health.v1 import health, health_pb2

from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES, POLICY_HEALTH, REASON_METADATA_KEY, InputError
from evenstep_client.protocol.world import SERVICE as WORLD_SERVICE
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_service.config.access import Access
from evenstep_service.config.rotation import Certificates, Rotating
from evenstep_service.errors import ServingError
from evenstep_service.frontends import sockets
from evenstep_service.frontends.grpc.admin import SERVICE as ADMIN_SERVICE
from evenstep_service.frontends.grpc.admin import AdminRpcs
from evenstep_service.frontends.grpc.policy import PolicyRpcs, authorization_of, status_details
from evenstep_service.frontends.grpc.public import Context, PublicRpcs
from evenstep_service.frontends.grpc.world import RPCS, WorldRpcs
from evenstep_service.frontends.intake import count_turns, let_go, trim_heap_for
from evenstep_service.observability.logs import peer
from evenstep_service.runtime.service import InferenceService

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["PolicyService"].full_name
_Health = health_pb2.HealthCheckResponse
_READS_AT_ONCE = 2  # of each connection's single requests, and at most of all batches and jobs together
_STALL_SECONDS = 120  # a client that stops sending or reading must not keep its turn, or its place among the jobs
_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server could share the port, and get some of its robots
    "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
    "grpc.max_concurrent_streams": 256,
    # A call that is not being read holds only its first window. Probing would widen that to many megabytes.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 2**18,
    "grpc.http2.max_frame_size": 2**20,
    # A client may ping every second, to notice a frozen server or a dead link. Half of that allows for jitter.
    "grpc.http2.min_ping_interval_without_data_ms": 500,
    "grpc.keepalive_permit_without_calls": 1,
    # Frees the connection and the work of a robot that lost its power or its link.
    "grpc.keepalive_time_ms": 60_000,
}


class GrpcFrontend:
    def __init__(
        self, service: InferenceService, access: Access, world: WorldRpcs | None = None, admin: AdminRpcs | None = None
    ) -> None:
        self._service, self._access = service, access
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()  # by connection
        self._policies: set[str] = set()  # every name that health has been told of
        self._bulk_turns = asyncio.Semaphore(min(_READS_AT_ONCE, count_turns(service.options)))
        limits = {
            "grpc.max_receive_message_length": service.options.max_message_bytes,
            "grpc.max_allowed_incoming_connections": sockets.MAX_CONNECTIONS,
            "grpc.server_handshake_timeout_ms": round(1000 * sockets.HANDSHAKE_SECONDS),
        }
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or any failed handshake writes a line past our log
        self._server = grpc.aio.server(options=list((_OPTIONS | limits).items()))
        self._rpcs = PolicyRpcs(service)
        methods = {name: self._handler(partial(self._answer_one, rpc)) for name, rpc in self._rpcs.unary.items()}
        methods["InferBatch"] = self._handler(self._answer_batch)
        methods["Stream"] = self._handler(self._answer_stream, streams=True)
        self._services = {SERVICE_NAME: methods}
        if world is not None:
            jobs = {rpc: partial(self._answer_job, partial(world.serve, rpc)) for rpc in RPCS}
            self._services[WORLD_SERVICE] = {rpc: self._handler(job, streams=True) for rpc, job in jobs.items()}
        if admin is not None:
            self._services[ADMIN_SERVICE.full_name] = {
                rpc: self._handler(partial(self._answer_admin, admin, rpc), is_admin=True)
                for rpc in ADMIN_SERVICE.methods_by_name
            }
        self._public = PublicRpcs(access, list(self._services))
        services = self._services | self._public.services
        self._server.add_generic_rpc_handlers(list(starmap(grpc.method_handlers_generic_handler, services.items())))

    async def start(self, host: str, port: int, policies: Iterable[str] = ()) -> int:
        """Listens, with health NOT_SERVING for the server and `policies`. Returns the port that was bound."""
        # gRPC itself answers a failed bind with a screen of logging and no cause.
        with sockets.bind("--grpc-port", host, port) as probe:
            address = sockets.join_address(socket.getnameinfo(probe.getsockname(), socket.NI_NUMERICHOST)[0], port)
        if self._access.certificates is None:
            port = self._server.add_insecure_port(address)
        else:
            port = self._server.add_secure_port(address, _credentials(self._access.certificates))
        self._policies.update(policies)
        await self._set_health(_Health.NOT_SERVING)
        await self._server.start()
        return port

    async def set_serving(self) -> None:
        """Call it again whenever a policy comes or goes."""
        self._policies.update(self._service.models.current)
        await self._set_health(_Health.SERVING)

    async def stop(self, grace_seconds: float) -> None:
        await self._public.health.enter_graceful_shutdown()
        await self._server.stop(grace_seconds)

    async def _set_health(self, status: int) -> None:
        for service in (health.OVERALL_HEALTH, *self._services):
            await self._public.health.set(service, status)
        for name in list(self._policies):
            is_loaded = name in self._service.models.current
            await self._public.health.set(POLICY_HEALTH + name, status if is_loaded else _Health.NOT_SERVING)

    def _handler(self, answer: Callable[..., Awaitable[Any]], streams: bool = False, is_admin: bool = False) -> Any:
        """Checks the token before `answer` reads anything. `streams` is for an RPC that writes many responses.

        To grpcio every request is a stream. A unary handler would get its message before it could check the token.
        """

        async def handle(_: object, context: Context) -> Any:
            peer.set(unquote(context.peer()).partition(":")[2])  # from "ipv4:HOST:PORT"
            try:
                if is_admin:
                    self._access.check_admin(authorization_of(context))
                else:
                    self._rpcs.authenticate(self._access, context)
                return await answer(context)
            except ServingError as failure:
                let_go(failure)
                reason = ((REASON_METADATA_KEY, failure.reason),)
                await context.abort(grpc.StatusCode[failure.code], status_details(failure), reason)

        kind = grpc.stream_stream_rpc_method_handler if streams else grpc.stream_unary_rpc_method_handler
        return kind(handle, response_serializer=methodcaller("SerializeToString"))

    async def _answer_one(self, rpc: Callable[..., Awaitable[Any]], context: Context) -> Any:
        async with self._turns.setdefault(connection := context.peer(), asyncio.Semaphore(_READS_AT_ONCE)):
            message = await self._read_only_message(context)
        return await rpc(message, context.time_remaining(), connection)

    async def _answer_batch(self, context: Context) -> Any:
        async with self._bulk_turns:  # until it is parsed, after which the queue counts it or refuses it
            size = len(message := await self._read_only_message(context))
            batch = await self._rpcs.parse(pb.InferBatchRequest, message)
            del message
        return await self._rpcs.answer_batch(batch, size, context.time_remaining())

    async def _answer_stream(self, context: Context) -> None:
        async def messages() -> AsyncIterator[bytes]:
            # In a list, because a variable would keep an idle stream's last message.
            while (latest := [await context.read()])[0] is not grpc.aio.EOF:
                yield latest.pop()

        authenticate = partial(self._rpcs.authenticate, self._access, context)
        await _write_all(self._rpcs.stream(messages(), authenticate, context.peer()), context, None)

    async def _answer_job(self, rpc: Callable[[bytes], Any], context: Context) -> None:
        async with self._bulk_turns:
            message = await self._read_only_message(context)
        await _write_all(rpc(message), context, _STALL_SECONDS)

    async def _answer_admin(self, admin: AdminRpcs, rpc: str, context: Context) -> Any:
        return await admin.answer(rpc, await self._read_only_message(context))

    async def _read_only_message(self, context: Context) -> bytes:
        try:
            async with asyncio.timeout(_STALL_SECONDS):
                message: bytes = await context.read()
        except TimeoutError:
            late = InputError("request", f"need the whole message within {_STALL_SECONDS} seconds")
            raise self._service.refusal(late) from None
        if message is grpc.aio.EOF:
            raise self._service.refusal(InputError("request", "got no message, need one"))
        trim_heap_for(len(message))
        return message


def _credentials(certificates: Rotating[Certificates]) -> grpc.ServerCredentials:
    given = None

    def if_changed() -> Any:
        """gRPC asks before each handshake."""
        nonlocal given
        if given is certificates.value:
            return None
        given = certificates.value
        return grpc.ssl_server_certificate_configuration([(given.key, given.chain)], given.authority)

    return grpc.dynamic_ssl_server_credentials(if_changed(), if_changed, certificates.value.authority is not None)


async def _write_all(responses: Any, context: Context, stall_seconds: float | None) -> None:
    try:
        async for response in responses:
            async with asyncio.timeout(stall_seconds):
                await context.write(response)
    except TimeoutError:
        raise ServingError("CANCELLED", "the client stopped reading") from None
    finally:
        await responses.aclose()
