"""How far one output is from float32's."""

import math
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from evenstep_engines.graph_spec import GraphSpec


class Errors(NamedTuple):
    """Relative L2 distances, for one output of one row."""

    token: float  # of the median token, which the few tokens that a trained model amplifies do not move
    whole: float  # of all tokens together, which shows a fault in a few of them
    masking: float  # of the tokens that a wrong mask or length would change


def distance(actual: Tensor, expected: Tensor) -> float:
    """Relative L2, and infinite for anything that is not a number."""
    return _finite(_relative(actual.flatten(), expected.flatten()))


def errors(spec: GraphSpec, actual: Tensor, expected: Tensor) -> Errors:
    if spec.channels_first:
        actual, expected = actual.movedim(1, -1), expected.movedim(1, -1)
    count = expected.shape[-2]
    token = _finite(_relative(actual[..., :count, :], expected).median())
    if not spec.pads_outputs:
        return Errors(token, distance(actual, expected), token)
    # The rest of a chunk must be zeros. A wrong length shows only in the last token or the one after it.
    expected, edge = F.pad(expected, (0, 0, 0, actual.shape[-2] - count)), slice(count - 1, count + 1)
    return Errors(token, distance(actual, expected), max(token, distance(actual[..., edge, :], expected[..., edge, :])))


def _relative(actual: Tensor, expected: Tensor) -> Tensor:
    """Along the last axis."""
    expected = expected.double()
    return (actual.double() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)


def _finite(ratio: Tensor) -> float:
    return float(ratio) if ratio.isfinite() else math.inf
