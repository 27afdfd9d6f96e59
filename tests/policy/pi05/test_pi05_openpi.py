"""openpi's folders, and its stock clients' observations."""

import json
import shutil

import numpy as np
import pytest
from openpi_client.image_tools import resize_with_pad
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from safetensors.torch import load_file, save_file

from evenstep_client import PolicyClient, PolicyError
from evenstep_client.protocol.messages import TARGET_SPACES
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.errors import EvenstepError, InvalidInput
from evenstep_policy.pi05.checkpoint.openpi import CONFIGS
from evenstep_service.messages import observation_of
from evenstep_service.runtime.action_limits import why_not
from tests.support import pi05
from tests.support.server import Server

LOW, HIGH = -0.1 * np.arange(1, 33), 0.2 * np.arange(1, 33)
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


def converted(folder, name):
    """As openpi's converter writes it: no prefix, and of two tied tensors only the head."""
    config = CONFIGS[name]
    shutil.copytree(pi05.SO101 / "tokenizer", folder / "tokenizer", copy_function=shutil.copyfile)
    tensors = {key.removeprefix("model."): each for key, each in load_file(pi05.SO101 / "model.safetensors").items()}
    table = tensors.pop("paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight")
    save_file(tensors | {"paligemma_with_expert.paligemma.lm_head.weight": table}, folder / "model.safetensors")
    noted = {"action_dim": 32, "action_horizon": config.chunk, "paligemma_variant": "gemma_2b"}
    (folder / "config.json").write_text(json.dumps(noted | {"action_expert_variant": "gemma_300m"}))
    units = {"mean": [0] * 32, "std": [1] * 32, "q01": LOW.tolist(), "q99": HIGH.tolist()}
    (folder / config.statistics).parent.mkdir(parents=True)
    (folder / config.statistics).write_text(json.dumps({"norm_stats": {"state": units, "actions": units}}))
    return folder


@pytest.fixture(scope="module", params=list(CONFIGS))
def loaded(request, tmp_path_factory):
    folder = converted(tmp_path_factory.mktemp("openpi"), name := request.param)
    return name, folder, pi05.load(folder, tmp_path_factory.mktemp("cache"), {"openpi_config": name}).policy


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


@pytest.mark.system
def test_the_stock_client_and_ours_get_the_policys_answer(loaded):
    name, folder, policy = loaded
    expected = policy.infer(seen_by(policy, SENT[name]), 3).actions
    with Server("--checkpoint", folder, "--openpi-config", name, "--backend", "torch") as server:
        host, port = server.openpi_address.split(":")
        stock = WebsocketClientPolicy(host, int(port))
        assert stock.get_server_metadata()["action_space"] == "relative"
        assert stock.infer(SENT[name] | {"seed": 3})["actions"] == pytest.approx(expected, abs=1e-4)
        with PolicyClient(server.grpc_address) as client:
            assert client.infer(SENT[name], seed=3)["actions"] == pytest.approx(expected, abs=1e-4)
            with pytest.raises(PolicyError, match="on_limit"):
                client.infer(SENT[name], on_limit="clamp")


def test_no_config_is_guessed_or_taken_against_the_files(tmp_path):
    def refusal(folder=tmp_path, **flags):
        with pytest.raises(EvenstepError) as raised:
            open_checkpoint(folder).resolve_settings(flags)
        return str(raised.value)

    converted(tmp_path, "pi05_droid")
    assert "its files do not say" in refusal()
    assert "pi05_droid or pi05_libero" in refusal(openpi_config="pi05_droid_jointpos_polaris")
    assert "action_horizon of 15" in refusal(openpi_config="pi05_libero")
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


def test_a_jax_folder_is_refused_with_the_command_that_converts_it(tmp_path):
    (tmp_path / "params").mkdir()
    (tmp_path / "params/_METADATA").touch()
    with pytest.raises(EvenstepError, match=f"convert_jax_model_to_pytorch.py .* --checkpoint_dir {tmp_path} "):
        open_checkpoint(tmp_path)
