"""`bench` and `capacity` with a π0.5 policy."""

import pytest

from evenstep_policy.errors import SettingsError
from evenstep_policy.graphs import Shape
from tests.support import pi05
from tests.support.commands import json_of, run_here

FLAGS = ("--checkpoint", pi05.SO101, "--backend", "torch", "--num-steps", 2, "--max-rows", 1, "--conditioning-fps", 30)


@pytest.mark.slow
def test_the_table_that_bench_saves_gives_its_capacity(tmp_path):
    flags, table = (*FLAGS, "--cache-dir", tmp_path), tmp_path / "costs.json"
    report = json_of("bench", *flags, "--repeats", 1, "--clients", 2, "--parts", "latency,throughput", "--save", table)
    assert report["overhead"]["graph_calls"] == 3 and report["throughput"][0]["clients"] == 2
    medians = {Shape(**row["shape"]): row["median_s"] for row in report["costs"]["rows"]}
    bucket = report["policy"]["prompt_buckets"][0]
    calls = Shape("encode", 2), Shape("prefill", 1, bucket), Shape("denoise", 1, bucket)
    answer = json_of("capacity", *flags, "--costs", table, "--prompt", "lift")
    assert answer["request_s"] == pytest.approx(sum(map(medians.get, calls)))


@pytest.mark.slow
def test_by_default_it_runs_the_parts_that_apply(tmp_path):
    report = json_of("bench", *FLAGS, "--cache-dir", tmp_path, "--repeats", 1, "--clients", 1)
    assert report.keys() >= {"latency", "throughput", "overhead"} and report.keys().isdisjoint({"prompts", "floor"})


@pytest.mark.parametrize("choice", ["--parts floor", "--parts prompts", "--parts scaling", "--against diffusers"])
def test_what_needs_cosmos3_is_refused_by_name(choice):
    with pytest.raises(SettingsError, match=f"{choice.removesuffix(' diffusers')} needs a Cosmos3 checkpoint"):
        run_here("bench", *FLAGS, *choice.split())
