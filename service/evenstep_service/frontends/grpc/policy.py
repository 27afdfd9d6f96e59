"""`evenstep.v1.PolicyService`, whatever carries it. Requests come as bytes, and failures leave as `ServingError`."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Hashable
from functools import partial
from typing import Any

import grpc

from evenstep_client.protocol.messages import MAX_BATCH_SIZE, InputError, Reply, Request, read_policy_name
from evenstep_client.protocol.openpi import proto_field
from evenstep_client.protocol.proto import reply_to_proto, request_from_proto
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_service.config.access import Access
from evenstep_service.errors import ServingError, shutting_down
from evenstep_service.frontends.grpc.parsing import M, parse
from evenstep_service.frontends.intake import let_go
from evenstep_service.messages import policy_info
from evenstep_service.runtime.background import first_of
from evenstep_service.runtime.models import ServedModel
from evenstep_service.runtime.service import InferenceService, Outcome

_MAX_DETAILS_BYTES = 2400  # escaped for a header, that still fits the 8 KiB of metadata that clients accept
_MAX_UNREAD_RESPONSES = 64  # after these, a stream's observations are left unread until its client reads


class PolicyRpcs:
    def __init__(self, service: InferenceService) -> None:
        self._service, self._max_bytes = service, service.options.max_message_bytes
        # Each takes a message, the seconds that are left of its deadline, and its connection.
        self.unary: dict[str, Callable[[bytes, float | None, Hashable], Coroutine[Any, Any, Any]]] = {
            "Infer": self._infer,
            "InferBatch": self._infer_batch,
            "GetPolicyInfo": self._get_policy_info,
            "ListPolicies": self._list_policies,
        }

    def authenticate(self, access: Access, context: Any) -> None:
        try:
            access.check(authorization_of(context) if access.tokens else None)
        except ServingError as failure:
            raise self._service.refusal(failure) from None

    async def _infer(self, message: bytes, timeout: float | None, connection: Hashable) -> pb.InferResponse:
        def read() -> Request:
            return request_from_proto(parse(pb.InferRequest, message, self._max_bytes))

        return reply_to_proto(await self._service.infer(read, len(message), timeout, connection=connection))

    async def _infer_batch(self, message: bytes, timeout: float | None, _: Hashable) -> pb.InferBatchResponse:
        return await self.answer_batch(await self.parse(pb.InferBatchRequest, message), len(message), timeout)

    async def answer_batch(
        self, batch: pb.InferBatchRequest, size: int, timeout: float | None
    ) -> pb.InferBatchResponse:
        requests = batch.requests
        if not 1 <= len(requests) <= MAX_BATCH_SIZE:
            problem = f"got {len(requests)}, need from 1 to {MAX_BATCH_SIZE}"
            raise self._service.refusal(InputError("requests", problem))
        reads = [partial(request_from_proto, request) for request in requests]
        outcomes = await self._service.infer_batch(reads, size, timeout)
        return pb.InferBatchResponse(results=[pb.InferResult(**_outcome(outcome)) for outcome in outcomes])

    async def stream(
        self, messages: AsyncIterable[bytes], authenticate: Callable[[], None], connection: Hashable = None
    ) -> AsyncIterator[pb.StreamResponse]:
        """Answers every message that it has read, and then raises what ended the stream, unless the client did.

        It calls `authenticate` for each message, since a token may be rotated out while the stream is open.
        """
        self._service.models.policies()
        stream, room = object(), asyncio.Semaphore(_MAX_UNREAD_RESPONSES)
        responses: asyncio.Queue[pb.StreamResponse | None] = asyncio.Queue()

        async def answer(message: pb.StreamRequest, size: int, settled: asyncio.Event) -> None:
            read = partial(request_from_proto, message.request)
            try:
                reply = await self._service.infer(read, size, connection=connection, stream=stream, settled=settled)
                responses.put_nowait(pb.StreamResponse(step=message.step, **_outcome(reply)))
            except ServingError as failure:
                responses.put_nowait(pb.StreamResponse(step=message.step, **_outcome(failure)))

        async def read(answers: asyncio.TaskGroup) -> None:
            async for data in messages:
                await room.acquire()
                authenticate()
                message, settled = await self.parse(pb.StreamRequest, data), asyncio.Event()
                answers.create_task(answer(message, len(data), settled))
                del data, message  # an idle stream should not hold its last image
                await settled.wait()

        async def serve() -> ServingError | None:
            async with asyncio.TaskGroup() as answers:
                try:
                    is_stopping = await first_of(read(answers), self._service.stopping.wait())
                except ServingError as failure:  # it has no step to answer to
                    return failure
                return shutting_down() if is_stopping else None

        serving = asyncio.create_task(serve())
        serving.add_done_callback(lambda _: responses.put_nowait(None))
        try:
            while (response := await responses.get()) is not None:
                yield response
                room.release()
            if failure := serving.result():
                raise failure
        finally:
            serving.cancel()

    async def _get_policy_info(self, message: bytes, *_: object) -> pb.GetPolicyInfoResponse:
        name = (await self.parse(pb.GetPolicyInfoRequest, message)).policy
        try:
            return self._info(self._service.models.get(read_policy_name(name or None)))
        except InputError as error:
            raise self._service.refusal(error) from None

    async def _list_policies(self, *_: object) -> pb.ListPoliciesResponse:
        (models := self._service.models).require_ready()
        policies = [self._info(models.current[name]) for name in sorted(models.current)]
        default = models.default if models.default in models.current else None
        return pb.ListPoliciesResponse(policies=policies, default_policy=default)

    def _info(self, model: ServedModel) -> pb.GetPolicyInfoResponse:
        robot = model.policy.robot if model.policy else None
        info = policy_info(model.loaded, model.world, model.limits.on_limit, robot, model.name)
        info.limits.max_message_bytes = self._max_bytes
        return info

    async def parse(self, kind: type[M], message: bytes) -> M:
        try:
            return await asyncio.to_thread(parse, kind, message, self._max_bytes)
        except InputError as error:
            raise self._service.refusal(error) from None


def authorization_of(context: Any) -> str | None:
    return dict(context.invocation_metadata()).get("authorization")


def status_details(failure: ServingError) -> str:
    """Names the field both ways, because some callers wrote a dict and others a message."""
    text = failure.problem
    if failure.field is not None:
        path = proto_field(failure.field)
        text = f"{path}: {text}" if path.endswith(failure.field) else f"{failure.field} ({path}): {text}"
    return text.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")


def _outcome(outcome: Outcome) -> dict[str, Any]:
    if isinstance(outcome, Reply):
        return {"response": reply_to_proto(outcome)}
    let_go(outcome)
    code = grpc.StatusCode[outcome.code].value[0]
    return {"error": pb.RequestError(code=code, reason=outcome.reason, message=status_details(outcome))}
