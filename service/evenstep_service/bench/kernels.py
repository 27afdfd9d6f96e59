"""The arithmetic that a request needs, and a denoise pass beside its bare matrix products and attention.

Neither includes norms, RoPE, activations, masks or padding. A multiply-add is two operations.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from evenstep_engines.costs import Clock
from evenstep_engines.startup.policy import LoadedPolicy
from evenstep_policy.cosmos3.checkpoint import schema
from evenstep_policy.cosmos3.checkpoint.config import LATENT_SCALE, ModelConfig, VaeConfig
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.cosmos3.policy import policy_geometry
from evenstep_service.bench.timing import Result, alternate, first_calls, ratio
from evenstep_service.bench.workload import Cosmos3Workload

Product = tuple[int, int, int]  # rows, inputs, outputs
Kernel = Callable[[], Any]

_WEIGHT_SETS = 2  # layers take turns with them: more than a cache holds, without a second copy of the model
_TRIALS = 3


def layer_products(config: ModelConfig, tokens: int) -> list[Product]:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    up = inner * (2 if config.hidden_act == "silu" else 1)
    return [
        (tokens, *sizes) for sizes in ((hidden, queries + 2 * keys), (queries, hidden), (hidden, up), (inner, hidden))
    ]


def end_products(config: ModelConfig, geometry: Geometry) -> list[Product]:
    """Lists the products into the generation tower and out of it."""
    sizes = [(count, config.token_width(name), config.hidden_size) for name, count in geometry.tokens]
    return sizes + [(count, hidden, width) for count, width, hidden in sizes]


def denoise_flops(config: ModelConfig, geometry: Geometry, text_tokens: int) -> int:
    tokens = sum(count for _, count in geometry.tokens)
    return _tower_flops(config, tokens, tokens * (tokens + text_tokens)) + _flops(end_products(config, geometry))


def prefill_flops(config: ModelConfig, tokens: int) -> int:
    """Counts the text tower's operations. Its attention is causal, and its last layer gives only keys and values."""
    layers = config.num_hidden_layers
    last = _flops([(tokens, config.hidden_size, 2 * config.num_key_value_heads * config.head_dim)])
    return _tower_flops(config, tokens, tokens * (tokens + 1) // 2) // layers * (layers - 1) + last


def encode_flops(config: VaeConfig, geometry: Geometry) -> int:
    """Counts the operations for one frame, which meets one time slice of each kernel and no convolution over time."""
    pixels = geometry.canvas_height * geometry.canvas_width
    total = 4 * (pixels // LATENT_SCALE**2) ** 2 * config.widths[-1]  # the one attention block
    for name, shape in schema.encoder_shapes(config).items():
        if name.endswith(".weight") and "time_conv" not in name:
            block = re.search(r"down_blocks\.(\d+)", name)
            scale = 2 << int(block[1]) + ("downsampler" in name) if block else 2 if "conv_in" in name else LATENT_SCALE
            total += 2 * math.prod((*shape[:2], *shape[-2:])) * pixels // scale**2
    return total


def _tower_flops(config: ModelConfig, tokens: int, attended_pairs: int) -> int:
    attention = 4 * attended_pairs * config.num_attention_heads * config.head_dim
    return config.num_hidden_layers * (_flops(layer_products(config, tokens)) + attention)


def _flops(products: list[Product]) -> int:
    return 2 * sum(map(math.prod, products))


def floor(loaded: LoadedPolicy, workload: Cosmos3Workload, repeats: int) -> Result:
    graphs, config, clock = loaded.graphs, workload.checkpoint.config, Clock(loaded.graphs.device)
    geometry, text = policy_geometry(config, workload.settings), workload.tokens(workload.task)
    tokens = sum(count for _, count in geometry.tokens)
    random = partial(torch.randn, dtype=graphs.dtype, device=graphs.device)

    ends = [_product(sizes, random) for sizes in end_products(config, geometry)]
    layers = [
        [_product(sizes, random) for sizes in layer_products(config, tokens)]
        for _ in range(min(_WEIGHT_SETS, config.num_hidden_layers))
    ]
    products = ends + [kernel for index in range(config.num_hidden_layers) for kernel in layers[index % len(layers)]]
    queries = random(1, config.num_attention_heads, tokens, config.head_dim)
    keys, values = random(2, 1, config.num_key_value_heads, tokens + text, config.head_dim)
    attention = [_fastest_attention(queries, keys, values, clock)] * config.num_hidden_layers

    call = first_calls(loaded, workload.observations[0])["denoise"]
    bare = _as_one(products + attention, graphs.device)
    times = alternate(clock, {"denoise": call.again, "floor": bare}, repeats)
    return times | {
        "shape": str(call.shape),
        "timing": clock.name,
        "floor_dtype": str(graphs.dtype).removeprefix("torch."),
        "flops": denoise_flops(config, geometry, text),
        "ratio": ratio(times["denoise"], times["floor"]),
    }


def _product(sizes: Product, random: Callable[..., torch.Tensor]) -> Kernel:
    rows, inputs, outputs = sizes
    return partial(torch.mm, random(rows, inputs), random(outputs, inputs).T, out=random(rows, outputs))


def _fastest_attention(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, clock: Clock) -> Kernel:
    """Heads that share keys can go to the kernel as groups, or as more queries."""
    folded = queries.view(1, keys.shape[1], -1, queries.shape[3])
    grouped = partial(F.scaled_dot_product_attention, queries, keys, values, enable_gqa=True)
    kernels = grouped, partial(F.scaled_dot_product_attention, folded, keys, values)
    return min(kernels, key=lambda kernel: min(clock.time(kernel) for _ in range(_TRIALS)))


def _as_one(kernels: list[Kernel], device: torch.device) -> Kernel:
    """Warm, and on a GPU captured, so that launching the kernels does not raise the floor."""

    def run() -> None:
        for kernel in kernels:
            kernel()

    run()
    if device.type != "cuda":
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()

    def replay(kept: list[Kernel] = kernels) -> None:  # the graph does not keep their tensors alive
        graph.replay()

    return replay
