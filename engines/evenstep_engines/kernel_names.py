"""The names of the kernels that can replace the stock ones. Importing this does not import torch."""

from collections.abc import Iterable

from evenstep_policy.errors import SettingsError

Kernels = tuple[str, ...]  # in the order of `_ALL`; empty for the stock kernels

AUTO, STOCK = "auto", "stock"
# Each brings the token-major block. A set of kernels has at most one.
ATTENTIONS = {"torch": ("masked", "flash", "cudnn", "split", "flash3"), "tensorrt": ("masked", "lengths", "folded")}
FUSIONS = ("fused-adds", "fused-rope", "fused-up")
COMPILED_ENCODER = "compiled-encoder"
FUSED_UP = "fused-up"
# These change the rounding, so they are never chosen unasked.
FP8_ATTENTION, FAST_ACCUMULATION = TRADES = ("fp8-attention", "fast-accumulation")
FP8_ATTENTIONS = {"torch": ("flash3",), "tensorrt": ("lengths", "folded")}  # those that can; the first is the default
FLASH3_MODULE = "flash_attn_interface"

ANY_ATTENTION = tuple(dict.fromkeys(name for names in ATTENTIONS.values() for name in names))
_PINNABLE = (*ANY_ATTENTION, *FUSIONS, COMPILED_ENCODER)
_ALL = (*_PINNABLE, *TRADES)


def ordered(names: Iterable[str]) -> Kernels:
    return tuple(sorted(set(names), key=_ALL.index))


def parse_kernels(text: str) -> Kernels:
    """What `--kernels` pins. `auto` pins nothing, and so starts from stock."""
    names = text.replace(",", " ").split()
    if names in ([AUTO], [STOCK]):
        return ()
    if not names or not set(names) <= set(_PINNABLE):
        raise SettingsError(f"kernels: got {text!r:.80}, need {AUTO}, {STOCK}, or some of {', '.join(_PINNABLE)}")
    attentions = set(names) & set(ANY_ATTENTION)
    if len(attentions) > 1 or (set(names) & set(FUSIONS) and not attentions):
        raise SettingsError(f"kernels: got {text!r:.80}, need exactly one of {', '.join(ANY_ATTENTION)} among them")
    return ordered(names)


def kernels_text(kernels: Kernels) -> str:
    return ",".join(kernels) or STOCK


def attention_in(kernels: Kernels) -> str | None:
    return next((name for name in kernels if name in ANY_ATTENTION), None)


def kernels_of(graph: str, kernels: Kernels) -> Kernels:
    """Those that touch one graph."""
    return tuple(name for name in kernels if graph == ("encode" if name == COMPILED_ENCODER else "denoise"))
