"""The gRPC clients: for a policy, blocking or with asyncio, and for changing a server's policies."""

import asyncio
import weakref
from collections.abc import Coroutine, Sequence
from typing import Any

import grpc

from evenstep_client._calls import Attempt, Call, Calls, wait_until_ready
from evenstep_client._channel import SERVICE, File, Heartbeat, open_channel, tls_credentials, token_metadata
from evenstep_client._encoding import Encoder
from evenstep_client._errors import policy_error
from evenstep_client._stacks import Outcome, Result
from evenstep_client._stream import AsyncPolicyStream, PolicyStream
from evenstep_client._world_calls import AsyncWorldCalls, WorldCalls
from evenstep_client.base import BaseClient, Cancellation, PolicyCalls
from evenstep_client.v1 import admin_pb2 as pb
from evenstep_client.v1.admin_pb2_grpc import AdminServiceStub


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
        self._metadata = token_metadata(token)
        credentials = tls_credentials(tls or tls_server_name is not None, tls_ca, tls_cert, tls_key)
        self._channel, servers = open_channel(self._grpc_api(), self._addresses, credentials, tls_server_name)
        self._calls, self._heartbeat = Calls(self._encoder, servers), Heartbeat(self._channel, servers)
        weakref.finalize(self._encoder, self._heartbeat.stop)  # once the client and its streams are gone

    def _grpc_api(self) -> Any:
        return grpc

    def _attempt(self, attempt: Attempt, cancellation: Cancellation | None = None) -> Any:
        self._heartbeat.start()
        method = self._channel.unary_unary(attempt.path)
        options = {"timeout": attempt.timeout, "metadata": self._metadata}
        if cancellation is None:
            return method(attempt.message, **options)
        return cancellation.wait_for(method.future(attempt.message, **options))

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
        self._run(wait_until_ready(self._addresses, timeout))

    def close(self) -> None:
        self._heartbeat.stop()
        self._channel.close()


class AsyncPolicyClient(
    _Client, PolicyCalls[Coroutine[Any, Any, Result], Coroutine[Any, Any, list[Outcome]]], AsyncWorldCalls
):
    """`PolicyClient` for asyncio. Create it in the event loop that will use it."""

    def stream(self) -> AsyncPolicyStream:
        return AsyncPolicyStream(self._encoder, self._start_stream)

    async def wait_until_ready(self, timeout: float | None = None) -> None:
        await self._run(wait_until_ready(self._addresses, timeout))

    async def reset(self) -> None:
        """See `PolicyClient.reset`."""

    async def close(self) -> None:
        self._heartbeat.stop()
        await self._channel.close()

    async def __aenter__(self) -> "AsyncPolicyClient":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _grpc_api(self) -> Any:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError("create an AsyncPolicyClient inside the event loop that will use it") from None
        return grpc.aio

    async def _run(self, call: Call) -> Any:
        try:
            attempt = next(call)
            while True:
                if attempt.pause:
                    await asyncio.sleep(attempt.pause)
                try:
                    answer = await self._attempt(attempt)
                except grpc.RpcError as error:
                    attempt = call.throw(policy_error(error))
                else:
                    attempt = call.send(answer)
        except StopIteration as end:
            return end.value


class AdminClient(_Client):
    """Takes `PolicyClient`'s arguments, with one address and the admin token. A failed call raises `PolicyError`.

    Each call waits until its change has taken effect. A policy is a dict of `LoadedPolicy`'s fields.
    """

    def policies(self) -> list[dict[str, Any]]:
        return [_as_dict(each) for each in self._call("ListLoadedPolicies").policies]

    def load(self, name: str, checkpoint: str, revision: str = "", base_checkpoint: str = "") -> dict[str, Any]:
        """Serves a folder on the server, or a Hub id, under `name`. Replaces any policy of that name."""
        paths = {"checkpoint": str(checkpoint), "base_checkpoint": str(base_checkpoint or "")}
        return _as_dict(self._call("LoadPolicy", name=name, revision=revision, **paths).policy)

    def reload(self, name: str) -> dict[str, Any]:
        return _as_dict(self._call("ReloadPolicy", name=name).policy)

    def unload(self, name: str) -> None:
        self._call("UnloadPolicy", name=name)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> "AdminClient":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, rpc: str, **fields: str) -> Any:
        if len(self._addresses) > 1:
            raise ValueError("address: got several, need one, because a change reaches only one server")
        method = getattr(AdminServiceStub(self._channel), rpc)  # type: ignore[no-untyped-call]
        request = getattr(pb, f"{rpc}Request")(**fields)
        try:
            return method(request, timeout=self._encoder.timeout(None), metadata=self._metadata)
        except grpc.RpcError as error:
            fixed = "this server cannot change its policies; replicas on Ray Serve keep the configured ones"
            raise policy_error(error, if_unimplemented=fixed) from None


def _as_dict(policy: pb.LoadedPolicy) -> dict[str, Any]:
    return {field.name: getattr(policy, field.name) for field in policy.DESCRIPTOR.fields}
