"""How a request fails: inside the input layer, and as a caller sees it."""

import grpc

REASON_METADATA_KEY = "evenstep-reason"


class InputError(ValueError):
    """A request that cannot be read. `field` is an OpenPI key, such as `observation/image`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class PolicyError(grpc.RpcError):
    """A failed call, whether the server or the client refused it.

    `reason` is a stable word for programs. Where the server gave none, it is BUDGET_EXPIRED for a deadline that
    passed, and otherwise the status code's name.
    """

    def __init__(self, code: grpc.StatusCode, details: str, reason: str) -> None:
        super().__init__(code, details, reason)
        self._code = code
        self._details = details
        self.reason = reason

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details

    def __str__(self) -> str:
        return f"{self._code.name}: {self._details}"
