"""Fixed inputs on which a wrong engine is visibly wrong.

One text token among thousands hardly moves a real answer, so a length that is off by one would hide in 16-bit rounding.
In a probe the last valid token, and all the padding after it, carry values large enough to count as much as all other
tokens together.
"""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch import Tensor

from evenstep_engines.backends.base import GraphSpec
from evenstep_policy.cosmos3.rope import Rope
from evenstep_policy.graphs import Shape
from evenstep_policy.robots.domains import DOMAIN_IDS

Feed = dict[str, Tensor]

SEED = 0  # of every probe and request
KV_INPUTS = {"encode": (), "prefill": ("text_keys", "values"), "denoise": ("keys", "values")}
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
    for shape in plan.shapes(spec.name):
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


def generator(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode(), SEED))


def probe(spec: GraphSpec, length: int, draw: int = 0, loud: bool = True) -> Feed:
    """The reference's input for a prompt of `length` tokens: one row, with no padding to mask."""
    random = generator(length, draw)
    config = spec.checkpoint.config
    if spec.graph == "encode":
        return {"canvas": random_image(spec.geometry.canvas_height, spec.geometry.canvas_width, random)}
    chunk = spec.plan.prefill_chunk
    stored = length if spec.graph == "denoise" else (length - 1) // chunk * chunk  # prefill runs the last chunk
    inputs, (keys, values) = spec.inputs(Shape(spec.graph, 1, stored)), KV_INPUTS[spec.graph]
    feed = {
        name: torch.randn(each.shape, generator=random)
        for name, each in inputs.items()
        if name not in KV_INPUTS[spec.graph]
    }
    feed[keys] = _kv(inputs[keys].shape, 1, random)
    feed[values] = _kv(inputs[values].shape, _loudness(spec, length) if loud else 1, random)
    feed["valid_length"] = torch.tensor([length])
    if spec.graph == "prefill":
        feed["rope_cos"], feed["rope_sin"] = Rope(config).text(stored, chunk)
        tokens = torch.randint(config.vocab_size, (chunk,), generator=random)
        return feed | {"tokens": tokens, "write_index": torch.tensor([stored])}
    positions = torch.randint(32, (3, feed["noisy"].shape[1]), generator=random).float()
    feed["rope_cos"], feed["rope_sin"] = (table[None] for table in Rope(config).media(positions, length))
    feed["noisy"] = (feed["noisy"] > -1).float()
    feed["timestep"] = torch.tensor([_TIMESTEPS[(length + draw) % len(_TIMESTEPS)]])
    if "domain" in feed:
        feed["domain"] = torch.tensor([_DOMAINS[(length + draw) % len(_DOMAINS)] % config.num_embodiment_domains])
    if "control_weights" in feed:
        feed["control_weights"] = feed["control_weights"].softmax(-1)
    return feed


def engine_feed(spec: GraphSpec, call: Call, probes: Mapping[int, Feed]) -> Feed:
    """The same probes, padded and stacked as the call's shape needs."""
    rows = [_padded(spec, probes[length], length, call.shape.capacity) for length in call.lengths]
    return {name: torch.cat([row[name] for row in rows]).contiguous() for name in rows[0]}


def unpadded(feed: Feed) -> Feed:
    """A prefill probe without the tokens that only fill its chunk. Other probes have none."""
    if "tokens" not in feed:
        return feed
    count = int(feed["valid_length"] - feed["write_index"])
    return feed | {name: feed[name][:count] for name in ("tokens", "rope_cos", "rope_sin")}


def _kv(shape: tuple[int, ...], last_token_gain: float, random: torch.Generator) -> Tensor:
    """[..., layers, heads, tokens, size]. Layers are shifted views of one pool, which saves gigabytes."""
    layers, heads, tokens, size = shape[-4:]
    pool = torch.randn((heads, tokens, size + layers - 1), generator=random)
    pool[:, -1:] *= last_token_gain
    # Values that every precision holds exactly, so that all of them are given the same input.
    return pool.half().bfloat16().unfold(-1, size, 1).permute(2, 0, 1, 3).expand(shape)


def _padded(spec: GraphSpec, feed: Feed, length: int, capacity: int) -> Feed:
    random, padded = generator("padding", capacity), dict(feed)
    for name in KV_INPUTS[spec.graph]:
        *outer, stored, size = feed[name].shape
        filler = torch.randn((*outer, 1, size), generator=random) * (_loudness(spec, length) if name == "values" else 1)
        parts = feed[name], filler.expand(*outer, capacity - stored, size)
        padded[name] = torch.cat([part.to(spec.dtype) for part in parts], -2)
    return padded


def _loudness(spec: GraphSpec, length: int) -> float:
    """The number of keys that share a query's attention, kept well inside float16."""
    return min(length + (sum(count for _, count in spec.geometry.tokens) if spec.graph == "denoise" else 0), 8192)


def random_image(height: int, width: int, random: torch.Generator) -> Tensor:
    """uint8 [1, height, width, 3]: blocks of colour with some grain."""
    blocks = torch.rand((1, 3, 6, 8), generator=random)
    pixels = torch.nn.functional.interpolate(blocks, (height, width)).permute(0, 2, 3, 1)
    return (pixels * 224 + torch.rand(pixels.shape, generator=random) * 31).to(torch.uint8).contiguous()
