"""Prints what five fine-tunes of Edge's generation tower take of one card, beside five servers. In GiB.

tests/null_gpu/python -m tests.null_gpu.shared_memory
"""

import gc
import math
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import torch

from evenstep_engines import memory
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_engines.startup.sharing import Shared
from tests.null_gpu import card
from tests.null_gpu.memory_table import GIB, BlankWeights, blank_checkpoint, blank_probes, serve_largest_calls

POLICIES = 5


@dataclass(frozen=True)
class TunedWeights(BlankWeights):
    run: int

    def describe(self, name, digests):
        return super().describe(name, digests), self.run * ("moe_gen" in name)


def fine_tune(run):
    base = blank_checkpoint("edge")
    return replace(base, transformer=TunedWeights(base.transformer.shapes, base.transformer.seed, run))


def measure():
    """The allocator's (tensors, reserved) with one policy, with all, and with none again. Each has served first."""
    shared, policies, readings = Shared(), [], []

    def held():
        torch.cuda.empty_cache()  # blocks that it merely keeps for reuse would count five times against the servers
        return torch.cuda.memory_allocated() / GIB, torch.cuda.memory_reserved() / GIB

    with (
        tempfile.TemporaryDirectory() as folder,
        card.memory_limit(31.35 * GIB),
        mock.patch.object(memory, "available_host_bytes", lambda: math.inf),
        blank_probes(),
        ExitStack() as stack,
    ):
        options = EngineOptions("torch", cache_dir=Path(folder), prompt_cache_bytes=0, kernels="stock")
        for run in range(POLICIES):
            policies.append(stack.enter_context(closing(load_policy(fine_tune(run), {}, options, shared=shared))))
            if len(policies) in (1, POLICIES):
                for loaded in policies:
                    serve_largest_calls(loaded.policy, loaded.graphs.plan.buckets[-1])
                readings.append(held())
    del policies, loaded
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # torch keeps one for each stream, and a later load takes those streams
    return *readings, held()


if __name__ == "__main__":
    one, together, left = measure()
    for kind, single, several, none in zip(("tensors", "reserved"), one, together, left, strict=True):
        apart = POLICIES * single
        print(f"{kind}: {several:.2f} against {apart:.2f}, or {several / apart:.3f}x; {none:.2f} once unloaded")
