"""Prints what torch's allocator holds while a full-size policy starts, and while it serves. In GiB.

tests/null_gpu/python -m tests.null_gpu.memory_table [--backend torch-uncompiled] [--only edge ...]
"""

import argparse
import gc
import math
import mmap
import tempfile
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from evenstep_engines import memory
from evenstep_engines.cosmos3 import graphs
from evenstep_engines.options import EngineOptions
from evenstep_engines.parity import compare
from evenstep_engines.parity.limits import Errors
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.cosmos3.checkpoint.synthetic import RandomWeights, synthetic_checkpoint
from evenstep_policy.graphs import Shape
from evenstep_policy.observation import Observation
from tests.null_gpu import card

GIB = 2**30
TOKENS_ON_A_TIGHT_CARD = 2048  # what docs/backends.md promises where the longest prompt does not fit


class Setup(NamedTuple):
    family: str
    offload_text: bool | None
    card_gib: float  # a card reports less than its name says
    longest_prompt_gib: float | None = None  # where the card has no room for a prompt of the last bucket


SETUPS = {
    "edge": Setup("edge", False, 7.6, longest_prompt_gib=7.9),
    "nano": Setup("nano", False, 31.35),
    "nano-offloaded": Setup("nano", True, 23.5),
}


class Peak(NamedTuple):
    tensors: float
    reserved: float  # what the allocator took from the card: tensors, graphs' pools, gaps and blocks kept for reuse


class Usage(NamedTuple):
    offloaded: bool
    estimate: float  # what the check before loading asks for
    at_rest: float  # tensors, once it has started
    start: Peak  # through load, gate and warm-up
    serving: Peak


class _Blank(torch.Tensor):
    """Skips blocking copies. torch would convert the type on the host, which takes time but no GPU memory."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        first, options = arguments[0], options or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.Tensor.copy_ and len(arguments) == 2 and not options:
                return first
            if function is torch.Tensor.to:
                device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments[1:], **options)
                if device is not None and device.type == "cuda" and not non_blocking:
                    return torch.empty(first.shape, dtype=dtype or first.dtype, device=device)
            return function(*arguments, **options)


def _blank(shape, dtype=torch.bfloat16):
    """Zeros in pages that are never touched, so they take no host memory and no time."""
    size = math.prod(shape) * dtype.itemsize
    pages = torch.frombuffer(mmap.mmap(-1, size + 1, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    return pages[:size].view(dtype).view(shape).as_subclass(_Blank)


class BlankWeights(RandomWeights):
    def read(self, name):
        return _blank(self.shapes[name])


@contextmanager
def blank_probes():
    """Drawing the gate's probes and comparing its results takes the host minutes, and never touches the card."""

    def engine_feed(spec, call, rows):
        return {name: _blank(*tensor) for name, tensor in spec.inputs(call.shape).items()}

    with (
        mock.patch.object(graphs, "_kv", lambda shape, *_: _blank(shape)),
        mock.patch.multiple(compare, engine_feed=engine_feed, errors=lambda *_: Errors(0.0, 0.0, 0.0)),
    ):
        yield


def blank_checkpoint(family):
    checkpoint = synthetic_checkpoint(family)
    parts = {part: BlankWeights(getattr(checkpoint, part).shapes, seed=0) for part in ("transformer", "vae")}
    return replace(checkpoint, **parts)


def measure(setup, backend):
    """With the default plan. The prompt cache is off, since it would add its own size to serving's peak."""
    gc.collect()
    torch.cuda.empty_cache()
    with (
        tempfile.TemporaryDirectory() as folder,
        card.memory_limit(setup.card_gib * GIB),
        mock.patch.object(memory, "available_host_bytes", lambda: math.inf),  # blank weights need none
        blank_probes(),
    ):
        options = EngineOptions(
            backend, cache_dir=Path(folder), prompt_cache_bytes=0, offload_text=setup.offload_text, kernels="stock"
        )
        torch.cuda.reset_peak_memory_stats()
        with closing(load_policy(blank_checkpoint(setup.family), {}, options)) as loaded:
            assert set(loaded.verdicts) >= set(loaded.graphs.specs), "the gate did not run"
            start, at_rest, specs = _peak(), torch.cuda.memory_allocated() / GIB, loaded.graphs.specs
            if setup.longest_prompt_gib:
                serve_largest_calls(loaded.policy, TOKENS_ON_A_TIGHT_CARD)
            torch.cuda.empty_cache()  # or serving would inherit what the start left reserved
            torch.cuda.reset_peak_memory_stats()
            with card.memory_limit((setup.longest_prompt_gib or setup.card_gib) * GIB):
                serve_largest_calls(loaded.policy, loaded.graphs.plan.buckets[-1])
            unloaded = [replace(spec, pool=None) for spec in specs.values()]  # a pool's weights would not count
            estimate = memory.memory_needs(unloaded, on_gpu=True).device / GIB
            return Usage(specs["prefill"].offloaded, estimate, at_rest, start, _peak())


def serve_largest_calls(policy, longest):
    """The largest calls of both routes: two robots that share a batch, then one with a prompt of `longest` tokens."""
    plan, shapes = policy.graphs.plan, set()
    image, state = (
        np.zeros((540, 640, 3), np.uint8),
        {"joint_position": np.zeros((1, 7)), "gripper_position": np.zeros((1, 1))},
    )

    def start(words):
        return policy.prepare(Observation("go " * words, image, state=state), seed=0)

    caption = start(1).prompt_tokens - 1
    for lengths in ([plan.batched_up_to, plan.batched_up_to - 1], [longest]):
        jobs = [start(length - caption) for length in lengths]
        while waiting := [job for job in jobs if not job.done]:
            waiting.sort(key=lambda job: policy.next_step([job]).shape.graph == "denoise")
            shapes.add(policy.step(waiting).shape)
        for job in jobs:
            policy.finish(job)
    widest = {
        Shape("denoise", plan.max_rows, plan.capacity(plan.batched_up_to)),
        Shape("denoise", 1, plan.capacity(longest)),
    }
    assert widest <= shapes, shapes


def _peak():
    return Peak(torch.cuda.max_memory_allocated() / GIB, torch.cuda.max_memory_reserved() / GIB)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=("torch", "torch-uncompiled"), default="torch")
    parser.add_argument("--only", nargs="+", choices=SETUPS, default=list(SETUPS))
    arguments = parser.parse_args()
    print("| Policy | Backend | Card | Checked for | At rest | Start | Serving | Start, reserved | Serving, reserved |")
    print("|---" * 9 + "|")
    for name in arguments.only:
        _, estimate, at_rest, start, serving = measure(SETUPS[name], arguments.backend)
        figures = (
            SETUPS[name].card_gib,
            estimate,
            at_rest,
            start.tensors,
            serving.tensors,
            start.reserved,
            serving.reserved,
        )
        print(f"| {name} | `{arguments.backend}` |", *(f"{figure:.2f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
