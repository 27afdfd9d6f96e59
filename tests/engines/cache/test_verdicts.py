"""When a stored verdict is trusted, and what the log says when it is not."""

import json
import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest

from evenstep_engines.build_spec import BuildSpec
from evenstep_engines.cache.verdict import Check, Verdict, open_verdicts, read_verdict, write_verdict
from evenstep_engines.errors import ParityError
from evenstep_engines.options import EngineOptions
from evenstep_engines.parity import gate
from evenstep_engines.startup.policy import load_policy
from tests.support.cases import ROOT, TINY_EDGE

SMALL = {"resolution": "128x96", "image_height": 96, "image_width": 128, "action_chunk_size": 8}
PASSED, FAILED = (Verdict([Check("encode", "image", [], error, 0.1)]) for error in (0.01, float("inf")))


@pytest.mark.slow
def test_a_second_start_measures_nothing_and_new_settings_only_the_requests(tmp_path, monkeypatch):
    options = EngineOptions("torch", "bf16", tmp_path, max_rows=1, prompt_buckets=(256,))
    first = load_policy(TINY_EDGE, SMALL, options)
    monkeypatch.delattr(gate, "compare_graphs")
    unguided = load_policy(TINY_EDGE, SMALL | {"guidance": 1}, options, warm=False)
    assert 0 < unguided.verdicts["denoise"].actions.error != first.verdicts["denoise"].actions.error

    runs, engine = [], type(first.graphs.engine)
    run = engine.run
    monkeypatch.setattr(engine, "run", lambda self, shape, feed: runs.append(shape) or run(self, shape, feed))
    second = load_policy(TINY_EDGE, SMALL, options)
    assert set(runs) == set(second.graphs.plan.shapes()) and len(runs) == len(set(runs))
    assert second.verdicts == first.verdicts and set(first.verdicts) == {"encode", "prefill", "denoise"}


@pytest.mark.slow
def test_a_new_bucket_inside_an_engines_range_is_checked(tmp_path):
    def load(*buckets):
        options = EngineOptions("torch", "bf16", tmp_path, max_rows=1, prompt_buckets=buckets)
        return load_policy(TINY_EDGE, SMALL, options, warm=False)

    before, after = load(512, 1024), load(512, 768, 1024)
    assert before.identities == after.identities
    assert any("768" in check.shape for check in after.verdicts["denoise"].checks)


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    """Judges two engines on a GPU, and returns (whether they were measured, the log)."""
    caplog.set_level(logging.INFO)
    engine = SimpleNamespace(device=SimpleNamespace(type="cuda", index=0))

    def start(driver="580.65", denoise="a"):
        identities, measured = {"prefill": {"graph": "prefill"}, "denoise": {"weights": denoise}}, []
        monkeypatch.setattr(gate.cuda, "driver_version", lambda: driver)
        monkeypatch.setattr(gate, "compare_graphs", lambda *_: measured.append(1) or dict.fromkeys(identities, PASSED))
        caplog.clear()
        entries = [SimpleNamespace(graph="prefill", path=tmp_path / "prefill", identity=identities["prefill"])]
        build = SimpleNamespace(options=EngineOptions(cache_dir=tmp_path), specs=[], identities=identities)
        gate.judge(build, engine, entries, None, None)
        return bool(measured), caplog.text

    assert start() == (True, "")
    assert start() == (False, "")
    return start


def test_a_verdict_does_not_outlive_its_driver(start):
    measured, log = start(driver="590.44")
    assert measured and "verifying the denoise engine again: the driver changed from 580.65 to 590.44" in log
    assert start(driver="590.44") == (False, "")


def test_rebuilding_one_engine_has_the_others_measured_again(start, tmp_path):
    (tmp_path / "prefill/verdict.json").unlink()
    measured, log = start()
    assert measured and "verifying the denoise engine again: it shares memory with the prefill engine" in log


def test_an_engine_is_measured_once_beside_each_set_of_others(start):
    measured, log = start(denoise="b")
    assert measured and "verifying the prefill engine again: it has not been checked together with" in log
    assert start(denoise="a") == start(denoise="b") == (False, "")


def test_every_released_verdict_parses_and_is_outdated():
    paths = list((ROOT / "tests/data/released/0258285/cache").glob("**/verdict*.json"))
    paths += (ROOT / "tests/data/released/0258285/cache/verdicts").iterdir()
    assert len(paths) == 6
    for path in paths:
        file, written = open_verdicts(path), json.loads(path.read_text())
        assert [check.error for check in file.verdicts[""].checks] == [check["error"] for check in written["checks"]]
        assert "has version 1" in file.outdated(written["identity"], None)


def test_only_a_whole_verdict_of_this_identity_and_version_is_trusted(tmp_path):
    path, identity = tmp_path / "verdict.json", {"weights": "a"}
    write_verdict(path, identity, FAILED)
    assert read_verdict(path, identity) == FAILED and not FAILED.passed
    assert read_verdict(path, {"weights": "b"}) is None
    stored, changes = json.loads(path.read_text()), ({"version": 0}, {"contexts": {}}, {"contexts": {"": []}})
    for text in ("", "[]", path.read_text()[:-9], *(json.dumps(stored | change) for change in changes)):
        path.write_text(text)
        assert read_verdict(path, identity) is None


def test_a_failure_is_fatal_unless_the_user_asked_for_a_warning(caplog):
    build = BuildSpec(EngineOptions(), SimpleNamespace(name="torch"), [])
    verdicts = {"encode": FAILED, "prefill": PASSED, "denoise": FAILED}
    with pytest.raises(ParityError, match="encode engine failed"):
        gate.require_passed(build, verdicts)
    gate.require_passed(replace(build, options=EngineOptions(parity="warn")), verdicts)
    assert [record.levelname for record in caplog.records] == ["ERROR"] * 2
