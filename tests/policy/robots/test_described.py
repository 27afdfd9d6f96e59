"""Robots that are only a description: their answers, their files, and what they refuse."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.cosmos3.checkpoint.training import Training
from evenstep_policy.cosmos3.settings import resolve_settings
from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.observation import Observation
from evenstep_policy.robots.built_in import BUILT_IN
from evenstep_policy.robots.choice import StoredRobot
from evenstep_policy.robots.registry import robot_for
from tests.support.cases import CONFORMANCE, TINY_EDGE, TOLERANCE, case, relative_error
from tests.support.robot_cases import LEROBOT_CASES, lerobot_description, lerobot_observation, two_arms

POSE = np.array([[10.0, 20, 30, 40, 50, 60, 100] * 2])
VIEWS = {
    name: np.full((64, 96, 3), level, np.uint8) for level, name in enumerate(("head", "left_wrist", "right_wrist"))
}
SEEN = Observation("fold it", images=VIEWS, state={"state": POSE})


def settings_of(robot, stored=None, **flags):
    return resolve_settings("edge", stored or {}, {"robot": robot} | flags)


def changed(path, value):
    robot = inner = json.loads(json.dumps(two_arms()))
    *outer, last = (int(part) if part.isdigit() else part for part in path.split("."))
    for part in outer:
        inner = inner[part]
    inner[last] = value
    return robot


def load(checkpoint, settings, folder):
    return load_policy(checkpoint, settings, EngineOptions("torch", cache_dir=folder), warm=False).policy


@pytest.mark.parametrize("name", LEROBOT_CASES)
def test_a_description_gives_lerobots_own_answer(name, tmp_path):
    example = LEROBOT_CASES[name]
    policy = load(
        CONFORMANCE / "checkpoints" / example["checkpoint"], {"robot": lerobot_description(example)}, tmp_path
    )
    given, expected = lerobot_observation(example), example["expected"]
    images = {key.rpartition(".")[2]: value for key, value in given.items() if ".images." in key}
    state = {"state": np.array([given["observation.state"]])} if "observation.state" in given else {}
    job = policy.prepare(Observation(given["task"], images=images, state=state), example["seed"])
    assert (job.caption, list(job.tokens)) == (expected["caption"], expected["token_ids"])
    while not job.done:
        policy.step([job])
    assert job.trajectory.timesteps_run == expected["denoiser_timesteps"]
    assert relative_error(policy.finish(job).actions, expected["actions"]) <= TOLERANCE


def test_droids_description_in_a_file_gives_droids_answer(tmp_path):
    example = case("edge-small")
    (file := tmp_path / "droid.json").write_text(json.dumps(BUILT_IN["droid"]))
    flags = example.settings | {"robot": file, "prompt_format": "json", "guidance_interval": (960, 1001)}
    policy = load(example.checkpoint, flags, tmp_path)
    assert type(policy.robot).__name__ == "RobotAdapter"
    actions = policy.infer(example.typed_observation, example.seed).actions
    assert relative_error(actions, example.expected["actions"]) <= TOLERANCE
    assert settings_of("DROID") == resolve_settings("edge", {}, {})


def test_a_domain_without_a_description_keeps_droids_conventions_and_warns(tmp_path, caplog):
    example = case("edge-small")
    policy = load(TINY_EDGE, example.settings | {"domain_name": "libero"}, tmp_path)
    chunk = policy.infer(example.typed_observation, 0)
    assert (chunk.actions.shape[1], chunk.action_space) == (8, "joint_pos")
    assert chunk.warnings[0].endswith("pass --robot libero")
    assert ("evenstep_engines.startup.policy", logging.WARNING, chunk.warnings[0]) in caplog.record_tuples


def test_settings_survive_their_json_form():
    settings = settings_of(two_arms(), domain_name="3")
    assert (settings.domain_id, settings.robot.domain, settings.action_space) == (3, "3", "absolute")
    assert resolve_settings("nano", {}, json.loads(json.dumps(settings.as_json()))) == settings


def test_views_are_tiled_by_name_and_turned():
    robot = robot_for(settings_of(changed("cameras.turn", {"head": "rotate180"})))
    head = VIEWS["head"].copy()
    head[0, 0] = 9
    image = robot.image(replace(SEEN, images=VIEWS | {"head": head, "spare": head}))[:, :, 0]
    assert image.shape == (96, 96) and image[63, 95] == 9
    assert (image[0, 0], image[95, 0], image[95, 95]) == (0, 1, 2)


def test_state_by_column_equals_the_whole_and_units_go_both_ways():
    robot = robot_for(settings_of(changed("columns.1.flip", True)))
    by_column = replace(SEEN, state={name: POSE[:, part] for name, part in robot.spec.slices.items()})
    rows = robot.clean_rows(SEEN)
    assert_array_equal(robot.clean_rows(by_column), rows)
    assert_allclose(rows[0, [2, 6, 13]], [30 / 150, (1 - 100) / 50 - 1, 1])
    assert_allclose(robot.actions(rows, None), POSE, rtol=1e-6)
    assert_allclose(robot.committed_rows(replace(SEEN, committed_actions=POSE), None), rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": {"top": VIEWS["head"]}}, "images.head: missing; got 'top', .*head, left_wrist, right_wrist"),
        ({"image": VIEWS["head"]}, "image: got 96x64 pixels, need the cameras head, .* in the shape of 96x96"),
        ({"state": {}}, r"state: missing; got none, need 14 values: left_arm \(6, in degrees\), left_gripper"),
        ({"state": {"state": POSE[:, :7]}}, r"state: got shape \(7,\) for each time step, need 14 values"),
        ({"state": {"left_arm": POSE[:, :6]}}, "state.left_gripper: missing; got 'left_arm'"),
        ({"state": {"state": POSE * 2.55}}, "state: got 255 for left_gripper, need about 0 to 100, in percent"),
        ({"state": {"state": POSE * np.nan}}, "state: got NaN"),
    ],
)
def test_a_wrong_observation_is_refused_with_the_names_expected(change, message):
    robot, observation = robot_for(settings_of(two_arms())), replace(SEEN, **change)
    with pytest.raises(InvalidInput, match=f"^observation[./]{message}"):
        robot.image(observation), robot.clean_rows(observation)


def test_the_limits_of_motions_do_not_bound_the_state():
    robot = changed("columns", [{"name": "arms", "width": 14, "unit": "degree", "limits": [-2, 2]}])
    robot["actions"]["absolute"] = False
    assert_array_equal(robot_for(settings_of(robot)).state(SEEN), POSE)


def test_without_limits_the_statistics_catch_a_wrong_unit():
    robot = robot_for(settings_of(changed("columns", [{"name": "arms", "width": 14}])))
    with pytest.raises(InvalidInput, match="got 4096 for arms 7, where training saw about 0 to 100"):
        robot.clean_rows(replace(SEEN, state={"state": np.where(POSE == 100, 4096, POSE)}))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("version", 2, "version: got 2, need 1 or a newer evenstep"),
        ("camera", {}, "camera: unknown key; did you mean cameras"),
        ("cameras.resize", None, "cameras.resize: missing"),
        ("cameras.rows", [["a", "a"]], "cameras.rows: .* each once"),
        ("cameras.view_size", [2000, 2000], "on no tier"),
        ("cameras.turn", {"hed": "flip"}, "did you mean head"),
        ("caption.format", None, "pass --prompt-format json or plain"),
        ("columns.0.limits", [[0, 1], 5], r"columns\[0\].limits: got 2 values, need one number or 6"),
        ("columns.0.unit", "furlong", "need one of radian, degree"),
        ("columns.0.width", 5, "state.statistics: min has 14 values, and a row has 13"),
        ("actions.statistics", None, "minmax needs the training data's.*--action-stats-path"),
        ("actions.normalization", "quantile", "quantile needs q01"),
        ("actions.absolute", False, "max_velocity: only absolute actions have it"),
        ("settings", {"action_chunk_size": 8}, "which conditioning_fps two-arms .*; pass --conditioning-fps$"),
        ("state", {"rows": 1}, "state.normalization: missing"),
        ("domain", "moon", "domain_name: got 'moon', need a number or one of"),
    ],
)
def test_a_wrong_description_names_its_key(path, value, message):
    with pytest.raises(SettingsError, match=message):
        settings_of(changed(path, value))


def test_a_domain_beyond_the_checkpoints_is_refused(tmp_path):
    with pytest.raises(SettingsError, match="no weights for 32 with 14 columns; it has 32 domains"):
        load(TINY_EDGE, {"robot": changed("domain", 32)}, tmp_path)


def test_a_file_as_windows_saves_it_reads_the_same_and_a_repeated_key_does_not(tmp_path):
    (tmp_path / "stats").mkdir()
    (tmp_path / "stats/action.json").write_text(json.dumps({"global": two_arms()["actions"]["statistics"]}))
    text = json.dumps(changed("actions.statistics", "stats\\action.json"), indent=1).replace("degree", "Degrees")
    (file := tmp_path / "robot.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert settings_of(str(file)) == settings_of(two_arms())
    assert resolve_settings("edge", {"robot": StoredRobot("robot.json", tmp_path)}, {}) == settings_of(two_arms())
    file.write_text(text.replace('"domain": 12', '"domain": 12, "domain": 13'))
    with pytest.raises(SettingsError, match="'domain' is there twice"):
        settings_of(file)


def test_libero_needs_its_statistics_and_takes_its_own_checkpoints_settings(tmp_path):
    with pytest.raises(SettingsError, match="^--robot libero: .*--action-stats-path"):
        settings_of("libero")
    (file := tmp_path / "stats.json").write_text(json.dumps({"global_raw": {"q01": [-1] * 10, "q99": [3] * 10}}))
    own, other = ({"domain_name": name, "action_chunk_size": 8} for name in ("libero", "droid_lerobot"))
    settings = settings_of("libero", own, action_stats_path=file)
    assert (settings.action_chunk_size, settings.num_steps, settings.action_space) == (8, 30, "relative")
    assert robot_for(settings).actions(np.zeros((1, 10)), None).tolist() == [[1] * 10]
    flags = {"robot": "libero", "action_stats_path": file}
    settings = resolve_settings("edge", other, flags)
    assert (settings.action_chunk_size, settings.domain_id) == (16, 5)
    assert Training().warnings(settings, other, flags) == [
        "the checkpoint names the domain droid_lerobot, and the robot libero"
    ]
