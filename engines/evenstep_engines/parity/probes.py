"""The calls with which the gate checks an engine. A family draws their inputs, in `GraphSpec.probe`."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch import Tensor

from evenstep_engines.graph_spec import GraphSpec
from evenstep_policy.graphs import Shape, Tensors

SEED = 0  # of every probe and request


@dataclass(frozen=True)
class Call:
    """One call of the engine, with a probe in each row."""

    shape: Shape
    lengths: tuple[int, ...]


def planned_calls(spec: GraphSpec) -> Iterator[Call]:
    """Every planned shape, at both edges of its bucket. Further rows hold prompts of shorter buckets."""
    plan = spec.plan
    for shape in plan.shapes(spec.name):
        if not shape.capacity:  # it reads no text, so the lengths only tell its rows apart
            yield Call(shape, tuple(range(shape.rows)))
            continue
        bucket = plan.lengths(shape.capacity)
        edges = tuple(dict.fromkeys((bucket[0], bucket[-1])))
        if shape.rows == 1:
            yield from (Call(shape, (length,)) for length in edges)
        else:
            shorter = [1, *(edge for edge in plan.buckets if edge < shape.capacity)]
            yield Call(shape, tuple(islice(cycle([*edges, *shorter]), shape.rows)))


def generator(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode(), SEED))


def engine_feed(spec: GraphSpec, call: Call, probes: Mapping[int, Tensors]) -> Tensors:
    """The same probes, padded and stacked as the call's shape needs."""
    rows = [spec.padded(probes[length], length, call.shape.capacity) for length in call.lengths]
    return {name: torch.cat([row[name] for row in rows]).contiguous() for name in rows[0]}


def random_image(height: int, width: int, random: torch.Generator) -> Tensor:
    """uint8 [1, height, width, 3]: blocks of colour with some grain."""
    blocks = torch.rand((1, 3, 6, 8), generator=random)
    pixels = torch.nn.functional.interpolate(blocks, (height, width)).permute(0, 2, 3, 1)
    return (pixels * 224 + torch.rand(pixels.shape, generator=random) * 31).to(torch.uint8).contiguous()
