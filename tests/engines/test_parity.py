"""The gate passes sound engines and catches those broken on purpose."""

import json
from dataclasses import replace

import pytest
import torch

from evenstep_engines.backends import get_backend
from evenstep_engines.events import Observer, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.parity.compare import compare
from evenstep_engines.parity.probes import planned_calls
from evenstep_engines.parity.verdict import Check, Verdict, read_verdict, write_verdict
from evenstep_engines.recipe import chosen_settings, make_recipe
from evenstep_engines.startup import load_policy
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.model import fp8
from evenstep_policy.model.tower import Tower
from tests.support import sabotage
from tests.support.cases import TINY_EDGE, TINY_NANO

SMALL = {"resolution": "128x96", "image_height": 96, "image_width": 128}


@pytest.fixture
def spec_of(engine_cache):
    def spec_of(graph, precision, path=TINY_EDGE, buckets=(32,)):
        checkpoint = open_checkpoint(path)
        options = EngineOptions("torch", precision, engine_cache, max_rows=2, prompt_buckets=buckets)
        recipe = make_recipe(checkpoint, chosen_settings(checkpoint, SMALL), options, get_backend("torch"), None)
        return next(spec for spec in recipe.specs if spec.graph == graph)

    return spec_of


def eager(spec):
    return get_backend("torch").load([(spec, None)])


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
    assert [check.shape for check in verdict.checks if not check.passed] == ["denoise 2x32", "denoise 2x256"]


@pytest.mark.parametrize("fault", [None, sabotage.mask_ignored, sabotage.length_one_short, sabotage.length_one_long])
def test_the_wider_fp8_limits_still_tell_sound_from_broken(spec_of, fault):
    spec = spec_of("denoise", "bf16")
    spec = replace(spec, scales=dict.fromkeys(fp8.layer_paths(spec.checkpoint.config.num_hidden_layers), 2.0**-4))
    assert judge(sabotage.Sabotaged(eager(spec), fault or dict), spec).passed == (fault is None)


class Drifted:
    """The same model a little further along in training."""

    files = {}

    def __init__(self, weights):
        self._weights = weights

    def read(self, name):
        tensor = self._weights.read(name).float()
        return tensor * (1 + 0.1 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("graph", ["encode", "prefill", "denoise"])
def test_stale_weights_fail(spec_of, graph, precision):
    spec = spec_of(graph, precision)
    stale = replace(spec.checkpoint, transformer=Drifted(spec.checkpoint.transformer), vae=Drifted(spec.checkpoint.vae))
    assert not judge(eager(replace(spec, checkpoint=stale)), spec).passed


def test_the_reference_never_holds_a_whole_tower(spec_of, monkeypatch):
    spec, held = spec_of("denoise", "fp32"), []
    engine, construct = eager(spec), Tower.__init__
    monkeypatch.setattr(Tower, "__init__", lambda self, *rest: (construct(self, *rest), held.append(self.layers))[0])
    judge(engine, spec)
    assert [len(layers) for layers in held] == [0]


def test_a_second_start_runs_each_shape_once_and_nothing_else(tmp_path, monkeypatch):
    options = EngineOptions("torch", "bf16", tmp_path, max_rows=1, prompt_buckets=(256,))
    first = load_policy(TINY_EDGE, SMALL, options)
    runs, engine = [], type(first.graphs.engine)
    run = engine.run
    monkeypatch.setattr(engine, "run", lambda self, shape, feed: runs.append(shape) or run(self, shape, feed))
    second = load_policy(TINY_EDGE, SMALL, options)
    assert runs == second.graphs.plan.shapes()
    assert second.verdicts == first.verdicts and set(first.verdicts) == {"encode", "prefill", "denoise"}


def test_only_a_whole_verdict_of_this_identity_and_version_is_trusted(tmp_path):
    path, identity = tmp_path / "verdict.json", {"weights": "a"}
    verdict = Verdict([Check("encode", "image", [], float("inf"), 0.1)])
    write_verdict(path, identity, verdict)
    assert read_verdict(path, identity) == verdict and not verdict.passed
    assert read_verdict(path, {"weights": "b"}) is None
    stored = json.loads(path.read_text())
    for text in (
        "",
        "[]",
        path.read_text()[:-9],
        *(json.dumps(stored | bad) for bad in ({"version": 0}, {"checks": []})),
    ):
        path.write_text(text)
        assert read_verdict(path, identity) is None
