"""One `infer_batch` without its I/O: as many calls as the server's count and size require."""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from evenstep_client._calls import InferBatch, Outcome, Result
from evenstep_client._encoding import Encoder, Pieces, Wanted, nest, refusal
from evenstep_client._errors import PolicyError
from evenstep_client._stacks import stack, unstack
from evenstep_client.protocol.messages import MAX_BATCH_SIZE, MAX_MESSAGE_BYTES, InputError
from evenstep_client.v1 import policy_pb2 as pb

Observations = Sequence[Mapping[str, Any]] | Mapping[str, Any]


class BatchSize:
    """The most that a client puts in one message. It falls when a server refuses that much."""

    max_bytes = MAX_MESSAGE_BYTES


class Batch:
    """Make each of `calls`, and `note` how it ended before taking the next. They share one timeout."""

    def __init__(self, encoder: Encoder, observations: Observations, options: Any, size: BatchSize) -> None:
        self._size, self._started = size, time.monotonic()
        self._is_stacked = isinstance(observations, Mapping)
        if isinstance(observations, Mapping):
            try:
                observations, options = unstack(observations, options)
            except InputError as error:
                raise refusal(error) from None
        elif not isinstance(observations, Sequence):  # a generator could reuse one buffer for every image
            got = type(observations).__name__
            raise refusal(InputError("observations", f"got {got}, need a list of dicts, or a dict of stacked arrays"))
        overrides = encoder.overrides(options)
        self._timeout = overrides.get("time_budget_s")
        self._outcomes: dict[int, Outcome] = {}
        self._waiting: list[tuple[int, Pieces, Wanted]] = []
        self._failures: list[PolicyError | None] = []  # of each call as a whole
        for index, observation in enumerate(observations):
            try:
                own = encoder.for_item(observation, overrides)
                pieces = nest(pb.InferBatchRequest, "requests", encoder.request(observation, own))
                self._waiting.append((index, pieces, encoder.wanted(observation, own)))
            except PolicyError as error:
                self._outcomes[index] = error

    def calls(self) -> Iterator[InferBatch]:
        while self._waiting:
            totals = accumulate(sum(map(len, pieces)) for _, pieces, _ in self._waiting[:MAX_BATCH_SIZE])
            part = self._waiting[: max(1, sum(total <= self._size.max_bytes for total in totals))]
            message = b"".join(piece for _, pieces, _ in part for piece in pieces)
            yield InferBatch(message, [wanted for _, _, wanted in part], self._timeout, self._started)

    def note(self, call: InferBatch, ending: list[Outcome] | PolicyError) -> None:
        count, failure = len(call.wanted), ending if isinstance(ending, PolicyError) else None
        if failure and count > 1 and _is_too_large(failure):
            # Asking for the limit would not do: a proxy, or the next server of a list, may have a lower one.
            self._size.max_bytes = len(call.message) // 2
            return
        self._failures.append(failure)
        for position, (index, _, _) in enumerate(self._waiting[:count]):
            self._outcomes[index] = ending if isinstance(ending, PolicyError) else ending[position]
        del self._waiting[:count]

    def result(self) -> list[Outcome] | Result:
        if self._failures and all(self._failures):
            raise next(filter(None, self._failures))
        outcomes = [self._outcomes[index] for index in range(len(self._outcomes))]
        return stack(outcomes) if self._is_stacked else outcomes


def _is_too_large(failure: PolicyError) -> bool:
    """A server finds a whole batch invalid only for its count, its bytes or its fields. The words are gRPC's."""
    return failure.reason == "INVALID_INPUT" or "larger than max" in failure.details()
