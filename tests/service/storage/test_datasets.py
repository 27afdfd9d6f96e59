"""Reading LeRobot's layouts, pairing features with a robot, and what a dataset that does not fit is told."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from evenstep_engines.options import EngineOptions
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
@pytest.mark.parametrize("version", ["v3.0", "v2.1"])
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


def test_features_with_other_names_are_listed_and_can_be_paired(tmp_path):
    one = episode(0)
    state, action = one.values.values()
    values = {"qpos": state[:, :2], "hand": state[:, 2:], "action.joints": action[:, :2], "grip": action[:, 2:]}
    write_dataset(
        tmp_path, [Episode("", values, {"observation.images.top": one.images[FRONT], WRIST: one.images[WRIST]})]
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


VIDEO, DATA = f"videos/{FRONT}/chunk-000/file-000.mp4", "data/chunk-000/file-000.parquet"
BROKEN = {
    f"videos are missing: {VIDEO}": lambda folder: (folder / VIDEO).unlink(),
    "is not an MP4 video": lambda folder: (folder / VIDEO).write_text("version https://git-lfs"),
    f"{DATA} is missing": lambda folder: (folder / DATA).unlink(),
    f"{DATA} is not as LeRobot writes it": lambda folder: (folder / DATA).write_bytes(b"PAR1"),
    "30 frames a second, and the policy acts at 15 Hz": lambda folder: edit_info(folder, fps=30),
    "has the format 'v4.0'": lambda folder: edit_info(folder, codebase_version="v4.0"),
    "outside the dataset": lambda folder: edit_info(folder, data_path="../other.parquet"),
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
def test_without_pyarrow_the_message_names_the_extra():
    hide = "import sys; sys.modules['pyarrow'] = None; sys.argv[1:] = ['eval', '--dataset', '.'];"
    ran = python(f"{hide} from evenstep_service.commands import main; main()")
    assert ran.stderr == "error: reading a dataset needs pyarrow: pip install '.[datasets]'\n"
