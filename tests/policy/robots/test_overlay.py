"""`--robot` over what a checkpoint states: it may add, and what it would change is refused."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.settings import resolve_settings
from evenstep_policy.errors import SettingsError
from evenstep_policy.observation import Observation
from evenstep_policy.robots.base import Column
from evenstep_policy.robots.choice import StoredRobot, with_files_inline
from evenstep_policy.robots.overlay import IMPLIED, flattened, nested
from tests.support.cases import TINY_EDGE
from tests.support.robot_cases import LEROBOT_CASES, ROBOTS, lerobot_observation, two_arms

ARM = {"name": "arm", "width": 5, "unit": "degree", "limits": [-180, 180]}
LIMITS = {"columns": [ARM, {"name": "gripper", "width": 1, "limits": [0, 100]}]}
OTHER_STATISTICS = {"q01": [-1] * 6, "q99": [1] * 6}
SAME, SAMPLING, REFUSED = "same", "sampling", "refused"
# A change to each key of a description, and what it must do.
CHANGES = [
    ("version", 2, REFUSED),
    ("name", "so101", SAME),
    ("domain", 3, REFUSED),
    ("domain", "no_action", SAME),
    ("cameras.rows", [["wrist", "front"]], REFUSED),
    ("cameras.rows", [["front"], ["wrist"]], REFUSED),
    ("cameras.view_size", [96, 128], REFUSED),
    ("cameras.resize", "pillow", REFUSED),
    ("cameras.picture_size", [96, 256], REFUSED),
    ("cameras.resolution", "480", REFUSED),
    ("cameras.turn", {"wrist": "rotate180"}, REFUSED),
    ("cameras.spare", ["top"], REFUSED),
    ("caption.format", "plain", REFUSED),
    ("caption.view", "Two cameras.", REFUSED),
    ("caption.idle_frame", False, REFUSED),
    ("caption.style", "http", REFUSED),
    ("state.rows", 0, REFUSED),
    ("state.width", 8, REFUSED),
    ("state.normalization", "none", REFUSED),
    ("state.statistics", OTHER_STATISTICS, REFUSED),
    ("actions.normalization", "quantile10", REFUSED),
    ("actions.statistics", OTHER_STATISTICS, REFUSED),
    ("actions.absolute", False, SAME),  # this folder does not say
    ("settings.action_chunk_size", 4, REFUSED),
    ("settings.conditioning_fps", 7, REFUSED),
    ("settings.num_steps", 3, SAMPLING),
    ("settings.guidance", 2.5, SAMPLING),
    ("settings.guidance_interval", (10, 990), SAMPLING),
    ("settings.shift", 2, SAMPLING),
    ("columns", LIMITS["columns"], SAME),
    ("columns.name", "arm", SAME),
    ("columns.width", 5, REFUSED),
    ("columns.unit", "degree", SAME),
    ("columns.flip", True, REFUSED),
    ("columns.limits", [-200, 200], SAME),
    *((f"columns.{rate}", 9, SAME) for rate in ("max_velocity", "max_acceleration", "max_jerk", "max_jump")),
]


@pytest.fixture(scope="module")
def so101():
    checkpoint = open_checkpoint(ROBOTS / "checkpoints/tiny-lerobot-so101")
    return replace(checkpoint, stored_settings={**checkpoint.stored_settings, "num_steps": 1})


@pytest.fixture(scope="module")
def edge():
    return open_checkpoint(TINY_EDGE)


@pytest.fixture(scope="module")
def actions(so101, tmp_path_factory):
    options = EngineOptions("torch", cache_dir=tmp_path_factory.mktemp("cache"))
    given = lerobot_observation(LEROBOT_CASES["lerobot-so101"])
    images = {key.rpartition(".")[2]: value for key, value in given.items() if ".images." in key}
    seen = Observation(given["task"], images=images, state={"state": np.array([given["observation.state"]])})
    return lambda robot: load_policy(so101, {"robot": robot}, options, warm=False).policy.infer(seen, 0).actions


@pytest.fixture(scope="module")
def own_actions(actions):
    return actions(None)


def described(checkpoint, **flags):
    settings = checkpoint.resolve_settings(flags)
    return json.loads(json.dumps(settings.description(settings.robot)))


def stating(checkpoint, **stored):
    return replace(checkpoint, stored_settings=stored)


def test_every_key_is_changed(so101):
    keys = {*flattened(described(so101, absolute_actions=True)), *IMPLIED}
    assert keys | {f"columns.{name}" for name in vars(Column("", 1))} == {path for path, *_ in CHANGES}


@pytest.mark.parametrize(("path", "value", "outcome"), CHANGES)
def test_a_change_keeps_the_actions_or_is_sampling_or_is_refused(so101, actions, own_actions, path, value, outcome):
    robot = flattened(described(so101, absolute_actions=True))
    if path.startswith("columns."):
        robot["columns"][0][path.partition(".")[2]] = value
    else:
        robot[path] = value
    if outcome == REFUSED:
        key = path.replace("columns", r"columns\[0\]")
        with pytest.raises(SettingsError, match=rf"^--robot: {key}\S*: got .+, (but the checkpoint has|need 1) "):
            so101.resolve_settings({"robot": nested(robot)})
    elif outcome == SAMPLING:
        flags = {path.partition(".")[2]: value, "absolute_actions": True}
        assert so101.resolve_settings({"robot": nested(robot)}) == so101.resolve_settings(flags)
    else:
        assert_array_equal(actions(nested(robot)), own_actions)


def test_a_file_inherits_what_it_leaves_out(so101, actions, own_actions):
    robot = LIMITS | {"state": None, "caption": {}}
    assert_array_equal(actions(robot), own_actions)
    assert so101.resolve_settings({"robot": robot}).robot.columns[1].limits == ((0,), (100,))


def test_a_refusal_gives_both_values_and_a_flag_still_overrides(so101):
    with pytest.raises(SettingsError, match=re.escape('[["wrist", "front"]], but the checkpoint has [["front", "wri')):
        so101.resolve_settings({"robot": {"cameras": {"rows": [["wrist", "front"]]}}})
    flags = {"action_chunk_size": 4, "resolution": "128x96", "image_height": 64, "prompt_format": "plain"}
    assert so101.resolve_settings(flags | {"robot": described(so101, **flags)}) == so101.resolve_settings(flags)


def test_rounded_statistics_give_way_to_the_checkpoints(so101):
    robot = described(so101)
    statistics = robot["actions"]["statistics"]
    statistics["q01"] = np.round(statistics["q01"], 3).tolist()
    assert so101.resolve_settings({"robot": robot}) == so101.resolve_settings({})


def test_the_flags_that_amend_a_robot_cannot_contradict_it(so101, edge, tmp_path):
    (file := tmp_path / "statistics.json").write_text(json.dumps(OTHER_STATISTICS))
    for checkpoint, flags, message in [
        (so101, {"action_stats_path": file}, "--action-stats-path: actions.statistics.q01: got .-1, .* has .-62"),
        (so101, {"action_normalization": "none"}, '--action-normalization: .*"none", but the checkpoint has "quantile'),
        (so101, {"robot": {"actions": {"absolute": False}}, "absolute_actions": True}, "--absolute-actions: "),
        (edge, {"robot": "robocasa", "absolute_actions": True}, "--abs.*got true, but --robot robocasa has false"),
        (edge, {"robot": two_arms(), "absolute_actions": False}, "--abs.*got false, but --robot has true"),
    ]:
        with pytest.raises(SettingsError, match=f"^{message}"):
            checkpoint.resolve_settings(flags)


def test_columns_are_amended_by_name_and_keep_the_limits_that_the_file_leaves_out(edge, tmp_path):
    checkpoint = stating(edge, robot=StoredRobot(two_arms(), tmp_path))
    robot = checkpoint.resolve_settings({"robot": {"columns": [{"name": "right_arm", "max_velocity": 5}]}}).robot
    assert [(each.limits[1][0], each.max_velocity and each.max_velocity[0]) for each in robot.columns] == [
        *((170, 90), (100, None), (170, 5), (100, None))
    ]
    for columns, message in [
        ([{"name": "left_arm", "unit": "radian"}], r'\[0\].unit: got "radian", but the checkpoint has "degree"'),
        ([{"name": "arms", "width": 14}], r": got arms \(14\), but the checkpoint has left_arm \(6\), left_gripper"),
        (two_arms()["columns"][::-1], ": got right_gripper, right_arm, .* but the checkpoint has left_arm"),
        ([{"name": "left_arm"}] * 2, ": got left_arm, left_arm"),
        ({"left_arm": {}}, ": got .* need a list of objects"),
    ]:
        with pytest.raises(SettingsError, match=f"^--robot: columns{message}"):
            checkpoint.resolve_settings({"robot": {"columns": columns}})


def test_regrouping_keeps_the_width_and_the_place_of_a_name(edge, tmp_path):
    checkpoint = stating(edge, robot=StoredRobot("robocasa", tmp_path))

    def regrouped(**widths):
        columns = [{"name": name, "width": width} for name, width in widths.items()]
        return list(checkpoint.resolve_settings({"robot": {"columns": columns}}).robot.slices)

    assert regrouped(rest=14, gripper=1) == ["rest", "gripper"]
    for widths in ({"gripper": 1, "rest": 14}, {"rest": 14}):
        with pytest.raises(SettingsError, match=r"but the checkpoint has base \(4\)"):
            regrouped(**widths)


def test_a_whole_description_must_agree_with_the_settings_that_the_checkpoint_stores(edge):
    for stored, message in [
        ({"domain_name": "12", "action_chunk_size": 16}, "settings.action_chunk_size: got 8, but .* has 16"),
        ({"prompt_format": "plain"}, 'caption.format: got "json", but .* has "plain"'),
        ({"action_normalization": "meanstd"}, 'actions.normalization: got "minmax", but .* has "meanstd"'),
        ({"domain_name": "umi"}, 'domain: got 12, but .* has "umi"'),
    ]:
        with pytest.raises(SettingsError, match=message):
            stating(edge, **stored).resolve_settings({"robot": two_arms()})


def test_droid_takes_limits_and_stays_droid(edge):
    own = edge.resolve_settings({})
    assert edge.resolve_settings({"robot": described(edge)}).as_json() == own.as_json()
    robot = {"columns": [{"name": "joint_position", "max_velocity": 1}], "settings": {"num_steps": 2}}
    settings = edge.resolve_settings({"robot": robot})
    assert settings.as_json() == own.as_json() | {"num_steps": 2} and settings.robot.columns[0].max_velocity == (1,) * 7
    with pytest.raises(SettingsError, match='cameras.resize: got "pillow", but DROID has "droid" .a whole description'):
        edge.resolve_settings({"robot": {"cameras": {"resize": "pillow"}}})


@pytest.mark.parametrize("flags", [{}, {"domain_name": "libero"}, {"robot": {"settings": {"shift": 2}}}])
def test_another_domain_needs_a_description(edge, flags):
    checkpoint = stating(edge, domain_name="libero")
    with pytest.raises(SettingsError, match="the domain libero is not DROID's.*pass --robot libero$"):
        checkpoint.resolve_settings(flags)
    assert "--robot libero" in checkpoint.why_no_policy(flags) and edge.why_no_policy(flags) is None
    assert checkpoint.resolve_settings({"robot": "droid"}).domain_id == 5


def test_a_recipe_for_another_robot_is_not_served_as_droid(edge):
    with pytest.raises(SettingsError, match="nothing says that this fine-tune is for DROID"):
        replace(edge, training=replace(edge.training, other_robot=True)).resolve_settings({})
    with pytest.raises(SettingsError, match="training normalised actions by minmax, and DROID has none"):
        stating(edge, action_normalization="minmax").resolve_settings({})


def test_an_overlay_travels_as_content_and_meets_each_checkpoint_afresh(so101, tmp_path):
    (file := tmp_path / "robot.json").write_text(json.dumps(LIMITS))
    flags = with_files_inline({"robot": str(file), "absolute_actions": True})
    file.unlink()
    content = so101.stored_settings["robot"].content
    retrained = StoredRobot(content | {"actions": content["actions"] | {"statistics": OTHER_STATISTICS}}, tmp_path)
    robot = resolve_settings("edge", {**so101.stored_settings, "robot": retrained}, flags).robot
    assert robot.action_normalization.statistics == ((-1,) * 6, (1,) * 6)
    assert (robot.absolute, robot.columns[0].limits[1]) == (True, (180,) * 5)
