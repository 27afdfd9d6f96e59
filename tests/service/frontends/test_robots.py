"""Robots other than DROID through gRPC and OpenPI, from `evenstep serve`."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from evenstep_client import PolicyClient, PolicyError
from tests.support.cases import CONFORMANCE, TINY_EDGE, TOLERANCE, relative_error
from tests.support.robot_cases import LEROBOT_CASES, ROBOTS, lerobot_description, lerobot_observation, two_arms
from tests.support.server import QUICK_TORCH, Server

pytestmark = pytest.mark.slow

CAMERAS = ("head", "left_wrist", "right_wrist")
POSE = np.array([10.0, 20, 30, 40, 50, 60, 100] * 2)
IMAGES = np.random.default_rng(0).integers(0, 256, (3, 64, 96, 3), np.uint8)
SEEN = {"task": "fold it", "observation.state": POSE, "seed": 1} | {
    f"observation.images.{name}": image for name, image in zip(CAMERAS, IMAGES, strict=True)
}
DROID = {"prompt": "wave", "observation/joint_position": np.zeros(7), "observation/gripper_position": 0.0}


@contextmanager
def serving(checkpoint, robot, folder):
    """A client for each port."""
    (file := folder / "robot.json").write_text(json.dumps(robot))
    flags = ["--checkpoint", checkpoint, *QUICK_TORCH, *(["--robot", file] if robot else [])]
    with Server(*flags) as server, PolicyClient(server.grpc_address, timeout=120) as client:
        yield client, lambda: WebsocketClientPolicy(*server.openpi_address.split(":"))


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    with serving(TINY_EDGE, two_arms(), tmp_path_factory.mktemp("two-arms")) as both:
        yield both


def as_lerobot_batches_it(key, value):
    if key == "task":
        return [value]
    return (torch.tensor(value).permute(2, 0, 1) / 255 if ".images." in key else torch.tensor(value))[None]


@pytest.mark.parametrize("name", LEROBOT_CASES)
def test_both_ports_give_lerobots_own_answer(name, tmp_path):
    example = LEROBOT_CASES[name]
    if example["folder"]:
        checkpoint, robot = ROBOTS / "checkpoints" / example["folder"], None
    else:
        checkpoint, robot = CONFORMANCE / "checkpoints" / example["checkpoint"], lerobot_description(example)
    given, expected, seed = lerobot_observation(example), example["expected"], {"seed": example["seed"]}
    batch = {key: as_lerobot_batches_it(key, value) for key, value in given.items()}
    with serving(checkpoint, robot, tmp_path) as (client, openpi):
        results = [client.infer(batch | seed), openpi().infer(given | seed)]
        if name == "lerobot-one-camera-fractional-rate":  # it takes an image of any shape, and needs no state
            with pytest.raises(RuntimeError, match="observation/joint_position: got DROID's state"):
                openpi().infer(DROID | {"observation/image": IMAGES[0]})
    for result in results:
        assert result["actions"].shape == np.shape(expected["actions"])
        assert relative_error(result["actions"], expected["actions"]) <= TOLERANCE
        assert (result["prompt_tokens"], result["warnings"]) == (len(expected["token_ids"]), "")


def test_the_description_is_the_same_on_both_ports(clients):
    client, openpi = clients
    robot = client.info()["robot"]
    greeting = {"action_space": "absolute", "action_chunk_size": 8, "rate_hz": 10, "robot": robot}
    assert openpi().get_server_metadata() == greeting
    assert [robot[key] for key in ("name", "width", "state_rows", "absolute")] == ["two-arms", 14, 1, True]
    tiles = [(each["name"], each["row"], each["tile_height_px"], each["tile_width_px"]) for each in robot["cameras"]]
    assert tiles == [("head", 0, 64, 96), ("left_wrist", 1, 32, 48), ("right_wrist", 1, 32, 48)]
    limits = {"lowest": [-170] * 6, "highest": [170] * 6, "max_velocity": [90] * 6}
    unset = {"max_acceleration": [], "max_jerk": [], "max_jump": []}
    assert robot["columns"][2] == {"name": "right_arm", "start": 7, "width": 6, "unit": "degree"} | limits | unset


def test_a_client_configures_itself_from_the_description(clients):
    client, _ = clients
    robot = client.info()["robot"]
    own = {"prompt": "fold it", "seed": 1}
    for camera, image in zip(robot["cameras"], IMAGES, strict=True):
        own[f"observation.image.{camera['name']}"] = image
    for column in robot["columns"]:
        own[f"observation.state.{column['name']}"] = POSE[column["start"] :][: column["width"]]
    result = client.infer(own)
    assert (result["action_space"], result["actions"].shape) == ("absolute", (8, 14))
    np.testing.assert_array_equal(result["actions"], client.infer(SEEN)["actions"])


def test_a_reply_begins_with_wide_committed_actions(clients):
    client, openpi = clients
    rows = np.array([POSE, POSE - 1])
    for policy in (client, openpi()):
        np.testing.assert_allclose(policy.infer(SEEN | {"committed_actions": rows})["actions"][:2], rows, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "key", "field", "problem"),
    [
        (
            {"observation.images.head": None, "observation.images.top": IMAGES[0]},
            "observation.images.head",
            "observation.images[name=head]",
            "has the cameras head, left_wrist, right_wrist",
        ),
        ({"observation.images.head": b"\x89PNG"}, "observation.images.head", "observation.images[name=head]", "cut-"),
        ({"observation.state": POSE[:7]}, "observation.state", "observation.state.values", "need 14 values: left_arm"),
        ({"observation.state": POSE * 2.55}, "observation.state", "observation.state.values", "0 to 100, in percent"),
        (
            {"observation.state": None, "observation.state.left_arm": POSE[:5]},
            "observation.state.left_arm",
            "observation.state.columns[name=left_arm]",
            "need 6 values",
        ),
        (
            DROID | {"observation/image": np.zeros((96, 96, 3), np.uint8)},
            "observation/joint_position",
            "observation.state.joint_positions_rad",
            "got DROID's state, but this policy drives two-arms",
        ),
    ],
)
def test_a_wrong_observation_is_refused_with_the_names_expected(clients, change, key, field, problem):
    client, openpi = clients
    with pytest.raises(PolicyError) as refused:
        client.infer(SEEN | change)
    assert refused.value.details().startswith(f"{key} ({field}): ") and problem in refused.value.details()
    with pytest.raises(RuntimeError) as failed:
        openpi().infer(SEEN | change)
    assert f"{key}: " in str(failed.value) and problem in str(failed.value)


def test_a_missing_cameras_refusal_names_the_keys_that_came(clients):
    client, openpi = clients
    seen = {key.replace("observation.images.head", "head_rgb"): value for key, value in SEEN.items()}
    for each, kind in ((client, PolicyError), (openpi(), RuntimeError)):
        with pytest.raises(kind, match=r"head\S*: missing.*keys are 'task', 'observation.state', 'seed', 'head_rgb', "):
            each.infer(seen)
