"""The gRPC clients. They differ only in how they wait."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import grpc

from evenstep_client import _calls
from evenstep_client._batch import Batch, BatchSize, Observations
from evenstep_client._calls import Outcome, Result
from evenstep_client._cancellation import Cancellation
from evenstep_client._channel import SERVICE, File, Heartbeat, open_channel, tls_credentials, token_metadata
from evenstep_client._encoding import Encoder, InferOptions
from evenstep_client._errors import PolicyError
from evenstep_client._stream import AsyncPolicyStream, PolicyStream
from evenstep_client._world_calls import AsyncWorldCalls, WorldCalls
from evenstep_client.base import BaseClient

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Client:
    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        timeout: float | None = None,
        jpeg_quality: int | None = None,
        token: str | None = None,
        tls: bool = False,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
        tls_server_name: str | None = None,
        pinned_policy_id: str | None = None,
        policy: str | None = None,
    ) -> None:
        """`address` is "host:port", or a list of servers that share the calls and stand in for each other.

        `timeout` is the default for each call, in seconds. `jpeg_quality` (1 to 100) compresses raw images.
        `tls` trusts the public authorities, and `tls_ca` the one in a PEM file; `tls_cert` and `tls_key` identify this
        client. Servers' certificates must name `tls_server_name`, by default the first address's host. Any `tls_`
        option turns TLS on. With `pinned_policy_id`, only a server that reports that `policy_id` gives actions.
        `policy` names the one to ask, on a server that has several.
        """
        self._addresses = [address] if isinstance(address, str) else list(address)
        if not self._addresses or not all(isinstance(each, str) and each for each in self._addresses):
            raise ValueError(f"address: got {address!r}, need 'host:port' or a list of them")
        self._encoder = Encoder(timeout, jpeg_quality, pinned_policy_id, policy)
        self._batch_size = BatchSize()
        self._metadata = token_metadata(token)
        credentials = tls_credentials(tls or tls_server_name is not None, tls_ca, tls_cert, tls_key)
        self._channel, self._servers = open_channel(self._grpc_api(), self._addresses, credentials, tls_server_name)
        self._heartbeat = Heartbeat(self._channel, self._servers)
        weakref.finalize(self._encoder, self._heartbeat.stop)  # once the client and its streams are gone

    def _grpc_api(self) -> Any:
        return grpc

    def _attempt(self, call: _calls.Call, cancellation: Cancellation | None = None) -> Any:
        self._heartbeat.start()
        call.servers = self._servers
        method = self._channel.unary_unary(call.path)
        options = {"timeout": call.attempt_timeout(), "metadata": self._metadata}
        if cancellation is None:
            return method(call.message, **options)
        return cancellation.wait_for(method.future(call.message, **options))

    def _start_stream(self, messages: Any) -> Any:
        self._heartbeat.start()
        return self._channel.stream_stream(f"/{SERVICE}/Stream")(messages, metadata=self._metadata)


class PolicyClient(_Client, BaseClient, WorldCalls):
    """A connection to one server or several. Threads may share it. A failed call raises `PolicyError`."""

    def stream(self) -> PolicyStream:
        """Opens a stream for one robot."""
        return PolicyStream(self._encoder, self._start_stream)

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """Waits until a server is up and warm, for at most `timeout` seconds. The client's default does not apply."""
        self._run(_calls.WaitUntilReady(self._addresses, timeout))

    def close(self) -> None:
        self._heartbeat.stop()
        self._channel.close()


class AsyncPolicyClient(_Client, AsyncWorldCalls):
    """`PolicyClient` for asyncio. Create it in the event loop that will use it."""

    async def infer(self, observation: Mapping[str, Any], **options: Unpack[InferOptions]) -> Result:
        return await self._run(_calls.Infer(self._encoder, observation, options))

    @overload
    async def infer_batch(self, observations: Mapping[str, Any], **options: Any) -> Result: ...

    @overload
    async def infer_batch(
        self, observations: Sequence[Mapping[str, Any]], **options: Unpack[InferOptions]
    ) -> list[Outcome]: ...

    async def infer_batch(self, observations: Observations, **options: Any) -> list[Outcome] | Result:
        batch = Batch(self._encoder, observations, options, self._batch_size)
        for call in batch.calls():
            try:
                batch.note(call, await self._run(call))
            except PolicyError as error:
                batch.note(call, error)
        return batch.result()

    def stream(self) -> AsyncPolicyStream:
        return AsyncPolicyStream(self._encoder, self._start_stream)

    async def info(self, timeout: float | None = None, policy: str | None = None) -> dict[str, Any]:
        return await self._run(_calls.GetPolicyInfo(self._encoder, timeout, policy))

    async def policies(self, timeout: float | None = None) -> dict[str, dict[str, Any]]:
        return await self._run(_calls.ListPolicies(b"", self._encoder.timeout(timeout)))

    async def wait_until_ready(self, timeout: float | None = None) -> None:
        await self._run(_calls.WaitUntilReady(self._addresses, timeout))

    async def get_server_metadata(self) -> dict[str, Any]:
        return await self.info()

    async def reset(self) -> None:
        """See `PolicyClient.reset`."""

    async def close(self) -> None:
        self._heartbeat.stop()
        await self._channel.close()

    async def __aenter__(self) -> AsyncPolicyClient:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _grpc_api(self) -> Any:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError("create an AsyncPolicyClient inside the event loop that will use it") from None
        return grpc.aio

    async def _run(self, call: _calls.Call) -> Any:
        while True:
            try:
                return call.read(await self._attempt(call))
            except grpc.RpcError as error:
                await asyncio.sleep(call.pause_after(error))
