"""Which kernels serve. Timings are made up here, since only a GPU has real ones."""

import json
import logging
import os
import time
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from evenstep_engines.backends import cuda, get_backend
from evenstep_engines.backends.base import Backend
from evenstep_engines.backends.torch import attention, with_its_kernels
from evenstep_engines.build_spec import make_build_spec
from evenstep_engines.cache.prune import list_items, prune
from evenstep_engines.family import open_family
from evenstep_engines.kernel_names import Sizes
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup import kernel_choice
from evenstep_engines.startup.kernel_choice import choice_path, kernels_in, reject_choice, with_chosen_kernels
from evenstep_engines.startup.kernel_trials import Trial, candidate_kernels, fastest, judged, run_trial
from evenstep_engines.startup.policy import load_policy
from evenstep_engines.worker import CallFailed, Worker
from evenstep_policy.cosmos3.checkpoint.synthetic import tiny_checkpoint
from evenstep_policy.errors import SettingsError
from tests.support.cases import TINY_EDGE, TOLERANCE, case, relative_error
from tests.support.denoise_feed import spec_and_feed, worst_distance

EXAMPLE = case("edge-small")
TINY = {"resolution": "32x32", "image_height": 32, "image_width": 32, "num_steps": 1}
SIZES = Sizes((1, 2), 600, 192, heads=4, key_value_heads=2, head_size=16, hidden_size=64, intermediate_size=128)
DEFAULT = Trial("attention", "masked", 1.0, 0.01)


@pytest.fixture
def timings(monkeypatch, caplog):
    """As on a GPU where cuDNN is fastest. The list gains an item whenever the kernels are timed."""
    timed = []

    def time_kernels(spec, backend):
        timed.append(spec)
        yield from (DEFAULT, Trial("attention", "cudnn", 0.5, 0.01))

    has_a_choice = kernel_choice._has_a_choice

    def on_a_gpu(build):
        with patch.object(Backend, "uses_gpu", True):
            return has_a_choice(build)

    monkeypatch.setattr(kernel_choice, "_has_a_choice", on_a_gpu)
    monkeypatch.setattr(kernel_choice, "time_kernels", time_kernels)
    caplog.set_level(logging.INFO)
    return timed


def build_of(cache, seed=0, settings=TINY, backend="torch", **options):
    checkpoint, options = tiny_checkpoint(seed), EngineOptions(backend, "bf16", cache, **options)
    return make_build_spec(open_family(checkpoint, settings), options, get_backend(backend), None)


def chosen(build, may_time=True):
    return kernels_in(with_chosen_kernels(build, Observer(), may_time))


@pytest.mark.parametrize("name", ["masked", "flash", "cudnn", "split", "flash3"])
def test_pinned_kernels_give_nvidias_answer_under_an_identity_of_their_own(name, engine_cache):
    options = EngineOptions("torch", "fp32", engine_cache, kernels=name)
    loaded = load_policy(EXAMPLE.checkpoint, EXAMPLE.settings, options, warm=False)
    actions = loaded.policy.infer(EXAMPLE.typed_observation, EXAMPLE.seed).actions
    assert relative_error(actions, EXAMPLE.expected["actions"]) <= TOLERANCE
    assert [each.get("kernels") for each in loaded.identities.values()] == [None, None, name.split(",")]
    assert type(loaded.graphs.engine.own.modules["denoise"].layers[0]).__name__ == "TokenMajorLayer"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernels": "quick"}, "need auto, stock, or some of masked"),
        ({"kernels": "flash,cudnn"}, "need at most one of"),
        ({"kernels": "flash,fused-rope"}, "need auto, stock, or some of"),
        ({"kernels": "lengths"}, "cannot use lengths: backend torch has masked"),
        ({"kernels": "fused-up"}, "cannot use fused-up: it needs a GPU"),
        ({"fp8_attention": True}, "cannot use fp8-attention: it needs --precision fp8"),
    ],
)
def test_kernels_that_cannot_run_are_refused(options, message, engine_cache):
    with pytest.raises(SettingsError, match=message):
        load_policy(TINY_EDGE, TINY, EngineOptions(cache_dir=engine_cache, **options), warm=False)


@pytest.mark.parametrize(
    ("others", "best"),
    [
        ([("flash", 0.99, 0.01)], ()),
        ([("flash", 0.5, 0.021)], ()),
        ([("flash", 0.8, 0.02), ("cudnn", None, None, "it crashed"), ("split", 0.9, 0.01)], ("flash",)),
    ],
)
def test_a_winner_is_clearly_faster_and_has_at_most_twice_the_error(others, best):
    trials = [DEFAULT, *(judged(Trial("attention", *each), DEFAULT) for each in others)]
    assert fastest(trials) == best
    assert fastest([*trials, Trial("up", "cublas", 9.0, 0.01), Trial("up", "fused-up", 8.0, 0.01)]) == (
        *best,
        "fused-up",
    )


@pytest.mark.parametrize("name", ["flash", "cudnn", "split", "flash3"])
def test_a_sound_attention_is_within_twice_the_defaults_error(name):
    default, trial = (run_trial("attention", each, SIZES, torch.bfloat16, None) for each in ("masked", name))
    assert 0 < default.error < 0.01 and judged(trial, default).problem is None


@pytest.mark.parametrize(
    ("shift", "factor", "problem"),
    [
        ([1, 0], 1, "its error"),
        ([0, -1], 1, "its error"),
        ([0, 0], 1.03, "its error"),
        ([0, 0], torch.nan, "it gave NaN"),
    ],
)
def test_an_attention_with_a_planted_fault_is_out(shift, factor, problem, monkeypatch):
    def faulty(queries, keys, values, lengths, tokens):
        return attention.masked(queries, keys, values, lengths + torch.tensor(shift)[: len(keys)], tokens) * factor

    monkeypatch.setattr(attention, "flash", faulty)
    default, trial = (run_trial("attention", each, SIZES, torch.bfloat16, None) for each in ("masked", "flash"))
    assert judged(trial, default).problem.startswith(problem)


def test_every_attention_is_a_candidate_unless_fp8_attention_settles_it():
    spec, backend = spec_and_feed(TINY_EDGE, "bf16")[0], get_backend("torch")
    every = {"attention": ["masked", "flash", "cudnn", "split", "flash3"]}
    assert candidate_kernels(spec, backend) == every == candidate_kernels(replace(spec, kernels=("cudnn",)), backend)
    assert candidate_kernels(replace(spec, kernels=("flash3", "fp8-attention")), backend) == {}


def test_a_worker_that_fails_costs_only_that_call():
    with closing(Worker()) as worker:
        first = worker.call(os.getpid)
        assert worker.call(os.getpid) == first != os.getpid()
        for seconds, call, message in (
            (None, (os._exit, 3), "crashed"),
            (0.1, (time.sleep, 600), "took more than"),
            (None, (int, "x"), "ValueError"),
        ):
            with pytest.raises(CallFailed, match=message):
                worker.call(*call, seconds=seconds)
        assert worker.call(os.getpid) != first


def test_the_choice_holds_for_other_weights_but_not_for_other_sizes_or_drivers(tmp_path, timings, monkeypatch):
    assert chosen(build_of(tmp_path)) == ("cudnn",)
    assert chosen(build_of(tmp_path, seed=1)) == ("cudnn",) and len(timings) == 1
    larger = {"resolution": "64x64", "image_height": 64, "image_width": 64}
    assert chosen(build_of(tmp_path, settings=larger), may_time=False) == ()
    monkeypatch.setattr(cuda, "driver_version", lambda: "999.1")
    assert chosen(build_of(tmp_path), may_time=False) == ()


@pytest.mark.parametrize("options", [{"kernels": "stock"}, {"build": False}, {"backend": "torch-uncompiled"}])
def test_these_options_time_nothing(options, tmp_path, timings):
    build = build_of(tmp_path, **options)
    assert with_chosen_kernels(build, Observer(), may_time=True) is build and not timings


def test_a_cache_that_cannot_store_the_choice_times_nothing(tmp_path, timings, caplog):
    (tmp_path / "kernels").touch()
    assert chosen(build_of(tmp_path)) == () and not timings and "using the default kernels" in caplog.text


def test_nothing_is_stored_if_the_default_kernel_fails(tmp_path, timings, monkeypatch):
    trials = [Trial("attention", "masked", problem="out of memory"), Trial("attention", "cudnn", 0.5, 0.01)]
    monkeypatch.setattr(kernel_choice, "time_kernels", lambda *_: (trial for trial in trials))
    assert chosen(build := build_of(tmp_path)) == () and not choice_path(build).exists()


def test_a_rejection_holds_only_for_the_policy_that_failed(tmp_path, timings):
    base = build_of(tmp_path)
    assert chosen(base)
    reject_choice(base, "it failed the gate")
    assert with_chosen_kernels(base, Observer(), may_time=True) is base
    assert chosen(build_of(tmp_path, seed=1)) == ("cudnn",) and len(timings) == 1


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("{", "", "it is damaged"),
        ('"rejected": {}', '"rejected": 1', "it is damaged"),
        ('"version": 2', '"version": 3', "it has version 3"),
        ('"kernels": "cudnn"', '"kernels": "lengths"', "lengths cannot run here"),
    ],
)
def test_an_unusable_choice_is_made_again(old, new, reason, tmp_path, timings, caplog):
    chosen(build := build_of(tmp_path))
    choice_path(build).write_text(choice_path(build).read_text().replace(old, new))
    assert chosen(build) == ("cudnn",) and len(timings) == 2 and caplog.text.count(reason) == 1


def test_a_choice_of_version_1_is_made_again_and_both_can_be_pruned(tmp_path, timings, caplog):
    build, old = build_of(tmp_path), tmp_path / "kernels" / f"{'a' * 20}.json"
    old.parent.mkdir()
    released = {"identities": build.identities, "driver": None, "kernels": "flash,fused-adds", "trials": []}
    old.write_text(json.dumps({"version": 1} | released))
    assert chosen(build) == ("cudnn",) and f"{old}: version 1 timed other kernels" in caplog.text
    assert list_items(tmp_path) == [] == list(prune(tmp_path))
    assert {item.path for item, _ in prune(tmp_path, everything=True)} == {old, choice_path(build)}


def test_chosen_kernels_serve_until_they_fail_the_gate_whatever_parity_says(tmp_path, timings, monkeypatch, caplog):
    def start(cache, warm=True):
        options = EngineOptions("torch", "bf16", cache, max_rows=1, prompt_buckets=(256,), parity="warn")
        loaded = load_policy(TINY_EDGE, TINY, options, warm=warm)
        return loaded.identities["denoise"].get("kernels"), loaded.fingerprint

    stock, faster = start(tmp_path / "sound", warm=False), start(tmp_path / "sound")
    assert (stock[0], faster[0]) == (None, ["cudnn"]) and faster[1] != stock[1]
    monkeypatch.setattr(attention, "cudnn", lambda *inputs: -attention.masked(*inputs))
    assert start(tmp_path / "broken") == stock == start(tmp_path / "broken", warm=False)
    assert caplog.text.count("FALLING BACK") == 1 and "which failed with this policy" in caplog.text


def test_pruning_and_trimming_work_on_reformed_layers(engine_cache):
    options = EngineOptions("torch", "fp32", engine_cache, keep_tokens=1.0, trim_last_layer=True)
    policy = load_policy(TINY_EDGE, EXAMPLE.settings, replace(options, kernels="cudnn"), warm=False).policy
    actions = policy.infer(EXAMPLE.typed_observation, EXAMPLE.seed).actions
    assert relative_error(actions, EXAMPLE.expected["actions"]) <= TOLERANCE


def test_fp8_attention_rounds_more_and_still_follows_the_lengths():
    spec, feed = spec_and_feed(TINY_EDGE)
    rounded = with_its_kernels(replace(spec, kernels=("flash3", "fp8-attention")), spec.module())
    error = worst_distance(spec.module(), rounded, feed)
    longer = feed | {"valid_length": (feed["valid_length"] + 1).clamp(max=21)}
    assert 1e-3 < error < 0.5 * worst_distance(spec.module(), lambda _: rounded(longer), feed)
