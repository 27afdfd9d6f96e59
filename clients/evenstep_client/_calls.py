"""Each unary call without its I/O: what to send, how to read the answer, and whether to try again."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict

from evenstep_client._channel import HEALTH_CHECK, SERVICE
from evenstep_client._encoding import Encoder, InferOptions, Wanted
from evenstep_client._errors import PolicyError
from evenstep_client.protocol.messages import DEFAULT_NAME, PINNED, POLICY, REASON_METADATA_KEY
from evenstep_client.protocol.openpi import reply_to_dict, with_keys_that_came
from evenstep_client.protocol.proto import ACTION_SPACE_NAMES, ON_LIMIT, reply_from_proto, robot_to_dict
from evenstep_client.v1 import policy_pb2 as pb

Result = dict[str, Any]
Outcome = Result | PolicyError

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_RETRY_PAUSES_S = (0.02, 0.06, 0.18, 0.5, 1.0)
# HealthCheckResponse{status: SERVING}. Comparing bytes spares robots the grpcio-health-checking package.
_SERVING = b"\x08\x01"
_POLL_INTERVAL_S = 0.1
_MISMATCH, _UNKNOWN = _ELSEWHERE = "POLICY_MISMATCH", "UNKNOWN_POLICY"  # another server may have that policy
_TRIES_PER_SERVER = 4  # other calls take turns too, and one address may lead to several replicas


def policy_error(error: Any) -> PolicyError:
    if isinstance(error, PolicyError):
        return error
    reasons = (value for key, value in error.trailing_metadata() or () if key == REASON_METADATA_KEY)
    # A timeout is both gRPC's deadline and the server's budget, and which of them notices first is chance.
    fallback = "BUDGET_EXPIRED" if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED else error.code().name
    return PolicyError(error.code(), error.details() or "", next(reasons, fallback))


def read_outcome(message: pb.InferResult | pb.StreamResponse, wanted: Wanted) -> Outcome:
    if message.HasField("response"):
        return _read_response(message.response, wanted)
    error = message.error
    return PolicyError(_CODES.get(error.code, grpc.StatusCode.UNKNOWN), error.message, error.reason)


def _wrong_name(asked: str | None, answered: str) -> PolicyError | None:
    """A server from before names answers with its only policy, whichever was asked for."""
    if asked in (None, answered or DEFAULT_NAME):
        return None
    details = f"policy: got {asked!r}, and the server answered with {answered or 'its only one; upgrade it'}"
    return PolicyError(grpc.StatusCode.NOT_FOUND, details, _UNKNOWN)


def _read_response(message: pb.InferResponse, wanted: Wanted) -> Outcome:
    if error := _wrong_name(wanted[POLICY], message.policy):
        return error
    if (pin := wanted[PINNED]) not in (None, message.policy_id):  # a server from before pinning ignores it
        details = f"the request is pinned to policy {pin}, and the server has {message.policy_id or 'no policy_id'}"
        return PolicyError(grpc.StatusCode.FAILED_PRECONDITION, details, _MISMATCH)
    return reply_to_dict(reply_from_proto(message))


class Call:
    path: str
    servers = 1  # that take turns at its attempts

    def __init__(self, message: bytes, timeout: float | None) -> None:
        self.message = message
        self._timeout, self._started = timeout, time.monotonic()
        self._pauses = iter(_RETRY_PAUSES_S)
        self._mismatches = 0

    def read(self, answer: bytes) -> Any:
        raise NotImplementedError

    def attempt_timeout(self) -> float | None:
        return None if self._timeout is None else self._timeout - (time.monotonic() - self._started)

    def pause_after(self, failure: grpc.RpcError) -> float:
        """Seconds to wait before trying again; or raises `PolicyError`.

        gRPC has already retried what a status code alone can decide. It cannot tell the INTERNAL with which Ray Serve
        reports a dead replica from the server's own, which has a reason and would only happen again.
        """
        error, left = policy_error(failure), self.attempt_timeout()
        if error.reason in _ELSEWHERE and self._tries_another():
            return 0
        pause = next(self._pauses, None)
        if error.reason != grpc.StatusCode.INTERNAL.name or pause is None or (left is not None and left <= pause):
            raise error from None
        return pause

    def _tries_another(self) -> bool:
        self._mismatches += 1
        left = self.attempt_timeout()
        return self._mismatches < _TRIES_PER_SERVER * self.servers and (left is None or left > 0)


class Infer(Call):
    path = f"/{SERVICE}/Infer"

    def __init__(self, encoder: Encoder, observation: Mapping[str, Any], options: InferOptions) -> None:
        overrides = encoder.overrides(options)
        super().__init__(b"", overrides.get("time_budget_s"))
        self.message = b"".join(encoder.request(observation, overrides))
        self._wanted, self._keys = encoder.wanted(observation, overrides), list(observation)

    def pause_after(self, failure: grpc.RpcError) -> float:
        error = policy_error(failure)
        details = with_keys_that_came(error.details(), self._keys)
        return super().pause_after(PolicyError(error.code(), details, error.reason))

    def read(self, answer: bytes) -> Result:
        outcome = _read_response(pb.InferResponse.FromString(answer), self._wanted)
        if isinstance(outcome, PolicyError):
            raise outcome
        return outcome


class InferBatch(Call):
    path = f"/{SERVICE}/InferBatch"

    def __init__(self, message: bytes, wanted: list[Wanted], timeout: float | None, started: float) -> None:
        super().__init__(message, timeout)
        self.wanted, self._started = wanted, started

    def read(self, answer: bytes) -> list[Outcome]:
        results, sent = pb.InferBatchResponse.FromString(answer).results, len(self.wanted)
        if len(results) != sent:
            raise PolicyError(grpc.StatusCode.UNKNOWN, f"got {len(results)} results for {sent} requests", "UNKNOWN")
        outcomes = list(map(read_outcome, results, self.wanted))
        mismatches = [each for each in outcomes if isinstance(each, PolicyError) and each.reason in _ELSEWHERE]
        if len(mismatches) == sent:  # as for one request, which sends it on to the next server
            raise mismatches[0]
        return outcomes


class GetPolicyInfo(Call):
    path = f"/{SERVICE}/GetPolicyInfo"

    def __init__(self, encoder: Encoder, timeout: float | None, policy: str | None) -> None:
        self._policy = encoder.wanted({}, encoder.overrides({"policy": policy}))[POLICY]
        super().__init__(pb.GetPolicyInfoRequest(policy=self._policy).SerializeToString(), encoder.timeout(timeout))

    def read(self, answer: bytes) -> dict[str, Any]:
        message = pb.GetPolicyInfoResponse.FromString(answer)
        if error := _wrong_name(self._policy, message.policy):
            raise error
        return _info_to_dict(message)


class ListPolicies(Call):
    path = f"/{SERVICE}/ListPolicies"

    def read(self, answer: bytes) -> dict[str, dict[str, Any]]:
        message = pb.ListPoliciesResponse.FromString(answer)
        default = message.default_policy
        return {each.policy: _info_to_dict(each) | {"is_default": each.policy == default} for each in message.policies}


def _info_to_dict(message: pb.GetPolicyInfoResponse) -> dict[str, Any]:
    info = MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
    info["on_limit"] = next((name for name, value in ON_LIMIT.items() if value == message.on_limit), None)
    info["robot"] = robot_to_dict(message.robot) if message.HasField("robot") else None
    if not message.HasField("settings"):  # a world model alone
        return info
    settings = info["settings"]
    settings.setdefault("guidance_interval", None)
    settings["action_space"] = ACTION_SPACE_NAMES.get(message.settings.action_space)
    return info


class WaitUntilReady(Call):
    path = HEALTH_CHECK

    def __init__(self, addresses: Sequence[str], timeout: float | None) -> None:
        super().__init__(b"", timeout)
        self._where = " or ".join(addresses)

    def read(self, answer: bytes) -> None:
        if answer != _SERVING:
            raise PolicyError(grpc.StatusCode.UNAVAILABLE, "it reports that it is not serving", "NOT_READY")

    def attempt_timeout(self) -> float:
        left = super().attempt_timeout()
        return 1.0 if left is None else min(max(left, _POLL_INTERVAL_S), 1.0)

    def pause_after(self, failure: grpc.RpcError) -> float:
        error, left = policy_error(failure), super().attempt_timeout()
        if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            raise error from None
        if left is None or left > 0:
            return _POLL_INTERVAL_S
        state = error.details() if error.reason == "NOT_READY" else f"it does not answer ({error.details()})"
        details = f"the server at {self._where} was not ready within {self._timeout:g} s: {state}"
        raise PolicyError(grpc.StatusCode.DEADLINE_EXCEEDED, details, "NOT_READY") from None
