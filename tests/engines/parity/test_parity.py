"""The gate passes sound engines and catches those broken on purpose."""

from dataclasses import replace

import pytest

from evenstep_engines.backends import get_backend
from evenstep_engines.build_spec import make_build_spec
from evenstep_engines.family import open_family
from evenstep_engines.observer import Observer, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.parity.compare import compare_graphs, compare_requests
from evenstep_engines.parity.probes import planned_calls
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.model.quantised import layer_paths
from evenstep_policy.graphs import Shape
from evenstep_policy.model.tower import Tower
from tests.support import sabotage
from tests.support.cases import TINY_EDGE, TINY_NANO
from tests.support.parity import compare

SMALL = {"resolution": "128x96", "image_height": 96, "image_width": 128, "action_chunk_size": 8}


@pytest.fixture
def build_spec_of(engine_cache):
    def build_spec_of(precision, path=TINY_EDGE, buckets=(32,), **settings):
        checkpoint = open_checkpoint(path)
        options = EngineOptions("torch", precision, engine_cache, max_rows=2, prompt_buckets=buckets)
        return make_build_spec(open_family(checkpoint, SMALL | settings), options, get_backend("torch"), None)

    return build_spec_of


@pytest.fixture
def spec_of(build_spec_of):
    def spec_of(graph, *how, **named):
        return next(spec for spec in build_spec_of(*how, **named).specs if spec.graph == graph)

    return spec_of


def eager(*specs):
    return get_backend("torch").load([(spec, None) for spec in specs])


def judge(engine, spec):
    return compare(engine, spec, Observer(), run_here)


def test_probes_reach_every_shape_both_bucket_edges_and_mixed_lengths(spec_of):
    for graph in ("prefill", "denoise"):
        spec = spec_of(graph, "fp32", buckets=None)
        calls = list(planned_calls(spec))
        assert {call.shape for call in calls} == set(spec.plan.shapes(graph))
        for shape in spec.plan.shapes(graph):
            bucket = spec.plan.lengths(shape.capacity)
            lengths = {length for call in calls if call.shape == shape for length in call.lengths}
            assert {bucket[0], bucket[-1]} <= lengths and max(lengths) == shape.capacity
        assert all(len(call.lengths) == call.shape.rows for call in calls)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("graph", ["encode", "prefill", "denoise"])
@pytest.mark.parametrize("path", [TINY_EDGE, TINY_NANO], ids=["edge", "nano"])
def test_a_sound_engine_passes(spec_of, path, graph, precision):
    spec = spec_of(graph, precision, path)
    assert judge(eager(spec), spec).passed


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "fault", [sabotage.mask_ignored, sabotage.length_one_short, sabotage.length_one_long, sabotage.nan]
)
def test_a_broken_denoise_engine_fails_at_every_shape_even_among_4098_tokens(spec_of, fault, precision):
    spec = spec_of("denoise", precision)
    verdict = judge(sabotage.Sabotaged(eager(spec), fault), spec)
    assert {check.shape for check in verdict.checks if not check.passed} == set(map(str, spec.plan.shapes("denoise")))


@pytest.mark.parametrize("fault", [sabotage.length_one_short, sabotage.length_one_long, sabotage.nan])
def test_a_broken_prefill_engine_fails(spec_of, fault):
    spec = spec_of("prefill", "bf16")
    assert not judge(sabotage.Sabotaged(eager(spec), fault, lambda shape: True), spec).passed


def test_a_fault_that_needs_mixed_lengths_is_caught_there(spec_of):
    spec = spec_of("denoise", "bf16")
    verdict = judge(sabotage.Sabotaged(eager(spec), sabotage.first_rows_length_for_all), spec)
    assert {check.shape for check in verdict.checks if not check.passed} == {"denoise 2x32", "denoise 2x256"}


@pytest.mark.parametrize("fault", [None, sabotage.mask_ignored, sabotage.length_one_short, sabotage.length_one_long])
@pytest.mark.slow
def test_the_wider_fp8_limits_still_tell_sound_from_broken(spec_of, fault):
    spec = spec_of("denoise", "bf16")
    spec = replace(spec, scales=dict.fromkeys(layer_paths(spec.checkpoint.config.num_hidden_layers), 2.0**-4))
    assert judge(sabotage.Sabotaged(eager(spec), fault or dict), spec).passed == (fault is None)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("graph", ["encode", "prefill", "denoise"])
def test_stale_weights_fail(spec_of, graph, precision):
    spec = spec_of(graph, precision)
    stale = replace(
        spec.checkpoint,
        transformer=sabotage.Drifted(spec.checkpoint.transformer),
        vae=sabotage.Drifted(spec.checkpoint.vae),
    )
    assert not judge(eager(replace(spec, checkpoint=stale)), spec).passed


def test_the_reference_never_holds_a_whole_tower(spec_of, monkeypatch):
    spec, held = spec_of("denoise", "fp32"), []
    engine, construct = eager(spec), Tower.__init__
    monkeypatch.setattr(Tower, "__init__", lambda self, *rest: (construct(self, *rest), held.append(self.layers))[0])
    judge(engine, spec)
    assert [len(layers) for layers in held] == [0]


def failing_shapes(engine, specs):
    verdicts = compare_graphs(engine, specs, Observer(), run_here).values()
    return {check.shape for verdict in verdicts for check in verdict.checks if not check.passed}


def test_shapes_that_a_later_one_spoils_all_fail(build_spec_of):
    build = build_spec_of("fp32")
    *spoiled, _ = map(str, build.specs[0].plan.shapes())
    assert failing_shapes(sabotage.SpoiledByPreparing(eager(*build.specs)), build.specs) == set(spoiled)


@pytest.mark.parametrize("order", [1, -1])
def test_a_shape_that_another_graphs_call_spoils_fails(build_spec_of, order):
    specs, (culprit, victim) = build_spec_of("bf16").specs[::2], (Shape("encode"), Shape("denoise", 2, 32))[::order]
    assert failing_shapes(sabotage.SpoiledByRunning(eager(*specs), culprit, victim), specs) == {str(victim)}


@pytest.mark.parametrize(
    ("precision", "settings"),
    [("fp32", {}), ("bf16", {}), ("fp32", {"action_space": "midtrain", "history_length": 3, "num_steps": 100})],
)
@pytest.mark.slow
def test_whole_requests_pass_and_catch_a_prefill_that_hands_over_the_wrong_keys(build_spec_of, precision, settings):
    build = build_spec_of(precision, **settings)
    engine = eager(*build.specs)
    sound = compare_requests(build, engine, Observer(), run_here)
    assert sound.passed and (sound.error > 1e-4) == (precision == "bf16")
    broken = sabotage.Miscomputing(engine, lambda tensor: -tensor, lambda shape: shape.graph == "prefill")
    assert not compare_requests(build, broken, Observer(), run_here).passed


class WrongAfter(sabotage.Miscomputing):
    """The first call of `victim` after each call of `culprit` is wrong, `times` times at most."""

    def __init__(self, engine, fault, culprit, victim, times):
        super().__init__(engine, fault, lambda shape: self._is_wrong)
        self._culprit, self._victim, self.times, self._armed, self._is_wrong = culprit, victim, times, False, False

    def run(self, shape, feed):
        self._is_wrong = shape == self._victim and self._armed and self.times > 0
        self._armed = shape == self._culprit or (self._armed and shape != self._victim)
        self.times -= self._is_wrong
        return super().run(shape, feed)


@pytest.mark.parametrize(
    ("factor", "times", "passes"),
    [(0, 1, True), (0, 100, False), (float("nan"), 1, False), (5, 1, False)],
    ids=["chance", "recurring", "nan", "garbage"],
)
@pytest.mark.slow
def test_one_row_out_of_bounds_is_forgiven_only_if_it_is_plausible_and_does_not_recur(
    build_spec_of, factor, times, passes
):
    specs, victim = build_spec_of("bf16").specs[::2], Shape("denoise", 1, 32)
    engine = WrongAfter(eager(*specs), lambda tensor: tensor * factor, Shape("encode"), victim, times)
    assert failing_shapes(engine, specs) == (set() if passes else {str(victim)})
    assert engine.times < times
