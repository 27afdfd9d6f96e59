"""DROID's conventions, in numbers that can be checked by hand."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.errors import InvalidInput
from evenstep_policy.observation import Observation
from evenstep_policy.robots.registry import robot_for

DROID = robot_for(Cosmos3Settings(image_height=3, image_width=4))  # the size of the views once tiled
HALF = 0.5**0.5
STRAIGHT, QUARTER_TURN = [1, 0, 0, 0, 1, 0], [0, 1, 0, -1, 0, 0]  # the first two columns; the turn is about z
JOINTS = {"joint_position": np.repeat([[1.0], [2.0], [3.0]], 7, 1), "gripper_position": np.array([[0], [0.25], [1]])}
JOINTS = Observation("", state=JOINTS)
# Facing along y, the hand moves 2 m forwards and turns back to face along x.
POSES = {"eef_pos": np.array([[1.0, 0, 0], [1, 2, 0]]), "eef_quat": np.array([[0, 0, HALF, HALF], [0, 0, 0, 1]])}
POSES = Observation("", state=POSES | {"gripper_position": np.array([[0], [0.25]])})


def changed(values, **changes):
    return {name: value for name, value in (values | changes).items() if value is not None}


def grey(level, height=4, width=6):
    return np.full((height, width, 3), level, np.uint8)


def seeing(image=None, **changes):
    views = {"wrist_image": grey(1, 2, 4), "exterior_image_1": grey(2, 2, 4), "exterior_image_2": grey(4, 4, 8)}
    return Observation("", image, {f"{name}_left": view for name, view in changed(views, **changes).items()})


def test_the_wrist_is_on_top_and_the_exteriors_below_in_order():
    assert_array_equal(DROID.image(seeing())[:, :, 0], [[1, 1, 1, 1], [1, 1, 1, 1], [2, 2, 4, 4]])


def test_resizing_truncates():
    view = np.concatenate([grey(0, 1, 4), grey(3, 1, 4)])  # the mean is 1.5
    assert DROID.image(seeing(exterior_image_1=view))[2, 0, 0] == 1


@pytest.mark.parametrize(
    ("use_state", "length", "expected"),
    [
        (True, 1, [(3, 0)]),
        (True, 3, [(1, 1), (2, 0.75), (3, 0)]),
        (False, 1, [(2, 0.75)]),
        (False, 0, []),
    ],
)
def test_joint_rows_are_history_then_state_with_the_gripper_flipped(use_state, length, expected):
    rows = robot_for(Cosmos3Settings(use_state=use_state, history_length=length)).clean_rows(JOINTS)
    assert rows.tolist() == [[angle] * 7 + [gripper] for angle, gripper in expected]


def test_pose_history_is_relative_to_the_hand_and_the_state_absolute():
    rows = robot_for(Cosmos3Settings(action_space="midtrain", history_length=2)).clean_rows(POSES)
    assert_allclose(rows, [[2, 0, 0, 0, -1, 0, 1, 0, 0, 0.75], [1, 2, 0, *STRAIGHT, 0.75]], atol=1e-12)


def test_joint_actions_are_absolute_with_the_gripper_flipped_back():
    actions = DROID.actions(np.array([[1, 2, 3, 4, 5, 6, 7, 0.25]]), DROID.origin(JOINTS))
    assert (actions.tolist(), actions.dtype) == ([[1, 2, 3, 4, 5, 6, 7, 0.75]], np.float32)


def test_motions_compose_from_the_present_pose():
    droid = robot_for(Cosmos3Settings(action_space="midtrain"))
    start = droid.origin(POSES)
    stretched = [3 * value for value in STRAIGHT]  # not a rotation, and the nearest one is straight
    actions = droid.actions(np.array([[1, 0, 0, *QUARTER_TURN, 1], [1, 0, 0, *stretched, 0]]), start)
    assert_allclose(actions, [[2, 2, 0, 0, 0, HALF, HALF, 0], [2, 3, 0, 0, 0, HALF, HALF, 1]], atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wrist_image": None}, "wrist_image_left: missing"),
        ({"exterior_image_2": None}, "exterior_image_2_left: missing.*joint velocities"),
        (dict.fromkeys(("wrist_image", "exterior_image_1", "exterior_image_2")), "image: missing"),
        ({"wrist_image": grey(0) / 255}, "wrist_image_left: got float64 .*need uint8"),
        ({"image": grey(0).transpose(2, 0, 1)}, r"image: got uint8 \(3, 4, 6\), need"),
    ],
)
def test_bad_images_are_named(change, message):
    with pytest.raises(InvalidInput, match=f"^observation/{message}"):
        DROID.image(seeing(**change))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("joint_position", None, "missing"),
        ("joint_position", np.zeros((2, 6)), r"got shape \(6,\)"),
        ("joint_position", np.zeros((1, 7)), "got 1 time steps, need 2"),
        ("joint_position", np.full((2, 7), np.nan), "got NaN"),
        ("joint_position", np.zeros((2, 9)), r"got shape \(9,\) .*radians; the gripper goes in"),
        ("joint_position", np.full((2, 7), 90.0), "got 90, need .*radians, not degrees"),
        ("joint_position", np.full((2, 7), 2048.0), "got 2048, need .*radians$"),
        ("gripper_position", np.array([[0], [255.0]]), "got 255, need"),
        ("eef_pos", np.full((2, 3), 400.0), "got 400, need .*metres"),
        ("eef_quat", np.zeros((2, 4)), "got length 0, need a unit quaternion"),
    ],
)
def test_bad_state_is_named(name, value, message):
    space, observation = ("midtrain", POSES) if name.startswith("eef") else ("joint_pos", JOINTS)
    droid = robot_for(Cosmos3Settings(action_space=space, history_length=2))
    with pytest.raises(InvalidInput, match=f"^observation/{name}: {message}"):
        droid.clean_rows(replace(observation, state=changed(observation.state, **{name: value})))


def test_state_that_the_policy_does_not_use_is_ignored():
    unused = replace(JOINTS, state=changed(JOINTS.state, eef_pos=np.full((2, 3), 400.0), eef_quat=np.zeros((2, 4))))
    assert_allclose(DROID.clean_rows(unused), DROID.clean_rows(JOINTS))
