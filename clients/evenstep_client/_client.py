"""The blocking gRPC client."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict

from evenstep_client import _wire
from evenstep_client._errors import REASON_METADATA_KEY, InputError, PolicyError
from evenstep_client._observation import real_number, request_from_dict, whole_number
from evenstep_client.v1 import policy_pb2, policy_pb2_grpc

_CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", _wire.MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", _wire.MAX_MESSAGE_BYTES),
    # By default gRPC waits up to two minutes before it tries a restarted server again.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)
# HealthCheckResponse{status: SERVING}. Comparing bytes spares robots the grpcio-health-checking package.
_SERVING = b"\x08\x01"
_POLL_INTERVAL_S = 0.1
_MAX_TIMEOUT_S = 10**7


class PolicyClient:
    """A connection to the server at `address` ("host:port"). Threads may share one. Failures raise `PolicyError`."""

    def __init__(self, address: str = "127.0.0.1:50051") -> None:
        self._address = address
        self._channel = grpc.insecure_channel(address, options=_CHANNEL_OPTIONS)
        self._stub = policy_pb2_grpc.PolicyServiceStub(self._channel)

    def infer(
        self,
        observation: Mapping[str, Any],
        *,
        seed: int | None = None,
        timeout: float | None = None,
        num_steps: int | None = None,
        guidance: float | None = None,
        shift: float | None = None,
    ) -> dict[str, Any]:
        """The next actions for an OpenPI-style observation.

        `actions` is float32 [chunk, 8]: absolute targets in `action_space`, one row per tick of `rate_hz`, with the
        gripper last (0 open, 1 closed). It is the only array in the result. `timeout` is in seconds, and tells the
        server too when to give up. An option left at None keeps the server's choice.
        """
        try:
            options: dict[str, Any] = {
                "seed": whole_number("seed", seed),
                "time_budget_s": _checked_timeout(timeout),
                "num_steps": whole_number("num_steps", num_steps, lowest=1),
                "guidance": real_number("guidance", guidance),
                "shift": real_number("shift", shift),
            }
            given = {name: value for name, value in options.items() if value is not None}
            request = replace(request_from_dict(observation), **given)
        except InputError as error:
            raise PolicyError(grpc.StatusCode.INVALID_ARGUMENT, str(error), "INVALID_INPUT") from None
        reply = _wire.reply_from_proto(_call(self._stub.Infer, _wire.request_to_proto(request), request.time_budget_s))
        return _wire.reply_to_dict(reply)

    def info(self, timeout: float | None = None) -> dict[str, Any]:
        """What is being served, keyed by the field names of `GetPolicyInfoResponse`."""
        message = _call(self._stub.GetPolicyInfo, policy_pb2.GetPolicyInfoRequest(), timeout)
        info = MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        settings = info.setdefault("settings", {})
        settings.setdefault("guidance_interval", None)
        settings["action_space"] = _wire.ACTION_SPACE_NAMES.get(message.settings.action_space)
        return info

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """Blocks until the server is up and warm, for at most `timeout` seconds."""
        check = self._channel.unary_unary("/grpc.health.v1.Health/Check")
        started = time.monotonic()
        while True:
            try:
                if _call(check, b"", 1.0) == _SERVING:
                    return
                state = "it reports that it is not serving"
            except PolicyError as error:
                if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                    raise
                state = "it does not answer"
            if timeout is not None and time.monotonic() - started >= timeout:
                details = f"the server at {self._address} was not ready within {timeout:g} s: {state}"
                raise PolicyError(grpc.StatusCode.DEADLINE_EXCEEDED, details, "NOT_READY")
            time.sleep(_POLL_INTERVAL_S)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> "PolicyClient":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _checked_timeout(timeout: Any) -> float | None:
    seconds = real_number("timeout", timeout)
    if seconds is not None and not 0 < seconds <= _MAX_TIMEOUT_S:
        raise InputError("timeout", f"got {seconds:g}, need seconds above 0 and up to {_MAX_TIMEOUT_S}, or None")
    return seconds


def _call(method: Callable[..., Any], message: Any, timeout: float | None) -> Any:
    try:
        return method(message, timeout=timeout)
    except grpc.RpcError as error:
        reason = dict(error.trailing_metadata() or ()).get(REASON_METADATA_KEY, error.code().name)
        raise PolicyError(error.code(), error.details() or "", reason) from None
