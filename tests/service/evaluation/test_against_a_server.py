"""Labels, `eval --server`, `replay --server` and `export`, on one recording server."""

import io
import json
import shutil
import struct
import time
from dataclasses import replace

import numpy as np
import pytest
from foxglove_schemas_protobuf.Log_pb2 import Log
from foxglove_schemas_protobuf.RawImage_pb2 import RawImage
from mcap.reader import make_reader
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from evenstep_client import PolicyClient, PolicyError
from evenstep_client.protocol.labels import Labels
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_client.protocol.proto import request_to_proto
from evenstep_policy.errors import EvenstepError
from evenstep_policy.robots.base import Column
from evenstep_policy.robots.built_in import DROIDS
from evenstep_policy.robots.description import describe_robot
from evenstep_policy.robots.normalization import Normalization
from evenstep_service.config.credentials import Credentials
from evenstep_service.evaluation.replay import Answer, Replay, default_tolerances
from evenstep_service.evaluation.server_replay import replay_on_server
from evenstep_service.storage.recording.export import Export
from evenstep_service.storage.recording.reading import open_recordings
from evenstep_sim.env import ReachEnv
from tests.support.commands import json_of, run_here
from tests.support.datasets import REACH
from tests.support.noisy import noisy_demo
from tests.support.server import QUICK_TORCH, Server

SEEN = ReachEnv().reset(seed=0)[0]
ROBOT = "left\narm"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    return tmp_path_factory.mktemp("live")


@pytest.fixture(scope="module")
def server(live):
    with Server("--checkpoint", "demo", *QUICK_TORCH, "--record", live, "--log-level", "debug") as server:
        yield server


@pytest.fixture(scope="module")
def recorded(server, live, tmp_path_factory):
    """A copy of the recording, with one request through each port."""
    with PolicyClient(server.grpc_address) as client:
        reply = client.infer(SEEN | {"robot_id": ROBOT, "episode_id": 7, "capture_time": 1.7e9 + 0.25})
    WebsocketClientPolicy(*server.openpi_address.split(":")).infer(SEEN | {"session_id": "s" * 500})
    deadline = time.monotonic() + 60
    while server.metrics().total("evenstep_recorded_requests_total") < 2:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return shutil.copytree(live, tmp_path_factory.mktemp("copy") / "recorded"), reply


def test_labels_reach_the_recording_and_the_log_but_no_metric(server, recorded):
    first, second = (each.request for _, each in open_recordings(list(recorded[0].iterdir()))[0].entries())
    assert (first.robot_id, first.episode_id, first.capture_time.ToMilliseconds()) == (ROBOT, "7", 1_700_000_000_250)
    assert (second.robot_id, second.episode_id, second.HasField("capture_time")) == ("", "s" * 128, False)
    server.wait_for_log(r"answered in .* \(robot_id 'left\\narm', episode_id '7', capture_time 1700000000.25\)")
    with PolicyClient(server.grpc_address) as client, pytest.raises(PolicyError):
        client.infer(SEEN | {"robot_id": "in-degrees", "observation/joint_position": np.full(7, 90.0)})
    server.wait_for_log(r"refused: .* \(robot_id 'in-degrees'\)")
    assert not any(word in server.get("/metrics")[1] for word in (r"left\narm", "ssss", "in-degrees", "robot_id"))


@pytest.mark.parametrize("value", [None, [1], {"a": 1}, np.zeros(3), float("nan"), 1.7e12, -1.0])
def test_a_label_that_cannot_be_read_is_left_out(value):
    assert Labels.from_dict(dict.fromkeys(("robot_id", "session_id", "capture_time"), value)) == Labels()


def test_replay_on_a_server_passes_until_the_answers_change(server, recorded):
    replay = ("replay", recorded[0], "--server", server.grpc_address, "--tolerance", 0)
    same = json_of(*replay)
    assert [each["passed"] for each in same["requests"]] == [True, True] and not same["policies"][0]["changes"]
    assert all(each["arm_difference"] > 0 for each in json_of(*replay, "--num-steps", 1, status=1)["requests"])
    with pytest.raises(EvenstepError, match="--backend cannot go with --server"):
        run_here(*replay, "--backend", "torch")


def test_replay_goes_on_past_a_policy_that_the_server_no_longer_has(server, recorded):
    entries, result = list(open_recordings([recorded[0]])[0].entries()), Replay(0)
    entries[0][1].policy = "trial"
    replay_on_server(result, entries.__iter__, server.grpc_address, Credentials(), {})
    assert result.failed == result.comparisons[:1] and len(result.comparisons) == 2
    assert "'trial' is not served here" in result.failed[0].error


def test_replays_default_tolerance_passes_bf16_and_fails_other_weights(recorded, tmp_path):
    replay = ("replay", recorded[0], "--backend", "torch", "--precision", "bf16", "--checkpoint")
    rounded = json_of(*replay, "demo", "--plot", tmp_path / "a.png")
    assert rounded["tolerance"] == 0.1 and all(each["arm_difference"] > 1e-3 for each in rounded["requests"])
    wrong = json_of(*replay, noisy_demo(tmp_path / "other", 0.3), status=1)
    assert all(each["share_of_default"] > 1 for each in wrong["requests"])


def test_default_tolerances_follow_the_unit_or_else_the_statistics():
    columns = Column("a", 1, "radian"), Column("b", 1, "degree"), Column("c", 1, "percent")
    robot = replace(DROIDS["joint_pos"], columns=columns)
    assert default_tolerances(robot, ["fp32", "fp32"]) == pytest.approx([0.001, 0.0573, 0.1], rel=1e-3)
    robot = replace(robot, action_normalization=Normalization("minmax", ((0, -90, 5), (0.2, 90, 5))))
    assert default_tolerances(robot, ["bf16", "fp32"]) == pytest.approx([0.01, 9, 0.001])


@pytest.mark.parametrize(("tolerance", "worst"), [(None, "arm"), (1, "hand")])
def test_the_worst_request_is_the_one_furthest_beyond_its_tolerance(recorded, tolerance, worst):
    policy, record = next(open_recordings([recorded[0]])[0].entries())
    robot, result = DROIDS["joint_pos"], Replay(tolerance)
    robot = replace(robot, name="other", columns=(robot.columns[0], Column("gripper", 1, "percent")))
    policy.robot_json = json.dumps(describe_robot(robot))
    for record.request_id, change in {"arm": [0.01] * 7 + [0], "hand": [0] * 7 + [0.05]}.items():
        answer = Answer([recorded[1]["actions"] + change], "joint_pos", robot.columns, "fp32")
        result.compare(policy, record, answer, lambda: "sent")
    assert result.worst.comparison.request_id == worst


def test_a_server_scores_as_its_checkpoint_does(server, recorded):
    flags = ("eval", "--dataset", REACH, "--episodes", 1, "--stride", 20)
    remote = json_of(*flags, "--server", server.grpc_address, "--compare", "two-step")
    local = json_of(*flags, "--checkpoint", "demo", *QUICK_TORCH, "--compare", server.grpc_address)
    assert remote["mean_absolute_error"] == pytest.approx(local["mean_absolute_error"], abs=1e-5)
    assert local["comparison"]["difference"] < 1e-5 < remote["comparison"]["difference"]
    with pytest.raises(EvenstepError, match="'other' is not served here; need one of default"):
        run_here(*flags, "--server", server.grpc_address, "--policy", "other")


def test_an_export_has_images_plots_and_text(recorded, tmp_path):
    (folder, reply), file = recorded, tmp_path / "view.mcap"
    assert run_here("export", folder, "--output", file, "--episode-id", 7) == (0, f"Wrote 1 request to {file}\n")
    topics = {}
    with file.open("rb") as stream:
        for _, channel, message in make_reader(stream).iter_messages():
            topics.setdefault(channel.topic.removeprefix("/left_arm/"), []).append(message.data)
    assert (
        RawImage.FromString(topics["images/wrist_image_left"][0]).data == SEEN["observation/wrist_image_left"].tobytes()
    )
    assert Log.FromString(topics["log"][0]).message.startswith(SEEN["prompt"])

    def positions(topic):  # the last of a JointState but for two empty lists
        return [struct.unpack("<8d", data[-72:-8]) for data in topics[topic]]

    assert np.array_equal(positions("actions"), reply["actions"])
    assert np.array_equal(positions("state")[0][:7], SEEN["observation/joint_position"])


def test_an_export_keeps_robots_with_similar_ids_apart(recorded):
    policy, record = next(open_recordings(list(recorded[0].iterdir()))[0].entries())
    export = Export(file := io.BytesIO())
    for record.request.robot_id in ("arm 1", "arm/1", "arm_1_2", "", "robot", "arm 1"):
        export.add(policy, record, 0)
    export.finish()
    file.seek(0)
    logs = [channel.topic for _, channel, _ in make_reader(file).iter_messages() if channel.topic.endswith("/log")]
    assert logs == [f"/{name}/log" for name in ("arm_1", "arm_1_2", "arm_1_2_2", "robot", "robot_2", "arm_1")]


def test_an_export_plots_a_state_of_its_own_width(recorded):
    policy, record = next(open_recordings([recorded[0]])[0].entries())
    policy.robot_json = json.dumps(describe_robot(replace(DROIDS["joint_pos"], name="other", state_width=3)))
    record.request.CopyFrom(request_to_proto(request_from_dict({"prompt": "wave", "observation.state": [1, 2, 3]})))
    export = Export(file := io.BytesIO())
    export.add(policy, record, 0)
    export.finish()
    file.seek(0)
    [(*_, state)] = make_reader(file).iter_messages(topics=["/robot/state"])
    assert struct.unpack("<3d", state.data[-32:-8]) == (1, 2, 3) and b"state 3" in state.data


def test_an_export_never_replaces_or_joins_a_recording(recorded, tmp_path):
    folder, kept = recorded[0], shutil.copy(next(recorded[0].iterdir()), tmp_path / "kept.mcap")
    for output, problem in ((kept, "is a recording"), (folder / "view.mcap", "among the recordings")):
        with pytest.raises(EvenstepError, match=problem):
            run_here("export", folder, "--output", output)
    with pytest.raises(EvenstepError, match="no request with those ids"):
        run_here("export", folder, "--output", tmp_path / "view.mcap", "--robot-id", "other")
    assert list(tmp_path.iterdir()) == [kept]
