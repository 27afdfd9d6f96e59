"""Images and state by name: LeRobot's keys and forms, and their messages."""

import io
import re
from dataclasses import asdict

import numpy as np
import pytest
import torch
from google.protobuf.json_format import ParseDict
from PIL import Image

from evenstep_client._encoding import Encoder
from evenstep_client.protocol.droid import GRIPPER, JOINTS
from evenstep_client.protocol.messages import IMAGE, InputError, Reply, Violation
from evenstep_client.protocol.openpi import reply_to_dict, request_from_dict
from evenstep_client.protocol.proto import reply_from_proto, reply_to_proto, request_from_proto, request_to_proto
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_policy.robots.base import Cameras, Caption, RobotSpec
from evenstep_policy.robots.built_in import DROID
from evenstep_service.messages import observation_of

FRONT, STATE = "observation.images.front", "observation.state"
PIXELS = np.arange(16 * 16 * 3).reshape(16, 16, 3).astype(np.uint8)  # every level
POSE = np.arange(6) / 8
CLEAN = {"task": "fold it", FRONT: PIXELS, STATE: POSE}
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1) / 255


def sent(observation, jpeg_quality=None):
    return pb.InferRequest.FromString(b"".join(Encoder(None, jpeg_quality).request(observation, {})[0]))


def test_lerobots_keys_fill_the_documented_fields():
    observation = pb.Observation(
        prompt="fold it",
        images=[
            {"name": "front", "image": {"raw": {"width_px": 16, "height_px": 16, "rgb": PIXELS.tobytes()}}},
            {"name": "image", "image": {"encoded": b"file"}},
        ],
        history=[{"columns": [{"name": "hand", "values": [1]}]}],
        state={"values": POSE, "columns": [{"name": "hand", "values": [2]}]},
    )
    given = CLEAN | {"observation.image": b"file", "observation.state.hand": [[1], [2]]}
    assert sent(given) == request_to_proto(request_from_dict(given)) == pb.InferRequest(observation=observation)
    np.testing.assert_equal(asdict(request_from_proto(sent(given))), asdict(request_from_dict(given)))


@pytest.mark.parametrize(
    "change",
    [
        {"task": ["fold it"]},
        {"task": 7, "prompt": "fold it"},
        {FRONT: TENSOR},
        {FRONT: TENSOR[None]},
        {FRONT: TENSOR[None, None].numpy()},
        {FRONT: None, "observation.image.front": PIXELS},
        {STATE: torch.tensor(POSE, dtype=torch.float32)[None]},
        {STATE: POSE.tolist()},
        {f"{STATE}.mode": "teleoperated"},
        {"observation.images.range": np.full((16, 16), 4000, np.uint16)},
        {"observation.images.range": torch.ones(1, 1, 16, 16)},
        {"observation.images.front_depth": np.full((16, 16, 3), np.inf)},
        {"observation.images.front_is_pad": [False], "observation.state_is_pad": [False], "action": object(), 3: 4},
    ],
)
def test_a_variation_gives_the_clean_request(change):
    assert sent(CLEAN | change) == sent(CLEAN)


def test_named_images_may_travel_as_jpeg():
    request = request_from_proto(sent(CLEAN | {FRONT: np.full((3, 16, 24), 0.5)}, jpeg_quality=95))
    assert request.images[FRONT].startswith(b"\xff\xd8")
    np.testing.assert_array_equal(observation_of(request).images["front"], np.full((16, 24, 3), 128))


@pytest.mark.parametrize("extra", [CLEAN, dict.fromkeys([*CLEAN, "observation.image", "observation.state."], "junk")])
def test_a_droid_client_may_keep_anything_under_lerobots_keys(extra):
    droid = {"prompt": "wave", IMAGE: PIXELS, JOINTS: np.zeros(7), GRIPPER: 0}
    assert sent(droid | extra) == sent(droid)


def test_a_tiled_image_goes_with_a_named_state():
    request = request_from_dict(CLEAN | {IMAGE: PIXELS})
    assert (list(request.images), list(request.state)) == ([], [STATE])


@pytest.mark.parametrize("space", [None, "absolute", "relative"])
@pytest.mark.parametrize("width", [1, 8, 14])
def test_committed_actions_of_any_width_arrive(width, space):
    rows = np.arange(2.0 * width).reshape(2, width)
    request = request_from_proto(sent(CLEAN | {"committed_actions": rows, "committed_action_space": space}))
    np.testing.assert_array_equal(request.committed_actions, rows)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"task": ["a", "b"]}, "task: got list, need one string"),
        ({FRONT: torch.stack([TENSOR, TENSOR])}, f"{FRONT}: got shape (2, 3, 16, 16), need one image"),
        ({FRONT: TENSOR * 2 - 1}, f"{FRONT}: got values from -1 to 1"),
        ({"observation.image.front": PIXELS}, "observation.images: got the name 'front' twice"),
        ({"observation.images.a\nb": PIXELS}, r"observation.images: got the name 'a\nb'"),
        ({f"{FRONT}{index}": PIXELS for index in range(16)}, "observation.images: got 17 names, need at most 16"),
        ({f"{STATE}.{'x' * 65}": 0}, "observation.state: got the name 'xxx"),
        ({f"{STATE}.{name}": np.zeros(256) for name in "ab"}, "observation.state: got 518 values"),
        ({f"{STATE}.hand": "open", STATE: None}, "observation.state.hand: got text"),
        ({FRONT: PIXELS[..., 0]}, f"{FRONT}: got shape (16, 16), need RGB"),
        ({STATE: np.zeros(257)}, "observation.state: got shape (257,)"),
    ],
)
def test_a_doubtful_dict_is_refused_by_name(change, problem):
    with pytest.raises(InputError, match=f"^{re.escape(problem)}"):
        request_from_dict(CLEAN | change)


def column(name, width=1):
    return {"name": name, "values": [0] * width}


@pytest.mark.parametrize(
    ("fields", "committed", "problem"),
    [
        ({"images": [{"name": "a"}] * 2}, [], "observation.images: got the name 'a' twice"),
        ({"images": [{}]}, [], "observation.images: got the name ''"),
        ({"images": [{"name": "a"}] * 17}, [], "observation.images: got 17 names"),
        ({"images": [{"name": "a", "image": {"raw": {}}}]}, [], "observation.images.a: got width_px 0"),
        ({"state": {"values": [0], "columns": [column("state")]}}, [], "observation.state: got the name 'state' twice"),
        ({"state": {"columns": [column(name, 200) for name in "abc"]}}, [], "observation.state: got 600 values"),
        ({"state": {"values": [0] * 257}}, [], "observation.state: got 257 values"),
        ({"history": [{"columns": [column("a")]}]}, [], "observation.state.a: got 0 values in state but 1 in"),
        ({"history": [{"values": [0]}, {}], "state": {"values": [0]}}, [], "observation.state: got 0 values in hist"),
        ({}, [{"values": [0]}, {"values": [0, 0]}], "committed_actions: got 2 values in action 1 but 1"),
        ({}, [{"values": [0] * 257}], "committed_actions: got 1 rows of 257 values"),
    ],
)
def test_a_message_that_cannot_be_read_is_refused_by_name(fields, committed, problem):
    message = ParseDict({"observation": {"prompt": "", **fields}, "committed_actions": committed}, pb.InferRequest())
    with pytest.raises(InputError, match=f"^{re.escape(problem)}"):
        request_from_proto(message)


def with_cameras(*names, **changes):
    return RobotSpec("arm", "0", Cameras((names,), (16, 16), "pillow"), Caption(), DROID.columns, **changes)


def test_a_robots_description_says_what_openpis_keys_mean():
    request = request_from_dict({"prompt": "wave", IMAGE: PIXELS, JOINTS: np.ones(7), GRIPPER: 0})
    assert observation_of(request, DROID).image is not None
    with pytest.raises(InputError, match=f"^{JOINTS}: got DROID's state, but this policy drives arm, .* need no state"):
        observation_of(request, with_cameras("base", absolute=False))
    seen = observation_of(request, with_cameras("base", absolute=False, openpi_keys={IMAGE: "base", JOINTS: "arm"}))
    assert (seen.image, list(seen.images), list(seen.state)) == (None, ["base"], ["arm", "gripper_position"])


def test_the_file_of_a_camera_that_the_policy_lacks_is_not_decoded():
    request = request_from_dict(CLEAN | {"observation.images.thermal": b"no picture"})
    np.testing.assert_array_equal(observation_of(request, with_cameras("front")).images["front"], PIXELS)
    with pytest.raises(InputError, match="^observation.images.thermal: got 10 bytes"):
        observation_of(request, with_cameras("front", "thermal"))


def test_small_files_cannot_decode_to_unbounded_pixels(monkeypatch):
    monkeypatch.setattr("evenstep_service.messages._MAX_DECODED_PIXELS", 2 * 16 * 16)
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "PNG")
    two = CLEAN | {f"{FRONT}2": file.getvalue()}
    assert len(observation_of(request_from_dict(two)).images) == 2
    with pytest.raises(InputError, match="^observation.images: got more than"):
        observation_of(request_from_dict(two | {f"{FRONT}3": file.getvalue()}))


@pytest.mark.parametrize("space", ["absolute", "relative", "unknown"])
def test_another_robots_reply_leaves_droids_fields_empty(space):
    breach = Violation("range", 0, 5, 12.0, "arm", "degree")
    reply = Reply(np.ones((1, 8), np.float32), space, 10.0, 0, violations=(breach,), warnings=("one", "two"))
    message = reply_to_proto(reply)
    assert message.action_space > pb.ACTION_SPACE_END_EFFECTOR_POSE  # which the first release's client refuses
    assert list(message.actions) == [pb.Action(values=[1] * 8)]
    assert (message.limit_violations[0].excess_rad, message.limit_violations[0].excess) == (0, 12)
    result = reply_to_dict(reply_from_proto(message))
    assert result["limit_violations"] == "range limit exceeded by 12 degree at action 0, value 6 (arm)"
    assert result["warnings"] == "one; two"
