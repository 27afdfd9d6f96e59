"""What engines report while they are built and used. Importing this does not import torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evenstep_policy.graphs import Shape, Tensors

# `damaged`, or the first field of the execution identity that differed.
REBUILD_REASONS = (
    "damaged",
    "weights",
    "graph_version",
    "precision",
    "calibration",
    "plan",
    "backend_version",
    "device",
)
FALLBACK_REASONS = ("parity", "engine")

# Calls its argument on the thread that owns the device, and returns the result.
OnDevice = Callable[[Callable[[], Any]], Any]


def run_here(work: Callable[[], Any]) -> Any:
    return work()


class Observer:
    """Ignores everything; override what matters."""

    def progress(self, phase: str, done: int, total: int) -> None:
        pass

    def built(self, graph: str, seconds: float) -> None:
        pass

    def rebuilt(self, graph: str, reason: str) -> None:
        """Follows `built` where the new engine replaces a stored one."""

    def fell_back(self, backend: str, reason: str) -> None:
        """`auto` gave up on `backend`, and is trying the next."""

    def graph_call(self, shape: "Shape", feed: "Tensors") -> AbstractContextManager[None]:
        """Encloses each call after warm-up. On a GPU the block ends once the work is queued, not done."""
        return nullcontext()

    def recompiled(self, shape: "Shape") -> None:
        """Something was compiled, captured or run for the first time after warm-up."""
