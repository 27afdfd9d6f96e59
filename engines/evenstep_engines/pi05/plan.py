"""π0.5's shapes. A length counts the whole prefix, so an absent camera simply makes it shorter."""

from dataclasses import dataclass, replace
from functools import cached_property

from evenstep_engines.options import EngineOptions
from evenstep_engines.plan import Plan, Route
from evenstep_policy.graphs import Shape
from evenstep_policy.pi05.checkpoint.schema import Pi05Config
from evenstep_policy.pi05.policy import ONE_STEP
from evenstep_policy.pi05.settings import Pi05Settings

_IMAGE_ROUTE = Route("image", max_rows=1, captured=True)
_TASK_TOKENS, _TOKENS_PER_VALUE = 32, 4  # a usual task with the prompt's own words; a space and three digits
_ALIGNMENT = 16


@dataclass(frozen=True)
class Pi05Plan(Plan):
    cameras: tuple[int, int] = (1, 3)  # the fewest and the most in a request
    most_tokens: int = 976

    @property
    def longest(self) -> int:  # type: ignore[override]
        return self.most_tokens

    @cached_property
    def routes(self) -> dict[Shape, Route]:
        routes = {Shape("encode", count): _IMAGE_ROUTE for count in range(self.cameras[0], self.cameras[1] + 1)}
        routes |= {Shape("prefill", 1, bucket): self.route(bucket) for bucket in self.buckets}
        for bucket in self.buckets:
            route = self.route(bucket)
            routes |= {Shape("denoise", rows, bucket): route for rows in range(1, route.max_rows + 1)}
        return routes | {Shape("denoise", 1, bucket, ONE_STEP): self.route(bucket) for bucket in self.buckets}


def policy_plan(config: Pi05Config, settings: Pi05Settings, options: EngineOptions) -> Pi05Plan:
    """Gives each number of cameras a bucket for a usual task. Only a request that fills a spare slot goes alone."""

    def length(pictures: int, text: int) -> int:
        return -(-(pictures * config.picture_tokens + min(text, settings.recipe.max_tokens)) // _ALIGNMENT) * _ALIGNMENT

    cameras, most = settings.robot.cameras, settings.recipe.max_tokens
    named, slots = len(cameras.names), len(cameras.slots)
    fewest, longest = max(named - len(cameras.optional or ()), 1), length(slots, most)
    values = 32 if settings.old_preprocessing else len(settings.robot.state_labels) * settings.use_state
    buckets = tuple(length(count, _TASK_TOKENS + _TOKENS_PER_VALUE * values) for count in range(fewest, named + 1))
    if options.prompt_buckets:  # a server's flag may be meant for another family's longer prompts too
        options = replace(options, prompt_buckets=tuple(min(bucket, longest) for bucket in options.prompt_buckets))
    sizes = {"cameras": (fewest, slots), "most_tokens": longest}
    return Pi05Plan.from_options(options, buckets=buckets, batched_up_to=length(named, most), **sizes)
