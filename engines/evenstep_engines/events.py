"""What engines report while they are built and used. Importing this does not import torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evenstep_policy.graphs import Shape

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


class Observer:
    """Ignores everything; override what matters."""

    def progress(self, phase: str, done: int, total: int) -> None:
        pass

    def built(self, graph: str, seconds: float) -> None:
        pass

    def rebuilt(self, graph: str, reason: str) -> None:
        """Follows `built` where the new engine replaces a stored one."""

    def recompiled(self, shape: "Shape") -> None:
        """Something was compiled, captured or run for the first time after warm-up."""
