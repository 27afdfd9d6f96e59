"""An output's errors, and the rule that turns them into checks. `benchmarks/gate_rates.py` measures that rule.

On trained weights the error of any 16-bit arithmetic is heavy-tailed: one probe can be twenty times as far from float32
as the next. So a shape's typical error is held close to eager bfloat16's, and a single row only to a wide bound. A rare
probe tips the model over even that, but only a fault comes back when the calls are repeated on fresh probes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from evenstep_engines.cache.verdict import Check
from evenstep_engines.graph_spec import GraphSpec
from evenstep_policy.graphs import Shape

DRAWS_PER_ROUND = 2  # one for each direction in which the calls are made
FLOAT32_LIMIT = 1e-4
FLOAT32_REQUEST_LIMIT = 1e-3  # guidance multiplies the error of each pass
LOWEST_LIMIT, HIGHEST_LIMIT = 0.01, 0.7  # a wrong mask or length gives about 1
UNRELATED = 1.4  # the distance between two unrelated tensors of the same size
TOKEN_FACTOR, WHOLE_FACTOR = 2.0, 3.0  # times eager bfloat16's error on the same probe
BORDERLINE_SHARE = 0.75  # of a typical limit; beyond it a shape gets more probes before it is judged
ROW_FACTOR = 8.0  # times eager bfloat16's worst row of the graph
REQUEST_FACTOR = 4.0  # times eager bfloat16's worst request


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


@dataclass(frozen=True)
class Reading:
    """One output of one row of one call."""

    shape: Shape
    row: int
    length: int
    output: str  # each counts alone: 33 action tokens would vanish beside 3,060 video tokens
    engine: Errors
    eager: Errors  # eager bfloat16's, on the same probe; zeros where the engine must equal float32
    draw: int = 0  # with the length, this names the probe


class _Bounded(NamedTuple):
    error: float
    limit: float

    def share(self) -> float:
        return self.error / self.limit


def is_exact(spec: GraphSpec) -> bool:
    """Says whether an engine must equal float32. Not with FP8, which magnifies the smallest difference upstream."""
    return spec.precision == "fp32" and spec.scales is None


def shape_checks(spec: GraphSpec, shape: Shape, readings: Sequence[Reading]) -> list[Check]:
    """Judges one shape. `readings` are those of the whole graph."""
    own = [reading for reading in readings if reading.shape == shape]
    route = spec.plan.routes[shape].name
    lengths = sorted({reading.length for reading in own}) if shape.capacity else []

    def worst(measure: str, candidates: Iterable[_Bounded]) -> Check:
        error, limit = max(candidates, key=_Bounded.share)
        return Check(str(shape), route, lengths, error, limit, measure)

    if is_exact(spec):
        return [worst("row", (_Bounded(max(reading.engine), FLOAT32_LIMIT) for reading in own))]
    rows: list[_Bounded] = []
    for by_draw in _rows(shape, readings):
        if (draw := _lone_outlier(by_draw)) is not None and _was_repeated(draw, by_draw):
            del by_draw[draw]
        rows += (each for measures in by_draw.values() for each in measures)
    return [worst("typical", _typical(own)), worst("row", rows)]


def is_borderline(spec: GraphSpec, shape: Shape, readings: Sequence[Reading]) -> bool:
    """Whether more probes could change the outcome of the typical check."""
    if is_exact(spec):
        return False
    typical, row = shape_checks(spec, shape, readings)
    return row.passed and typical.error > BORDERLINE_SHARE * typical.limit


def needs_repeating(spec: GraphSpec, shape: Shape, readings: Sequence[Reading]) -> bool:
    """Whether a row was out of bounds on one probe alone, and has not been tried again since."""
    return not is_exact(spec) and any(
        (draw := _lone_outlier(by_draw)) is not None and not _was_repeated(draw, by_draw)
        for by_draw in _rows(shape, readings)
    )


def request_limit(eager_errors: Sequence[float] | None) -> float:
    if eager_errors is None:
        return FLOAT32_REQUEST_LIMIT
    return min(max(REQUEST_FACTOR * max(eager_errors), LOWEST_LIMIT), UNRELATED)


def _typical(readings: Sequence[Reading]) -> Iterator[_Bounded]:
    """The median probe of the shape, and of each row and length, whose faults the others would outvote."""
    pooled, separate = defaultdict(list), defaultdict(list)
    for each in readings:
        for name, factor in (("token", TOKEN_FACTOR), ("whole", WHOLE_FACTOR)):
            bounded = _Bounded(getattr(each.engine, name), _clamped(factor * getattr(each.eager, name)))
            pooled[each.output, name].append(bounded)
            separate[each.output, name, each.row, each.length].append(bounded)
    yield from (sorted(group, key=_Bounded.share)[len(group) // 2] for group in pooled.values())
    # These groups are small, so of two middle probes the better one counts.
    yield from (sorted(group, key=_Bounded.share)[(len(group) - 1) // 2] for group in separate.values())


def _rows(shape: Shape, readings: Sequence[Reading]) -> Iterable[dict[int, list[_Bounded]]]:
    """For each output, row and length of the shape, its errors by draw."""
    bound = _clamped(ROW_FACTOR * max(reading.eager.masking for reading in readings))
    groups: dict[tuple[str, int, int], dict[int, list[_Bounded]]] = defaultdict(lambda: defaultdict(list))
    for each in readings:
        if each.shape == shape:
            # A probe on which eager bfloat16 is lost too says nothing against the engine.
            limit = max(bound, min(TOKEN_FACTOR * each.eager.masking, UNRELATED))
            groups[each.output, each.row, each.length][each.draw] += [
                _Bounded(each.engine.masking, limit),
                _Bounded(each.engine.whole, 2 * limit),  # its tail is heavier, and it only has to catch garbage
            ]
    return groups.values()


def _lone_outlier(by_draw: Mapping[int, Sequence[_Bounded]]) -> int | None:
    """The only draw that is out of bounds, unless it is further off than rounding can lead, as NaN and garbage are."""
    outliers = [draw for draw, measures in by_draw.items() if any(each.share() > 1 for each in measures)]
    is_lone = len(outliers) == 1 and all(each.error <= UNRELATED for each in by_draw[outliers[0]])
    return outliers[0] if is_lone else None


def _was_repeated(draw: int, draws: Iterable[int]) -> bool:
    return max(draws) // DRAWS_PER_ROUND > draw // DRAWS_PER_ROUND


def _clamped(limit: float) -> float:
    return min(max(limit, LOWEST_LIMIT), HIGHEST_LIMIT)
