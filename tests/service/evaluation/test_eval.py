"""`evenstep eval` and `infer --save-input` on checkpoints in this process."""

import json
from contextlib import closing
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from evenstep_engines.observer import Observer
from evenstep_policy.errors import EvenstepError
from evenstep_policy.robots.base import Column
from evenstep_service.evaluation.episodes.candidates import Refused, Running
from evenstep_service.evaluation.episodes.diagnosis import diagnose
from evenstep_service.evaluation.episodes.scoring import Errors
from evenstep_service.storage.datasets.features import Robot
from evenstep_service.storage.datasets.lerobot import Dataset
from evenstep_service.storage.datasets.moments import FrameIndices, Moments
from tests.support.cases import ROOT, TINY_EDGE
from tests.support.commands import json_of, run_here
from tests.support.datasets import REACH, Episode, scripted_episode, write_dataset
from tests.support.robot_cases import ROBOTS

DEMO = ("--checkpoint", "demo", "--backend", "torch")
DROID_EXAMPLE = ROOT.parent / "shared/datasets/droid-example"
ARM = Robot(
    "arm", ("front", "wrist"), (Column("joints", 2, "radian"), Column("gripper", 1, "fraction")), 1, True, 15, 4
)


@pytest.mark.slow
def test_the_demo_beats_holding_still_and_equals_itself():
    result = json_of("eval", *DEMO, "--dataset", REACH, "--stride", 20, "--compare", "demo", "--max-error", 0.02)
    assert (result["frames"], result["episodes"]) == (4, 2)
    assert 0 < result["mean_absolute_error"] < result["hold_still_error"] / 5
    assert (len(result["by_column"]), len(result["by_row"])) == (8, 32)
    comparison = result["comparison"]
    assert comparison["difference"] == 0 < comparison["seed_difference"] and not comparison["exceeds_seed_difference"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_report_holds_everything_and_keeps_text_as_text(tmp_path):
    task = "touch <b>the</b> red block <script>alert(1)</script> & {{ 7 * 7 }} $x^$"
    folder, file = write_dataset(tmp_path / "<i>", [replace(scripted_episode(0, 4), task=task)]), tmp_path / "r.html"
    flags = ("--dataset", folder, "--report", file, "--compare", "two-step", "--max-error", 0)
    status, printed = run_here("eval", *DEMO, *flags)
    assert status == 1 and "above --max-error 0" in printed and "gripper_position" in printed
    page = Page(file.read_text())
    assert task in page.text and "<i>" in page.text and not page.tags & {"script", "b", "i", "link"}
    assert "task success alone decides" in page.text
    assert len(page.sources) == 3 + 3 + 1 and all(each.startswith("data:image/") for each in page.sources)


@pytest.mark.slow
def test_a_lerobot_checkpoint_is_evaluated_in_its_own_columns(tmp_path):
    state, frames = np.tile([4.2, -61.5, 48.0, 70.3, -12.9, 22.0], (3, 1)), np.zeros((3, 32, 48, 3), np.uint8)
    images = {f"observation.images.{name}": frames for name in ("front", "wrist")}
    write_dataset(tmp_path, [Episode("lift", {"observation.state": state, "action": state + 2}, images)], "v2.1", 30)
    flags = ("--checkpoint", ROBOTS / "checkpoints/tiny-lerobot-so101", "--backend", "torch", "--num-steps", 1)
    result = json_of("eval", *flags, "--dataset", tmp_path)
    assert result["hold_still_error"] == pytest.approx(2) and len(result["by_column"]) == 6


@pytest.mark.slow
@pytest.mark.skipif(not DROID_EXAMPLE.exists(), reason="needs NVIDIA's example episode")
def test_the_real_droid_episode():
    flags = ("eval", "--checkpoint", TINY_EDGE, "--backend", "torch", "--dataset", DROID_EXAMPLE, "--sample", 2)
    with pytest.raises(EvenstepError) as raised:
        run_here(*flags)
    for camera in ("wrist_image_left", "exterior_image_1_left"):
        assert f"videos/observation.image.{camera}/chunk-000/file-000.mp4" in str(raised.value)
    assert "observation.state.joint_positions has width 1" in str(raised.value)  # its joint angles were lost
    pairs = "wrist_image_left=exterior_image_2_left exterior_image_1_left=exterior_image_2_left"
    small = ("--resolution", "128x96", "--image-height", 96, "--image-width", 128)
    result = json_of(*flags, *small, "--action-space", "midtrain", "--dataset-features", pairs)
    assert result["frames"] == 2 and 0 < result["hold_still_error"] < result["mean_absolute_error"]


def test_errors_weigh_every_recorded_value_alike_and_ignore_a_quaternions_sign():
    errors = Errors(replace(ARM, columns=(Column("eef_quat", 4), Column("gripper", 1))))
    errors.add(np.array([0, 0, 0, -1.0, 0]), np.array([[0, 0, 0, 1.0, 5], [0, 0, 0, 1, 10]]))
    errors.add(np.array([0, 0, 0, 1.0, 0]), np.array([[0, 0, 0, 1.0, 15]]))
    assert (errors.mean, errors.by_row.tolist(), errors.by_value.tolist()) == (2, [2, 2], [0, 0, 0, 0, 10])


def reading_policy(observations, seeds):
    """Goes where the top left corners of its images say, and moves its gripper a little from where it is."""
    chunks = []
    for index, (seen, seed) in enumerate(zip(observations, seeds, strict=True)):
        if abs(state := seen.state["state"][-1]).max() > 7:
            raise Refused("need radians", index)
        row = [seen.images["front"][0, 0, 0] / 100, seen.images["wrist"][0, 0, 0] / 100, state[2] + 0.3]
        chunks.append(row + np.random.default_rng(seed).normal(0, 0.01, (4, 3)))
    return chunks


def diagnosed(folder, images=lambda views: views, values=lambda rows: rows, robot=ARM):
    random, episodes = np.random.default_rng(0), []
    for _ in range(8):
        views, state = random.integers(0, 256, (2, 1, 4, 4, 3), np.uint8), random.uniform(0.2, 0.6, (1, 3))
        action = np.c_[views[:, :, 0, 0, 0].T / 100, state[:, 2] + 0.3]
        rows = {"observation.state": values(state), "action": values(action)}
        rows["observation.state"] = np.resize(rows["observation.state"], (1, robot.state_width or 3))
        episodes.append(Episode("reach", rows, dict(zip(ARM.cameras, images(views), strict=True))))
    with closing(Dataset(str(write_dataset(folder, episodes, videos=False)))) as dataset:
        moments, places = Moments(dataset, robot, None), FrameIndices(dataset.episodes)
        return diagnose(Running("", reading_policy), moments, places, 0, Observer()).mistakes


PLANTED = {
    "": {},
    "colour_order": {"images": lambda views: views[..., ::-1]},
    "camera_order": {"images": lambda views: views[::-1]},
    "orientation": {"images": lambda views: views[:, :, ::-1]},
    "gripper_sense": {"values": lambda rows: rows * [1, 1, -1] + [0, 0, 1]},
    "angle_unit": {"values": lambda rows: rows * [180 / np.pi, 180 / np.pi, 1]},
    "colour_order gripper_sense": {
        "images": lambda views: views[..., ::-1],
        "values": lambda rows: rows * [1, 1, -1] + [0, 0, 1],
    },
}


@pytest.mark.parametrize("kinds", PLANTED)
def test_diagnosis_names_exactly_what_was_planted(tmp_path, kinds):
    assert sorted(each.kind for each in diagnosed(tmp_path, **PLANTED[kinds])) == kinds.split()


@pytest.mark.parametrize(
    "unusual", [{"state_width": 4}, {"cameras": (*ARM.cameras, "top"), "optional_cameras": ("top",)}]
)
def test_diagnosis_takes_a_wider_state_and_an_absent_optional_camera(tmp_path, unusual):
    found = diagnosed(tmp_path, robot=replace(ARM, **unusual), **PLANTED["colour_order"])
    assert [each.kind for each in found] == ["colour_order"]


@pytest.mark.parametrize("episodes", ["2", "1-0", "first", ""])
def test_episodes_that_are_not_there_are_refused(episodes):
    with pytest.raises(EvenstepError, match="--episodes: got .* from 0 to 1"):
        run_here("eval", *DEMO, "--dataset", REACH, "--episodes", episodes)


@pytest.mark.slow
def test_save_input_gives_the_canvas_the_caption_and_the_models_state(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    Image.fromarray(image).save(tmp_path / "in.png")
    seen = ("--image", tmp_path / "in.png", "--prompt", "wave", "--state", "0 0 0 -2 0 2 0 0.25")
    shown = json_of("infer", *DEMO, *seen, "--save-input", tmp_path / "out.png")["input"]
    assert np.array_equal(Image.open(tmp_path / "out.png"), image)
    assert json.loads(shown["caption"])["actions"][0]["description"] == "wave."
    assert shown["state_rows"] == [[0, 0, 0, -2, 0, 2, 0, 0.75]]


@pytest.mark.slow
def test_infer_checks_the_limits_of_a_policys_table(tmp_path):
    Image.new("RGB", (128, 96), "grey").save(tmp_path / "in.png")
    (tmp_path / "limits.json").write_text('{"columns": [{"name": "gripper_position", "limits": [0.9, 1]}]}')
    (tmp_path / "a.toml").write_text('[policies.arm]\ncheckpoint = "demo"\nlimits = "limits.json"')
    seen = ("--image", tmp_path / "in.png", "--prompt", "wave", "--state", "0 0 0 -2 0 2 0 0", "--seed", 0)
    result = json_of("infer", "--config", tmp_path / "a.toml", "--backend", "torch", *seen)
    assert np.min(result["actions"], 0)[7] < 0.9 and "gripper_position" in result["limit_violations"]
    assert "0.9" in result["columns"]
