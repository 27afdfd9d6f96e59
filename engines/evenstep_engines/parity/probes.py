"""Fixed inputs on which a wrong engine is visibly wrong.

One text token among thousands hardly moves a real answer, so a length that is off by one would hide in 16-bit rounding.
In a probe the last valid token, and all the padding after it, carry values large enough to count as much as all other
tokens together.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch import Tensor

from evenstep_engines.backends.base import GraphSpec
from evenstep_policy.graphs import Shape
from evenstep_policy.rope import Rope
from evenstep_policy.settings import DOMAIN_IDS

Feed = dict[str, Tensor]

_SLOTS = {"encode": (), "prefill": ("text_keys", "values"), "denoise": ("keys", "values")}
_TIMESTEPS = (999.0, 624.0, 937.0)
_DOMAINS = (DOMAIN_IDS["droid_lerobot"], DOMAIN_IDS["bridge_orig_lerobot"])


@dataclass(frozen=True)
class Call:
    """One call of the engine, with a probe in each row."""

    shape: Shape
    lengths: tuple[int, ...]


def planned_calls(spec: GraphSpec) -> Iterator[Call]:
    """Every planned shape, at both edges of its bucket. Further rows hold prompts of shorter buckets."""
    plan = spec.plan
    for shape in plan.shapes(spec.graph):
        if shape.graph == "encode":
            yield Call(shape, (0,))
            continue
        bucket = plan.lengths(shape.capacity)
        edges = tuple(dict.fromkeys((bucket[0], bucket[-1])))
        if shape.rows == 1:
            yield from (Call(shape, (length,)) for length in edges)
        else:
            shorter = [1, *(edge for edge in plan.buckets if edge < shape.capacity)]
            yield Call(shape, tuple(islice(cycle([*edges, *shorter]), shape.rows)))


def probe(spec: GraphSpec, length: int, loud: bool = True) -> Feed:
    """The reference's input for a prompt of `length` tokens: one row, with no padding to mask."""
    random = torch.Generator().manual_seed(length)
    config = spec.checkpoint.config
    if spec.graph == "encode":
        return {"canvas": _picture(spec.geometry.canvas_height, spec.geometry.canvas_width, random)}
    chunk = spec.plan.prefill_chunk
    stored = length if spec.graph == "denoise" else (length - 1) // chunk * chunk  # prefill runs the last chunk
    inputs = spec.inputs(Shape(spec.graph, 1, stored))
    feed = {name: torch.randn(tensor.shape, generator=random) for name, tensor in inputs.items()}
    feed["values"][..., -1:, :] *= _loudness(spec, length) if loud else 1
    # Values that every precision holds exactly, so that all of them are given the same input.
    feed |= {name: feed[name].half().bfloat16() for name in _SLOTS[spec.graph]}
    feed["valid_length"] = torch.tensor([length])
    if spec.graph == "prefill":
        feed["rope_cos"], feed["rope_sin"] = Rope(config).text(stored, chunk)
        tokens = torch.randint(config.vocab_size, (chunk,), generator=random)
        return feed | {"tokens": tokens, "write_index": torch.tensor([stored])}
    positions = torch.randint(32, (3, feed["noisy"].shape[1]), generator=random).float()
    feed["rope_cos"], feed["rope_sin"] = (table[None] for table in Rope(config).media(positions, length))
    feed["noisy"] = (feed["noisy"] > -1).float()
    feed["timestep"] = torch.tensor([_TIMESTEPS[length % len(_TIMESTEPS)]])
    if "domain" in feed:
        feed["domain"] = torch.tensor([_DOMAINS[length % len(_DOMAINS)] % config.num_embodiment_domains])
    return feed


def engine_feed(spec: GraphSpec, call: Call, probes: dict[int, Feed]) -> Feed:
    """The same probes, padded and stacked as the call's shape needs."""
    rows = [_padded(spec, probes[length], length, call.shape.capacity) for length in call.lengths]
    return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}


def _padded(spec: GraphSpec, feed: Feed, length: int, capacity: int) -> Feed:
    random, padded = torch.Generator().manual_seed(capacity), dict(feed)
    for name in _SLOTS[spec.graph]:
        *outer, stored, size = feed[name].shape
        filler = torch.randn((*outer, 1, size), generator=random) * (_loudness(spec, length) if name == "values" else 1)
        parts = feed[name], filler.expand(*outer, capacity - stored, size)
        padded[name] = torch.cat([part.to(spec.dtype) for part in parts], -2)
    return padded


def _loudness(spec: GraphSpec, length: int) -> float:
    """The number of keys that share a query's attention, kept well inside float16."""
    return min(length + (sum(count for _, count in spec.geometry.tokens) if spec.graph == "denoise" else 0), 8192)


def _picture(height: int, width: int, random: torch.Generator) -> Tensor:
    """Blocks of colour with some grain."""
    blocks = torch.rand((1, 3, 6, 8), generator=random)
    pixels = torch.nn.functional.interpolate(blocks, (height, width)).permute(0, 2, 3, 1)
    return (pixels * 224 + torch.rand(pixels.shape, generator=random) * 31).to(torch.uint8).contiguous()
