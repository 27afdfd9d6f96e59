"""One replica: a service, its metrics port and the gRPC methods as Ray Serve calls them. It needs no running Ray."""

import asyncio
import logging
import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES, REASON_METADATA_KEY
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_policy.errors import SettingsError
from evenstep_service.cluster.options import TOKEN_FILE_VARIABLE, TOKEN_VARIABLE, ReplicaOptions
from evenstep_service.config.access import Access
from evenstep_service.errors import ServingError
from evenstep_service.frontends.grpc.policy import PolicyRpcs, status_details
from evenstep_service.frontends.metrics_server import MonitoringServer
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.loader import Loader
from evenstep_service.runtime.service import InferenceService

logger = logging.getLogger(__name__)

_METRICS_PORTS = 64  # tried in turn, since replicas may share a machine
Timed = tuple[bytes, float | None, str]  # a message, the seconds left of its call's deadline, and the client's address


class Replica:
    """Ray finds a method by its RPC's name, and passes the context to a parameter named `grpc_context`."""

    def __init__(self, options: ReplicaOptions) -> None:
        file = os.environ.get(TOKEN_FILE_VARIABLE)
        self.access = Access(os.environ.get(TOKEN_VARIABLE), Path(file) if file else None)
        self.access.follow_files()
        if options.require_token and not self.access.tokens:
            raise SettingsError(f"{TOKEN_VARIABLE} is not set on this Ray node; set it before `ray start` on each")
        logger.info("a token is required" if self.access.tokens else "no token is required")
        _check_transport()
        self.service = InferenceService(Metrics(), options.serving)
        self._rpcs, self._loader = PolicyRpcs(self.service), Loader(self.service, options.policies)
        self.monitoring = self._open_metrics_port(options.metrics_host, options.metrics_port)

    async def load(self) -> None:
        await self._loader.load_first()

    async def close(self) -> None:
        await asyncio.to_thread(self.monitoring.stop)
        if not self.service.scheduler.device_lost.done():  # freeing anything on a lost device can hang or abort
            await asyncio.to_thread(self.service.close, 1)

    async def check_health(self) -> None:
        if self.service.scheduler.device_lost.done():
            raise RuntimeError("the device is lost")

    async def Check(self, _message: bytes) -> Any:
        """Tells the proxy, which answers for health, the names of the policies that are ready."""
        names = self.service.models.current if self.service.ready else ()
        return pb.ListPoliciesResponse(policies=[pb.GetPolicyInfoResponse(policy=name) for name in names])

    async def Infer(self, request: Timed, grpc_context: Any) -> Any:
        return await self._unary(self._rpcs.infer, request, grpc_context)

    async def InferBatch(self, request: Timed, grpc_context: Any) -> Any:
        return await self._unary(self._rpcs.infer_batch, request, grpc_context)

    async def GetPolicyInfo(self, request: Timed, grpc_context: Any) -> Any:
        return await self._unary(self._rpcs.get_policy_info, request, grpc_context)

    async def ListPolicies(self, request: Timed, grpc_context: Any) -> Any:
        return await self._unary(self._rpcs.list_policies, request, grpc_context)

    async def Stream(self, messages: AsyncIterable[bytes], grpc_context: Any) -> AsyncIterator[pb.StreamResponse]:
        responses: Any = self._rpcs.stream(_until_broken(messages))
        try:
            self._authenticate(grpc_context)
            async for response in responses:
                yield response
        except Exception as error:
            self._set_status(grpc_context, error)
            yield pb.StreamResponse()  # Ray sends the context only with a message; the proxy drops this one
        finally:
            await responses.aclose()

    async def _unary(self, rpc: Callable[..., Awaitable[Any]], request: Timed, context: Any) -> Any:
        try:
            self._authenticate(context)
            return await rpc(*request)
        except Exception as error:  # raising would lose the reason, and send a traceback
            self._set_status(context, error)
            return pb.InferResponse()

    def _authenticate(self, context: Any) -> None:
        try:
            self.access.check(dict(context.invocation_metadata()).get("authorization"))
        except ServingError as failure:
            raise self.service.refusal(failure) from None

    def _set_status(self, context: Any, error: Exception) -> None:
        failure = error if isinstance(error, ServingError) else self.service.refusal(error)
        context.set_code(grpc.StatusCode[failure.code])
        context.set_details(status_details(failure))
        context.set_trailing_metadata([(REASON_METADATA_KEY, failure.reason)])

    def _open_metrics_port(self, host: str, first: int) -> MonitoringServer:
        ports = range(first, min(first + _METRICS_PORTS, 2**16))
        for port in ports:
            try:
                return MonitoringServer(host, port, self.service.metrics.registry, lambda: self.service.ready)
            except SettingsError:
                if port == ports[-1]:
                    raise
        raise AssertionError("there is at least one port")


def _check_transport() -> None:
    """Over Ray's gRPC transport, a message above its limit of 4 MiB would fail with a status that names no cause."""
    name, needed = "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH", 2 * MAX_MESSAGE_BYTES  # with room for Ray's envelope
    if os.environ.get("RAY_SERVE_PROXY_USE_GRPC") == "1" and int(os.environ.get(name, 0)) < needed:
        raise SettingsError(f"RAY_SERVE_PROXY_USE_GRPC needs {name}={needed} too; set it before Ray starts")


async def _until_broken(messages: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    with suppress(Exception):  # the proxy has died, which is a client that has gone and no fault of this replica
        async for message in messages:
            yield message
