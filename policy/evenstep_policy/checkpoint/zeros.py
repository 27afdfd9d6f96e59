"""Tells a model's own zeros from those that an unfinished download left in a file of weights.

A download stops at any byte. A model's own zeros fill a whole tensor, or whole rows of one.
"""

import math
import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

CHANCE_BYTES = 512  # a shorter run of zeros proves nothing

# Keys are those of any layout. Biases, output projections and LoRA's second factor may all start as zeros.
_NEVER_ZERO = re.compile(r"norm|gamma|embed_tokens|lora_A|quant_conv|to_[qkv]\b|([qkv]|up|gate)_proj")
_MAY_BE_ZERO = re.compile(r"bias|lora_B")
_TABLE = re.compile(r"embed_tokens|lm_head|action")  # a row for each token or embodiment; unused ones may be zeros
_SPILL_BYTES = 16  # the numbers beside a row of zeros may begin or end with fewer zero bytes than this
_ACTION_COLUMN_BYTES = 128  # an action column's weights take a multiple of this
_DENSE_SHARE = 0.4  # of trained weights' bytes, more are not zero: half, even for bfloat16 values stored as float32


def is_weight(key: str) -> bool:
    return key.endswith(("weight", "gamma"))


def is_never_zero(key: str) -> bool:
    return is_weight(key) and bool(_NEVER_ZERO.search(key)) and not _MAY_BE_ZERO.search(key)


def is_table(key: str) -> bool:
    return bool(_TABLE.search(key))


def has_hole(key: str, shape: tuple[int, ...], data: NDArray[np.uint8]) -> bool:
    """Whether a long run of zeros begins or ends within a row of dense weights. `data` is the tensor's bytes."""
    if not is_weight(key) or _MAY_BE_ZERO.search(key) or len(data) < CHANCE_BYTES:
        return False
    row = len(data) // shape[0] if len(shape) > 1 else len(data)
    for start, end in _zero_runs(data):
        # A row of an action table is an embodiment, which may leave any of its columns unused but the first.
        among_columns = "action" in key and start > end - end % row
        unit = math.gcd(row, _ACTION_COLUMN_BYTES) if among_columns else row
        if end % unit >= _SPILL_BYTES and _is_dense(data[end:][:CHANCE_BYTES]):
            return True
        if "action" not in key and -start % row >= _SPILL_BYTES and _is_dense(data[:start][-CHANCE_BYTES:]):
            return True
    return False


def _zero_runs(data: NDArray[np.uint8]) -> Iterator[tuple[int, int]]:
    """Yields where each run of zeros that fills a block starts and ends. Of most blocks it reads a single byte."""
    blocks = data[: len(data) - len(data) % CHANCE_BYTES].reshape(-1, CHANCE_BYTES)
    empty = blocks[:, -1] == 0
    empty[empty] = ~blocks[empty].any(axis=1)
    edges = np.flatnonzero(np.diff(empty, prepend=False, append=False)) * CHANCE_BYTES
    for start, end in edges.reshape(-1, 2).tolist():
        before, after = data[:start][-CHANCE_BYTES:].tobytes(), data[end:][:CHANCE_BYTES].tobytes()
        yield start - len(before) + len(before.rstrip(b"\0")), end + len(after) - len(after.lstrip(b"\0"))


def _is_dense(data: NDArray[np.uint8]) -> bool:
    return bool(np.count_nonzero(data) > _DENSE_SHARE * CHANCE_BYTES)
