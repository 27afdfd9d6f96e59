"""Cosmos3's shapes: one for the image, and for each bucket a prefill call and denoise calls of every width."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

from evenstep_engines.backends.base import Backend
from evenstep_engines.options import EngineOptions
from evenstep_engines.plan import Plan, Route, check_count
from evenstep_policy.cosmos3.graphs import TRIMMED, Geometry, VariantPlan
from evenstep_policy.graphs import Shape
from evenstep_policy.settings import MAX_PROMPT_TOKENS

_IMAGE_ROUTE = Route("image", max_rows=1, captured=True)
_TRIMMED_ROWS = 2  # one guided request; wider calls would add shapes to save a hundredth of their time
_SHORT_ROW_TOKENS, _SHORT_ROWS = 512, 8  # LIBERO's rows have 266 tokens, and DROID's 3,093


@dataclass(frozen=True)
class Cosmos3Plan(Plan):
    longest = MAX_PROMPT_TOKENS
    buckets: tuple[int, ...] = (32, 192, 256, 1024, 2048, 2560, MAX_PROMPT_TOKENS)
    prefill_chunk: int = 256  # tokens in one prefill call
    variants: VariantPlan = VariantPlan()

    def __post_init__(self) -> None:
        check_count("prefill_chunk", self.prefill_chunk, 1, self.longest)
        super().__post_init__()

    @cached_property
    def routes(self) -> dict[Shape, Route]:
        routes = {Shape("encode"): _IMAGE_ROUTE}
        routes |= {Shape("prefill", 1, bucket): self.route(bucket) for bucket in self.buckets}
        for variant, bucket in product(("", *self.variants.names), self.buckets):
            route = self.route(bucket)
            most = min(route.max_rows, _TRIMMED_ROWS * route.captured) if variant == TRIMMED else route.max_rows
            routes |= {Shape("denoise", rows, bucket, variant): route for rows in range(1, most + 1)}
        return routes


def policy_plan(options: EngineOptions, backend: Backend, geometry: Geometry) -> Cosmos3Plan:
    """Plans a policy. A short row leaves a GPU waiting for its weights and the host, so more of them share a call."""
    if sum(count for _, count in geometry.tokens) <= _SHORT_ROW_TOKENS and (backend.needs_gpu or backend.uses_gpu):
        return Cosmos3Plan.from_options(options, max_rows=_SHORT_ROWS)
    return Cosmos3Plan.from_options(options)
