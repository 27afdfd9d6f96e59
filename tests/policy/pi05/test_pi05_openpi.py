"""openpi's folders, and its stock clients' observations."""

import json
import shutil
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
from foxglove_schemas_protobuf.RawImage_pb2 import RawImage
from mcap.reader import make_reader
from openpi_client.image_tools import resize_with_pad
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from evenstep_client import ChunkRunner, PolicyClient, PolicyError
from evenstep_client.protocol.messages import TARGET_SPACES
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.errors import EvenstepError, InvalidInput
from evenstep_service.messages import observation_of
from evenstep_service.runtime.action_limits import why_not
from tests.support import pi05
from tests.support.cases import TOLERANCE, relative_error
from tests.support.commands import json_of, run_here
from tests.support.hub import Hub, Repository, hub_client
from tests.support.pi05_cases import HIGH, LOW, openpi_folder
from tests.support.server import Server

WIDE, TALL = (np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8) for size in ((180, 320), (301, 200)))
TASK = {"prompt": " pick_up the\nbanana "}
SENT = {
    "pi05_droid": TASK
    | {
        "observation/exterior_image_1_left": WIDE,
        "observation/wrist_image_left": TALL,
        "observation/joint_position": np.array([-0.1, -0.3, 0.9, 0.21, 0.26, 0.0, 1.4]),
        "observation/gripper_position": 0.5,
    },
    "pi05_libero": TASK | {"observation/image": WIDE, "observation/wrist_image": TALL, "observation/state": np.ones(8)},
}


def load(name, tmp_path_factory):
    folder = openpi_folder(tmp_path_factory.mktemp("openpi"), name)
    return name, folder, pi05.load(folder, tmp_path_factory.mktemp("cache"), {"openpi_config": name}).policy


@pytest.fixture(scope="module", params=list(SENT))
def loaded(request, tmp_path_factory):
    return load(request.param, tmp_path_factory)


@pytest.fixture(scope="module")
def droid(tmp_path_factory):
    return load("pi05_droid", tmp_path_factory)[2]


def seen_by(policy, sent):
    return observation_of(request_from_dict(sent), policy.robot.spec)


def test_the_model_sees_and_gives_what_it_does_in_openpi(loaded):
    name, _, policy = loaded
    seen, (rows, width) = seen_by(policy, SENT[name]), {"pi05_droid": (15, 8), "pi05_libero": (10, 7)}[name]
    assert np.array_equal(policy.robot.pictures(seen), [resize_with_pad(each, 224, 224) for each in (WIDE, TALL)])
    texts = {"pi05_droid": "Task: pick up the banana, State: 0 -1 255 130 129 85 255 138;\nAction: "}
    assert policy.robot.text(seen) == texts.get(name, "pick up the banana\n")
    assert policy.infer(seen, 0).actions.shape == (rows, width)
    ends = policy.robot.actions(np.array([[-1.0] * width, [1.0] * width]), None)
    assert ends == pytest.approx(np.array([LOW, HIGH + 1e-6])[:, :width], rel=2e-7)
    assert policy.with_other_format() is None


def test_its_rows_are_never_held_or_clamped(loaded):
    robot = loaded[2].robot.spec
    assert robot.action_space not in TARGET_SPACES and robot.usual_arm is None and why_not("clamp", robot)


def test_a_missing_key_is_named_as_its_client_knows_it(loaded):
    name, _, policy = loaded
    key = "observation/gripper_position" if name == "pi05_droid" else "observation/wrist_image"
    with pytest.raises(InvalidInput, match=f"{key}: missing"):
        policy.prepare(seen_by(policy, SENT[name] | {key: None}), 0)


def test_a_client_of_cosmos3_would_take_velocities_for_positions_and_is_refused(droid):
    with pytest.raises(InvalidInput, match="exterior_image_2_left: got a second exterior view"):
        droid.prepare(seen_by(droid, SENT["pi05_droid"] | {"observation/exterior_image_2_left": WIDE}), 0)
    from_zero = SENT["pi05_droid"] | {"observation/exterior_image_0_left": WIDE}
    with pytest.raises(InvalidInput, match="got a second exterior view"):
        droid.prepare(seen_by(droid, from_zero), 0)


def test_a_shorter_reply_is_the_start_of_the_whole_chunk(droid, tmp_path):
    """openpi's DROID example asserts 10 rows. Sampling only 10 would give other actions, since rows see each other."""
    flags, seen = {"openpi_config": "pi05_droid", "action_chunk_size": 10}, seen_by(droid, SENT["pi05_droid"])
    short = pi05.load(openpi_folder(tmp_path / "policy", "pi05_droid"), tmp_path, flags).policy
    assert np.array_equal(short.infer(seen, 0).actions, droid.infer(seen, 0).actions[:10])


@pytest.mark.slow
def test_every_client_gets_the_policys_answer_and_the_recording_replays(loaded, tmp_path):
    name, folder, policy = loaded
    expected = policy.infer(seen_by(policy, SENT[name]), 3).actions
    flags = ["--checkpoint", folder, "--backend", "torch", "--max-rows", 1]
    with Server(*flags, "--openpi-config", name, "--record", tmp_path) as server:
        stock = WebsocketClientPolicy(f"ws://{server.openpi_address}")
        assert stock.get_server_metadata()["action_space"] == "relative"
        assert relative_error(stock.infer(SENT[name] | {"seed": 3})["actions"], expected) <= TOLERANCE
        with PolicyClient(server.grpc_address) as client:
            reply = client.infer(SENT[name], seed=3)
            with pytest.raises(PolicyError, match="on_limit"):
                client.infer(SENT[name], on_limit="clamp")
    assert relative_error(reply["actions"], expected) <= TOLERANCE
    assert np.array_equal(executed_once(reply, SENT[name]), reply["actions"])
    replayed = json_of("replay", *tmp_path.glob("*.mcap"), *flags)["requests"]
    assert len(replayed) >= 2 and all(each["passed"] for each in replayed[:2])
    view = tmp_path / "view.mcap"
    assert run_here("export", *tmp_path.glob("*.mcap"), "--output", view)[0] == 0
    with view.open("rb") as file:
        topics = {channel.topic: message.data for _, channel, message in make_reader(file).iter_messages()}
    cameras = [f"/robot/images/{camera}" for camera in policy.robot.spec.cameras.names]
    assert [RawImage.FromString(topics[each]).data for each in cameras] == [WIDE.tobytes(), TALL.tobytes()]
    if name == "pi05_droid":
        state = np.frombuffer(topics["/robot/state"][-72:-8])
        assert state == pytest.approx([*SENT[name]["observation/joint_position"], 0.5])


def executed_once(reply, observation):
    """Every row that a runner hands out in three chunks' time, if only its first request is answered."""
    answers = [Future()]
    answers[0].set_result(reply)
    executor = SimpleNamespace(submit=lambda *_: answers.pop() if answers else Future())
    runner = ChunkRunner(SimpleNamespace(infer=None), executor=executor)
    ticks = [runner.step(observation) for _ in range(3 * len(reply["actions"]))]
    return [tick.action for tick in ticks if tick.action is not None]


def test_no_config_is_guessed_or_taken_against_the_files(tmp_path):
    def refusal(folder=tmp_path, **flags):
        with pytest.raises(EvenstepError) as raised:
            open_checkpoint(folder).resolve_settings(flags)
        return str(raised.value)

    openpi_folder(tmp_path, "pi05_droid")
    assert "its files do not say" in refusal()
    assert "one of pi05_droid, pi05_droid_finetune, pi05_libero" in refusal(openpi_config="pi05_droid_jointpos_polaris")
    assert "action_horizon of 15" in refusal(openpi_config="pi05_libero")
    assert "has 16 rows" in refusal(openpi_config="pi05_droid_finetune")
    assert "--old-preprocessing" in refusal(openpi_config="pi05_droid", old_preprocessing=True)
    assert "absolute" in refusal(openpi_config="pi05_droid", absolute_actions=True)
    assert "--openpi-config" in refusal(pi05.SO101, openpi_config="pi05_droid")
    settings = open_checkpoint(tmp_path).resolve_settings({"openpi_config": "pi05_droid"})
    recorded = json.loads(json.dumps(settings.as_json()))
    assert open_checkpoint(tmp_path).resolve_settings(recorded) == settings
    shutil.rmtree(tmp_path / "assets")
    assert "has no assets/droid/norm_stats.json" in refusal(openpi_config="pi05_droid")
    pi05.edit_json(tmp_path / "config.json", lambda values: values.update(paligemma_variant="gemma_2b_lora"))
    assert "gemma_2b_lora" in refusal(openpi_config="pi05_droid")


@pytest.mark.slow
def test_a_hub_id_brings_its_statistics_and_not_the_optimiser(tmp_path):
    folder = openpi_folder(tmp_path / "policy", "pi05_libero")
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with Hub() as hub, hub_client(hub.url, tmp_path) as ask:
        repository = hub.repositories["lab/libero"] = Repository()
        repository.push(files | {"optimizer.pt": b"large"})
        assert ask("outlined", "lab/libero").value == "pi05"
        assert ask("pi05 tokens", "lab/libero", "lift").value
        assert set(repository.downloads) == files.keys()


def test_a_jax_folder_is_refused_with_the_command_that_converts_it(tmp_path):
    (tmp_path / "params").mkdir()
    (tmp_path / "params/_METADATA").touch()
    with pytest.raises(EvenstepError, match=f"convert_jax_model_to_pytorch.py .* --checkpoint_dir {tmp_path} "):
        open_checkpoint(tmp_path)
