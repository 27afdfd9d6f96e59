"""Reading LeRobot's layouts, pairing features with a robot, and what a dataset that does not fit is told."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenstep_engines.options import EngineOptions
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.settings import resolve_settings
from evenstep_policy.robots.base import Column
from evenstep_service.bench.workload import open_workload
from evenstep_service.config.source import PolicySource
from evenstep_service.runtime.loader import calibration_of
from evenstep_service.storage.datasets.features import Robot
from evenstep_service.storage.datasets.files import DatasetError
from evenstep_service.storage.datasets.lerobot import Dataset
from evenstep_service.storage.datasets.moments import FrameIndices, Moments
from evenstep_sim import DEMO_CHECKPOINT
from tests.support.datasets import REACH, Episode, write_dataset
from tests.support.hub import Hub, Repository
from tests.support.robot_cases import ROBOTS
from tests.support.server import environment

ARM = Robot("arm", ("front", "wrist"), (Column("joints", 2, "radian"), Column("gripper", 1)), 2, True, 15, 4)
FRONT, WRIST = "observation.images.front", "observation.images.wrist"


def episode(number, frames=9):
    """Every value and every image says which episode and frame it is of."""
    ticks = 10 * number + np.arange(frames)
    state = ticks[:, None] + np.array([0, 0.25, 0.5])
    grey = np.broadcast_to((20 + 8 * ticks).astype(np.uint8)[:, None, None, None], (frames, 32, 48, 3))
    return Episode(
        f"tâche {number}", {"observation.state": state, "action": state + 1}, {FRONT: grey, WRIST: 255 - grey}
    )


def read(folder, robot=ARM, features=None, **places):
    with closing(Dataset(str(folder))) as dataset:
        return list(Moments(dataset, robot, features).read(FrameIndices(dataset.episodes, **places)))


@pytest.fixture
def folder(tmp_path):
    return write_dataset(tmp_path, [episode(0), episode(1)])


@pytest.mark.parametrize("stride", [1, 4])
@pytest.mark.parametrize("videos", [True, False])
@pytest.mark.parametrize("version", ["v3.0", "v2.1", "v2.0"])
def test_each_moment_has_its_own_images_state_and_actions(tmp_path, version, videos, stride):
    moments = read(write_dataset(tmp_path, [episode(n) for n in range(3)], version, videos=videos), stride=stride)
    places = [(number, frame) for number in range(3) for frame in range(0, 9, stride)]
    for moment, (number, frame) in zip(moments, places, strict=True):
        seen, tick = moment.observation, 10 * number + frame
        assert seen.prompt == f"tâche {number}"
        assert seen.images["front"].mean() == pytest.approx(20 + 8 * tick, abs=3)
        assert seen.images["wrist"].mean() == pytest.approx(235 - 8 * tick, abs=3)
        assert seen.state["state"][:, 0].tolist() == [tick - (frame > 0), tick]
        assert moment.actions[:, 0].tolist() == list(range(tick + 1, 10 * number + 10))[:4]
        assert moment.still.tolist() == [tick, tick + 0.25, tick + 0.5]


def test_a_sample_is_spread_over_all_episodes(folder):
    places = [(each.place.episode.number, each.place.frame) for each in read(folder, most=3)]
    assert places == [(0, 3), (1, 0), (1, 6)]


def test_metadata_saved_on_windows_reads_the_same(tmp_path):
    write_dataset(tmp_path, [episode(0)], "v2.1")
    for file in (tmp_path / "meta").iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert read(tmp_path)[0].observation.prompt == "tâche 0"


@pytest.mark.parametrize("length", ["NaN", "Infinity", "-9"])
def test_an_episode_of_no_real_length_is_not_passed_over(tmp_path, length):
    file = write_dataset(tmp_path, [episode(0, 2), episode(1)], "v2.1", videos=False) / "meta/episodes.jsonl"
    file.write_text(file.read_text().replace('"length": 2', f'"length": {length}'))
    with pytest.raises(DatasetError, match="episode 0 has the length"):
        read(tmp_path)


def test_features_with_other_names_are_listed_and_can_be_paired(tmp_path):
    one = episode(0)
    state, action = one.values.values()
    values = {"qpos": state[:, :2], "hand": state[:, 2:], "action.joints": action[:, :2], "grip": action[:, 2:]}
    write_dataset(
        tmp_path, [Episode("wave", values, {"observation.images.top": one.images[FRONT], WRIST: one.images[WRIST]})]
    )
    with pytest.raises(DatasetError) as raised:
        read(tmp_path)
    for part in ("no camera is named front", "action.gripper", "cameras front, wrist", "images.top", "qpos (2)"):
        assert part in str(raised.value)
    first = read(tmp_path, features="front=top, state=qpos+hand action.gripper=grip")[0]
    assert first.observation.state["state"][-1].tolist() == [0, 0.25, 0.5]
    assert first.actions[0].tolist() == [1, 1.25, 1.5]
    with pytest.raises(DatasetError, match="--dataset-features: got 'frnot=top'"):
        read(tmp_path, features="frnot=top")


def edit_info(folder, **changes):
    (file := folder / "meta/info.json").write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_features(folder, **changes):
    """Adds to the features `state`, `action` and any that is named in full."""
    features = json.loads((folder / "meta/info.json").read_text())["features"]
    for key, change in changes.items():
        key = "observation.state" if key == "state" else key
        features[key] = features.get(key, {}) | change
    edit_info(folder, features=features)


def write_tasks(folder, *tasks):
    pq.write_table(pa.table({"task_index": range(len(tasks)), "task": tasks}), folder / "meta/tasks.parquet")


def with_values(folder, values, cameras=(FRONT, WRIST), fps=15):
    """A dataset of one episode, with these rows at each of its frames."""
    rows, grey = {key: np.tile(row, (2, 1)) for key, row in values.items()}, episode(0, 2).images[FRONT]
    return write_dataset(folder, [Episode("wave", rows, dict.fromkeys(cameras, grey))], fps=fps, videos=False)


def first_rows(folder, robot=ARM, features=None):
    moment = read(folder, robot, features)[0]
    return moment.observation.state["state"][-1].tolist(), moment.actions[0].tolist()


MOTORS = replace(ARM, columns=tuple(Column(f"{name}.pos", 1) for name in ("pan", "lift", "gripper")))


@pytest.mark.parametrize(
    "names",
    [
        ["gripper.pos", "pan.pos", "lift.pos"],
        ["main_gripper", "main_pan", "main_lift"],
        {"motors": ["gripper", "pan", "lift"]},
        {"pan.pos": 1, "lift.pos": 2, "gripper.pos": 0},
        [["gripper.pos", "pan.pos", "lift.pos"]],
    ],
)
def test_motors_are_matched_by_name(tmp_path, names):
    with_values(tmp_path, {"observation.state": [9, 2, 1, 3], "action": [30, 10, 20]})
    edit_features(tmp_path, action={"names": names}, state={"names": ["pan.vel", "lift.pos", "pan.pos", "gripper.pos"]})
    assert first_rows(tmp_path, MOTORS) == ([1, 2, 3], [10, 20, 30])
    assert first_rows(tmp_path, MOTORS, "action=action[0:3]")[1] == [30, 10, 20]


def test_names_that_do_not_all_match_are_never_passed_over(folder, caplog):
    edit_features(folder, action={"names": ["gripper.pos", "a", "b"]})
    for robot in (MOTORS, ARM):
        with pytest.raises(DatasetError, match="action has the motors gripper.pos, a, b, and the policy has other"):
            read(folder, robot)
    edit_features(folder, action={"names": ["a", "b", "c"]})
    assert first_rows(folder, MOTORS)[1] == [1, 1.25, 1.5]
    assert "matched by position" in caplog.text


@pytest.mark.parametrize("width", [3.0, "3"])
def test_a_width_may_be_written_with_a_point_or_as_text(folder, width):
    edit_features(folder, action={"shape": [width], "names": ["gripper", "pan", "lift"]})
    assert first_rows(folder, MOTORS)[1] == [1.25, 1.5, 1]


def test_labels_are_the_policys_motors_or_else_the_datasets(folder):
    def labels(robot):
        return Moments(Dataset(str(folder)), robot, None).features.labels

    assert labels(ARM) == ["joints 1", "joints 2", "gripper"]
    edit_features(folder, action={"names": ["main_pan", "main_lift", "main_gripper"]})
    assert labels(ARM) == ["main_pan", "main_lift", "gripper"]
    assert labels(MOTORS) == ["pan.pos", "lift.pos", "gripper.pos"]


def test_parts_of_a_wider_feature_come_from_the_flag_or_from_gr00ts_file(tmp_path):
    with_values(tmp_path, {"observation.state": np.arange(17), "action": np.arange(17) + 100})
    expected = ([10, 11, 9], [110, 111, 109])
    flag = "state=observation.state[10:12]+observation.state[9] action.joints=action[10:12] action.gripper=action[9]"
    assert first_rows(tmp_path, features=flag) == expected
    for part in ("15:18", "3:3"):
        with pytest.raises(DatasetError, match=rf"action\[{part}\] is no part of action\[0:17\]"):
            read(tmp_path, features=f"action=action[{part}]")
    parts = {"eef_9d": {"start": 0, "end": 9}, "gripper": {"start": 9, "end": 10}, "joints": {"start": 10, "end": 12}}
    (tmp_path / "meta/modality.json").write_text(json.dumps({"state": parts, "action": parts}))
    assert first_rows(tmp_path) == expected


def test_the_keys_of_openpis_datasets_need_no_flag(tmp_path):
    with_values(tmp_path, {"state": [1, 2, 3], "actions": [4, 5, 6]}, ("front", "wrist"))
    assert first_rows(tmp_path) == ([1, 2, 3], [4, 5, 6])


def test_a_state_of_its_own_width_is_no_baseline_and_an_optional_camera_may_be_absent(tmp_path, caplog):
    with_values(tmp_path, {"observation.state": [1, 2, 3, 4], "action": [5, 6, 7]}, [FRONT])
    moment = read(tmp_path, replace(ARM, state_width=4, optional_cameras=("wrist",)))[0]
    assert (moment.observation.state["state"][-1].tolist(), moment.still.tolist()) == ([1, 2, 3, 4], [5, 6, 7])
    assert list(moment.observation.images) == ["front"] and "no camera named wrist" in caplog.text


QUARTER_TURN = [0, 1, 0, -1, 0, 0]  # about z: where the x axis and the y axis go


def built_in(name):
    units = {"action_normalization": "none"}
    return Robot.of(resolve_settings("nano", {}, {"robot": name} | units))


def test_liberos_rotation_vector_becomes_two_columns(tmp_path):
    cameras = ("observation.images.image", "observation.images.wrist_image")
    with_values(tmp_path, {"action": [1, 2, 3, 0, 0, np.pi / 2, 1]}, cameras, fps=20)
    assert read(tmp_path, built_in("libero"))[0].actions[0] == pytest.approx([1, 2, 3, *QUARTER_TURN, 1], abs=1e-6)
    with pytest.raises(DatasetError, match="action has width 7"):  # another robot's three values may be Euler angles
        read(tmp_path, replace(built_in("libero"), name="own"), "agentview=image wrist=wrist_image")


def test_robocasas_rows_become_what_its_recipe_trains_on(tmp_path):
    state = [9, 9, 9, 0, 0, 0, 1, 1, 2, 3, 0, 0, 0.5**0.5, 0.5**0.5, 0.04, -0.03]
    values = {"observation.state": state, "action": [5, 6, 7, 8, -1, 1, 2, 3, 0, 0, np.pi / 2, 1]}
    cameras = [f"observation.images.robot0_{name}" for name in ("agentview_left", "agentview_right", "eye_in_hand")]
    state, action = first_rows(with_values(tmp_path, values, cameras, fps=20), built_in("robocasa"))
    assert state == pytest.approx([0, 0, 0, 0, 0, 1, 2, 3, *QUARTER_TURN, 0.07], abs=1e-6)
    assert action == pytest.approx([5, 6, 7, 8, -1, 1, 2, 3, *QUARTER_TURN, 1], abs=1e-6)


def test_a_task_with_several_wordings_is_sent_as_its_trainer_did(folder, caplog):
    write_tasks(folder, " | Wave | Say hello", "a|b")
    for one_wording, first in ((True, "Wave"), (False, " | Wave | Say hello")):
        moments = read(folder, replace(ARM, one_wording=one_wording), stride=9)
        assert [each.observation.prompt for each in moments] == [first, "a|b"]
    write_tasks(folder, " |  | ", "wave")
    assert read(folder, replace(ARM, one_wording=True))[0].observation.prompt == ""
    assert caplog.text.count("every wording of the task 0 is blank") == 1
    lerobots = open_checkpoint(ROBOTS / "checkpoints/tiny-lerobot-so101").resolve_settings({})
    assert built_in("droid").one_wording and built_in("libero").one_wording and not Robot.of(lerobots).one_wording


@pytest.mark.parametrize(
    ("key", "mark"),
    [
        ("observation.range.front", {"info": {"is_depth_map": True}}),
        ("observation.range.front", {"video_info": {"video.is_depth_map": True}}),
        ("observation.depth.front", {}),
    ],
)
def test_a_depth_map_is_no_second_camera(folder, key, mark):
    edit_features(folder, **{key: {"dtype": "video", "shape": [32, 48, 1]} | mark})
    for cameras in (("front", "wrist"), ("front",)):
        assert Moments(Dataset(str(folder)), replace(ARM, cameras=cameras), None).features.cameras["front"] == FRONT


@pytest.mark.parametrize("place", ["chunk-000/file-001", "chunk-003/file-007"])
def test_an_episode_is_found_in_another_file_than_is_listed(folder, place):
    expected, table = [each.actions.tolist() for each in read(folder)], pq.read_table(folder / DATA)
    (moved := folder / f"data/{place}.parquet").parent.mkdir(exist_ok=True)
    pq.write_table(table[:9], folder / DATA)
    with pytest.raises(DatasetError, match=f"{DATA} has 0 rows of episode 1"):
        read(folder)
    pq.write_table(table[9:], moved)
    assert [each.actions.tolist() for each in read(folder)] == expected


def test_only_the_chosen_episodes_need_their_videos(tmp_path):
    write_dataset(tmp_path, [episode(0), episode(1)], "v2.1")
    (tmp_path / f"videos/chunk-000/{WRIST}/episode_000001.mp4").unlink()
    with closing(Dataset(str(tmp_path))) as dataset:
        first, second = dataset.episodes
        assert len(list(Moments(dataset, ARM, None, episodes=[first]).read(FrameIndices([first])))) == 9
        with pytest.raises(DatasetError, match="videos are missing: .*episode_000001.mp4"):
            Moments(dataset, ARM, None, episodes=[second])


VIDEO, DATA = f"videos/{FRONT}/chunk-000/file-000.mp4", "data/chunk-000/file-000.parquet"
BROKEN = {
    f"videos are missing: {VIDEO}": lambda folder: (folder / VIDEO).unlink(),
    "is not an MP4 video": lambda folder: (folder / VIDEO).write_text("version https://git-lfs"),
    f"{DATA} is missing": lambda folder: (folder / DATA).unlink(),
    f"{DATA} is not as LeRobot writes it": lambda folder: (folder / DATA).write_bytes(b"PAR1"),
    "30 frames a second, and the policy acts at 15 Hz": lambda folder: edit_info(folder, fps=30),
    "info.json is not as LeRobot writes it: fps is None": lambda folder: edit_info(folder, fps=None),
    "the feature action in meta/info.json .* dtype is None": lambda f: edit_features(f, action={"dtype": None}),
    "has the format 'v4.0'": lambda folder: edit_info(folder, codebase_version="v4.0"),
    "outside the dataset": lambda folder: edit_info(folder, data_path="../other.parquet"),
    "has the storage_format 'lance'": lambda folder: edit_info(folder, storage_format="lance"),
    "lists 2 episodes, and meta/info.json counts 3": lambda folder: edit_info(folder, total_episodes=3),
    "task 1 of episode 1 has no text": lambda folder: write_tasks(folder, "wave", None),
    "task 0 of episode 0 has no text": lambda folder: write_tasks(folder, " ", "wave"),
    "has no episode": lambda folder: shutil.rmtree(folder / "meta/episodes"),
    "has no meta/info.json": lambda folder: shutil.rmtree(folder / "meta"),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_dataset_is_told_the_cause(folder, message):
    BROKEN[message](folder)
    with pytest.raises(DatasetError, match=message):
        read(folder)


def test_wrong_widths_nan_and_short_videos_are_named(tmp_path):
    one = episode(0)
    changes = {
        "action has width 2, and action needs 3": {"values": one.values | {"action": np.zeros((9, 2))}},
        "action of episode 0 is empty, NaN": {"values": one.values | {"action": np.full((9, 3), np.nan)}},
        "has no frame at 0.333 s": {"images": {key: frames[:5] for key, frames in one.images.items()}},
    }
    for number, (message, change) in enumerate(changes.items()):
        with pytest.raises(DatasetError, match=message):
            read(write_dataset(tmp_path / str(number), [replace(one, **change)]))


def test_holding_still_is_no_motion_for_relative_actions(tmp_path):
    columns = (Column("motion", 3), Column("rotation", 6), Column("gripper", 1))
    values = {"observation.state": np.zeros((9, 8)), "action": np.arange(90.0).reshape(9, 10)}
    folder = write_dataset(tmp_path, [replace(episode(0), values=values)])
    moment = read(folder, replace(ARM, columns=columns, state_rows=0, absolute=False))[2]
    assert moment.still.tolist() == [0, 0, 0, 1, 0, 0, 0, 1, 0, 19]
    assert not moment.observation.state


def test_targets_that_nothing_calls_targets_are_still_held(folder):
    assert read(folder, replace(ARM, absolute=None))[5].still.tolist() == [5, 5.25, 5.5]


def test_calibration_and_bench_take_a_dataset():
    swap = "exterior_image_1_left=wrist_image_left"
    source = PolicySource(str(DEMO_CHECKPOINT), None, {}, EngineOptions(precision="fp8", calibration=REACH))
    samples = calibration_of(source)
    assert len(samples) == 64 and len({each.prompt for each in samples}) == 2
    assert samples[-1].origin.endswith("episode 1, frame 39")
    request = open_workload(replace(source, options=EngineOptions(dataset_features=swap)), REACH).request()
    assert np.array_equal(request["observation.images.exterior_image_1_left"], samples[0].images["wrist_image_left"])
    assert request["observation.state"].shape == (1, 8)


def python(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment(variables), capture_output=True, text=True, timeout=120)


@pytest.mark.slow
def test_a_hub_dataset_downloads_only_what_is_read(tmp_path):
    folder, repository = write_dataset(tmp_path / "source", [episode(0), episode(1)], "v2.1"), Repository()
    repository.push({str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()})
    code = (
        "from evenstep_service.storage.datasets.lerobot import Dataset; d = Dataset('some-lab/arm'); e = d.episodes[1];"
        f"print(d.values(e, ['action'])['action'][0, 0], d.image(e, {FRONT!r}, 0, 0).shape)"
    )
    with Hub() as hub:
        hub.repositories["some-lab/arm"] = repository
        ran = python(code, HF_ENDPOINT=hub.url, HF_HOME=str(tmp_path / "cache"), HF_HUB_OFFLINE="0")
    assert ran.stdout == "11.0 (32, 48, 3)\n", ran.stderr
    assert [name for name in repository.downloads if not name.startswith("meta/")] == [
        "data/chunk-000/episode_000001.parquet",
        f"videos/chunk-000/{FRONT}/episode_000001.mp4",
    ]
    assert python(code, HF_HOME=str(tmp_path / "cache"), HF_HUB_OFFLINE="1").stdout == ran.stdout


@pytest.mark.slow
def test_a_hub_dataset_is_read_at_the_tag_that_lerobot_trains_on(tmp_path):
    code = """
from evenstep_service.storage.datasets.files import DatasetError, locate
for name in ("tagged", "tagged@main", "old", "untagged", "busy"):
    try:
        print(locate(f"some-lab/{name}").path("meta/info.json").read_text())
    except DatasetError:
        print("refused")
"""
    with Hub() as hub:
        for name, tags in {
            "tagged": ["v2.1", "v3.0"],
            "old": ["v2.0", "v2.1"],
            "untagged": [],
            "busy": ["v3.0"],
        }.items():
            hub.repositories[f"some-lab/{name}"] = repository = Repository()
            for ref in ("main", *tags):
                repository.push({"meta/info.json": ref.encode()}, ref)
        repository.fault, repository.fault_at = "busy", "v3.0"
        ran = python(code, HF_ENDPOINT=hub.url, HF_HOME=str(tmp_path), HF_HUB_OFFLINE="0")
    assert ran.stdout.split() == ["v3.0", "main", "v2.1", "main", "refused"], ran.stderr
    assert python(code, HF_HOME=str(tmp_path), HF_HUB_OFFLINE="1").stdout == ran.stdout


@pytest.mark.slow
def test_without_pyarrow_the_message_names_the_extra():
    hide = "import sys; sys.modules['pyarrow'] = None; sys.argv[1:] = ['eval', '--dataset', '.'];"
    ran = python(f"{hide} from evenstep_service.commands import main; main()")
    assert ran.stderr == "error: reading a dataset needs pyarrow: pip install '.[datasets]'\n"
