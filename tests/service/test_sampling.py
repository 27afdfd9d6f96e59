"""`noise`, `num_samples` and guided chunking through a real server's ports, its recording and its queue."""

import asyncio
import json
import shutil
import time

import numpy as np
import pytest
from openpi_client.msgpack_numpy import packb, unpackb
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from PIL import Image
from typer.testing import CliRunner
from websockets.sync.client import connect

from evenstep_client import PolicyClient, PolicyError
from evenstep_client.protocol.droid import GRIPPER, JOINTS
from evenstep_client.protocol.messages import IMAGE, InputError, Request
from evenstep_client.protocol.proto import request_from_proto
from evenstep_policy.observation import ActionChunk
from evenstep_policy.robots.built_in import DROIDS
from evenstep_service.commands import app
from evenstep_service.config.options import ServingOptions
from evenstep_service.errors import ServingError
from evenstep_service.runtime.action_limits import check_samples, spread_of
from evenstep_service.runtime.robot_limits import LimitChoice
from evenstep_service.storage.recording.messages import model_samples
from tests.support.cases import TINY_EDGE, TOLERANCE, relative_error
from tests.support.commands import json_of, run_here
from tests.support.held_service import in_loop, plain, request, running
from tests.support.pi05 import CASES
from tests.support.server import QUICK_TORCH, Server
from tests.support.sleeping import POSE, until

SMALL = ["--resolution", "128x96", "--image-height", "96", "--image-width", "128", "--num-steps", "2"]
PANDA = LimitChoice(ServingOptions(limits="panda")).apply(DROIDS["joint_pos"])
PICTURE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
SEEN = {"prompt": "lift the block", IMAGE: PICTURE, JOINTS: np.array(POSE), GRIPPER: 0.25}
PREVIOUS = np.tile([*POSE, 0.25], (12, 1))
GUIDED = {"previous_actions": PREVIOUS, "inference_delay": 3, "prefix_attention_schedule": "EXP"}
OTHER_NOISE = np.random.default_rng(1).standard_normal((3, 32, 64))


@pytest.fixture(scope="module")
def server(tmp_path_factory, engine_cache):
    folder = tmp_path_factory.mktemp("recordings")
    flags = "--checkpoint", TINY_EDGE, *SMALL, *QUICK_TORCH, "--record", folder
    with Server(*flags, cache_dir=engine_cache) as server, PolicyClient(server.grpc_address) as server.client:
        server.folder = folder
        yield server


def test_every_sample_is_recorded_and_replayed(server, engine_cache, monkeypatch, tmp_path):
    def replayed(*flags):
        words = ["replay", tmp_path, "--json", *flags]
        report = json.loads(CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout)
        return next(each for each in report["requests"] if each["request_id"] == result["request_id"])

    result = server.client.infer(SEEN, num_samples=3, noise=OTHER_NOISE, on_limit="clamp", **GUIDED)
    answered = server.metrics().total("evenstep_requests_total", reason="OK")
    deadline = time.monotonic() + 60
    while server.metrics().total("evenstep_recorded_requests_total") < answered:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    shutil.copytree(server.folder, tmp_path, dirs_exist_ok=True)  # the server records a replay too
    here = "--checkpoint", TINY_EDGE, "--backend", "torch", "--cache-dir", engine_cache
    assert replayed(*here)["arm_difference"] < 1e-5

    def with_the_last_one_moved(record, policy):
        *others, last = model_samples(record, policy)
        return [*others, last + 0.5]

    with monkeypatch.context() as patch:
        patch.setattr("evenstep_service.storage.recording.messages.model_samples", with_the_last_one_moved)
        assert replayed(*here)["arm_difference"] == pytest.approx(0.5, abs=1e-4)
    assert replayed("--server", server.grpc_address)["arm_difference"] < 1e-5


def test_the_seeds_own_noise_gives_the_seeds_answer(server):
    info = server.client.info()
    assert (info["noise_shape"], info["limits"]["max_num_samples"]) == ([32, 64], 32)
    noise, expected = np.random.RandomState(5).standard_normal((33, 64))[1:], server.client.infer(SEEN, seed=5)
    assert "samples" not in expected
    for form in (noise, noise[None].astype(np.float32), noise.tolist(), np.asfortranarray(noise)):
        np.testing.assert_array_equal(server.client.infer(SEEN, seed=5, noise=form)["actions"], expected["actions"])


def test_each_sample_is_its_seeds_answer_with_its_own_clamping(server):
    result = server.client.infer(SEEN, seed=7, num_samples=3, on_limit="clamp")
    alone = [server.client.infer(SEEN, seed=seed, on_limit="clamp") for seed in (7, 8, 9)]
    assert relative_error(result["samples"], [each["actions"] for each in alone]) <= TOLERANCE
    np.testing.assert_array_equal(result["actions"], result["samples"][0])
    assert result["sample_clamped"] == [True] * 3
    assert result["sample_limit_violations"] == [each["limit_violations"] for each in alone]
    unclamped = server.client.infer(SEEN, seed=7, num_samples=3)["samples"]
    np.testing.assert_allclose(result["spread"], unclamped.std(0), atol=1e-5)
    assert not server.client.infer(SEEN, num_samples=1)["spread"].any()


def test_every_way_of_asking_gives_one_answer_and_no_recompile(server):
    options = {"seed": 1, "num_samples": 3, "noise": OTHER_NOISE, **GUIDED}
    expected = server.client.infer(SEEN, **options)["samples"]
    np.testing.assert_allclose(expected[:, :3], [PREVIOUS[:3]] * 3, atol=1e-3)
    with server.client.stream() as stream:
        stream.push(0, SEEN, **options)
        results = [stream.read()[1], *server.client.infer_batch([SEEN | options] * 2)]
    host, port = server.openpi_address.split(":")
    results.append(WebsocketClientPolicy(host, int(port)).infer(SEEN | options))
    assert max(relative_error(each["samples"], expected) for each in results) <= TOLERANCE
    assert server.metrics().total("evenstep_recompiles_total") == 0


@pytest.mark.slow
def test_pi05_takes_every_option_through_a_server_with_no_recompile(engine_cache):
    case = CASES["so101-guided"]
    seen, guided = case.request, dict(case.rtc)
    guided["prefix_attention_schedule"] = guided.pop("schedule")
    weightless = guided | {"max_guidance_weight": 0}
    flags = "--checkpoint", case.checkpoint, "--backend", "torch", "--max-rows", 2
    with Server(*flags, cache_dir=engine_cache) as server, PolicyClient(server.grpc_address) as client:
        actions = client.infer(seen, seed=case.seed, **guided)["actions"]
        assert relative_error(actions, case.expected["actions"]) <= TOLERANCE
        plain = [client.infer(seen, seed=seed)["actions"] for seed in (4, 5)]
        np.testing.assert_array_equal(client.infer(seen, seed=4, **weightless)["actions"], plain[0])
        assert relative_error(client.infer(seen, seed=4, num_samples=2)["samples"], plain) <= TOLERANCE
        noise = [np.random.RandomState(seed).standard_normal(client.info()["noise_shape"]) for seed in (4, 5)]
        stacked = client.infer_batch({key: [value] * 2 for key, value in seen.items()}, noise=noise)
        assert relative_error(stacked["actions"], plain) <= TOLERANCE
        assert server.metrics().total("evenstep_recompiles_total") == 0


def test_an_observation_files_samples_are_printed(server, tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "seen.png")
    (file := tmp_path / "seen.json").write_text(json.dumps(SEEN | {IMAGE: "seen.png", JOINTS: POSE, "num_samples": 2}))
    words = "infer", "--server", server.grpc_address, "--observation", file, "--seed", 3
    expected = server.client.infer(SEEN, seed=3, num_samples=2)
    assert relative_error(json_of(*words)["samples"], expected["samples"]) <= TOLERANCE
    assert "the first of 2 samples" in run_here(*words)[1]


def test_a_path_that_answers_with_a_bare_array_refuses_samples(server):
    with connect(f"ws://{server.openpi_address}/v1/realtime/robot/openpi") as socket:
        socket.recv()
        socket.send(packb(SEEN | {"num_samples": 2}))
        assert unpackb(socket.recv())["message"].startswith("num_samples: this protocol answers with one chunk")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": np.zeros(64)}, r"noise: got shape \(64,\)"),
        ({"noise": np.zeros((32, 8))}, r"noise: got shape \(32, 8\), need \(32, 64\)"),
        ({"noise": OTHER_NOISE[0] * np.nan}, "noise: got nan"),
        ({"num_samples": 10**6}, "num_samples: got 1000000, need a whole number from 1 to 32"),
        ({"num_samples": 2, "seed": 2**32 - 1}, "seed: got 4294967295, need at most 4294967294"),
        ({"previous_actions": PREVIOUS}, "inference_delay: missing"),
        (GUIDED | {"inference_delay": -1}, "inference_delay: got -1"),
        (GUIDED | {"prefix_attention_schedule": "cosine"}, "need one of linear, exp, ones, zeros"),
        (GUIDED | {"committed_actions": PREVIOUS[:2]}, "previous_actions: got them and committed_actions"),
        (GUIDED | {"committed_action_space": "midtrain"}, "previous_actions: got midtrain actions"),
    ],
)
def test_bad_input_is_refused_by_name(options, message, server):
    with pytest.raises(PolicyError, match=message) as caught:
        server.client.infer(SEEN | options)
    assert caught.value.reason == "INVALID_INPUT"


@pytest.mark.parametrize("noise", [{"values": [0]}, {"row_count": 2, "width": 2, "values": [0] * 6}, {}])
def test_noise_that_is_no_whole_blocks_is_refused(noise):
    message = request("any")
    message.MergeFrom(type(message)(noise=noise))
    with pytest.raises(InputError, match="^noise: got .* values for"):
        request_from_proto(message)


def test_a_breach_in_a_later_sample_refuses_the_request_and_names_it():
    still = np.float32(np.tile([*POSE, 0], (4, 1)))
    chunk = ActionChunk(still, "joint_pos", 15.0, 0, other_samples=(still, still + 1))
    arguments = chunk, Request("", state={JOINTS: np.array([POSE])}), PANDA
    assert [bool(each.violations) for each in check_samples(*arguments, "report", len)] == [False, False, True]
    with pytest.raises(ServingError, match="^sample 2: the actions were refused"):
        check_samples(*arguments, "refuse", len)


def test_a_quaternion_and_its_negative_have_no_spread():
    pose = np.float32([[0.4, 0, 0.4, 0, 0, 0.6, 0.8, 0]])
    chunk = ActionChunk(pose, "midtrain", 15.0, 0, other_samples=(pose * [1, 1, 1, -1, -1, -1, -1, 1],))
    assert not spread_of(chunk, DROIDS["midtrain"]).any()


@in_loop
async def test_several_samples_wait_behind_a_robot():
    async with running(steps=3) as rig:
        calls = [await rig.send("many", num_samples=2), await rig.send("robot", num_samples=1)]
        rig.release()
        await asyncio.gather(*calls)
        assert rig.order.endswith("robot many") or rig.order.endswith("robot many many")


@in_loop
async def test_samples_count_against_the_queues_memory():
    async with running(max_queued_bytes=20_000) as rig:  # a sample takes 1,000 bytes
        service = rig.service
        with pytest.raises(ServingError, match="num_samples: these samples take about 31000 bytes"):
            await service.infer(lambda: plain("too many", num_samples=32))
        batch = asyncio.create_task(service.infer_batch([lambda: plain("fits", num_samples=11)] * 3, 0, None))
        await until(lambda: rig.policy.calls)
        await asyncio.sleep(0.05)
        assert (rig.submitted, service.admission.bytes) == (1, 13_000)
        rig.release()
        assert not any(isinstance(each, ServingError) for each in await batch)
        assert service.admission.bytes == 0
