"""The unary calls without their I/O: what to send, how to read the answer, and whether to try again.

Each is a generator, which serves the blocking client and the asyncio one alike. It yields an `Attempt`, is sent the
answer's bytes or thrown a `PolicyError`, and returns its result.
"""

import math
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import grpc

from evenstep_client._channel import HEALTH_CHECK, SERVICE
from evenstep_client._encoding import Encoder, InferOptions, Pieces, nest
from evenstep_client._errors import PolicyError, refusing
from evenstep_client._stacks import Outcome, Result, stack, unstack
from evenstep_client.protocol.messages import (
    DEFAULT_NAME,
    MAX_BATCH_SIZE,
    MAX_MESSAGE_BYTES,
    PREVIOUS,
    InputError,
    Request,
)
from evenstep_client.protocol.openpi import reply_to_dict, with_keys_that_came
from evenstep_client.protocol.proto import info_to_dict, reply_from_proto
from evenstep_client.v1 import policy_pb2 as pb

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_RETRY_PAUSES_S = (0.02, 0.06, 0.18, 0.5, 1.0)
# HealthCheckResponse{status: SERVING}. Comparing bytes spares robots the grpcio-health-checking package.
_SERVING = b"\x08\x01"
_POLL_INTERVAL_S = 0.1
_MISMATCH, _UNKNOWN = _ELSEWHERE = "POLICY_MISMATCH", "UNKNOWN_POLICY"  # another server may have that policy
_TRIES_PER_SERVER = 4  # other calls take turns too, and one address may lead to several replicas


class Attempt(NamedTuple):
    path: str
    message: bytes
    timeout: float | None  # seconds, from the end of the pause
    pause: float  # seconds to wait before sending


Call = Generator[Attempt, bytes, Any]


@dataclass
class Calls:
    encoder: Encoder
    servers: int = 1  # that take turns at the attempts
    max_batch_bytes: int = MAX_MESSAGE_BYTES  # it falls when a server refuses that much

    def infer(self, observation: Mapping[str, Any], options: InferOptions) -> Call:
        overrides = self.encoder.overrides(options)
        deadline = _deadline(overrides.get("time_budget_s"))
        pieces, asked = self.encoder.request(observation, overrides)
        keys, read = list(observation), partial(_read_answer, asked)
        try:
            return (yield from self._retried("Infer", b"".join(pieces), deadline, read))
        except PolicyError as error:
            raise PolicyError(error.code(), with_keys_that_came(error.details(), keys), error.reason) from None

    def infer_batch(self, observations: Any, options: Any) -> Call:
        with refusing():
            if isinstance(observations, Mapping):
                return stack((yield from self.infer_batch(*unstack(observations, options))))
            if not isinstance(observations, Sequence):  # a generator could reuse one buffer for every image
                need = "need a list of dicts, or a dict of stacked arrays"
                raise InputError("observations", f"got {type(observations).__name__}, {need}")
        overrides = self.encoder.overrides(options)
        deadline = _deadline(overrides.get("time_budget_s"))
        refused, waiting = {}, []
        for index, observation in enumerate(observations):
            try:
                pieces, asked = self.encoder.request(observation, overrides, is_item=True)
                waiting.append((nest(pb.InferBatchRequest, "requests", pieces), asked))
            except PolicyError as error:
                refused[index] = error
        answered = iter((yield from self._in_parts(waiting, deadline)))
        return [refused.get(index) or next(answered) for index in range(len(refused) + len(waiting))]

    def _in_parts(self, waiting: list[tuple[Pieces, Request]], deadline: float) -> Call:
        """Makes as many calls as the server's count and size require. Raises if every one of them fails."""
        outcomes: list[Any] = []
        is_answered = not waiting
        while waiting:
            totals = accumulate(sum(map(len, pieces)) for pieces, _ in waiting[:MAX_BATCH_SIZE])
            part = waiting[: max(1, sum(total <= self.max_batch_bytes for total in totals))]
            message = b"".join(piece for pieces, _ in part for piece in pieces)
            read = partial(_read_batch, [asked for _, asked in part])
            try:
                outcomes += yield from self._retried("InferBatch", message, deadline, read)
                is_answered = True
            except PolicyError as error:
                # A server finds a whole batch invalid only for its count, its bytes or its fields.
                if len(part) > 1 and (error.reason == "INVALID_INPUT" or "larger than max" in error.details()):
                    # Asking for the limit would not do: a proxy, or the next server of a list, may have a lower one.
                    self.max_batch_bytes = len(message) // 2
                    continue
                outcomes += [error] * len(part)
            waiting = waiting[len(part) :]
        if not is_answered:
            raise outcomes[0]
        return outcomes

    def info(self, timeout: float | None, policy: str | None) -> Call:
        options = self.encoder.overrides({"policy": policy, "timeout": timeout})
        name = options.get("policy", self.encoder.default_policy)

        def read(answer: bytes) -> dict[str, Any]:
            message = pb.GetPolicyInfoResponse.FromString(answer)
            _check_name(name, message.policy)
            return info_to_dict(message)

        request = pb.GetPolicyInfoRequest(policy=name).SerializeToString()
        return (yield from self._retried("GetPolicyInfo", request, _deadline(options.get("time_budget_s")), read))

    def policies(self, timeout: float | None) -> Call:
        deadline = _deadline(self.encoder.timeout(timeout))
        message = yield from self._retried("ListPolicies", b"", deadline, pb.ListPoliciesResponse.FromString)
        default = message.default_policy
        return {each.policy: info_to_dict(each) | {"is_default": each.policy == default} for each in message.policies}

    def _retried(self, rpc: str, message: bytes, deadline: float, read: Callable[[bytes], Any]) -> Call:
        """Tries again where gRPC, which goes by status codes alone, has not.

        It cannot tell the INTERNAL with which Ray Serve reports a dead replica from the server's own, which has a
        reason and would only happen again.
        """
        pauses, pause, tries = iter(_RETRY_PAUSES_S), 0.0, _TRIES_PER_SERVER * self.servers
        while True:
            timeout = None if deadline == math.inf else deadline - time.monotonic() - pause
            try:
                return read((yield Attempt(f"/{SERVICE}/{rpc}", message, timeout, pause)))
            except PolicyError as error:
                if error.reason in _ELSEWHERE and (tries := tries - 1):
                    pause = 0
                else:
                    pause = next(pauses, math.inf) if error.reason == "INTERNAL" else math.inf
                if time.monotonic() + pause >= deadline:
                    raise error from None


def wait_until_ready(addresses: Sequence[str], timeout: float | None) -> Call:
    deadline, pause = _deadline(timeout), 0.0
    while not pause or time.monotonic() < deadline:
        patience = min(max(deadline - time.monotonic() - pause, _POLL_INTERVAL_S), 1.0)
        try:
            if (yield Attempt(HEALTH_CHECK, b"", patience, pause)) == _SERVING:
                return
            state = "it reports that it is not serving"
        except PolicyError as error:
            if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise error from None
            state = error.details() if error.reason == "NOT_READY" else f"it does not answer ({error.details()})"
        pause = _POLL_INTERVAL_S
    details = f"the server at {' or '.join(addresses)} was not ready within {timeout:g} s: {state}"
    raise PolicyError(grpc.StatusCode.DEADLINE_EXCEEDED, details, "NOT_READY")


def _deadline(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds


def read_outcome(asked: Request, message: pb.InferResult | pb.StreamResponse) -> Outcome:
    if not message.HasField("response"):
        error = message.error
        return PolicyError(_CODES.get(error.code, grpc.StatusCode.UNKNOWN), error.message, error.reason)
    try:
        return _read_response(asked, message.response)
    except PolicyError as failure:
        return failure


def _read_answer(asked: Request, answer: bytes) -> Result:
    return _read_response(asked, pb.InferResponse.FromString(answer))


def _read_batch(asked: list[Request], answer: bytes) -> list[Outcome]:
    results = pb.InferBatchResponse.FromString(answer).results
    if len(results) != len(asked):
        raise PolicyError(grpc.StatusCode.UNKNOWN, f"got {len(results)} results for {len(asked)} requests", "UNKNOWN")
    outcomes = list(map(read_outcome, asked, results))
    mismatches = [each for each in outcomes if isinstance(each, PolicyError) and each.reason in _ELSEWHERE]
    if len(mismatches) == len(asked):  # as for one request, which sends it on to the next server
        raise mismatches[0]
    return outcomes


def _read_response(asked: Request, message: pb.InferResponse) -> Result:
    """An older server ignores the fields that it does not know, so its answer may be to another question."""
    _check_name(asked.policy, message.policy)
    if (pin := asked.pinned_policy_id) not in (None, message.policy_id):
        details = f"the request is pinned to policy {pin}, and the server has {message.policy_id or 'no policy_id'}"
        raise PolicyError(grpc.StatusCode.FAILED_PRECONDITION, details, _MISMATCH)
    for name in () if message.policy else ("noise", "num_samples", PREVIOUS):  # they came with the policies' names
        if getattr(asked, name) is not None:
            details = f"{name}: the server is too old to take it; upgrade it"
            raise PolicyError(grpc.StatusCode.UNIMPLEMENTED, details, "UNIMPLEMENTED")
    return reply_to_dict(reply_from_proto(message))


def _check_name(asked: str | None, answered: str) -> None:
    if asked not in (None, answered or DEFAULT_NAME):
        details = f"policy: got {asked!r}, and the server answered with {answered or 'its only one; upgrade it'}"
        raise PolicyError(grpc.StatusCode.NOT_FOUND, details, _UNKNOWN)
