"""The finite set of shapes that covers every prompt length, and the optimization profiles that hold them."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar, NamedTuple, Self

from evenstep_engines.options import EngineOptions
from evenstep_policy.errors import SettingsError
from evenstep_policy.graphs import Shape


class Route(NamedTuple):
    """How a call is executed. No profile, context or CUDA graph serves two routes."""

    name: str
    max_rows: int
    captured: bool  # each shape has a profile and a CUDA graph of its own; otherwise one ranged profile holds them all


@dataclass(frozen=True)
class Profile:
    """One optimization profile: a range of shapes, and the planned ones that run in it."""

    route: Route
    min: Shape
    opt: Shape
    max: Shape
    shapes: tuple[Shape, ...]


@dataclass(frozen=True)
class Plan(ABC):
    """How text is padded and batched, and so which shapes are built and warmed. A family adds its `routes`."""

    longest: ClassVar[int]  # prompt, in tokens
    buckets: tuple[int, ...] = ()  # KV capacities, in tokens
    max_rows: int = 4  # most rows in one call
    batched_up_to: int = 256  # longest prompt that takes the short route; 0 sends every prompt the long way

    def __post_init__(self) -> None:
        for bucket in self.buckets:
            check_count("buckets", bucket, 1, self.longest)
        check_count("max_rows", self.max_rows, 1, 64)
        check_count("batched_up_to", self.batched_up_to, 0, self.longest)
        # Each route's last length ends a bucket. The last is the longest prompt, so this also completes the coverage.
        ends = {self.route(length): length for length in range(1, self.longest + 1)}
        object.__setattr__(self, "buckets", tuple(sorted({*self.buckets, *ends.values()})))

    @classmethod
    def from_options(cls, options: EngineOptions, **defaults: Any) -> Self:
        chosen: dict[str, Any] = {"buckets": options.prompt_buckets, "max_rows": options.max_rows}
        return cls(**defaults | {name: value for name, value in chosen.items() if value is not None})

    @property
    @abstractmethod
    def routes(self) -> Mapping[Shape, Route]:
        """Every planned shape, in the order that a request uses them. Cache it."""

    def route(self, length: int) -> Route:
        """Says which way a prompt goes, as nothing else may. Each route must take one unbroken run of lengths."""
        self._check_length(length)
        if length <= self.batched_up_to:
            return Route("short", self.max_rows, captured=True)
        return Route("long", max_rows=1, captured=False)

    def capacity(self, length: int) -> int:
        """The KV cache that holds a prompt of `length` tokens."""
        self._check_length(length)
        return self.buckets[bisect_left(self.buckets, length)]

    def lengths(self, capacity: int) -> range:
        """The prompt lengths that are padded to `capacity`."""
        if capacity not in self.buckets:
            raise ValueError(f"capacity: got {capacity}, the plan has {self.buckets}")
        return range(max((edge for edge in self.buckets if edge < capacity), default=0) + 1, capacity + 1)

    def rows_per_call(self, length: int) -> int:
        """How many rows may share a call whose longest prompt has `length` tokens."""
        return self.route(length).max_rows

    def shapes(self, name: str | None = None) -> list[Shape]:
        """Every planned shape of the engine with this `Shape.name`, or of all in the order that a request uses them."""
        return [shape for shape in self.routes if name in (None, shape.name)]

    def profiles(self, name: str) -> list[Profile]:
        """Lists an engine's profiles, in the order of their indices."""
        profiles = []
        for route, members in groupby(self.shapes(name), key=self.routes.__getitem__):
            shapes = tuple(members)
            for group in [(shape,) for shape in shapes] if route.captured else [shapes]:
                # Shorter prompts are the likelier, so a range is tuned for its smallest shape.
                profiles.append(Profile(route, min=group[0], opt=group[0], max=group[-1], shapes=group))
        return profiles

    def holds(self, shape: Shape) -> bool:
        return shape in self.routes

    def is_hot(self, shape: Shape) -> bool:
        """Whether `shape` runs as a CUDA graph. An unplanned shape never does."""
        return shape in self.routes and self.routes[shape].captured

    def _check_length(self, length: int) -> None:
        if not 1 <= length <= self.longest:
            raise ValueError(f"length: got {length} tokens, the plan covers 1 to {self.longest}")


def check_count(name: str, value: object, lowest: int, highest: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not lowest <= value <= highest:
        raise SettingsError(f"{name}: got {value!r}, need a whole number from {lowest} to {highest}")
