"""One replica: a service, its metrics port and the gRPC methods as Ray Serve calls them. It needs no running Ray."""

import asyncio
import logging
import os
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from functools import partial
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
from evenstep_service.frontends.openpi.session import Sessions
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.loader import Loader
from evenstep_service.runtime.service import InferenceService

logger = logging.getLogger(__name__)

_METRICS_PORTS = 64  # tried in turn, since replicas may share a machine
UnaryCall = tuple[str, bytes, float | None, str]  # the RPC, its message, the seconds left, and the client's address


class Replica:
    """Ray finds a method by its RPC's name, and passes the context to a parameter named `grpc_context`."""

    def __init__(self, options: ReplicaOptions) -> None:
        file = os.environ.get(TOKEN_FILE_VARIABLE)
        access = Access(os.environ.get(TOKEN_VARIABLE), Path(file) if file else None)
        access.follow_files()
        if options.require_token and not access.tokens:
            raise SettingsError(f"{TOKEN_VARIABLE} is not set on this Ray node; set it before `ray start` on each")
        logger.info("a token is required" if access.tokens else "no token is required")
        _check_transport()
        self.service = InferenceService(Metrics(), options.serving)
        self._rpcs, self.loader = PolicyRpcs(self.service), Loader(self.service, options.policies)
        self._authenticate = partial(self._rpcs.authenticate, access)
        self.sessions, self.websockets = Sessions(self.service, access), 0
        self.monitoring = self._open_metrics_port(options.metrics_host, options.metrics_port)

    async def close(self) -> None:
        await asyncio.to_thread(self.monitoring.stop)
        await asyncio.to_thread(self.service.close, 1)

    async def check_health(self) -> None:
        if self.service.scheduler.device_lost.done():
            raise RuntimeError("the device is lost")

    async def Check(self, _message: bytes) -> Any:
        """Tells the proxy, which answers for health, the names of the policies that are ready."""
        names = self.service.models.current if self.service.ready else ()
        return pb.ListPoliciesResponse(policies=[pb.GetPolicyInfoResponse(policy=name) for name in names])

    async def Infer(self, request: UnaryCall, grpc_context: Any) -> Any:
        """Answers each unary RPC, whose name the proxy sends along."""
        rpc, message, timeout, peer = request
        try:
            self._authenticate(grpc_context)
            return await self._rpcs.unary[rpc](message, timeout, peer)
        except Exception as error:  # raising would lose the reason, and send a traceback
            self._set_status(grpc_context, error)
            return pb.InferResponse()

    InferBatch = GetPolicyInfo = ListPolicies = Infer

    async def Stream(self, messages: AsyncIterable[bytes], grpc_context: Any) -> AsyncIterator[pb.StreamResponse]:
        responses: Any = self._rpcs.stream(_until_broken(messages), partial(self._authenticate, grpc_context))
        try:
            self._authenticate(grpc_context)
            async for response in responses:
                yield response
        except Exception as error:
            self._set_status(grpc_context, error)
            yield pb.StreamResponse()  # Ray sends the context only with a message; the proxy drops this one
        finally:
            await responses.aclose()

    def _set_status(self, context: Any, error: Exception) -> None:
        failure = error if isinstance(error, ServingError) else self.service.refusal(error)
        context.set_code(grpc.StatusCode[failure.code])
        context.set_details(status_details(failure))
        context.set_trailing_metadata([(REASON_METADATA_KEY, failure.reason)])

    def _open_metrics_port(self, host: str, first: int) -> MonitoringServer:
        open_port = partial(MonitoringServer, host, metrics=self.service.metrics, is_ready=lambda: self.service.ready)
        *ports, last = range(first, min(first + _METRICS_PORTS, 2**16))
        for port in ports:
            with suppress(SettingsError):
                return open_port(port)
        return open_port(last)


def _check_transport() -> None:
    """Over Ray's gRPC transport, a message above its limit of 4 MiB would fail with a status that names no cause."""
    name, needed = "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH", 2 * MAX_MESSAGE_BYTES  # with room for Ray's envelope
    if os.environ.get("RAY_SERVE_PROXY_USE_GRPC") == "1" and int(os.environ.get(name, 0)) < needed:
        raise SettingsError(f"RAY_SERVE_PROXY_USE_GRPC needs {name}={needed} too; set it before Ray starts")


async def _until_broken(messages: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    with suppress(Exception):  # the proxy has died, which is a client that has gone and no fault of this replica
        async for message in messages:
            yield message
