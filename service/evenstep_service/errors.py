"""The one place where an exception becomes what a client is told, whichever frontend it came through."""

from evenstep_client.protocol.messages import InputError
from evenstep_engines.errors import OverBudget
from evenstep_policy.errors import CheckpointError, EvenstepError, InvalidInput, NonFiniteOutput

# reason: the name of its gRPC status code. Reasons are permanent: programs and dashboards match on them.
CODES = {
    "OK": "OK",
    "INVALID_INPUT": "INVALID_ARGUMENT",
    "UNAUTHENTICATED": "UNAUTHENTICATED",
    "QUEUE_FULL": "RESOURCE_EXHAUSTED",
    "SUPERSEDED": "ABORTED",
    "LIMIT_EXCEEDED": "FAILED_PRECONDITION",
    "NOT_A_POLICY": "FAILED_PRECONDITION",
    "DOES_NOT_FIT": "FAILED_PRECONDITION",
    "POLICY_MISMATCH": "FAILED_PRECONDITION",
    "UNKNOWN_POLICY": "NOT_FOUND",
    "LOAD_FAILED": "FAILED_PRECONDITION",
    "GUARDRAIL_BLOCKED": "PERMISSION_DENIED",
    "NOT_ALLOWED": "PERMISSION_DENIED",
    "NOT_READY": "UNAVAILABLE",
    "DEVICE_LOST": "UNAVAILABLE",
    "BUDGET_EXPIRED": "DEADLINE_EXCEEDED",
    "CANCELLED": "CANCELLED",
    "NON_FINITE_OUTPUT": "INTERNAL",
    "INTERNAL_ERROR": "INTERNAL",
}
_LOST_FILES = "the server reads a part of its checkpoint on first use, and finds it changed, deleted or damaged"


class ServingError(EvenstepError):
    """Fit to send: it holds no traceback and no path. `field` is the OpenPI key at fault."""

    def __init__(self, reason: str, problem: str, field: str | None = None) -> None:
        super().__init__(reason, problem, field)
        self.reason = reason
        self.code = CODES[reason]
        self.problem = problem
        self.field = field

    def __str__(self) -> str:
        return self.problem if self.field is None else f"{self.field}: {self.problem}"


def shutting_down() -> ServingError:
    return ServingError("NOT_READY", "the server is shutting down")


def out_of_time() -> ServingError:
    return ServingError("BUDGET_EXPIRED", "the actions could not be ready within the time budget")


def describe(error: Exception, request_id: str = "") -> ServingError:
    match error:
        case ServingError():
            return ServingError(error.reason, error.problem, error.field)  # several requests may share one error
        case InvalidInput() | InputError():
            return ServingError("INVALID_INPUT", error.problem, error.field)
        case OverBudget():
            return ServingError("DOES_NOT_FIT", str(error))
        case NonFiniteOutput():
            return ServingError("NON_FINITE_OUTPUT", f"the model produced NaN or infinity for request {request_id}")
    problem = _LOST_FILES if isinstance(error, CheckpointError) else "the server failed"
    return ServingError("INTERNAL_ERROR", f"{problem}; its log has the cause under request {request_id}")
