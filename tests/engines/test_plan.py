from collections import Counter
from dataclasses import asdict
from itertools import product
from types import SimpleNamespace

import pytest

from evenstep_engines.backends import get_backend
from evenstep_engines.cosmos3.plan import Cosmos3Plan, policy_plan
from evenstep_engines.options import EngineOptions
from evenstep_engines.plan import Route
from evenstep_policy.cosmos3.denoising import Branch, Denoiser
from evenstep_policy.errors import SettingsError
from evenstep_policy.graphs import Shape

LENGTHS = range(1, 4099)


class ThreeRoutes(Cosmos3Plan):
    """Changes `route` and nothing else, at lengths that appear in no setting."""

    def route(self, length):
        if length <= 77:
            return Route("short", 3, captured=True)
        return Route("middle", 2, captured=False) if length <= 1500 else Route("long", 1, captured=False)


PLANS = [
    Cosmos3Plan(),
    Cosmos3Plan(buckets=(), max_rows=1),
    Cosmos3Plan(buckets=(1, 2, 4097), batched_up_to=1, max_rows=2),
    Cosmos3Plan(buckets=(64, 512), batched_up_to=100, max_rows=8),
    Cosmos3Plan(batched_up_to=0),
    Cosmos3Plan(batched_up_to=4097),
    Cosmos3Plan(batched_up_to=4098, max_rows=3),
    ThreeRoutes(),
]


def denoiser_for(plan):
    """Choosing rows and shapes needs the plan, and no model."""
    denoiser = object.__new__(Denoiser)
    denoiser._graphs = SimpleNamespace(plan=plan)
    return denoiser


def next_shape(denoiser, lengths):
    return denoiser.denoise_shape(denoiser.choose_rows([(None, Branch(range(length), (1,))) for length in lengths]))


def holds(profile, shape):
    low, high = profile.min, profile.max
    return low.rows <= shape.rows <= high.rows and low.capacity <= shape.capacity <= high.capacity


@pytest.mark.parametrize("plan", PLANS, ids=repr)
def test_every_request_has_exactly_one_shape_and_one_profile_on_its_own_route(plan):
    planned, denoiser = Counter(plan.shapes()), denoiser_for(plan)
    profiles = {graph: plan.profiles(graph) for graph in ("prefill", "denoise")}
    reached = {Shape("encode")}
    for length in LENGTHS:
        route = plan.route(length)
        denoise = {rows: next_shape(denoiser, [length] * rows) for rows in range(1, plan.max_rows + 2)}
        assert all(shape.rows == min(rows, route.max_rows) for rows, shape in denoise.items())
        for shape in {Shape("prefill", 1, plan.capacity(length)), *denoise.values()}:
            assert planned[shape] == 1
            assert shape.capacity == min(bucket for bucket in plan.buckets if bucket >= length)
            (profile,) = [profile for profile in profiles[shape.graph] if holds(profile, shape)]
            assert shape in profile.shapes
            assert profile.route == route
            assert plan.is_hot(shape) == route.captured
            reached.add(shape)
    assert reached == set(planned)


@pytest.mark.parametrize("plan", PLANS, ids=repr)
@pytest.mark.parametrize("graph", ["prefill", "denoise"])
def test_no_profile_spans_a_change_of_route(plan, graph):
    for profile in plan.profiles(graph):
        spanned = range(plan.lengths(profile.min.capacity).start, profile.max.capacity + 1)
        assert {plan.route(length) for length in spanned} == {profile.route}
        assert holds(profile, profile.opt)
        if profile.route.captured:
            assert profile.shapes == (profile.min,) == (profile.opt,) == (profile.max,)


@pytest.mark.parametrize("plan", PLANS, ids=repr)
def test_buckets_partition_the_lengths(plan):
    assert [length for bucket in plan.buckets for length in plan.lengths(bucket)] == list(LENGTHS)


@pytest.mark.parametrize("plan", PLANS, ids=repr)
def test_prompts_of_different_lengths_share_only_planned_calls(plan):
    edges = {length for bucket in plan.buckets for length in (plan.lengths(bucket).start, bucket)}
    shapes = {next_shape(denoiser_for(plan), lengths) for lengths in product(edges, repeat=3)}
    assert shapes <= set(plan.shapes("denoise"))


def test_boundaries_come_from_the_route_function():
    assert ThreeRoutes(buckets=(32,)).buckets == (32, 77, 1500, 4098)


def test_default_plan():
    plan = Cosmos3Plan()
    assert [len(plan.profiles(graph)) for graph in ("encode", "prefill", "denoise")] == [1, 4, 13]
    assert plan.profiles("denoise")[-1].shapes == tuple(Shape("denoise", 1, n) for n in (1024, 2048, 2560, 4098))
    assert plan.is_hot(Shape("encode"))
    assert not plan.is_hot(Shape("denoise", 1, 33))


def test_equivalent_settings_give_one_plan():
    plan = Cosmos3Plan(buckets=[192, 32, 32], batched_up_to=100)
    assert plan.buckets == (32, 100, 192, 4098)
    assert Cosmos3Plan(**asdict(plan)) == plan


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("buckets", (0,)),
        ("buckets", (4099,)),
        ("buckets", (32.5,)),
        ("max_rows", 0),
        ("max_rows", True),
        ("batched_up_to", -1),
        ("prefill_chunk", 0),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(SettingsError, match=f"{name}: got .*need a whole number"):
        Cosmos3Plan(**{name: value})


@pytest.mark.parametrize("length", [0, 4099])
def test_lengths_outside_the_plan_are_refused(length):
    with pytest.raises(ValueError, match="1 to 4098"):
        Cosmos3Plan().capacity(length)


@pytest.mark.parametrize(
    ("backend", "tokens", "asked", "rows"),
    [("tensorrt", 266, None, 8), ("tensorrt", 3093, None, 4), ("tensorrt", 266, 2, 2), ("onnxruntime", 266, None, 4)],
)
def test_a_gpu_batches_more_rows_where_they_are_short(backend, tokens, asked, rows):
    geometry = SimpleNamespace(tokens=(("video", tokens - 16), ("action", 16)))
    assert policy_plan(EngineOptions(max_rows=asked), get_backend(backend), geometry).max_rows == rows
