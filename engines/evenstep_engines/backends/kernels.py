"""Which kernels can run a graph on a backend, here. Whether they then work on this GPU is for the gate to find."""

from importlib.util import find_spec

from evenstep_engines.backends.base import Backend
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
    attention_in,
)

_DEEPEST_TILE = 64  # of the up product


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
