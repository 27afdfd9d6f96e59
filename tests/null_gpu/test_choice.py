"""The kernels' trials in a real worker, with CUDA graphs. Every time and error is zero here."""

import json

from evenstep_engines.backends import get_backend
from evenstep_engines.build_spec import make_build_spec
from evenstep_engines.family import open_family
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup import kernel_trials
from evenstep_engines.startup.kernel_choice import choice_path, with_chosen_kernels
from evenstep_policy.cosmos3.checkpoint.synthetic import synthetic_checkpoint
from tests.null_gpu import card


def edge(cache):
    checkpoint, options = synthetic_checkpoint("edge"), EngineOptions("torch", cache_dir=cache)
    return make_build_spec(open_family(checkpoint, {}), options, get_backend("torch"), None)


def test_every_candidate_is_captured_at_edges_sizes_and_a_tie_keeps_the_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("NULL_GPU_COUNTERS", str(tmp_path / "counters"))
    build = edge(tmp_path)
    assert with_chosen_kernels(build, Observer(), may_time=True) is build
    stored = json.loads(choice_path(build).read_text())
    outcomes = {trial["name"]: trial["problem"] for trial in stored["trials"]}
    assert outcomes == dict.fromkeys(["masked", "flash", "cudnn", "split", "cublas", "fused-up"])
    assert stored["kernels"] == "stock" and stored["conditions"]["sizes"]["tokens"] == 3093
    counts = card.counts(tmp_path / "counters")
    assert counts.captures == 2 * len(outcomes) and not counts.illegal_calls


def test_a_candidate_that_fails_costs_only_itself(tmp_path, monkeypatch):
    names = ["masked", "flash3", "flash"]  # FlashAttention-3 is not installed
    monkeypatch.setattr(kernel_trials, "candidate_kernels", lambda *_: {"attention": names})
    build = edge(tmp_path)
    masked, flash3, flash = kernel_trials.time_kernels(build.specs[2], build.backend)
    assert masked.problem is None is flash.problem and "ModuleNotFoundError" in flash3.problem
