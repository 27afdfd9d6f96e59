"""Requests and replies survive serialization, and land in the fields that the proto documents."""

import re
from dataclasses import asdict

import numpy as np
import pytest
from google.protobuf.json_format import ParseDict
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from evenstep_client.protocol.droid import (
    EEF_POS,
    EEF_QUAT,
    EXTERIOR_1,
    EXTERIOR_2,
    GRIPPER,
    JOINTS,
    VIEW_FIELDS,
    WRIST,
)
from evenstep_client.protocol.messages import InputError, Reply, Request
from evenstep_client.protocol.openpi import PROTO_FIELDS
from evenstep_client.protocol.proto import (
    ACTION_SPACES,
    reply_from_proto,
    reply_to_proto,
    request_from_proto,
    request_to_proto,
)
from evenstep_client.v1 import policy_pb2 as pb

NUMBERS = st.floats(allow_nan=False)
SIZES = st.integers(1, 4)
IMAGES = st.binary(max_size=9) | arrays(np.uint8, st.tuples(SIZES, SIZES, st.just(3)))


def history(*row_shape):
    return arrays(np.float64, SIZES.map(lambda steps: (steps, *row_shape)), elements=NUMBERS)


def requests(**images):
    return st.builds(
        Request,
        prompt=st.text(),
        state=st.fixed_dictionaries(
            {}, optional={JOINTS: history(7), GRIPPER: history(1), EEF_POS: history(3), EEF_QUAT: history(4)}
        ),
        seed=st.none() | st.integers(0, 2**32 - 1),
        time_budget_s=st.sampled_from([None, 0.25, 90.5]),
        num_steps=st.none() | st.integers(0, 50),
        guidance=st.none() | NUMBERS,
        shift=st.none() | NUMBERS,
        **images,
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(requests(image=IMAGES) | requests(images=st.dictionaries(st.sampled_from(list(VIEW_FIELDS)), IMAGES)))
def test_a_request_arrives_unchanged(request_sent):
    message = pb.InferRequest.FromString(request_to_proto(request_sent).SerializeToString())
    arrived = asdict(request_from_proto(message))
    for name, value in asdict(request_sent).items():
        got, sent = (arrived[name], value) if isinstance(value, dict) else ({name: arrived[name]}, {name: value})
        assert got.keys() == sent.keys()
        for key in sent:
            np.testing.assert_array_equal(got[key], sent[key], err_msg=key, strict=True)


def test_a_request_fills_the_documented_fields():
    request = Request(
        prompt="",
        images={WRIST: np.arange(6, dtype=np.uint8).reshape(1, 2, 3), EXTERIOR_1: b"one", EXTERIOR_2: b"two"},
        state={
            JOINTS: np.array([[1.0], [2.0], [3.0]]),
            GRIPPER: np.array([[0.5], [0.0]]),
            EEF_POS: np.array([[1.0, 2.0, 3.0]]),
            EEF_QUAT: np.array([[4.0, 5.0, 6.0, 7.0]]),
        },
        seed=0,
    )
    views = pb.CameraViews(
        wrist={"raw": {"width_px": 2, "height_px": 1, "rgb": bytes(range(6))}},
        exterior_1={"encoded": b"one"},
        exterior_2={"encoded": b"two"},
    )
    pose = pb.Pose(position={"x_m": 1, "y_m": 2, "z_m": 3}, orientation={"x": 4, "y": 5, "z": 6, "w": 7})
    observation = pb.Observation(
        prompt="",
        views=views,
        history=[{"joint_positions_rad": [1]}, {"joint_positions_rad": [2], "gripper_closed_fraction": 0.5}],
        state=pb.RobotState(joint_positions_rad=[3], gripper_closed_fraction=0, end_effector_pose=pose),
    )
    assert request_to_proto(request) == pb.InferRequest(observation=observation, seed=0)


@pytest.mark.parametrize("space", ACTION_SPACES)
def test_a_reply_arrives_bit_for_bit(space):
    actions = np.random.default_rng(0).standard_normal((32, 8), np.float32)
    reply = Reply(actions, space, 15.0, 2**32 - 1, {"prefill": 0.0, "total": 1.5}, 40, 8, "print", "id")
    arrived = reply_from_proto(pb.InferResponse.FromString(reply_to_proto(reply).SerializeToString()))
    np.testing.assert_equal(asdict(arrived), asdict(reply))
    assert arrived.actions.dtype == np.float32


@pytest.mark.parametrize(
    ("space", "target"),
    [
        ("joint_pos", {"joint_positions_rad": range(1, 8)}),
        (
            "midtrain",
            {
                "end_effector_pose": pb.Pose(
                    position=pb.Position(x_m=1, y_m=2, z_m=3), orientation=pb.Quaternion(x=4, y=5, z=6, w=7)
                )
            },
        ),
    ],
)
def test_an_action_fills_the_documented_fields(space, target):
    reply = Reply(np.arange(1, 9, dtype=np.float32)[None], space, 15.0, 0)
    assert list(reply_to_proto(reply).actions) == [pb.Action(gripper_closed_fraction=8, **target)]


def test_an_action_space_from_a_newer_server_is_not_guessed():
    with pytest.raises(ValueError, match="action space 99 is unknown"):
        reply_from_proto(pb.InferResponse(action_space=99))


def observing(**fields):
    return {"observation": {"prompt": "wave", **fields}}


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({}, "observation: missing"),
        ({"observation": {}}, "prompt: missing"),
        (observing() | {"time_budget": "0s"}, "time_budget: got 0 s"),
        (observing() | {"time_budget": "-0.5s"}, "time_budget: got -0.5 s"),
        (observing(composite_image={"raw": {}}), "observation/image: got width_px 0"),
        (
            observing(views={"wrist": {"raw": {"width_px": 2, "height_px": 2, "rgb": "AAAA"}}}),
            "observation/wrist_image_left: got 3 bytes, need 12",
        ),
        (
            observing(history=[{"gripper_closed_fraction": 0}, {}], state={"gripper_closed_fraction": 0}),
            "observation/gripper_position: got 0 values in history[1]",
        ),
        (observing(history=[{"joint_positions_rad": [0] * 7}]), "observation/joint_position: got 0 values in state"),
        (observing(state={"joint_positions_rad": [0] * 257}), "observation/joint_position: got 257 values"),
        (observing(history=[{}] * 4096), "history: got 4096 states"),
    ],
)
def test_a_message_that_cannot_be_read_is_refused_by_name(message, problem):
    with pytest.raises(InputError, match=f"^{re.escape(problem)}"):
        request_from_proto(ParseDict(message, pb.InferRequest()))


@pytest.mark.parametrize("path", PROTO_FIELDS.values())
def test_errors_name_fields_that_exist(path):
    message = pb.InferRequest.DESCRIPTOR
    for name in path.split("."):
        assert name in message.fields_by_name
        message = message.fields_by_name[name].message_type
