"""Builds that fail or cannot fit: which are remembered, which are tried again, and what is refused beforehand."""

import json
import shutil
from types import SimpleNamespace

import pytest

from evenstep_engines import memory
from evenstep_engines.cache import failed_builds, prune
from evenstep_engines.cache.build_process import BuildError
from evenstep_engines.cosmos3.graphs import graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.errors import CacheError, EngineError
from evenstep_policy.cosmos3.checkpoint.synthetic import synthetic_checkpoint
from evenstep_policy.cosmos3.policy import policy_geometry
from tests.support.server import run_evenstep
from tests.support.toy_cache import IDENTITY, TOY_BACKEND, fetch, toy_spec

GIB = 2**30


@pytest.fixture(autouse=True)
def toy_backend(monkeypatch):
    monkeypatch.syspath_prepend(TOY_BACKEND)


def fail(cache, fault, **changes):
    with pytest.raises(BuildError) as raised:
        fetch(cache, toy_spec(fault=fault), **changes)
    assert "remembered" not in str(raised.value)


def edit_note(cache, **changes):
    path = failed_builds.note_path(cache, IDENTITY)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(("fault", "cause"), [("error", "unsupported layer"), ("crash", "the builder crashed")])
def test_a_failed_build_is_repeated_only_when_asked(tmp_path, fault, cause):
    fail(tmp_path, fault)
    for may_build in (True, False):
        with pytest.raises(BuildError, match=f"{cause} .remembered.*`evenstep build`"):
            fetch(tmp_path, may_build=may_build)  # which would succeed if it were tried
    assert fetch(tmp_path, weights="second")[0].fresh
    assert fetch(tmp_path, retry_failed=True)[0].fresh
    assert not list((tmp_path / "failures").iterdir())


@pytest.mark.parametrize("fault", ["stopped", "missing file", "missing package"])
def test_a_failure_that_says_nothing_of_the_engine_is_forgotten(tmp_path, fault):
    fail(tmp_path, fault)
    assert fetch(tmp_path)[0].fresh


@pytest.mark.parametrize("fault", ["killed", "out of memory"])
def test_a_build_that_ran_out_of_memory_waits_for_more(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(memory, "available_host_bytes", lambda: 10 * GIB)
    fail(tmp_path, fault)
    monkeypatch.setattr(memory, "available_host_bytes", lambda: 10.5 * GIB)
    with pytest.raises(BuildError, match="remembered.*more memory free"):
        fetch(tmp_path)
    monkeypatch.setattr(memory, "available_host_bytes", lambda: 12 * GIB)
    assert fetch(tmp_path)[0].fresh


@pytest.mark.parametrize(
    "changes", [{"failed_at": 0}, {"tools": {"torch": "1"}}, {"version": 2}, {"free_bytes": "much"}, {"identity": 3}]
)
def test_an_old_or_unreadable_note_costs_one_more_try(tmp_path, monkeypatch, changes):
    monkeypatch.setattr(memory, "available_host_bytes", lambda: 10 * GIB)
    fail(tmp_path, "killed")
    edit_note(tmp_path, **changes)
    assert fetch(tmp_path)[0].fresh


@pytest.mark.slow
def test_list_shows_a_failure_and_prune_keeps_it_unless_it_is_old(tmp_path):
    fail(tmp_path, "error")
    [record] = json.loads(run_evenstep("cache", "list", "--json", "--cache-dir", tmp_path).stdout)["entries"]
    assert (record["state"], record["identity"], record["source"]) == ("failed", IDENTITY, "robot")
    assert "unsupported layer" in record["problem"]
    assert not list(prune.prune(tmp_path, unused_seconds=3600))
    assert [(item.state, gone) for item, gone in prune.prune(tmp_path, unused_seconds=0)] == [("failed", True)]
    assert fetch(tmp_path)[0].fresh


def test_the_plainer_engine_neither_replaces_nor_supersedes_the_first(tmp_path):
    fetch(tmp_path)
    assert fetch(tmp_path, backend_version="toy 1, opset 20")[1] == ["built"]
    assert [item.state for item in prune.list_items(tmp_path)] == ["ok", "ok"]


def test_a_build_that_cannot_fit_is_refused_with_what_it_needs(tmp_path, monkeypatch):
    nano = synthetic_checkpoint("nano")
    spec = graph_spec("prefill", nano, policy_geometry(nano.config, nano.resolve_settings({})), Cosmos3Plan(), "bf16")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5 * GIB))
    monkeypatch.setattr(memory, "available_host_bytes", lambda: 16 * GIB)
    with pytest.raises(EngineError, match=r"prefill engine .* about \d\d\.\d GiB of host memory, and 16.0 GiB is free"):
        fetch(tmp_path, spec, backend="tensorrt")
    monkeypatch.setattr(memory, "available_host_bytes", lambda: 100 * GIB)
    with pytest.raises(CacheError, match=r"needs about \d\d\.\d GiB in .*, and 5.0 GiB is free"):
        fetch(tmp_path, spec, backend="tensorrt")
    assert not prune.list_items(tmp_path)
