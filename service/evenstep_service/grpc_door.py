"""The gRPC front door: `evenstep.v1.PolicyService`, with standard health and reflection."""

from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, NoReturn

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from evenstep_client import _wire
from evenstep_client._images import MAX_IMAGE_PIXELS
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_policy.settings import MAX_PROMPT_BYTES, MAX_PROMPT_TOKENS, MAX_STEPS, PolicySettings
from evenstep_service.core import Core
from evenstep_service.failures import Failure, NotReady, describe
from evenstep_service.listening import check_free, join_address, listen_error, resolve

if TYPE_CHECKING:
    from evenstep_engines.startup import LoadedPolicy

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["PolicyService"].full_name
_OPTIONS = (
    ("grpc.max_receive_message_length", _wire.MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", _wire.MAX_MESSAGE_BYTES),
    # Otherwise a second server on the same port starts quietly, and a robot is answered by either policy.
    ("grpc.so_reuseport", 0),
)
_MAX_DETAILS_CHARACTERS = 600  # escaped for a header, that still fits the 8 KiB of metadata that clients accept


class GrpcDoor:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=_OPTIONS)
        methods = {
            # Takes bytes: they are parsed off the event loop, and a malformed message is the caller's mistake.
            "Infer": grpc.unary_unary_rpc_method_handler(self._infer, None, pb.InferResponse.SerializeToString),
            "GetPolicyInfo": grpc.unary_unary_rpc_method_handler(
                self._get_policy_info, None, pb.GetPolicyInfoResponse.SerializeToString
            ),
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, methods)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection((SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), self._server)

    async def start(self, host: str, port: int) -> int:
        """Listens, with health NOT_SERVING. Returns the port that was bound."""
        check_free("--grpc-port", host, port)
        try:
            bound: int = self._server.add_insecure_port(join_address(resolve(host, port)[1][0], port))
        except RuntimeError as error:
            raise listen_error("--grpc-port", host, port, error) from None
        await self._set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
        await self._server.start()
        return bound

    async def set_serving(self) -> None:
        await self._set_health(health_pb2.HealthCheckResponse.SERVING)

    async def stop(self, grace_seconds: float) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_seconds)

    async def _set_health(self, status: int) -> None:
        for service in (health.OVERALL_HEALTH, SERVICE_NAME):
            await self._health.set(service, status)

    async def _infer(self, message: bytes, context: grpc.aio.ServicerContext) -> pb.InferResponse:
        try:
            reply = await self._core.infer(lambda: _read_request(message), context.time_remaining())
        except Failure as failure:
            await _abort(context, failure)
        return _wire.reply_to_proto(reply)

    async def _get_policy_info(self, _: bytes, context: grpc.aio.ServicerContext) -> pb.GetPolicyInfoResponse:
        try:
            loaded = self._core.current()
        except NotReady as error:
            await _abort(context, describe(error))
        return policy_info(loaded)


def _read_request(message: bytes) -> _wire.Request:
    try:
        return _wire.request_from_proto(pb.InferRequest.FromString(message))
    except DecodeError:
        problem = f"got {len(message)} bytes that do not parse, need an InferRequest whose strings are UTF-8"
        raise _wire.InputError("request", problem) from None


def status_details(failure: Failure) -> str:
    """Names the field both ways, because some callers wrote a dict and others a message."""
    if failure.field is None:
        return failure.problem
    path = _wire.proto_field(failure.field)
    name = path if path.endswith(failure.field) else f"{failure.field} ({path})"
    return f"{name}: {failure.problem}"[:_MAX_DETAILS_CHARACTERS]


async def _abort(context: grpc.aio.ServicerContext, failure: Failure) -> NoReturn:
    reason = ((_wire.REASON_METADATA_KEY, failure.reason),)
    await context.abort(grpc.StatusCode[failure.code], status_details(failure), reason)
    raise AssertionError("abort always raises")


def policy_info(loaded: "LoadedPolicy") -> pb.GetPolicyInfoResponse:
    return pb.GetPolicyInfoResponse(
        family=loaded.checkpoint.config.family,
        backend=loaded.backend,
        precision=loaded.precision,
        device=loaded.device_name,
        policy_fingerprint=loaded.fingerprint,
        settings=_settings_to_proto(loaded.policy.settings),
        limits=pb.Limits(
            max_prompt_tokens=MAX_PROMPT_TOKENS,
            max_prompt_bytes=MAX_PROMPT_BYTES,
            max_image_pixels=MAX_IMAGE_PIXELS,
            max_message_bytes=_wire.MAX_MESSAGE_BYTES,
            max_num_steps=MAX_STEPS,
        ),
        server_version=_SERVER_VERSION,
    )


def _settings_to_proto(settings: PolicySettings) -> pb.PolicySettings:
    interval = settings.guidance_interval
    return pb.PolicySettings(
        num_steps=settings.num_steps,
        shift=settings.shift,
        guidance=settings.guidance,
        guidance_interval=None if interval is None else pb.GuidanceInterval(low=interval[0], high=interval[1]),
        prompt_format=settings.prompt_format,
        action_chunk_size=settings.action_chunk_size,
        rate_hz=settings.conditioning_fps,
        image_height_px=settings.image_height,
        image_width_px=settings.image_width,
        resolution=settings.resolution,
        domain_name=settings.domain_name,
        action_space=_wire.ACTION_SPACES[settings.action_space],
        use_state=settings.use_state,
        history_length=settings.history_length,
    )


try:
    _SERVER_VERSION = version("evenstep")
except PackageNotFoundError:  # run from a checkout that was never installed
    _SERVER_VERSION = "unknown"
