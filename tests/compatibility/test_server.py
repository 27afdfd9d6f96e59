"""Today's server, started with a release's flags and files, keeps its metrics and keys and reads each file whole."""

import json
import platform
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.released import (
    FIRST,
    FLAGS,
    LATEST,
    MAY_CHANGE,
    assert_same_fingerprint,
    copy_of_cache,
    each_release,
    evenstep,
    json_from,
    read_recording,
    released_digest,
    stored,
)
from tests.compatibility.withdrawn import WITHDRAWN
from tests.support.cases import TINY_EDGE
from tests.support.server import Metrics, Server

pytestmark = pytest.mark.slow

SECONDS_BUCKETS = {
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10)
}
BUCKETS = {
    "evenstep_request_duration_seconds": SECONDS_BUCKETS,
    "evenstep_stage_duration_seconds": SECONDS_BUCKETS,
    "evenstep_request_duration_by_prompt_seconds": SECONDS_BUCKETS,
    "evenstep_batch_rows": {1, 2, 3, 4, 6, 8, 16},
}
LABEL_VALUES = {
    ("evenstep_stage_duration_seconds_count", "stage"): "queue prepare encode prefill denoise finish",
    ("evenstep_request_duration_by_prompt_seconds_count", "bucket"): "32 192 256 1024 2048 4098",
    ("evenstep_request_duration_by_prompt_seconds_count", "prompt"): "new cached",
    ("evenstep_recompiles_total", "graph"): "encode prefill denoise",
    ("evenstep_backend_fallbacks_total", "backend"): "tensorrt onnxruntime torch",
    ("evenstep_backend_fallbacks_total", "reason"): "engine parity",
    ("evenstep_swaps_total", "result"): "ok failed",
    ("evenstep_dropped_records_total", "reason"): "queue_full disk_full write_error size_cap",
}
REASONS = {
    "OK": "OK",
    "INVALID_INPUT": "INVALID_ARGUMENT",
    "UNAUTHENTICATED": "UNAUTHENTICATED",
    "QUEUE_FULL": "RESOURCE_EXHAUSTED",
    "SUPERSEDED": "ABORTED",
    "LIMIT_EXCEEDED": "FAILED_PRECONDITION",
    "NOT_A_POLICY": "FAILED_PRECONDITION",
    "GUARDRAIL_BLOCKED": "PERMISSION_DENIED",
    "NOT_READY": "UNAVAILABLE",
    "DEVICE_LOST": "UNAVAILABLE",
    "BUDGET_EXPIRED": "DEADLINE_EXCEEDED",
    "CANCELLED": "CANCELLED",
    "NON_FINITE_OUTPUT": "INTERNAL",
    "INTERNAL_ERROR": "INTERNAL",
}


class Session(NamedTuple):
    """What is left of a server that answered the stored observation."""

    scrape: str
    metrics: Metrics
    log: str
    policy: Any  # its RecordedPolicy
    request: Any  # its RecordedRequest

    @property
    def identities(self):
        return json.loads(self.policy.identities_json)


def serve_once(folder, cache, *flags):
    nvidia_flags = ["--checkpoint-path", TINY_EDGE, "--hf-revision", "main", "--port", "0"]
    flags = [
        *nvidia_flags,
        *FLAGS,
        "--backend",
        "torch",
        "--record",
        folder / "recorded",
        "--on-limit",
        "report",
        *flags,
    ]
    with Server(*flags, cache_dir=cache, env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        json_from("infer", "--server", server.grpc_address, "--observation", FIRST / "observations/one.json")
        scrape, metrics = server.get("/metrics")[1], server.metrics()
    [recording] = (folder / "recorded").glob("*.mcap")
    policy, [request] = read_recording(recording)
    return Session(scrape, metrics, server.log, policy, request)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    return serve_once(folder, folder / "cache", "--limits", FIRST / "limits.json")


@pytest.fixture(scope="module")
def fp8_session(release, tmp_path_factory, session):
    """(a session on the stored calibration and verdicts, each graph's verdict file and what it held)"""
    folder = tmp_path_factory.mktemp("released-fp8")
    cache, verdicts = copy_of_cache(release, folder), {}
    for path in list((cache / "verdicts").iterdir()):
        # As the release would have stored it on this machine; on the release's own, nothing changes.
        verdict = json.loads(path.read_text())
        identity = verdict["identity"]
        identity |= {name: session.identities[identity["graph"]][name] for name in MAY_CHANGE}
        path = path.rename(path.with_stem(released_digest(identity)[:20]))
        path.write_text(json.dumps(verdict))
        verdicts[identity["graph"]] = path, verdict
    flags = ["--precision", "fp8", "--calibration", release / "observations", "--no-build"]
    return serve_once(folder, cache, *flags), verdicts


@each_release
def test_metrics_keep_their_names_types_and_labels(release, session):
    types = dict(re.findall(r"^# TYPE (\S+) (\S+)$", session.scrape, re.M))
    for name, (kind, *labels) in stored(release, "surface.json")["metrics"].items():
        if name in WITHDRAWN:
            continue
        assert types.get(name) == kind, name
        sample = f"{name}_bucket" if kind == "histogram" else name
        series = [dict(pairs) for each, pairs in session.metrics if each == sample]
        assert series and all(set(labels) <= each.keys() for each in series), name


def test_histograms_keep_their_buckets(session):
    families = {family.name: family for family in text_string_to_metric_families(session.scrape)}
    for name, released in BUCKETS.items():
        assert released <= {float(each.labels["le"]) for each in families[name].samples if "le" in each.labels}, name


def test_labels_keep_their_values_and_reasons_their_codes(session):
    for (name, label), values in LABEL_VALUES.items():
        assert set(values.split()) <= {dict(pairs)[label] for each, pairs in session.metrics if each == name}, name
    for reason, code in REASONS.items():
        assert session.metrics.total("evenstep_requests_total", reason=reason, code=code) == (reason == "OK")


@each_release
def test_the_limits_file_opens_whole(release, session):
    names = ("min_position_rad", "max_position_rad", "max_velocity_rad_s", "max_jump_rad")
    in_effect = {name: [getattr(joint, name) for joint in session.policy.joint_limits] for name in names}
    assert {"version": 1, **in_effect} == stored(release, "limits.json")


def test_the_observation_opens_whole(session):
    observation = session.request.request.observation
    assert (observation.prompt, session.request.seed) == ("pick up the banana", 0)
    assert session.request.request.HasField("seed")
    assert list(observation.state.joint_positions_rad) == pytest.approx([0, -0.5, 0, -2.2, 0, 1.8, 0])
    assert observation.state.gripper_closed_fraction == 0
    image = np.array(Image.open(FIRST / "observations/scene.png").convert("RGB"))
    assert observation.composite_image.raw.rgb == image.tobytes()


@each_release
def test_the_fingerprint_changes_only_with_the_machine_or_torch(release, session):
    released, _ = read_recording(release / "recording.mcap")
    assert released.info.policy_fingerprint == "3d90b3494e177359"
    assert_same_fingerprint(session.policy, released)


def test_the_policy_id_stays(session):
    released, _ = read_recording(LATEST / "recording.mcap")
    assert session.policy.info.policy_id == released.info.policy_id == "673402318796f096"


@each_release
def test_the_calibration_is_found_and_opens_whole(release, fp8_session):
    """--no-build forbids another calibration, so this also pins its key and the observation's hash."""
    scales = stored(release, "cache/calibrations/630c4286a64333391d10.json")["scales"]
    assert fp8_session[0].identities["denoise"]["calibration"] == released_digest(scales)


@each_release
@pytest.mark.parametrize("graph", ["encode", "prefill", "denoise"])
def test_a_verdict_is_trusted_or_the_log_says_why_not(fp8_session, graph):
    session, (path, verdict) = fp8_session[0], fp8_session[1][graph]
    if said := re.search(rf"^.*verifying the {graph} engine again.*$", session.log, re.M):
        assert len(said[0].partition("engine again")[2].split()) >= 3, "it gives no reason"
        assert not re.search("damaged|malformed|unreadable", said[0])
        assert json.loads(path.read_text()) != verdict
    else:
        assert json.loads(path.read_text()) == verdict
        checks = verdict.get("checks") or [check for each in verdict["contexts"].values() for check in each]
        worst = max(checks, key=lambda check: check["error"] / check["limit"])
        assert session.metrics.total("evenstep_parity_error_ratio", graph=graph) == worst["error"]
        assert session.metrics.total("evenstep_parity_limit_ratio", graph=graph) == worst["limit"]


def capacity_arguments(table, folder):
    (folder / "costs.json").write_text(json.dumps(table))
    flags = ["--checkpoint", TINY_EDGE, *FLAGS, "--backend", "torch", "--cache-dir", folder]
    return ["capacity", *flags, "--costs", folder / "costs.json"]


def costs_as_if_measured_here(release, session):
    table, cpuinfo = stored(release, "costs.json"), Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    for row in table["rows"]:
        row["identity"] |= {name: session.identities[row["shape"]["graph"]][name] for name in MAY_CHANGE}
        row["identity"] |= {"processor": model[1] if model else platform.processor()}
        row["identity"] |= {"threads": torch.get_num_threads()}
    return table


@each_release
@pytest.mark.parametrize(("prompt", "bucket"), [("lift", 256), ("lift " * 300, 4098)], ids=["short", "long"])
def test_the_cost_table_opens_whole(release, session, tmp_path, prompt, bucket):
    table = stored(release, "costs.json")
    seconds = {(row["shape"]["graph"], row["shape"]["capacity"]): row["median_s"] for row in table["rows"]}
    arguments = capacity_arguments(costs_as_if_measured_here(release, session), tmp_path)
    answer = json_from(*arguments, "--prompt", prompt, "--replan-hz", 0.001, "--headroom", 0)
    # One encode, four passes on the prompt, and one on guidance's short caption.
    request_s = seconds["encode", 0] + 4 * seconds["denoise", bucket] + seconds["denoise", 256]
    assert answer["request_s"] == pytest.approx(request_s)
    server_s = table["server"]["overhead_s"] + 6 * table["server"]["between_graphs_s"]
    assert answer["robots_if_staggered"] == int(1000 / (request_s + server_s))


@each_release
def test_an_outdated_cost_table_says_why_and_how_to_make_another(release, session, tmp_path):
    table = costs_as_if_measured_here(release, session)
    for row in table["rows"]:
        row["identity"]["backend_version"] = "torch 2.0.0"
    message = str(evenstep(*capacity_arguments(table, tmp_path)).exception)
    assert "backend_version was 'torch 2.0.0'" in message
    assert "evenstep bench --save" in message
