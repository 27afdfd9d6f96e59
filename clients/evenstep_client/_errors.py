"""How a call fails, as its caller sees it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from evenstep_client.protocol.messages import REASON_METADATA_KEY, InputError


class PolicyError(grpc.RpcError):
    """A failed call, whether the server or the client refused it.

    `reason` is a stable word for programs. Where the server gave none, it is BUDGET_EXPIRED for a deadline that
    passed, and otherwise the status code's name.
    """

    def __init__(self, code: grpc.StatusCode, details: str, reason: str) -> None:
        super().__init__(code, details, reason)
        self._code, self._details, self.reason = code, details, reason

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details

    def __str__(self) -> str:
        return f"{self._code.name}: {self._details}"


def policy_error(error: Any, if_unimplemented: str = "") -> PolicyError:
    """Reads gRPC's error. `if_unimplemented` says why a server may lack the call, which gRPC's own words do not."""
    if isinstance(error, PolicyError):
        return error
    code, details = error.code(), error.details() or ""
    reasons = (value for key, value in error.trailing_metadata() or () if key == REASON_METADATA_KEY)
    # A timeout is both gRPC's deadline and the server's budget, and which of them notices first is chance.
    reason = next(reasons, "BUDGET_EXPIRED" if code == grpc.StatusCode.DEADLINE_EXCEEDED else code.name)
    return PolicyError(code, (code == grpc.StatusCode.UNIMPLEMENTED and if_unimplemented) or details, reason)


@contextmanager
def refusing() -> Iterator[None]:
    """Turns an `InputError` into what the server would have said."""
    try:
        yield
    except InputError as error:
        raise PolicyError(grpc.StatusCode.INVALID_ARGUMENT, str(error), "INVALID_INPUT") from None
