"""The cache as users meet it: `evenstep cache`, and `evenstep serve` on real engines."""

import json
import os
import shutil
import time

import pytest

from evenstep_engines import store
from evenstep_engines.cache.verdict import VERDICT_FILE, Check, Verdict, write_verdict
from evenstep_engines.options import EngineOptions
from tests.support.cases import TINY_EDGE
from tests.support.server import Server, run_evenstep
from tests.support.toy_cache import IDENTITY, TOY_BACKEND, fetch, flip_byte, toy_spec

pytestmark = pytest.mark.slow


def cache_command(folder, *arguments):
    done = run_evenstep("cache", *arguments, "--cache-dir", folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


def age(path, days):
    os.utime(path / "manifest.json", (time.time() - days * 86400,) * 2)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A cache with one of everything, by nickname."""
    monkeypatch.syspath_prepend(TOY_BACKEND)
    paths = {}
    for nickname, days, changes, error in (
        ("superseded", 9, {}, None),
        ("current", 5, {"weights": "second"}, 0.5),
        ("failed", 1, {"weights": "third"}, 2.0),
        ("other precision", 20, {"precision": "fp16"}, None),
        ("damaged", 0, {"weights": "fourth"}, None),
        ("newer", 50, {"weights": "fifth"}, None),
    ):
        paths[nickname] = path = fetch(tmp_path, toy_spec("robot\x1b[2J"), **changes)[0].path
        if error:
            write_verdict(path / VERDICT_FILE, IDENTITY | changes, Verdict([Check("encode", "one", [1], error, 1.0)]))
        if nickname == "newer":
            (path / "manifest.json").write_text('{"version": 2}')
        age(path, days)
    flip_byte(paths["damaged"] / "engine.bin")
    paths["draft"] = store.new_draft(paths["current"])
    paths["draft"].mkdir()
    return paths


def remaining(stored):
    return {nickname for nickname, path in stored.items() if path.exists()}


def test_list_shows_each_state_and_verdict(tmp_path, stored):
    records = {record["name"]: record for record in json.loads(cache_command(tmp_path, "list", "--json"))["entries"]}
    assert {name: (records[path.name]["state"], records[path.name]["parity"]) for name, path in stored.items()} == {
        "superseded": ("superseded", "unverified"),
        "current": ("ok", "passed"),
        "failed": ("ok", "failed"),
        "other precision": ("ok", "unverified"),
        "damaged": ("damaged", "unverified"),
        "newer": ("newer", "unverified"),
        "draft": ("draft", "unverified"),
    }
    assert records[stored["superseded"].name]["identity"] == IDENTITY
    done = run_evenstep("cache", "list", env={"EVENSTEP_CACHE_DIR": str(tmp_path), "PYTHONPROFILEIMPORTTIME": "1"})
    assert all(path.name in done.stdout for path in stored.values())
    assert "engine.bin does not match its checksum" in done.stdout and "robot\\x1b[2J" in done.stdout
    assert "evenstep_engines.cache.prune" in done.stderr and " torch\n" not in done.stderr


def test_prune_removes_more_with_each_flag_and_only_its_own(tmp_path, stored):
    foreign = [tmp_path / name / "notes.txt" for name in ("", "engines", "engines/mine", "digests", "elsewhere")]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    link, note = tmp_path / "engines" / f"toy-encode-{'0' * 20}", tmp_path / "digests" / ("a" * 64)
    link.symlink_to(tmp_path / "elsewhere")
    note.touch()

    assert cache_command(tmp_path, "prune", "--all", "--dry-run").count("would remove") == len(stored) + 1
    assert remaining(stored) == set(stored)
    cache_command(tmp_path, "prune")
    assert remaining(stored) == {"current", "failed", "other precision", "newer"}
    cache_command(tmp_path, "prune", "--older-than", "7")
    assert remaining(stored) == {"current", "failed", "newer"} and note.exists()
    assert f"{stored['newer'].name} (newer" in cache_command(tmp_path, "prune", "--all")
    assert not remaining(stored) and not note.exists()
    assert all(path.exists() for path in (*foreign, link))


def test_prune_spares_what_is_locked_and_what_was_rolled_back_to(tmp_path, stored):
    fetch(tmp_path)
    with store.lock_of(stored["current"]):
        assert cache_command(tmp_path, "prune").count("another process is using it") == 2
    assert remaining(stored) == set(stored) - {"failed", "damaged"}


def test_a_missing_cache_is_empty_and_a_bad_age_is_refused(tmp_path):
    assert cache_command(tmp_path / "none", "prune", "--all") == "freed 0.0 MiB\n"
    done = run_evenstep("cache", "prune", "--older-than", "-1", "--cache-dir", tmp_path / "none")
    assert done.returncode == 1 and done.stderr.startswith("error: --older-than: got -1.0")
    assert not list(tmp_path.iterdir())


def test_serve_counts_a_flipped_byte_and_no_build_refuses_it(tmp_path, engine_cache):
    from evenstep_engines.startup.policy import build_engines

    for entry in build_engines(TINY_EDGE, {}, EngineOptions("onnxruntime", cache_dir=engine_cache)):
        shutil.copytree(entry.path, tmp_path / "engines" / entry.path.name, ignore=shutil.ignore_patterns("verdict.*"))
    flip_byte(next(tmp_path.glob("engines/*-encode-*/model.onnx.data")))
    flags = ["--checkpoint", TINY_EDGE, "--backend", "onnxruntime", "--cache-dir", tmp_path]

    refused = run_evenstep("serve", *flags, "--no-build")
    assert refused.returncode == 1 and "Traceback" not in refused.stderr
    assert "error: --no-build" in refused.stderr and "model.onnx.data does not match its checksum" in refused.stderr

    with Server(*flags, wait_ready=False) as server:
        server.wait_for_log("building engines: 3 of 3")
        metrics = server.metrics()
    assert metrics.total("evenstep_engine_rebuilds_total", graph="encode", reason="damaged") == 1
    assert metrics.total("evenstep_engine_rebuilds_total") == metrics.total("evenstep_engine_builds_total") == 1
