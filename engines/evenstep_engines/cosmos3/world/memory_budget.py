"""The device memory that a job or a rollout may take: what is free, less what the robots' requests may yet need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from evenstep_engines.backends import cuda
from evenstep_engines.errors import OverBudget
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.memory import available_host_bytes, size_text, working_bytes
from evenstep_policy.cosmos3.kv_cache import PromptCache

# `working_bytes` is a lower bound. A request also holds its prompt's keys and values while they grow, and its padding.
_REQUEST_HEADROOM = 3


@dataclass(frozen=True)
class MemoryBudget:
    """Any thread may use it."""

    device: torch.device
    robots: Callable[[], Sequence[GraphSpec]] = list  # the graphs that their requests run on this device, of any policy
    prompts: PromptCache | None = None  # if it is on this device

    def spare_bytes(self) -> float:
        return max(self._free_bytes() - self._kept_bytes(), 0)

    def require(self, needed: float, what: str) -> None:
        free, kept = self._free_bytes(), self._kept_bytes()
        if needed > max(free - kept, 0):
            kind = f"memory on GPU {self.device.index}" if self.device.type == "cuda" else "memory"
            problem = f"{what} needs about {size_text(needed)} of {kind}, and {size_text(free)} is free"
            raise OverBudget(
                f"{problem}, but {size_text(kept)} is kept for robots' requests" if self.robots() else problem
            )

    def _free_bytes(self) -> float:
        if self.device.type != "cuda" or cuda.shares_host_memory():
            return available_host_bytes()
        return cuda.unclaimed_bytes(self.device)

    def _kept_bytes(self) -> int:
        unfilled = self.prompts.unfilled_bytes if self.prompts and self.device.type == "cuda" else 0
        return _REQUEST_HEADROOM * max(map(working_bytes, self.robots()), default=0) + unfilled
