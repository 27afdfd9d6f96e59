"""The routes of NVIDIA's HTTP protocol, as an ASGI app."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from itertools import count
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from evenstep_client.protocol.messages import IMAGE, POLICY, InputError, Reply, Request
from evenstep_service.config.access import Access, challenge
from evenstep_service.config.options import HttpOptions
from evenstep_service.errors import ServingError
from evenstep_service.frontends.http.codec import batch_items, encode_video, has_large_image, parse_body, read_item
from evenstep_service.frontends.intake import Sender, let_go
from evenstep_service.frontends.sockets import join_address
from evenstep_service.messages import public_name
from evenstep_service.observability.logs import peer
from evenstep_service.runtime.background import first_of
from evenstep_service.runtime.models import ServedModel
from evenstep_service.runtime.service import InferenceService

T = TypeVar("T")
Json = dict[str, Any]

_BODY_SECONDS = 60
# As this protocol names them.
_FIELDS = {IMAGE: "image", "images": "image", "observation.state": "state", "resolution": "image_size"}
_WORKERS = ThreadPoolExecutor(2, thread_name_prefix="http")  # its own, so that JSON holds up no other port's requests
_VIDEO_WORKERS = ThreadPoolExecutor(2, thread_name_prefix="http-video")  # a robot's body does not wait for a video


class _Routes:
    def __init__(self, service: InferenceService, access: Access, options: HttpOptions) -> None:
        self._service, self._access, self._options = service, access, options
        self._numbers = count(1)  # NVIDIA's server numbers its requests, and names the number when one fails

    async def health(self, http: HttpRequest) -> Response:
        """Says whether the server is ready. It needs no token, like the other ports' health checks."""
        if self._service.ready:
            return _json({"status": "ok"})
        return _json({"status": "not ready"}, HTTPStatus.SERVICE_UNAVAILABLE)

    async def info(self, http: HttpRequest) -> Response:
        self._screen(http)
        try:
            model = self._service.models.get()
        except ServingError as failure:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, str(failure)) from None
        return _json(_info(model, self._service.options.seed or 0))

    async def predict(self, http: HttpRequest) -> Response:
        return await self._answer(http, partial(self._predict, connection=http.client), "action")

    async def predict_batch(self, http: HttpRequest) -> Response:
        return await self._answer(http, self._predict_batch, "actions")

    async def _answer(self, http: HttpRequest, infer: Callable[[Json, int], Awaitable[Json]], key: str) -> Response:
        self._screen(http)
        number = next(self._numbers)
        try:
            async with self._message(http) as (message, size):
                return _json(await first_of(infer(message, size), _disconnect(http)))
        except ClientDisconnect:
            return Response(status_code=HTTPStatus.BAD_REQUEST)  # which nobody reads
        except ServingError as failure:
            let_go(failure)
            status = HTTPStatus.BAD_REQUEST if self._options.http_400_on_error else HTTPStatus.OK
            if failure.code in ("UNAVAILABLE", "RESOURCE_EXHAUSTED"):
                status = HTTPStatus.SERVICE_UNAVAILABLE
            answer = {key: [], "error": _text(failure), "reason": failure.reason, "request_id": number}
            return _json(answer, status)

    async def _predict(self, message: Json, size: int, connection: Hashable) -> Json:
        read = partial(self._read, message, self._service.options.decode_video)
        is_bulk = await _off_the_loop(has_large_image, message)
        reply = await self._service.infer(read, size, wait=True, connection=connection, is_bulk=is_bulk)
        answer = {"action": reply.actions.tolist(), "warnings": _warnings([reply])}
        answer |= {"policy_fingerprint": reply.policy_fingerprint}
        if reply.video is not None:
            answer["video"] = await _off_the_loop(encode_video, reply.video, _VIDEO_WORKERS)
        return answer

    async def _predict_batch(self, message: Json, size: int) -> Json:
        try:
            reads = [partial(self._read, item) for item in batch_items(message)]
        except InputError as error:
            raise self._service.refusal(error) from None
        replies = []
        for index, outcome in enumerate(await self._service.infer_batch(reads, size, None)):
            if isinstance(outcome, ServingError):
                raise ServingError(outcome.reason, _text(outcome), f"items[{index}]")
            replies.append(outcome)
        return {"actions": [reply.actions.tolist() for reply in replies], "warnings": _warnings(replies)}

    def _read(self, item: Any, with_video: bool = False) -> Request:
        request = read_item(item, self._service.admission.decoding).for_one_chunk()
        if request.policy not in (None, own := self._service.models.default):  # another would ignore `domain_name`
            raise InputError(POLICY, f"got {request.policy!r}, and this port serves only {own}; need gRPC or OpenPI")
        seed = (self._service.options.seed or 0) if request.seed is None else request.seed
        return replace(request, seed=seed, return_video=with_video)

    def _screen(self, http: HttpRequest) -> None:
        peer.set(http.client and join_address(*http.client))
        if refusal := self._access.check_headers(http.headers.getlist):
            raise self._refused(*refusal)

    @asynccontextmanager
    async def _message(self, http: HttpRequest) -> AsyncIterator[tuple[Json, int]]:
        """Gives the parsed body and its size. A large one keeps its turn until the block ends."""
        if http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise self._refused(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, InputError("Content-Type", "need application/json"))
        sender, body = http.state.sender, bytearray()
        try:
            await self._read_body(http, sender, body)
            with sender.answering():
                try:
                    message = await _off_the_loop(parse_body, body)
                except InputError as error:
                    raise self._refused(HTTPStatus.BAD_REQUEST, error) from None
                size = len(body)
                body.clear()
                yield message, size
        finally:
            body.clear()  # a refusal's traceback would keep it
            sender.release()

    async def _read_body(self, http: HttpRequest, sender: Sender, body: bytearray) -> None:
        declared = 0 if "transfer-encoding" in http.headers else int(http.headers.get("content-length", 0))
        self._check_size(declared)
        sender.announce(declared)
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in http.stream():
                    self._check_size(len(body) + len(chunk))
                    sender.count(len(chunk))
                    body += chunk
                    if sender.needs_turn:
                        await sender.take_turn()
        except TimeoutError:
            if sender.needs_turn:
                full = ServingError("QUEUE_FULL", "other large messages are being read; try again or elsewhere")
                raise self._refused(HTTPStatus.SERVICE_UNAVAILABLE, full) from None
            late = InputError("request", f"need the whole body within {_BODY_SECONDS} seconds")
            raise self._refused(HTTPStatus.REQUEST_TIMEOUT, late) from None

    def _check_size(self, size: int) -> None:
        if size > (most := self._service.options.max_message_bytes):
            large = InputError("request", f"got more than {most} bytes, need fewer")
            raise self._refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, large)

    def _refused(self, status: HTTPStatus, error: Exception) -> HTTPException:
        return HTTPException(status, str(self._service.refusal(error)), challenge(status))


def make_app(service: InferenceService, access: Access, options: HttpOptions) -> Starlette:
    """Makes the app. Run it on the service's event loop, with each connection's `Sender` as `sender` in its state."""
    routes = _Routes(service, access, options)

    async def error(http: HttpRequest, exception: Any) -> Response:
        return _json({"error": exception.detail}, exception.status_code, exception.headers)

    return Starlette(
        routes=[
            Route("/", routes.health),
            Route("/info", routes.info),
            Route("/", routes.predict, methods=["POST"]),
            Route("/predict", routes.predict, methods=["POST"]),
            Route("/predict_batch", routes.predict_batch, methods=["POST"]),
        ],
        exception_handlers={HTTPException: error},
    )


def _info(model: ServedModel, seed: int) -> Json:
    """Describes the policy in NVIDIA's keys. Where a file lies on the server is not for clients to know."""
    assert model.http is not None
    http = model.http.settings
    name, settings = public_name(http.checkpoint.origin), http.common
    return {
        "run_name": name,
        "checkpoint": name,
        "config_file": None,
        "config_file_type": None,
        "guidance": settings.guidance,
        "num_steps": settings.num_steps,
        "fps": int(fps) if (fps := settings.conditioning_fps).is_integer() else fps,
        "seed": seed,
        "action_chunk_size": settings.action_chunk_size,
        "max_action_dim": http.checkpoint.config.action_dim,
        "raw_action_dim": settings.robot.width,
        "action_stats_path": http.statistics_file and http.statistics_file.name,
        "requires_state": http.requires_state,
    }


async def _disconnect(http: HttpRequest) -> Json:
    """Raises once the client has gone, so that its work is dropped. After the body, nothing else can arrive."""
    await http.receive()
    raise ClientDisconnect


def _off_the_loop(work: Callable[[Any], T], argument: Any, workers: ThreadPoolExecutor = _WORKERS) -> Awaitable[T]:
    return asyncio.wrap_future(workers.submit(work, argument))


def _text(failure: ServingError) -> str:
    return str(ServingError(failure.reason, failure.problem, _FIELDS.get(failure.field or "", failure.field)))


def _warnings(replies: list[Reply]) -> str:
    texts = [str(each) for reply in replies for each in (*reply.warnings, *reply.violations)]
    return "; ".join(dict.fromkeys(texts))


def _json(content: Json, status: int = HTTPStatus.OK, headers: dict[str, str] | None = None) -> Response:
    """Answers in ASCII, because an error may quote text that is not valid Unicode."""
    return Response(json.dumps(content), status, {"Cache-Control": "no-store", **(headers or {})}, "application/json")
