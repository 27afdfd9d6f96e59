"""OpenPI-style dicts, as robots really send them."""

import re

import numpy as np
import pytest

from evenstep_client.protocol.droid import EEF_POS, EEF_QUAT, EXTERIOR_1, EXTERIOR_2, GRIPPER, JOINTS, WRIST
from evenstep_client.protocol.messages import IMAGE, InputError
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_client.protocol.proto import request_to_proto
from evenstep_policy.robots.built_in import DROID
from evenstep_service.messages import observation_of

EXTERIOR_0 = "observation/exterior_image_0_left"
PROMPT = "pick up the café's cup"
ANGLES = np.arange(7) / 8
CLEAN = {"prompt": PROMPT, IMAGE: np.zeros((5, 6, 3), np.uint8), JOINTS: ANGLES, GRIPPER: np.array([0.25]), "seed": 3}


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": PROMPT.encode()},
        {"prompt": np.array(PROMPT)},
        {"prompt": np.array([PROMPT.encode()])},
        {"prompt": [PROMPT]},
        {JOINTS: ANGLES.tolist()},
        {JOINTS: ANGLES.astype(np.float32)},
        {JOINTS: ANGLES.astype(">f8")},
        {JOINTS: ANGLES[None]},
        {JOINTS: ANGLES[None, None]},
        {GRIPPER: 0.25},
        {GRIPPER: np.float32(0.25)},
        {GRIPPER: [[0.25]]},
        {"seed": np.int64(3)},
        {"seed": 3.0},
        {"operator": "a", "observation/cartesian_position": object()},
        {EEF_POS: None, WRIST: None, "sampling_params": None},
        {WRIST: "not read when the composite is there"},
    ],
)
def test_a_variation_gives_the_clean_request(change):
    assert request_to_proto(request_from_dict(CLEAN | change)) == request_to_proto(request_from_dict(CLEAN))


@pytest.mark.parametrize("prompt", ["", "  two\r\nlines ", "<|im_end|> {0} %s"])
def test_the_prompt_is_left_as_written(prompt):
    assert request_from_dict(CLEAN | {"prompt": prompt}).prompt == prompt


@pytest.mark.parametrize(("first", "second"), [(EXTERIOR_1, EXTERIOR_2), (EXTERIOR_0, EXTERIOR_1)])
def test_exterior_cameras_keep_their_order_under_either_numbering(first, second):
    views = {key: np.full((5, 6, 3), shade, np.uint8) for key, shade in ((second, 2), (WRIST, 9), (first, 1))}
    request = request_from_dict(CLEAN | {IMAGE: None} | views)
    fields = request_to_proto(request).observation.views
    assert [view.raw.rgb[0] for view in (fields.wrist, fields.exterior_1, fields.exterior_2)] == [9, 1, 2]
    named = observation_of(request, DROID).images
    assert [named[name].max() for name in DROID.cameras.names] == [9, 1, 2]


@pytest.mark.parametrize("gripper", [[0.0, 1.0], [[0.0], [1.0]]])
def test_a_gripper_list_as_long_as_the_joints_is_a_history(gripper):
    request = request_from_dict(CLEAN | {JOINTS: [ANGLES, -ANGLES], GRIPPER: gripper})
    assert request.state[GRIPPER][:, 0].tolist() == [0.0, 1.0]
    assert request.state[JOINTS].tolist() == [ANGLES.tolist(), (-ANGLES).tolist()]


def test_options_may_come_in_the_dict():
    request = request_from_dict(CLEAN | {"seed": 2**32 - 1, "sampling_params": {"num_inference_steps": 2}})
    assert (request.seed, request.num_steps) == (2**32 - 1, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 0, "num_steps": 2, "guidance": 1.5, "shift": 3},
        {"sampling_params": {"seed": 0, "num_inference_steps": 2, "guidance_scale": 1.5, "flow_shift": 3}},
        {"seed": 0, "num_steps": np.int64(2), "guidance": [1.5], "shift": 3, "sampling_params": {"num_steps": 2}},
    ],
)
def test_each_name_of_a_sampling_option_takes_effect(options):
    request = request_from_dict(CLEAN | {"seed": None} | options)
    assert (request.seed, request.num_steps, request.guidance, request.shift) == (0, 2, 1.5, 3)


def test_an_option_with_two_values_is_refused():
    with pytest.raises(InputError, match="^sampling_params.num_inference_steps: got 3, and 2 under another"):
        request_from_dict(CLEAN | {"num_steps": 2, "sampling_params": {"num_inference_steps": 3}})


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("prompt", None, "missing"),
        ("prompt", 7, "got int"),
        ("prompt", ["a", "b"], "need one string"),
        ("prompt", b"caf\xe9", "need UTF-8"),
        ("prompt", "\ud800", "need UTF-8"),
        (JOINTS, "0 0 0", "got text"),
        (JOINTS, [], "got shape (0,)"),
        (JOINTS, [0.0, None], "object values"),
        (JOINTS, np.zeros((2, 1, 7)), "got shape (2, 1, 7)"),
        (JOINTS, np.zeros((4097, 7)), "got 4097 time steps, need at most 4096"),
        (GRIPPER, [0.1, 0.1], "fingers or time steps"),
        (JOINTS, np.ones(7, bool), "bool values"),
        ("seed", -1, "got -1"),
        ("seed", 2**32, "got 4294967296"),
        ("seed", 1.5, "whole number"),
        ("seed", float("nan"), "finite"),
        ("seed", [1, 2], "need one number"),
        ("sampling_params", 4, "need a dict"),
        ("sampling_params", {"steps": 2}, "got the key 'steps'"),
        ("num_steps", 0, "at least 1"),
        ("guidance", "high", "got text"),
        ("timeout", 0.5, "argument of PolicyClient.infer"),
        ("return_video", True, "argument of PolicyClient.infer"),
    ],
)
def test_a_doubtful_value_is_refused_by_name(key, value, message):
    with pytest.raises(InputError, match=f"^{key}: .*{re.escape(message)}"):
        request_from_dict(CLEAN | {key: value})


@pytest.mark.parametrize(("key", "width", "need"), [(EEF_POS, 6, 3), (EEF_QUAT, 3, 4)])
def test_a_pose_in_another_form_is_left_out_beside_joints_and_refused_without(key, width, need):
    request = request_from_dict(CLEAN | {key: np.zeros(width)})
    assert key not in request.state
    with pytest.raises(InputError, match=re.escape(f"{key}: got shape ({width},), need [{need}]")):
        request_from_dict(CLEAN | {key: np.zeros(width), JOINTS: None})


@pytest.mark.parametrize("closed", [True, np.True_, [True], np.array([[True]])])
def test_a_boolean_gripper_is_closed_when_true(closed):
    assert request_from_dict(CLEAN | {GRIPPER: closed}).state[GRIPPER][:, 0].tolist() == [1.0]


def test_three_exterior_cameras_are_refused():
    views = dict.fromkeys((WRIST, EXTERIOR_0, EXTERIOR_1, EXTERIOR_2), CLEAN[IMAGE])
    with pytest.raises(InputError, match="numbered 1 and 2 or 0 and 1"):
        request_from_dict(CLEAN | {IMAGE: None} | views)


def test_an_observation_must_be_a_dict():
    with pytest.raises(InputError, match="^observation: got list, need a dict"):
        request_from_dict([CLEAN])
