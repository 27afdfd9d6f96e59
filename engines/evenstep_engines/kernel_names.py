"""The names of the kernels that can replace the stock ones. Importing this does not import torch."""

from collections.abc import Iterable
from dataclasses import dataclass

from evenstep_policy.errors import SettingsError

Kernels = tuple[str, ...]  # in the order of `_ALL`; empty for the stock kernels

AUTO, STOCK = "auto", "stock"
# A set of kernels has at most one. With none, torch runs its first, and TensorRT its stock block.
ATTENTIONS = {"torch": ("masked", "flash", "cudnn", "split", "flash3"), "tensorrt": ("masked", "lengths", "folded")}
FUSED_UP = "fused-up"
# These change the rounding, so they are never chosen unasked.
FP8_ATTENTION, FAST_ACCUMULATION = TRADES = ("fp8-attention", "fast-accumulation")
FP8_ATTENTIONS = {"torch": ("flash3",), "tensorrt": ("lengths", "folded")}  # those that can; the first is the default
FLASH3_MODULE = "flash_attn_interface"

ANY_ATTENTION = tuple(dict.fromkeys(name for names in ATTENTIONS.values() for name in names))
_PINNABLE = (*ANY_ATTENTION, FUSED_UP)
_ALL = (*_PINNABLE, *TRADES)
USUAL_PROMPT_TOKENS = 160  # at which kernels are timed


@dataclass(frozen=True)
class Sizes:
    """Of a usual call of the graph that takes kernels."""

    rows: tuple[int, ...]  # one call of each is timed: an unguided pass, and a guided one
    tokens: int
    text_capacity: int
    heads: int
    key_value_heads: int
    head_size: int
    hidden_size: int
    intermediate_size: int


def ordered(names: Iterable[str]) -> Kernels:
    return tuple(sorted(set(names), key=_ALL.index))


def parse_kernels(text: str) -> Kernels:
    """Returns what `--kernels` pins, which for `auto` and `stock` is nothing."""
    names = text.replace(",", " ").split()
    if names in ([AUTO], [STOCK]):
        return ()
    if not names or not set(names) <= set(_PINNABLE):
        raise SettingsError(f"kernels: got {text!r:.80}, need {AUTO}, {STOCK}, or some of {', '.join(_PINNABLE)}")
    if len(set(names) & set(ANY_ATTENTION)) > 1:
        raise SettingsError(f"kernels: got {text!r:.80}, need at most one of {', '.join(ANY_ATTENTION)} among them")
    return ordered(names)


def kernels_text(kernels: Kernels) -> str:
    return ",".join(kernels) or STOCK


def attention_in(kernels: Kernels) -> str | None:
    return next((name for name in kernels if name in ANY_ATTENTION), None)
