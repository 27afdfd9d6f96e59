"""Which kernels can run here, and each one's time and distance from float32 on random data of the policy's sizes."""

import math
import statistics
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Backend
from evenstep_engines.backends.torch import attention
from evenstep_engines.costs import Clock
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.kernel_names import (
    ANY_ATTENTION,
    ATTENTIONS,
    FAST_ACCUMULATION,
    FLASH3_MODULE,
    FP8_ATTENTION,
    FP8_ATTENTIONS,
    FUSED_UP,
    TRADES,
    USUAL_PROMPT_TOKENS,
    Kernels,
    Sizes,
    attention_in,
    ordered,
)
from evenstep_engines.parity.limits import distance
from evenstep_engines.worker import CallFailed, Worker

ERROR_FACTOR = 2.0  # times the default kernel's error; the gate alone would allow far more
LEAST_GAIN = 0.02  # of the time; a smaller one may be noise
TRIAL_SECONDS = 120  # the first includes the worker's start
_CALLS_IN_A_GRAPH, _WARM_REPLAYS, _TIMED_REPLAYS = 5, 15, 15
_LOUDNESS = 32
_DEEPEST_TILE = 64  # of the up product

Case = tuple[Callable[[], Tensor], Tensor]  # a call of one kernel, and the result in float32


@dataclass(frozen=True)
class Trial:
    operation: str  # attention or up
    name: str
    seconds: float | None = None  # of one call for each of `Sizes.rows`, together
    error: float | None = None  # relative L2 distance from float32, of the worst row
    problem: str | None = None  # why it may not serve


def backend_unsupported_reason(name: str, backend: Backend) -> str | None:
    """Says why a backend cannot run this kernel here, for any model."""
    on_gpu = backend.uses_gpu
    if backend.label not in ATTENTIONS:
        return f"backend {backend.label} has only its stock kernels"
    if name in ANY_ATTENTION and name not in ATTENTIONS[backend.name]:
        return f"backend {backend.label} has {', '.join(ATTENTIONS[backend.name])}"
    if name not in (*ANY_ATTENTION, FP8_ATTENTION) and backend.name != "torch":
        return "only the torch backend has it"
    if name in ("flash3", FP8_ATTENTION) and backend.name == "torch" and on_gpu and not find_spec(FLASH3_MODULE):
        return "torch needs FlashAttention-3 for it, which is not installed"
    if name in (FUSED_UP, FAST_ACCUMULATION) and not on_gpu:
        return "it needs a GPU"
    return None


def unsupported_reason(name: str, spec: GraphSpec, backend: Backend) -> str | None:
    """Says why this kernel cannot run the graph that `spec` describes."""
    sizes, on_gpu = spec.kernel_sizes, backend.uses_gpu
    if reason := backend_unsupported_reason(name, backend):
        return reason
    if sizes is None:
        return "this model has only its stock kernels"
    if name in TRADES and spec.scales is None:
        return "it needs --precision fp8"
    if name == FP8_ATTENTION and attention_in(spec.kernels) not in (takers := FP8_ATTENTIONS[backend.name]):
        return f"it needs {' or '.join(takers)} as the attention"
    if name in (*ANY_ATTENTION, FUSED_UP) and name != "masked" and on_gpu and spec.precision == "fp32":
        return "it has no float32"
    if name == FUSED_UP and (spec.scales is not None or spec.precision == "fp16"):
        return "it has no fp16 or fp8"
    if name == FUSED_UP and (spec.activation != "relu2" or sizes.hidden_size % _DEEPEST_TILE):
        return f"it needs a relu2 MLP, as Edge has, and a width that is a multiple of {_DEEPEST_TILE}"
    return None


def candidate_kernels(spec: GraphSpec, backend: Backend) -> dict[str, list[str]]:
    """Lists the kernels of each operation that has a choice, the default first."""
    candidates = {}
    if backend.label == "torch" and FP8_ATTENTION not in spec.kernels:  # only one kernel has that
        candidates["attention"] = [name for name in ATTENTIONS["torch"] if not unsupported_reason(name, spec, backend)]
    if not unsupported_reason(FUSED_UP, spec, backend):
        candidates["up"] = ["cublas", FUSED_UP]
    return candidates


def time_kernels(spec: GraphSpec, backend: Backend) -> Generator[Trial, None, None]:
    """Tries every candidate in one worker process, which is replaced only after a failure. It reads no weights."""
    sizes, gpu = spec.kernel_sizes, torch.cuda.current_device() if cuda.compute_capability() else None
    with closing(Worker()) as worker:
        for operation, names in candidate_kernels(spec, backend).items():
            for name in names:
                try:
                    trial = worker.call(run_trial, operation, name, sizes, spec.dtype, gpu, seconds=TRIAL_SECONDS)
                except CallFailed as failure:
                    trial = Trial(operation, name, problem=str(failure))
                if name == names[0]:
                    default = trial
                yield judged(trial, default)


def judged(trial: Trial, default: Trial) -> Trial:
    """Adds a problem to a trial whose error is too large."""
    if trial.error is None or default.error is None or trial.error <= ERROR_FACTOR * default.error:
        return trial
    limit = f"{ERROR_FACTOR:g} times {default.name}'s {default.error:.2g}"
    return replace(trial, problem=f"its error of {trial.error:.2g} is more than {limit}")


def fastest(trials: Sequence[Trial]) -> Kernels:
    """Picks each operation's fastest sound kernel, if that clearly beats its default, which is its first trial."""
    names = []
    for operation in {trial.operation for trial in trials}:
        default, *others = (trial for trial in trials if trial.operation == operation)
        seconds = {trial.name: trial.seconds for trial in others if trial.seconds and not trial.problem}
        if default.seconds and seconds and min(seconds.values()) < (1 - LEAST_GAIN) * default.seconds:
            names.append(min(seconds, key=seconds.__getitem__))
    return ordered(names)


@torch.no_grad()
def run_trial(operation: str, name: str, sizes: Sizes, dtype: torch.dtype, gpu: int | None) -> Trial:
    """Times and checks one kernel in this process. Every kernel of an operation gets the same inputs."""
    if gpu is not None:
        torch.cuda.set_device(gpu)
    torch.manual_seed(0)
    draw = partial(torch.randn, dtype=dtype, device="cpu" if gpu is None else "cuda")
    seconds, error = 0.0, 0.0
    for rows in sizes.rows:
        call, exact = (_attention_case if operation == "attention" else _up_case)(name, sizes, rows, draw)
        error = max(error, *map(distance, call().view(exact.shape), exact))
        seconds += Clock(exact.device).time(call) if gpu is None else _gpu_seconds(call)
    if error == math.inf:
        return Trial(operation, name, problem="it gave NaN or infinity")
    return Trial(operation, name, seconds, error)


def _attention_case(name: str, sizes: Sizes, rows: int, draw: Callable[..., Tensor]) -> Case:
    heads, size, count = sizes.key_value_heads, sizes.head_size, sizes.tokens + sizes.text_capacity
    queries = draw(rows, sizes.tokens * sizes.heads // heads, heads, size) * size**-0.5
    keys, values = draw(2, rows, count + -count % attention.KEY_ALIGNMENT, heads, size)
    if name != "masked":  # only a mask needs the padding
        keys, values = keys[:, :count].contiguous(), values[:, :count].contiguous()
    lengths, exact = [sizes.tokens + USUAL_PROMPT_TOKENS, sizes.tokens + 1][:rows], []
    for row, length in enumerate(lengths):
        values[row, length - 1 :] *= _LOUDNESS  # so that one key too many or too few shows among thousands
        q, k, v = (x[None].transpose(1, 2).float() for x in (queries[row], keys[row, :length], values[row, :length]))
        exact.append(F.scaled_dot_product_attention(q, k, v, scale=1.0).transpose(1, 2))
    key_lengths = torch.tensor(lengths, dtype=torch.int32, device=keys.device)
    return partial(getattr(attention, name), queries, keys, values, key_lengths, sizes.tokens), torch.cat(exact)


def _up_case(name: str, sizes: Sizes, rows: int, draw: Callable[..., Tensor]) -> Case:
    from evenstep_engines.backends.torch import operations  # a CPU build of torch has no Triton

    x = draw(rows * sizes.tokens, sizes.hidden_size)
    weight = draw(sizes.intermediate_size, sizes.hidden_size) * sizes.hidden_size**-0.5
    exact = (x.float() @ weight.float().T).relu_().square_().unflatten(0, (rows, -1))
    return partial(operations.fused_up if name == FUSED_UP else operations.up_then_activation, x, weight), exact


def _gpu_seconds(call: Callable[[], Tensor]) -> float:
    """Times the call in a CUDA graph, as it will serve, so the host's work does not count."""
    gpu = cuda.CudaDevice()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_WARM_REPLAYS + _TIMED_REPLAYS + 1)]
    with gpu.on_stream():
        call()  # cuBLAS sets up each stream at its first use, which a capture forbids
    replay = gpu.capture(lambda: [call() for _ in range(_CALLS_IN_A_GRAPH)])
    with gpu.on_stream():
        for mark in marks:
            replay()
            mark.record()
    gpu.synchronize()
    milliseconds = [start.elapsed_time(end) for start, end in pairwise(marks[_WARM_REPLAYS:])]
    return statistics.median(milliseconds) / 1000 / _CALLS_IN_A_GRAPH
