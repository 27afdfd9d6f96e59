"""The limits of a described robot: where they come from, and how its actions are checked."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenstep_client.protocol.messages import Request, state_key
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.settings import Cosmos3Settings, resolve_settings
from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.observation import ActionChunk
from evenstep_service.cluster.options import ReplicaOptions
from evenstep_service.config.options import ServingOptions
from evenstep_service.config.source import PolicySet, PolicySource
from evenstep_service.errors import ServingError
from evenstep_service.runtime.action_limits import check_actions
from evenstep_service.runtime.robot_limits import LimitChoice
from evenstep_service.runtime.swap_checks import check_same_robot
from tests.support.pi05_cases import LIBERO, SO101
from tests.support.robot_cases import two_arms

ARM = {"name": "arm", "width": 2, "unit": "degree", "limits": [-170, 170], "max_velocity": 90}
HAND = {"name": "hand", "width": 1, "unit": "percent", "limits": [0, 100]}
FRANKA = {"name": "arm", "width": 7, "unit": "radian"}
FREE = {"name": "free", "width": 1}


def described(*columns, absolute=True):
    actions = {"normalization": "none", "absolute": absolute}
    robot = two_arms() | {"columns": list(columns), "state": {"rows": 0}, "actions": actions}
    return resolve_settings("edge", {}, {"robot": robot})


def in_effect(policy, **options):
    return LimitChoice(ServingOptions(**options)).apply(policy.robot)


def check(policy, rows, state=None, mode="report", **options):
    chunk = ActionChunk(np.float32(rows), policy.action_space, 10.0, 0)
    request = Request("", state={state_key(name): np.float64([row]) for name, row in (state or {}).items()}, **options)
    return check_actions(chunk, request, policy.robot, mode, lambda kind: None)


@pytest.mark.parametrize("state", [{"state": [0, 0, 0, 0]}, {"arm": [0, 0]}])
def test_each_column_is_held_to_the_limits_that_it_has(state):
    policy, rows = described(FREE, ARM, HAND), [[1e6, 0, 12, 104], [-1e6, 20, 12, 0]]
    actions, violations, _ = check(policy, rows, state, "clamp")
    assert list(map(str, violations)) == [
        "range limit exceeded by 4 percent at action 0, value 4 (hand)",
        "step limit exceeded by 11 degree at action 1, value 2 (arm)",
        "jump limit exceeded by 3 degree at action 0, value 3 (arm)",
    ]
    np.testing.assert_allclose(actions, [[1e6, 0, 9, 100], [-1e6, 9, 12, 0]], rtol=0, atol=2e-5)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.integers(0, 2**31), st.floats(0.1, 1e5))
def test_a_clamped_chunk_passes_every_check_in_any_unit(seed, scale):
    random = np.random.default_rng(seed)
    policy = described(ARM | {"limits": [-scale, scale], "max_velocity": scale, "max_jump": scale / 3}, FREE)
    state = {"arm": random.uniform(-scale, scale, 2)}
    rows = random.normal(0, scale, (16, 3)).cumsum(0)
    actions, _, clamped = check(policy, rows, state, "clamp")
    assert clamped and check(policy, actions, state)[1] == () and np.array_equal(actions[:, 2], np.float32(rows[:, 2]))


@pytest.mark.parametrize("absolute", [False, None])
def test_motions_are_checked_for_range_and_never_clamped(absolute):
    policy = described(FREE | {"limits": [-1, 1]}, absolute=absolute)
    assert check(policy, [[1], [-1]], mode="refuse")[1] == ()
    with pytest.raises(ServingError, match=r"range limit exceeded by 1 at action 1, value 1 \(free\)"):
        check(policy, [[0], [2]], mode="refuse")
    with pytest.raises(ServingError, match="on_limit: got clamp, but .* only absolute targets can be clamped"):
        check(policy, [[0]], on_limit="clamp")
    with pytest.raises(SettingsError, match="--on-limit clamp: .* only absolute targets can be clamped"):
        in_effect(policy, on_limit="clamp")


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({}, "observation.state: missing"),
        ({"hand": [0]}, "observation.state.arm: missing"),
        ({"state": [0, 0]}, "observation.state: got 2 values, need 3"),
        ({"arm": [0, np.nan]}, "observation.state.arm: .* need 2 finite"),
        ({"arm": [0, 200]}, r"cannot clamp: value 2 \(arm\) starts at 200 degree"),
    ],
)
def test_clamping_needs_a_sound_state_even_if_the_model_does_not(state, message):
    with pytest.raises(ServingError, match=message):
        check(described(ARM, HAND), [[0, 0, 0]], state, "clamp")


def test_a_state_of_its_own_width_is_not_taken_for_the_pose():
    policy, rows, own = described(ARM), [[50, 0], [70, 0]], {"state": [0, 0, 0]}
    policy = replace(policy, robot=replace(policy.robot, state_width=3))
    assert [each.kind for each in check(policy, rows, own).violations] == ["step"]
    assert [each.kind for each in check(policy, rows, own | {"arm": [0, 0]}).violations] == ["step", "jump"]
    with pytest.raises(ServingError, match=r"observation\.state\.arm: missing"):
        check(policy, rows, own, "clamp")


def test_the_log_does_not_speak_of_a_robots_own_limits_if_it_has_none():
    name_for, robot = LimitChoice(ServingOptions()).name_for, open_checkpoint(SO101).resolve_settings({}).robot
    limited = replace(robot, columns=tuple(replace(each, max_jump=(5.0,)) for each in robot.columns))
    assert (name_for(robot), name_for(limited)) == ("none", "the robot's own")


def test_a_panda_is_assumed_for_droid_alone():
    arm = in_effect(Cosmos3Settings()).columns[0]
    assert (arm.max_velocity[0], arm.max_acceleration[1], arm.max_jerk[1]) == (2.175, 7.5, 3750)
    policy = described(FRANKA, FREE)
    assert in_effect(policy) == policy.robot
    with pytest.raises(SettingsError, match="--on-limit refuse: the server has no limits to check for two-arms"):
        in_effect(policy, on_limit="refuse")


def test_the_flag_replaces_the_limits_of_an_arm_that_it_fits(tmp_path):
    policy = described(HAND, FRANKA | {"max_jump": 1})
    hand, arm = in_effect(policy, limits="fr3").columns
    assert (hand.limits, arm.limits[1][0], arm.max_jerk[0], arm.max_jump) == (((0,), (100,)), 2.7437, 5000, (0.2,) * 7)
    assert in_effect(policy, limits="none").columns == (replace(hand, limits=None), described(FRANKA).robot.columns[0])
    values = {"min_position_rad": -1, "max_position_rad": 1, "max_velocity_rad_s": 2, "max_acceleration_rad_s2": 3}
    (file := tmp_path / "arm.json").write_text(json.dumps({"version": 1} | {k: [v] * 7 for k, v in values.items()}))
    arm = in_effect(policy, limits=str(file)).columns[1]
    assert (arm.max_acceleration, arm.max_jerk) == ((3,) * 7, None)


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (described(FRANKA | {"unit": "degree"}), r"arm \(7, degree\)"),
        (described(FRANKA, FRANKA | {"name": "other"}), r"other \(7, radian\)"),
        (described(FRANKA, absolute=False), "not known to be absolute"),
    ],
)
def test_a_flag_that_does_not_fit_is_refused(policy, reason):
    with pytest.raises(SettingsError, match=f"--limits panda is for one arm of 7 joint angles in radians.*{reason}"):
        in_effect(policy, limits="panda")


def limited(policy, folder, *columns, **more):
    (file := folder / "limits.json").write_text(json.dumps({"columns": columns} | more))
    return in_effect(policy, limits=str(file))


def test_a_file_limits_any_columns_and_the_other_limits_stay(tmp_path):
    changes = {"name": "free", "limits": [0, 2]}, {"name": "arm", "max_velocity": [10, 20]}
    arm, hand, free = limited(described(ARM, HAND, FREE), tmp_path, *changes).columns
    assert (arm.max_velocity, arm.limits[1], hand.limits[1], free.limits) == (
        (10, 20),
        (170, 170),
        (100,),
        ((0,), (2,)),
    )


def test_droid_keeps_the_pandas_limits_that_a_file_leaves_out(tmp_path):
    slow = {"name": "joint_position", "max_velocity": 1}
    overlaid = resolve_settings("edge", {}, {"robot": {"columns": [slow]}})
    wanted = replace(in_effect(Cosmos3Settings()).columns[0], max_velocity=(1,) * 7)
    assert limited(Cosmos3Settings(), tmp_path, slow).columns[0] == in_effect(overlaid).columns[0] == wanted
    with pytest.raises(SettingsError, match="max_velocity of joint_position would change"):
        check_same_robot(resolve_settings("edge", {}, {}), overlaid)


@pytest.mark.parametrize(
    ("columns", "more", "message"),
    [
        ([{"name": "arms", "width": 14}], {}, r"columns\[0\].name: got 'arms', need one of left_arm, left_gripper"),
        ([{"name": "left_arm", "unit": "rad"}], {}, 'unit: got "radian", but the robot has "degree"'),
        ([{"name": "left_arm", "flip": True}], {}, "flip: got true, but the robot has false"),
        ([{"name": "left_arm", "max_speed": 1}], {}, "max_speed: unknown key"),
        ([{"name": "left_arm"}], {"domain": 1}, "'domain': a limits file has only columns"),
        ([{"name": "left_arm"}], {"version": 2}, "version: got 2"),
        ([], {}, "columns: got .., need a list"),
        (
            [{"name": f"{side}_arm", "limits": [-3, 3]} for side in ("left", "right")],
            {},
            "got -3 to 3 for left_arm 1, where training saw -150 to 150",
        ),
    ],
)
def test_a_file_of_columns_must_fit_the_robot(tmp_path, columns, more, message):
    with pytest.raises(SettingsError, match=f"^--limits .*{message}"):
        limited(trained_on(), tmp_path, *columns, **more)


def test_limits_in_radians_are_refused_for_relative_actions_in_degrees(tmp_path):
    """Its actions' statistics are of offsets, which span far less than the arm does."""
    policy = open_checkpoint(SO101).resolve_settings({})
    joints = policy.robot.labels[:5]
    assert limited(policy, tmp_path, *({"name": name, "limits": [-100, 100]} for name in joints))
    with pytest.raises(SettingsError, match=r"got -3.14 to 3.14 for shoulder_lift.pos, where training saw -99 to 49"):
        limited(policy, tmp_path, *({"name": name, "limits": [-3.14, 3.14]} for name in joints))


def test_a_descriptions_limits_are_held_to_the_statistics_where_no_state_is_held_to_them():
    def within(reach):
        robot = {"columns": [{"name": "state", "limits": [-reach, reach]}]}
        return in_effect(open_checkpoint(LIBERO).resolve_settings({"robot": robot}))

    assert within(1).columns[0].limits[1] == (1,) * 7
    with pytest.raises(InvalidInput, match="need the same units"):
        within(0.02)


def test_a_reload_may_not_change_what_robots_have_read():
    old = described(ARM, HAND)
    check_same_robot(old, described(ARM, HAND | {"flip": True}))
    cameras = replace(old.robot.cameras, rows=(("head",), ("right_wrist", "left_wrist")))
    for new, name in [
        (described(HAND, ARM), "columns"),
        (described(ARM | {"width": 3}, HAND), "width of arm"),
        (described(ARM | {"max_velocity": 100}, HAND), "max_velocity of arm"),
        (described(HAND, absolute=False), "action_space"),
        (replace(old, robot=replace(old.robot, cameras=cameras)), "cameras.rows"),
        (Cosmos3Settings(), "action_space"),
    ]:
        with pytest.raises(SettingsError, match=f"^{name} would change"):
            check_same_robot(old, new)


def trained_on(scale=1, offset=0, part="actions"):
    robot = two_arms()
    statistics = {name: (np.array(row) * scale + offset).tolist() for name, row in robot[part]["statistics"].items()}
    robot[part] |= {"statistics": statistics}
    return resolve_settings("edge", {}, {"robot": robot})


@pytest.mark.parametrize("part", ["actions", "state"])
def test_a_reload_takes_a_retrain_and_refuses_other_units(part):
    one = np.arange(14) == 6
    for scale, offset in [(1.3, 10), (0.4, -20), (np.where(one, 8, 1), 0), (np.where(one, 0, 1), 0), (1, one * 150)]:
        check_same_robot(trained_on(), trained_on(scale, offset, part))
    for scale, offset in [(np.pi / 180, 0), (4096 / 360, 0), (np.where(one, 0.01, 1), 0), (1, 360)]:
        with pytest.raises(SettingsError, match=f"the new {part.rstrip('s')} statistics seem to be in other units: "):
            check_same_robot(trained_on(), trained_on(scale, offset, part))


def test_a_reload_may_not_drop_the_statistics_that_show_the_units():
    raw = resolve_settings("edge", {}, {"robot": two_arms(), "action_normalization": "none"})
    with pytest.raises(SettingsError, match="normalisation would change from minmax to none"):
        check_same_robot(trained_on(), raw)


def test_replicas_get_the_robot_and_its_statistics_as_content(tmp_path):
    (tmp_path / "robot.json").write_text(json.dumps(two_arms()))
    (tmp_path / "stats.json").write_text(json.dumps({"min": [-1] * 14, "max": [2] * 14}))
    flags = {"robot": str(tmp_path / "robot.json"), "action_stats_path": tmp_path / "stats.json", "num_steps": 3}
    wanted = resolve_settings("edge", {}, flags)
    policies = PolicySet.of(PolicySource("", None, flags, None))
    options = ReplicaOptions(policies, None, None, "", 0, False).with_robot_inline()
    for file in tmp_path.iterdir():
        file.unlink()
    assert resolve_settings("edge", {}, options.policies.sources["default"].settings) == wanted
