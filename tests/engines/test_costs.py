"""The cost table: what it holds, what is refused, and what `capacity` makes of it."""

import copy
import json
import math
from dataclasses import replace

import pytest

from evenstep_engines.costs import measure_costs, read_costs, write_costs
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.errors import SettingsError
from evenstep_policy.graphs import Shape
from evenstep_service.bench.capacity import Capacity, capacity
from tests.support.cases import TINY_EDGE, TINY_NANO, case
from tests.support.server import QUICK_TORCH, run_evenstep

EXAMPLE = case("edge-small")
OPTIONS = EngineOptions("torch", max_rows=2, prompt_buckets=(256,))


@pytest.fixture(scope="module")
def loaded(engine_cache):
    return load_policy(TINY_EDGE, EXAMPLE.settings, replace(OPTIONS, cache_dir=engine_cache))


@pytest.fixture(scope="module")
def table(loaded):
    return measure_costs(loaded.graphs, loaded.identities, 3, Observer())


def read(loaded, path):
    return read_costs(path, loaded.identities, loaded.graphs.plan.shapes()).seconds


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_holds_the_median_of_every_planned_shape(loaded, table, tmp_path, encoding):
    write_costs(path := tmp_path / "costs.json", table)
    path.write_text(path.read_text().replace("\n", "\r\n"), encoding)
    medians = [sorted(row["samples_s"])[1] for row in table["rows"]]
    assert read(loaded, path) == dict(zip(loaded.graphs.plan.shapes(), medians, strict=True))
    assert {row["timing"] for row in table["rows"]} == {"wall_clock"}


def last_row(**changes):
    return lambda table: table["rows"][-1].update(changes)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda table: table.update(version=2), "version 2"),
        (lambda table: table.update(rows=None), "no list of rows"),
        (lambda table: table["rows"].pop(), "missing the row for denoise 1x4098"),
        (lambda table: table["rows"].append(table["rows"][0]), "duplicate rows for encode"),
        (lambda table: table["rows"][-1]["identity"].update(precision="bf16"), "identity: precision was 'bf16'"),
        (lambda table: table["rows"][-1]["identity"].update(threads=999), "identity: threads was 999"),
        (lambda table: table["rows"][-1]["shape"].update(rows=9), "not a planned shape"),
        (last_row(identity=None), "without a known graph or an identity"),
        (last_row(timing="cuda_events"), "mixed timing methods"),
        (last_row(timing="guess"), "timing 'guess'"),
        (last_row(samples_s=[]), "no samples"),
        (last_row(samples_s=[1, 2, 3], median_s=3), "not the median"),
        *((last_row(samples_s=[1, 1, bad], median_s=1), "positive and finite") for bad in (0, -1, math.nan, math.inf)),
        *((last_row(median_s=bad), "positive and finite") for bad in (0, math.nan, "1", None, True, 10**400)),
    ],
)
def test_a_doubtful_table_is_refused_with_the_reason(loaded, table, tmp_path, damage, reason):
    damage(table := copy.deepcopy(table))
    write_costs(tmp_path / "costs.json", table)
    with pytest.raises(SettingsError, match=reason):
        read(loaded, tmp_path / "costs.json")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "capacity"])
def test_commands_refuse_the_table_of_other_weights(table, tmp_path, engine_cache, command):
    write_costs(path := tmp_path / "costs.json", table)
    flags = ["--checkpoint", TINY_NANO, *QUICK_TORCH, *EXAMPLE.flags, "--cache-dir", engine_cache, "--costs", path]
    done = run_evenstep(command, *flags)
    assert done.returncode == 1 and "has another identity: weights was" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_capacity_adds_up_the_calls_of_a_request(table, tmp_path, engine_cache):
    for row in (table := copy.deepcopy(table))["rows"]:
        row.update(samples_s=[0.01 * row["shape"]["rows"]], median_s=0.01 * row["shape"]["rows"])
    write_costs(path := tmp_path / "costs.json", table)
    flags = ["--checkpoint", TINY_EDGE, *QUICK_TORCH, *EXAMPLE.flags, "--cache-dir", engine_cache, "--costs", path]
    question = ["--replan-hz", 1, "--deadline-ms", 250, "--robots", 13, "--preset", "two-step", "--json"]
    answer = json.loads(run_evenstep("capacity", *flags, *question, "--headroom", 0).stdout)
    assert answer["request_s"] == pytest.approx(0.04)  # the image, a guided step and a plain one
    assert (answer["robots"], answer["replicas"]) == (6, 3)


def test_capacity_counts_batching_only_where_it_is_faster_and_no_robot_if_one_request_is_too_slow():
    one, two = Shape("denoise", 1, 32), Shape("denoise", 2, 32)
    assert capacity([one], {one: 0.25, two: 0.25}, 0.5, 1) == Capacity(0.25, 0.125, 8, 8)
    assert capacity([one], {one: 0.25, two: 0.75}, 0.5, 1) == Capacity(0.25, 0.25, 4, 8)
    assert capacity([one], {one: 0.25, two: 0.25}, 0.5, 0.2).robots == 0
    assert capacity([one], {one: 0.25, two: 0.75}, 0.5, 1, headroom=0.25) == Capacity(0.25, 0.25, 3, 6)
