"""A released robot description, configuration file and recording still give the same policy and actions."""

import json

import pytest

from tests.compatibility.released import LATEST, assert_same_fingerprint, json_from, read_recording
from tests.support.cases import ROOT
from tests.support.server import Server

CHECKPOINT = ROOT / "tests/data/conformance/robots/checkpoints/tiny-lerobot-so101"
RECORDING = LATEST / "so101/recording.mcap"
RELEASED_POLICY, _ = read_recording(RECORDING)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """(the RecordedPolicy of a server started with the stored files, the report of a replay against it)"""
    folder = tmp_path_factory.mktemp("so101")
    flags = ["--checkpoint", CHECKPOINT, "--config", LATEST / "so101/evenstep.toml", "--record", folder / "recorded"]
    with Server(*flags, "--on-limit", "report", cache_dir=folder / "cache", env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        report = json_from("replay", RECORDING, "--server", server.grpc_address)
    [recording] = (folder / "recorded").glob("*.mcap")
    return read_recording(recording)[0], report


def assert_replayed_whole(report):
    [file] = report["files"]
    assert (file["requests"], file["damaged_records"], file["complete"]) == (2, 0, True)
    passed = [each["request_id"] for each in report["requests"] if each["passed"]]
    assert passed == ["471a606428a9822b", "36af581d8c0a82d1"]


@pytest.mark.slow
def test_the_description_and_the_configuration_open_whole(served):
    policy, report = served
    assert (policy.info.backend, policy.info.settings.num_steps, policy.max_rows) == ("torch", 2, 2)
    assert json.loads(policy.robot_json) == json.loads(RELEASED_POLICY.robot_json)
    assert policy.info.robot == RELEASED_POLICY.info.robot
    assert_replayed_whole(report)


@pytest.mark.slow
def test_the_policy_id_and_the_fingerprint_stay(served):
    assert served[0].info.policy_id == RELEASED_POLICY.info.policy_id == "3c8b733dfeb4f109"
    assert RELEASED_POLICY.info.policy_fingerprint == "a8fef6f6dbb0668f"
    assert_same_fingerprint(served[0], RELEASED_POLICY)


def test_the_recording_alone_is_enough_to_replay_it(tmp_path):
    flags = ["--checkpoint", CHECKPOINT, "--backend", "torch", "--cache-dir", tmp_path]
    assert_replayed_whole(json_from("replay", RECORDING, *flags))
