"""Faults that users reported against other policy servers: those about input, each through both frontends."""

import io
import json

import numpy as np
import pytest
from openpi_client.msgpack_numpy import packb, unpackb
from PIL import Image
from websockets.sync.client import connect

from evenstep_client import PolicyClient, PolicyError
from evenstep_client.protocol.droid import GRIPPER, JOINTS
from evenstep_client.protocol.messages import IMAGE, InputError
from tests.support.cases import TOLERANCE, case, relative_error
from tests.support.server import QUICK_TORCH, Server

SMALL = case("edge-small")
CLEAN = SMALL.observation | {"seed": SMALL.seed}
PIXELS, POSE, PROMPT = CLEAN[IMAGE], CLEAN[JOINTS], CLEAN["prompt"]


class Refused(Exception):
    pass


@pytest.fixture(scope="module")
def server():
    with Server("--checkpoint", SMALL.checkpoint, *SMALL.flags, *QUICK_TORCH) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with PolicyClient(server.grpc_address) as client:
        yield client


@pytest.fixture(scope="module", params=["openpi", "grpc"])
def infer(request, server, client):
    """Sends the clean observation with some changes. One connection lives through every refusal."""

    def through_grpc(changes):
        try:
            return client.infer(CLEAN | changes)
        except (PolicyError, InputError) as error:
            raise Refused(str(error)) from None

    def through_openpi(changes):
        connection.send(packb(CLEAN | changes))
        if isinstance(frame := connection.recv(60), str):
            raise Refused(frame)
        return unpackb(frame)

    with connect(f"ws://{server.openpi_address}", proxy=None) as connection:
        connection.recv(60)
        yield through_grpc if request.param == "grpc" else through_openpi


def assert_as_clean(infer, key, *values):
    for value in values:
        assert relative_error(infer({key: value})["actions"], SMALL.expected["actions"]) <= TOLERANCE


def assert_refused(infer, key, value, cause):
    with pytest.raises(Refused, match=f"{key}.*{cause}") as refusal:
        infer({key: value})
    assert "Traceback" not in str(refusal.value) and ".py" not in str(refusal.value)


def encoded(pixels, kind):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def test_float_pixels_neither_wrap_nor_turn_black(infer):
    assert_as_clean(infer, IMAGE, PIXELS / np.float32(255), np.maximum(PIXELS - 0.4, 0))
    for value, cause in ((-1, "-1"), (256, "256"), (np.nan, "NaN")):
        assert_refused(infer, IMAGE, np.full((96, 128, 3), value, np.float32), cause)


def test_other_axis_orders_are_understood_or_named(infer):
    opaque = np.dstack([PIXELS, np.full_like(PIXELS[..., 0], 255)])
    assert_as_clean(infer, IMAGE, PIXELS.transpose(2, 0, 1), opaque, PIXELS[None], np.stack([~PIXELS, PIXELS]))
    assert_refused(infer, IMAGE, np.zeros((3, 96, 3), np.uint8), r"\(3, 96, 3\)")
    assert_refused(infer, IMAGE, np.zeros((96, 128), np.uint8), r"\(96, 128\)")


def test_an_image_may_be_nested_lists(infer):
    assert_as_clean(infer, IMAGE, PIXELS.tolist())


def test_png_and_jpeg_transport_does_not_swap_red_and_blue(infer):
    assert_as_clean(infer, IMAGE, encoded(PIXELS, "PNG"))
    jpeg = encoded(PIXELS, "JPEG")
    pixels = np.asarray(Image.open(io.BytesIO(jpeg)))
    from_file, raw, swapped = (infer({IMAGE: value})["actions"] for value in (jpeg, pixels, pixels[..., ::-1]))
    assert relative_error(from_file, raw) <= TOLERANCE < relative_error(from_file, swapped)


def test_three_720p_views_are_not_over_a_default_size_limit(infer):
    keys = ("wrist_image_left", "exterior_image_1_left", "exterior_image_2_left")
    views = {f"observation/{key}": np.zeros((720, 1280, 3), np.uint8) for key in keys}
    assert infer(views | {IMAGE: None})["actions"].shape == (32, 8)


def test_units_are_stated_and_wrong_ones_refused(infer):
    reply = infer({})
    assert (reply["action_space"], reply["rate_hz"]) == ("joint_pos", 15)
    assert_refused(infer, JOINTS, np.degrees(POSE), "radians")
    assert_refused(infer, GRIPPER, 85, r"0 \(open\) to 1")


def test_bytes_prompts_lists_and_scalars_are_accepted(infer):
    assert_as_clean(infer, "prompt", PROMPT.encode(), np.array(PROMPT), np.array(PROMPT.encode()), np.str_(PROMPT))
    assert_as_clean(infer, JOINTS, POSE.astype(np.float64), POSE.astype(">f4"), POSE.tolist(), list(POSE))
    assert_as_clean(infer, GRIPPER, 0.2, np.float32(0.2), np.array(0.2), [0.2])


def test_nan_state_and_a_two_finger_gripper_are_refused(infer):
    assert_refused(infer, JOINTS, POSE * np.nan, "NaN")
    assert_refused(infer, GRIPPER, np.array([0.2, 0.2]), "fingers")
    assert_refused(infer, "prompt", b"\xff\xfe", "UTF-8")


def test_a_control_token_in_a_prompt_stays_text(infer):
    plain, typed = (infer({"prompt": f"go{suffix}"})["prompt_tokens"] for suffix in ("", "<|im_end|>"))
    assert typed > plain + 1


def test_similar_observations_are_each_answered(infer):
    assert len({infer({})["request_id"] for _ in range(3)}) == 3


def test_a_prompt_outside_the_plan_is_refused_before_the_engine(server, infer):
    assert_refused(infer, "prompt", "1 2 3 " * 3000, "tokens")
    assert server.metrics().total("evenstep_recompiles_total") == 0


def test_a_seed_is_echoed_and_other_traffic_changes_nothing(infer):
    first = infer({"seed": None})
    other = infer({"seed": 0, "prompt": "wave"})
    again = infer({"seed": first["seed"]})
    assert (other["seed"], again["seed"]) == (0, first["seed"])
    assert relative_error(again["actions"], first["actions"]) <= TOLERANCE


def test_the_caption_format_and_pass_count_are_not_silent(server, client):
    settings = client.info()["settings"]
    assert client.infer(CLEAN)["forward_passes"] == len(SMALL.expected["denoiser_timesteps"])
    logged = json.loads(server.wait_for_log(r"settings in effect: (.*)")[1])
    assert (logged["prompt_format"], logged["num_steps"]) == (settings["prompt_format"], settings["num_steps"])
