"""A two-armed robot that only a file describes: served, limited, recorded, replayed and measured."""

import json
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from openpi_client import msgpack_numpy
from PIL import Image
from typer.testing import CliRunner
from websockets.sync.client import connect

from evenstep_client import PolicyClient, PolicyError
from evenstep_engines.options import EngineOptions
from evenstep_policy.errors import SettingsError
from evenstep_service.bench.workload import open_workload
from evenstep_service.commands import app
from evenstep_service.config.source import PolicySource
from evenstep_service.storage.observations import read_calibration
from evenstep_service.storage.recording.reading import format_version
from tests.support.cases import TINY_EDGE
from tests.support.robot_cases import two_arms
from tests.support.server import Server
from tests.support.weights import nudged_copy

pytestmark = pytest.mark.system  # a new robot has engines of its own to build

CAMERAS = ("head", "left_wrist", "right_wrist")
STATE = np.array([10.1, -20, 30, -40, 50, -60, 20] * 2)
LOWEST, HIGHEST = np.array(([-170] * 6 + [0]) * 2), np.array(([170] * 6 + [100]) * 2)
ARMS, TICK = LOWEST < 0, 90 / 10
LENGTHS = 15
PLAN = ("--max-rows", "2", "--prompt-buckets", "256")


def observation(task="fold the towel"):
    random = np.random.default_rng(0)
    images = {f"observation.images.{name}": random.integers(0, 256, (64, 96, 3), np.uint8) for name in CAMERAS}
    return {"task": task, "observation.state": STATE, **images}


def evenstep(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def with_wider_statistics(robot):
    robot["actions"]["statistics"] = {"min": LOWEST.tolist(), "max": HIGHEST.tolist()}
    return robot


@pytest.fixture(scope="module", autouse=True)
def cache(engine_cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVENSTEP_CACHE_DIR", str(engine_cache))
        yield


@pytest.fixture(scope="module")
def image_flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for name in CAMERAS:
        Image.fromarray(observation()[f"observation.images.{name}"]).save(folder / f"{name}.png")
    return [word for name in CAMERAS for word in ("--camera", f"{name}={folder / name}.png")]


@pytest.fixture(scope="module")
def life(tmp_path_factory, engine_cache, image_flags):
    """One server's, on built engines. The robot's file is gone by the end."""
    root, seen = tmp_path_factory.mktemp("two-arms"), SimpleNamespace()
    file, seen.folder = root / "robot.json", root / "recordings"
    file.write_text(json.dumps(two_arms()))
    flags = "--checkpoint", TINY_EDGE, "--robot", file, "--backend", "onnxruntime", *PLAN, "--record", seen.folder
    with Server(*flags, cache_dir=engine_cache) as server, PolicyClient(server.grpc_address) as client:
        seen.info = client.info()
        seen.lengths = [client.infer(observation("fold" + " it" * count)) for count in range(LENGTHS)]
        seen.reported = client.infer(observation(), seed=1)
        seen.clamped = client.infer(observation(), seed=1, on_limit="clamp")
        with pytest.raises(PolicyError) as seen.refused:
            client.infer(observation(), seed=1, on_limit="refuse")
        seen.continued = client.infer(
            observation() | {"committed_actions": seen.clamped["actions"][:2]}, on_limit="clamp"
        )
        with connect(f"ws://{server.openpi_address}", proxy=None) as socket:
            socket.recv()
            socket.send(msgpack_numpy.packb(observation() | {"seed": 1}))
            seen.openpi = msgpack_numpy.unpackb(socket.recv())
        seen.video = client.infer(observation(), return_video=True)["video"]
        words = "--prompt", "fold the towel", "--seed", 1, "--state", *STATE
        seen.table = evenstep("infer", "--server", server.grpc_address, *image_flags, *words).stdout

        in_radians = two_arms()
        in_radians["columns"][0]["unit"] = "radian"
        for robot, outcome in ((in_radians, "swap failed"), (with_wider_statistics(two_arms()), "swapped from")):
            file.write_text(json.dumps(robot))
            server.process.send_signal(signal.SIGHUP)
            server.wait_for_log(outcome)
        seen.reloaded = client.infer(observation(), seed=1)
        seen.metrics = server.metrics()
    file.unlink()
    seen.log = server.log
    return seen


def test_it_is_served_in_its_own_columns_and_new_prompts_compile_nothing(life):
    assert len({reply["prompt_tokens"] for reply in life.lengths}) == LENGTHS
    assert {(reply["actions"].shape, reply["action_space"]) for reply in life.lengths} == {((8, 14), "absolute")}
    assert life.metrics.total("evenstep_recompiles_total") == 0 and life.info["backend"] == "onnxruntime"
    assert np.array_equal(life.openpi["actions"], life.reported["actions"]) and life.openpi["warnings"] == ""
    arm, gripper, *_ = life.info["robot"]["columns"]
    assert (arm["highest"], arm["max_velocity"], gripper["highest"]) == ([170] * 6, [90] * 6, [100])
    assert len(life.video) == 9


def test_it_is_held_to_its_own_limits(life):
    def is_within(actions):
        moves = np.diff([STATE, *actions], axis=0)[:, ARMS]
        return (actions >= LOWEST).all() and (actions <= HIGHEST).all() and (abs(moves) <= TICK).all()

    assert not is_within(life.reported["actions"]) and not life.reported["clamped"]
    assert is_within(life.clamped["actions"]) and life.clamped["clamped"]
    np.testing.assert_allclose(life.continued["actions"][:2], life.clamped["actions"][:2], atol=1e-4)
    assert (abs(np.diff(life.continued["actions"][1:, ARMS], axis=0)) <= TICK).all()
    for text in (life.reported["limit_violations"], life.openpi["limit_violations"], str(life.refused.value)):
        assert "degree" in text and "_arm)" in text and " rad " not in text and "joint" not in text
    assert life.refused.value.reason == "LIMIT_EXCEEDED"


def test_a_reload_takes_new_statistics_but_no_other_unit(life):
    assert "unit of left_arm would change from degree to radian under running robots" in life.log
    before, after = (reply["actions"][:, ARMS] for reply in (life.reported, life.reloaded))
    np.testing.assert_allclose(after, before * 170 / 150, rtol=1e-5)


def test_its_recording_replays_exactly_without_the_robots_file(life, tmp_path):
    (file,) = life.folder.iterdir()
    with file.open("rb") as stream:
        assert format_version(stream) == "2"
    flags = "--checkpoint", TINY_EDGE, "--backend", "onnxruntime", "--tolerance", 0, "--plot", tmp_path / "a.png"
    result = evenstep("replay", file, *flags, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and [each["changes"] for each in report["policies"]] == [[], []]
    outcomes = [each["replayed_outcome"] for each in report["requests"]]
    assert outcomes == ["sent"] * (LENGTHS + 1) + ["clamped", "refused", "clamped"] + ["sent"] * 4
    assert list(report["requests"][0]["column_differences"]) == [each["name"] for each in two_arms()["columns"]]


def test_another_fine_tune_is_replayed_with_its_own_statistics(life, tmp_path):
    checkpoint = nudged_copy(TINY_EDGE, tmp_path / "retrained")
    (checkpoint / "checkpoint.json").unlink(missing_ok=True)
    (checkpoint / "checkpoint.json").write_text(json.dumps({"robot": with_wider_statistics(two_arms())}))
    only = "--fingerprint", life.reported["policy_fingerprint"]
    result = evenstep("replay", life.folder, "--checkpoint", checkpoint, "--backend", "torch", *only)
    assert result.exit_code == 1 and "robot.actions.statistics.max: [150.0" in result.stdout


def test_its_recording_is_calibration_data_and_bench_input(life):
    sample = read_calibration(life.folder)[0]
    assert np.array_equal(sample.images["head"], observation()["observation.images.head"])
    source = PolicySource(str(TINY_EDGE), None, {"robot": two_arms()}, EngineOptions())
    request = open_workload(source, life.folder).request()
    for key, value in observation("fold").items():
        assert np.array_equal(np.squeeze(request["prompt" if key == "task" else key]), value)


def test_infer_heads_its_table_with_the_columns(life, image_flags, tmp_path):
    assert "left_arm 1" in life.table and "right_gripper" in life.table and "left_arm: degree" in life.table
    assert f"{life.reported['actions'][0, 0]:.4f}" in life.table

    (robot := tmp_path / "robot.json").write_text(json.dumps(two_arms()))
    content = {"task": "fold the towel", "observation.state": STATE.tolist(), "seed": 1}
    for name, path in (flag.split("=") for flag in image_flags[1::2]):
        content[f"observation.images.{name}"] = shutil.copy(path, tmp_path).rpartition("/")[2]
    (file := tmp_path / "observation.json").write_text(json.dumps(content))
    flags = "--checkpoint", TINY_EDGE, "--robot", robot, "--backend", "torch", "--observation", file, "--json"
    actions = json.loads(evenstep("infer", *flags).stdout)["actions"]
    np.testing.assert_allclose(actions, life.reported["actions"], atol=0.01)  # degrees, between two backends


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--camera", "head"], "--camera: got 'head', need NAME=FILE"),
        (["--state", "1", "--gripper-position", "0"], "got the whole state and a flag for a part"),
    ],
)
def test_infer_refuses_flags_that_it_would_lose(flags, message):
    with pytest.raises(SettingsError, match=message):
        evenstep("infer", "--checkpoint", TINY_EDGE, *flags)


def test_the_demo_refuses_another_robot():
    with pytest.raises(SettingsError, match="simulates DROID's Panda alone, and this policy drives robocasa"):
        evenstep("demo", "--robot", "robocasa", "--no-pictures")
