"""One OpenPI connection, whatever carries it: a frame of metadata, then exactly one reply to each request."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any

from websockets.frames import CloseCode

from evenstep_client.protocol.messages import POLICY, InputError, Request, read_policy_name
from evenstep_client.protocol.openpi import prompt_key, reply_to_dict, request_from_dict, with_keys_that_came
from evenstep_client.protocol.options import stated_options
from evenstep_client.protocol.proto import robot_to_dict
from evenstep_policy.settings import MAX_PROMPT_BYTES
from evenstep_service.config.access import Access, Header, challenge
from evenstep_service.errors import ServingError, shutting_down
from evenstep_service.frontends.intake import let_go
from evenstep_service.frontends.openpi.codec import Budget, OverBudget, pack, unpack
from evenstep_service.frontends.sockets import ConnectionTable
from evenstep_service.messages import robot_to_proto
from evenstep_service.runtime.service import InferenceService

VLLM_OMNI_PATH = "/v1/realtime/robot/openpi"
_NAMED_PATH = re.compile(rf"/policies(?:/|$)(.*?)({VLLM_OMNI_PATH})?$", re.DOTALL)
# DROID's greeting. RoboArena builds a dataclass from this, so one more key would break it.
METADATA = {
    "image_resolution": [360, 640],
    "needs_wrist_camera": True,
    "n_external_cameras": 2,
    "needs_stereo_camera": False,
    "needs_session_id": False,
    "action_space": "joint_position",
}
_RESET_REPLY = pack({"status": "reset successful"})  # binary, because clients take text for an error
# An ordinary request fits this, and reading it costs less than handing it to a thread.
_ON_THE_LOOP = Budget(values=500, listed_numbers=2000, copied_bytes=2**20)
_SLOW_DECODER = ThreadPoolExecutor(1, thread_name_prefix="msgpack")  # one, so that their memory does not add up

Frame = bytes | str
Receive = Callable[[], Awaitable[Frame | None]]  # None once the client has gone
Send = Callable[[Frame], Awaitable[None]]  # a str is a text frame


class Sessions:
    """The protocol for any server of websockets. That calls `screen` on a handshake, and `serve` once it is let in."""

    def __init__(self, service: InferenceService, access: Access) -> None:
        self._service, self._access, self._table = service, access, ConnectionTable("openpi", service.metrics)

    def screen(self, path: str, header: Header, others: int) -> tuple[str, HTTPStatus, dict[str, str]] | None:
        """Answers /healthz, and those who may not connect beside `others`, with a text, a status and headers."""
        status = HTTPStatus.SERVICE_UNAVAILABLE
        if path.partition("?")[0] == "/healthz":
            return ("OK\n", HTTPStatus.OK, {}) if self._service.ready else ("not ready\n", status, {})
        if refusal := self._access.check_headers(header):
            status, failure = refusal
        elif self._service.stopping.is_set():
            failure = shutting_down()
        elif self._table.refuses(others):
            failure = ServingError("QUEUE_FULL", f"the server has {others} connections; try again or elsewhere")
        else:
            return None
        return f"{self._service.refusal(failure)}\n", status, challenge(status)

    async def serve(
        self,
        path: str,
        header: Header,
        receive: Receive,
        send: Send,
        answering: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> tuple[CloseCode, str]:
        """Returns the code and reason to close with. `answering` surrounds the work on a message.

        It ends when the client has gone, when a message comes after its token was rotated out, or when the service is
        stopping and the request in flight has its reply.
        """
        named = _NAMED_PATH.search(path := path.partition("?")[0].rstrip("/"))
        name, bare = (named[1], bool(named[2])) if named else (None, path == VLLM_OMNI_PATH)
        service, connection = self._service, object()
        stopping = asyncio.ensure_future(service.stopping.wait())
        incoming = asyncio.ensure_future(receive())  # always reading is what notices a disconnect at once
        try:
            outgoing = await _unless_gone(_greeting(service, name), incoming)
            while outgoing is not None:
                await send(outgoing)
                del outgoing  # it may hold a video
                await asyncio.wait([incoming, stopping], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
                if not incoming.done() or (frame := incoming.result()) is None:
                    break
                if self._access.tokens and (refusal := self._access.check_headers(header)):
                    return CloseCode.POLICY_VIOLATION, str(service.refusal(refusal[1]))
                incoming = asyncio.ensure_future(receive())
                with answering():
                    outgoing = await _unless_gone(_answer(service, frame, name, bare, connection), incoming)
                del frame  # an idle connection should not hold its last image
            return CloseCode.GOING_AWAY, shutting_down().problem
        finally:
            stopping.cancel()
            incoming.cancel()


async def _unless_gone(work: Awaitable[Frame | None], incoming: "asyncio.Future[Frame | None]") -> Frame | None:
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task, incoming], return_when=asyncio.FIRST_COMPLETED)
        return None if incoming.done() and incoming.result() is None else await task
    finally:
        task.cancel()


async def _greeting(service: InferenceService, name: str | None) -> bytes | None:
    await service.models.started.wait()
    if not service.ready:
        return None
    try:
        served = service.models.get(read_policy_name(name)).policy
    except (ServingError, InputError):  # OpenPI's client shows why a request was refused, but not a handshake
        return pack({"policies": sorted(service.models.current)})
    if served is None or (settings := served.loaded.policy.settings).action_space == "joint_pos":
        return pack(METADATA)
    if settings.action_space == "midtrain":
        return pack(METADATA | {"action_space": "cartesian_position"})
    return pack(
        {
            "action_space": settings.action_space,
            "action_chunk_size": settings.action_chunk_size,
            "rate_hz": settings.conditioning_fps,
            "robot": robot_to_dict(robot_to_proto(served.robot, settings)),
        }
    )


async def _answer(service: InferenceService, frame: Frame, name: str | None, bare: bool, connection: object) -> Frame:
    try:
        message = await _decode(frame, service.options.max_message_bytes)
        if _endpoint(message) == "reset":  # the policy keeps nothing between requests
            return _RESET_REPLY
    except Exception as error:
        refusal, error.__traceback__ = service.refusal(error), None
        return _error_frame(str(refusal), bare)
    try:
        read = partial(_read_request, message, name, service.options.decode_video, bare)
        reply = await service.infer(read, len(frame), wait=True, connection=connection)
    except ServingError as failure:
        let_go(failure)
        return _error_frame(_in_the_clients_terms(failure, message), bare)
    return pack(reply.actions if bare else reply_to_dict(reply) | {"action": reply.actions})


async def _decode(frame: Frame, max_bytes: int) -> dict[Any, Any]:
    if isinstance(frame, str):
        raise InputError("request", "got a text frame, need a binary frame with a msgpack map")
    if len(frame) > max_bytes:
        raise InputError("request", f"got {len(frame)} bytes, need at most {max_bytes}")
    try:
        return unpack(frame, _ON_THE_LOOP)
    except OverBudget:
        pass
    return await asyncio.wrap_future(_SLOW_DECODER.submit(unpack, frame, Budget()))


def _endpoint(message: dict[Any, Any]) -> str:
    endpoint = message.get("endpoint")
    if endpoint is None:
        return "infer"
    if isinstance(endpoint, str | bytes):
        endpoint = endpoint[:40] if isinstance(endpoint, str) else endpoint[:40].decode(errors="replace")
        if endpoint in ("infer", "reset"):
            return endpoint
    got = repr(endpoint) if isinstance(endpoint, str) else type(endpoint).__name__
    raise InputError("endpoint", f"got {got}, need infer or reset")


def _read_request(message: dict[Any, Any], name: str | None, with_video: bool, bare: bool) -> Request:
    prompt = message.get(key := prompt_key(message))
    if isinstance(prompt, bytes) and len(prompt) > MAX_PROMPT_BYTES:  # decoding could make it four times as large
        raise InputError(key, f"got {len(prompt)} bytes, need at most {MAX_PROMPT_BYTES}")
    request = request_from_dict(message)
    if read_policy_name(name) and request.policy not in (None, name):
        raise InputError(POLICY, f"got {request.policy!r}, and {name!r} in the connection's path; need one of them")
    request = replace(request, policy=name or request.policy)
    return request.for_one_chunk() if bare else replace(request, return_video=with_video)  # bare has no place for it


def _in_the_clients_terms(failure: ServingError, message: dict[Any, Any]) -> str:
    keys = {"prompt": prompt_key(message)}
    with suppress(InputError):  # which is then the failure itself
        keys |= {stated.option: stated.key for stated in stated_options(message)}
    field = failure.field and keys.get(failure.field, failure.field)
    return with_keys_that_came(str(ServingError(failure.reason, failure.problem, field)), message)


def _error_frame(text: str, bare: bool) -> Frame:
    return pack({"type": "error", "message": text}) if bare else text
