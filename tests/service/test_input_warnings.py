"""Suspicious observations and NaN, through a real policy and the messages that a client would send."""

import asyncio
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from evenstep_client.protocol.droid import EXTERIOR_1, EXTERIOR_2, GRIPPER, JOINTS, WRIST
from evenstep_client.protocol.messages import ALL_BLANK, IMAGE
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_client.protocol.proto import request_from_proto, request_to_proto
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.errors import SettingsError
from evenstep_policy.observation import Observation
from evenstep_policy.robots.registry import robot_for
from evenstep_policy.robots.warnings import WARNING_KINDS, observation_warnings
from evenstep_service.commands import app
from evenstep_service.config.options import ServingOptions
from evenstep_service.errors import ServingError
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.service import InferenceService
from evenstep_service.storage.observations import read_calibration
from tests.support.cases import TINY_EDGE
from tests.support.sleeping import POSE

SETTINGS = {"resolution": "32x32", "image_height": 32, "image_width": 32, "num_steps": 1, "action_chunk_size": 4}
A, B, C = np.random.default_rng(0).integers(0, 256, (3, 72, 128, 3), np.uint8)
DARK = A // 64  # a covered lens, with its noise
CLEAN = {"prompt": "wave", WRIST: A, EXTERIOR_1: B, EXTERIOR_2: C, JOINTS: POSE, GRIPPER: 0}
STATES = {JOINTS: [POSE] * 3, GRIPPER: [0] * 3}


def tiled(wrist, left, right):
    return np.vstack([wrist, np.hstack([left[::2, ::2], right[::2, ::2]])])


CASES = {
    "clean": ({}, None, ""),
    "clean and tiled": ({IMAGE: tiled(A, B, C)}, None, ""),
    "a history of states": (STATES, None, ""),
    "a history of images": ({WRIST: np.stack([A] * 3)}, None, ""),
    "an unused camera's file": ({"observation.images.thermal": b"no image"}, None, ""),
    "dark": ({EXTERIOR_2: DARK}, "blank_camera", "exterior_image_2_left is blank"),
    "green": ({WRIST: np.full_like(A, (0, 135, 0))}, "blank_camera", "wrist_image_left is blank"),
    "a dark tile": ({IMAGE: tiled(A, DARK, C)}, "blank_camera", "of exterior_image_1_left is blank"),
    "all dark": (dict.fromkeys([WRIST, EXTERIOR_1, EXTERIOR_2], DARK), "blank_camera", ALL_BLANK),
    "all grey": (dict.fromkeys([WRIST, EXTERIOR_1, EXTERIOR_2], np.full_like(A, 90)), "blank_camera", ALL_BLANK),
    "a placeholder": ({IMAGE: np.full_like(A, 90)}, "blank_camera", "is blank"),
    **{
        f"tiles of {colour}": ({IMAGE: np.full_like(A, colour)}, "blank_camera", ALL_BLANK)
        for colour in (0, 16, 128, 255, (0, 135, 0))
    },
    "twins": ({EXTERIOR_2: B.copy()}, "identical_cameras", "exterior_image_1_left and exterior_image_2_left"),
    "twin tiles": ({IMAGE: tiled(A, B, B)}, "identical_cameras", "exterior_image_1_left and exterior_image_2_left"),
    "stacked": (STATES | {IMAGE: np.stack([tiled(A, B, C)] * 3)}, "stacked_observations", "infer_batch"),
}


def serve(checkpoint, cache, observations, **options):
    """Each observation's reply or error, and how often it was counted as each kind of warning."""
    metrics, results = Metrics(), []
    service = InferenceService(metrics, ServingOptions(**options))

    def counts():
        value = metrics.registry.get_sample_value
        return np.array(
            [
                value("evenstep_observation_warnings_total", {"policy": "default", "kind": kind})
                for kind in WARNING_KINDS
            ]
        )

    async def ask_all():
        for observation in observations:
            before, message = counts(), request_to_proto(request_from_dict(observation))
            try:
                outcome = await service.infer(lambda message=message: request_from_proto(message))
            except ServingError as error:
                outcome = error
            results.append((outcome, dict(zip(WARNING_KINDS, counts() - before, strict=True))))

    try:
        service.models.install(
            load_policy(checkpoint, SETTINGS, EngineOptions(backend="torch", cache_dir=cache), warm=False)
        )
        asyncio.run(ask_all())
    finally:
        service.close()
    return results


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    observations = [CLEAN | change for change, _, _ in CASES.values()]
    return dict(zip(CASES, serve(TINY_EDGE, tmp_path_factory.mktemp("cache"), observations), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_a_suspicious_observation_is_answered_with_a_warning_and_counted(answers, name):
    (reply, counted), (_, kind, words) = answers[name], CASES[name]
    assert len(reply.warnings) == bool(kind) and words in "".join(reply.warnings)
    assert (ALL_BLANK in "".join(reply.warnings)) == (words == ALL_BLANK)
    assert counted == {each: each == kind for each in WARNING_KINDS}


def test_a_policy_with_a_history_takes_a_stack_for_one():
    settings, observation = Cosmos3Settings(), Observation("", tiled(A, B, C))
    cameras = robot_for(settings).spec.cameras
    assert list(observation_warnings(observation, cameras, settings, 3)) == ["stacked_observations"]
    assert observation_warnings(observation, cameras, replace(settings, history_length=3), 3) == {}


def test_a_request_that_ended_in_nan_is_recorded_and_replayed_beside_a_blank_file(tmp_path):
    broken, folder = shutil.copytree(TINY_EDGE, tmp_path / "broken", copy_function=shutil.copyfile), tmp_path / "flight"
    shard = next(broken.glob("transformer/*3-of*"))
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    tensors["action_proj_out.bias.weight"].fill_(torch.nan)
    save_file(tensors, shard)
    [(error, _)] = serve(broken, tmp_path, [CLEAN], record=folder)
    assert error.reason == "NON_FINITE_OUTPUT"
    (folder / "evenstep-20300101T120000.000000Z-1a2b3c4d.mcap").write_bytes(bytes(8192))

    def replay(checkpoint, *flags):
        words = ["replay", folder, "--checkpoint", checkpoint, "--backend", "torch", "--cache-dir", tmp_path, *flags]
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)

    again, fixed = replay(broken), replay(TINY_EDGE, "--json")
    assert again.exit_code == 0 and "ended in NaN, and does so again" in again.stdout
    assert "1a2b3c4d.mcap: read 0 requests" in again.stderr
    [request] = json.loads(fixed.stdout)["requests"]
    assert (request["recorded_outcome"], request["replayed_outcome"], fixed.exit_code) == ("NaN", "sent", 1)
    assert request["request_id"] in str(error)
    with pytest.raises(SettingsError, match="no readable request"):
        read_calibration(folder)
