"""Lets the runner cancel a `PolicyClient`'s call from another thread, even through a policy that wraps the client."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import grpc

from evenstep_client._errors import PolicyError


class Cancellation:
    """Covers one request. It needs no lock, since each thread writes its own attribute and then reads the other's."""

    def __init__(self) -> None:
        self._is_cancelled = False
        self._attempt: grpc.Future | None = None

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._attempt is not None:
            self._attempt.cancel()

    def run(self, infer: Callable[[Any], Any], observation: Any) -> Any:
        token = current_cancellation.set(self)
        try:
            return infer(observation)
        finally:
            current_cancellation.reset(token)

    def wait_for(self, attempt: grpc.Future) -> Any:
        self._attempt = attempt
        if self._is_cancelled:
            attempt.cancel()
        try:
            return attempt.result()
        except grpc.FutureCancelledError:
            raise PolicyError(grpc.StatusCode.CANCELLED, "the runner no longer wants the answer", "CANCELLED") from None


current_cancellation: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)
