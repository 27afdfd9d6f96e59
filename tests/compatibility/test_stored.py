"""Today's commands open each release's recording and cache."""

import hashlib
import json
import re

import pytest

from tests.compatibility.released import (
    FIRST,
    FLAGS,
    LATEST,
    MAY_CHANGE,
    copy_of_cache,
    each_release,
    evenstep,
    json_from,
    read_recording,
    released_digest,
    stored,
)
from tests.support.cases import TINY_EDGE

pytestmark = each_release

ENGINES = sorted(path.name for path in (FIRST / "cache/engines").iterdir())  # the same in each release
REQUEST_IDS = {
    FIRST: ["30179ffc1651317e", "1c68441da341a6f6", "d6ac892540be6c7b", "9a9cef10318c64b4"],
    LATEST: ["fd3ced13a7034b64", "19544702af98f09d", "21412f018e3e8c47", "62d6b5a3b7bd9972"],
}
ENCODER_BYTES = {FIRST: 387561, LATEST: 395678}


@pytest.fixture
def cache(release, tmp_path):
    """The stored cache, with a few bytes and their checksums in place of the engine files that were left out."""
    folder = copy_of_cache(release, tmp_path)
    for path in folder.glob("engines/*/manifest.json"):
        manifest = json.loads(path.read_text())
        for name, file in manifest["files"].items():
            path.with_name(name).write_bytes(b"engine")
            file |= {"size_bytes": 6, "sha256": hashlib.sha256(b"engine").hexdigest()}
        path.write_text(json.dumps(manifest))
    return folder


def build(cache, *flags):
    return evenstep("build", "--checkpoint", TINY_EDGE, *FLAGS, "--cache-dir", cache, *flags)


def test_the_recording_parses_with_todays_messages(release):
    policy, requests = read_recording(release / "recording.mcap")
    for message in (policy, *requests):
        whole = message.ByteSize()
        message.DiscardUnknownFields()
        assert message.ByteSize() == whole
    assert (policy.checkpoint, policy.max_rows, policy.prompt_buckets) == ("/models/tiny-edge", 1, [256, 4098])
    prompts = [each.request.observation.prompt for each in requests]
    assert prompts == ["lift it", "three views", "a PNG", "through OpenPI"]
    assert [(each.seed, len(each.model_actions)) for each in requests] == [(1, 32), (2, 32), (3, 32), (4, 32)]


def test_the_recording_replays_whole_with_the_same_actions(release, tmp_path):
    report = json_from(
        "replay", release / "recording.mcap", "--checkpoint", TINY_EDGE, "--backend", "torch", "--cache-dir", tmp_path
    )
    [file], [policy] = report["files"], report["policies"]
    assert (file["requests"], file["damaged_records"], file["complete"]) == (4, 0, True)
    assert [each["request_id"] for each in report["requests"] if each["passed"]] == REQUEST_IDS[release]
    assert [each["replayed_outcome"] for each in report["requests"]] == ["sent", "clamped", "sent", "sent"]
    assert policy["recorded_fingerprint"] == "3d90b3494e177359"
    assert [change for change in policy["changes"] if not change.startswith(MAY_CHANGE)] == []


def test_recorded_observations_keep_their_hashes(release, tmp_path):
    """A calibration is named after the hashes of its observations. The release gave this one the same name."""
    result = build(tmp_path, "--backend", "torch", "--precision", "fp8", "--calibration", release / "recording.mcap")
    assert result.exit_code == 0, result.exception
    assert [path.name for path in tmp_path.glob("calibrations/*.json")] == ["be16666990a5f2930f6c.json"]


def test_the_samples_are_named_as_these_tests_derive_keys(release):
    for path in (release / "cache").glob("*/**/*.json"):
        if identity := json.loads(path.read_text()).get("identity"):
            assert released_digest(identity)[:20] in str(path)


def test_manifests_open_whole(release, cache):
    entries = {entry["name"]: entry for entry in json_from("cache", "list", "--cache-dir", cache)["entries"]}
    assert sorted(entries) == ENGINES
    for name, entry in entries.items():
        manifest = stored(release, f"cache/engines/{name}/manifest.json")
        assert entry["state"] == "ok"
        assert entry["parity"] != "failed"
        for field in ("identity", "source", "created"):
            assert entry[field] == manifest[field]


def test_a_manifest_still_guards_its_files(release, tmp_path):
    folder = copy_of_cache(release, tmp_path)
    (folder / "engines/onnxruntime-encode-0bef6a06c7fd9a8392f0/model.onnx").write_bytes(b"engine")
    problems = [entry["problem"] for entry in json_from("cache", "list", "--cache-dir", folder)["entries"]]
    assert f"model.onnx has 6 bytes, and was stored with {ENCODER_BYTES[release]}" in problems


def test_pruning_keeps_what_the_release_stored(cache):
    before = sorted(cache.rglob("*.json"))
    assert evenstep("cache", "prune", "--cache-dir", cache).exit_code == 0
    assert sorted(cache.rglob("*.json")) == before


def relocate(cache, **changes):
    """Makes the engines those of today's checkpoint path, with `changes` to their identities."""
    for path in list(cache.glob("engines/*/manifest.json")):
        manifest = json.loads(path.read_text())
        manifest |= {"source": str(TINY_EDGE), "identity": manifest["identity"] | changes}
        path.write_text(json.dumps(manifest))
        path.parent.rename(path.parent.with_name(path.parent.name[:-20] + released_digest(manifest["identity"])[:20]))


@pytest.mark.slow
def test_engines_are_found_under_their_keys_or_the_error_says_why_not(cache):
    relocate(cache)
    result = build(cache, "--backend", "onnxruntime", "--no-build")
    if result.exit_code == 0:
        assert sorted(re.findall(r"cached .*/(\S+)$", result.stdout, re.M)) == ENGINES
    else:
        assert re.search(rf"({'|'.join(MAY_CHANGE)}) changed from .+ to .+evenstep build", str(result.exception))


@pytest.mark.slow
def test_an_outdated_engine_says_why_and_how_to_make_another(cache):
    relocate(cache, graph_version=0)
    message = str(build(cache, "--backend", "onnxruntime", "--no-build").exception)
    assert re.search(r"graph_version changed from 0 to \d+.+evenstep build", message)
