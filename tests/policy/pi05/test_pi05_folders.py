"""The folders that LeRobot writes for π0.5, in their variety, and those that must be refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from evenstep_engines.family import open_family
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.checkpoint.files import ADAPTER, ADAPTER_CONFIG, MODEL, POSTPROCESSOR, PREPROCESSOR
from evenstep_policy.errors import CheckpointError, SettingsError
from evenstep_policy.pi05.robot import Pi05Adapter
from tests.support.cases import TINY_EDGE, TOLERANCE, relative_error
from tests.support.hub import TOKEN, Hub, Repository, hub_client
from tests.support.pi05 import CASES, LIBERO, SO101, copy_of, edit_json, load, step_config

USUAL = CASES["so101-usual"]
GOOGLE = "google/paligemma-3b-pt-224"


@pytest.fixture
def folder(tmp_path):
    return copy_of(SO101, tmp_path / "policy")


def actions_of(folder, **settings):
    return load(folder, folder.parent, settings).policy.infer(USUAL.typed_observation, USUAL.seed).actions


def edit_step(path, name, **changes):
    edit_json(path, lambda content: step_config(content, name).update(changes))


def name_the_tokenizer(folder):
    shutil.rmtree(folder / "tokenizer")
    edit_step(folder / PREPROCESSOR, "tokenizer", tokenizer_name=GOOGLE)


def test_the_oldest_names_and_a_tokenizer_from_the_flag_give_the_same_actions(folder):
    def oldest(name):
        name = name.removeprefix("model.").replace("time_mlp", "action_time_mlp")
        return name.replace("vision_tower.", "vision_tower.vision_model.")

    tensors = {oldest(name): tensor for name, tensor in load_file(SO101 / MODEL).items()}
    table = tensors.pop("paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight")
    tensors |= {"paligemma_with_expert.paligemma.lm_head.weight": table, "state_proj.weight": torch.ones(32, 32)}
    save_file(tensors, folder / MODEL)
    (path := folder / PREPROCESSOR).write_text(path.read_text().replace("relative_actions_pro", "delta_actions_pro"))
    edit_json(folder / "config.json", lambda config: config["input_features"]["observation.state"].update(shape=[32]))
    name_the_tokenizer(folder)
    assert relative_error(actions_of(folder, tokenizer=SO101 / "tokenizer"), USUAL.expected["actions"]) <= TOLERANCE


def test_a_lora_adapter_equals_its_merged_model(folder, tmp_path):
    merged, tensors, adapter = copy_of(SO101, tmp_path / "merged"), load_file(SO101 / MODEL), {}
    random = torch.Generator().manual_seed(0)
    for name, weight in tensors.items():
        is_target = "gemma_expert" in name and ("q_proj" in name or "v_proj" in name)
        if (is_target or "paligemma" not in name) and name.endswith(".weight"):  # LeRobot's default targets
            up, down = torch.randn(len(weight), 2, generator=random), torch.randn(2, weight.shape[1], generator=random)
            module = f"base_model.model.{name.removesuffix('.weight')}"
            adapter |= {f"{module}.lora_A.weight": down / 10, f"{module}.lora_B.weight": up / 10}
            weight += 1.5 * (up / 10) @ (down / 10)
    save_file(tensors, merged / MODEL)
    (folder / MODEL).unlink()
    save_file(adapter, folder / ADAPTER)
    peft = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "base_model_name_or_path": str(SO101)}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(peft))
    edit_json(folder / "config.json", lambda config: config.update(use_peft=True))
    adapted = actions_of(folder)
    assert (
        relative_error(adapted, actions_of(merged)) < 1e-5 < 1e-2 < relative_error(adapted, USUAL.expected["actions"])
    )
    with pytest.raises(CheckpointError, match="is not the whole pi05 policy"):
        open_checkpoint(folder, base=TINY_EDGE)


@pytest.mark.parametrize(
    ("mode", "low", "high"), [("MIN_MAX", "min", "max"), ("QUANTILE10", "q10", "q90"), ("IDENTITY", None, None)]
)
def test_the_other_normalisations(folder, mode, low, high):
    edit_step(folder / PREPROCESSOR, "normalizer", norm_map={"STATE": mode, "ACTION": mode})
    edit_step(folder / POSTPROCESSOR, "unnormalizer", norm_map={"ACTION": mode})
    saved = load_file(next(folder.glob("policy_preprocessor_*.safetensors")))
    state, action = (
        [saved[f"{key}.{name}"].numpy() for name in (low, high)] if low else [-np.ones(6), np.ones(6)]
        for key in ("observation.state", "action")
    )
    robot, observation = Pi05Adapter(open_checkpoint(folder).resolve_settings({})), USUAL.typed_observation
    observation.state["state"][:] = (
        state[0] + (state[1] - state[0]) * np.array([-9, 0.5, 64.5, 128.5, 255.5, 300]) / 256
    )
    assert "State: -1 0 64 128 255 255;" in robot.text(observation)
    np.testing.assert_allclose(robot.actions(np.array([[-1.0], [1.0]]) * np.ones(6), None), action, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "relative"),
    [
        ({"exclude_joints": ["WRIST", ""]}, [1, 1, 1, 0, 0, 1]),
        ({"action_names": None}, [1] * 6),
        ({"action_names": ["gripper"]}, [0, 1, 1, 1, 1, 1]),
    ],
)
def test_which_values_are_relative(folder, changes, relative):
    edit_step(folder / PREPROCESSOR, "relative", **changes)
    assert list(open_checkpoint(folder).recipe.relative) == relative


@pytest.mark.parametrize(
    ("last", "excluded", "space"),
    [
        ("gripper.pos", "gripper", "absolute"),
        ("gripper", "gripper", "absolute"),
        ("swivel", "gripper", "absolute"),
        ("base", "base", "unknown"),
        ("x.vel", "vel", "unknown"),
        ("x.vel", "gripper", "unknown"),
    ],
)
def test_relative_actions_are_targets_unless_one_may_be_a_speed(folder, last, excluded, space):
    """A runner repeats its last target during an outage, and a base would drive on."""
    names = [*(f"joint_{index}" for index in range(5)), last]
    edit_json(folder / "config.json", lambda config: config.update(action_feature_names=names))
    edit_step(folder / PREPROCESSOR, "relative", action_names=names, exclude_joints=[excluded])
    assert open_checkpoint(folder).resolve_settings({}).action_space == space


def edited(file, change):
    return lambda folder: edit_json(folder / file, change)


def in_step(file, name, **changes):
    return lambda folder: edit_step(folder / file, name, **changes)


def without(part):
    kept = {name: tensor for name, tensor in load_file(SO101 / MODEL).items() if part not in name}
    return lambda folder: save_file(kept, folder / MODEL)


REFUSED = {
    "type is 'pi0', and only 'pi05'": edited("config.json", lambda config: config.update(type="pi0")),
    "use_visual_memory is True": edited("config.json", lambda config: config.update(use_visual_memory=True)),
    "cannot read .*adapter_config.json": edited("config.json", lambda config: config.update(use_peft=True)),
    "chunk_size: got 'many'": edited("config.json", lambda config: config.update(chunk_size="many")),
    "image_resolution is": edited("config.json", lambda config: config.update(image_resolution=[448, 448])),
    "may change the answer": edited(PREPROCESSOR, lambda content: content["steps"].append({"class": "my.Step"})),
    "in that order": edited(PREPROCESSOR, lambda content: content["steps"].reverse()),
    "disagree on whether actions are relative": in_step(POSTPROCESSOR, "absolute", enabled=False),
    "VISUAL is 'MEAN_STD'": in_step(PREPROCESSOR, "normalizer", norm_map={"VISUAL": "MEAN_STD"}),
    "padding_side is 'left'": in_step(PREPROCESSOR, "tokenizer", padding_side="left"),
    "needs the statistic": edited(POSTPROCESSOR, lambda content: content["steps"][0].pop("state_file")),
    "lacks 2 of its tensors, starting with time_mlp_out": without("time_mlp_out"),
    "is not a whole pi05 model": without("vision_tower"),
    "damaged, incomplete": lambda folder: (folder / MODEL).write_bytes((SO101 / MODEL).read_bytes()[:-9]),
    "it has no policy_postprocessor.json": lambda folder: (folder / POSTPROCESSOR).unlink(),
    "cannot use the tokenizer.*--tokenizer": lambda folder: shutil.rmtree(folder / "tokenizer"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_folder_that_would_give_other_actions_than_training_is_refused(folder, message):
    REFUSED[message](folder)
    with pytest.raises(CheckpointError, match=message):
        _ = open_family(open_checkpoint(folder), {}).tokenizer_digest


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"guidance": 3.0}, "guidance: it does not apply to pi05"),
        ({"robot": {"settings": {"shift": 2}}}, "shift: it does not apply to pi05"),
        ({"robot": {"settings": {"action_chunk_size": 10}}}, "got 10, but the checkpoint has 50"),
        ({"robot": {"cameras": {"optional": ["wirst"]}}}, "did you mean wrist"),
        ({"action_chunk_size": 51}, "action_chunk_size: got 51, need a whole number from 1 to 50"),
        ({"num_steps": 0}, "num_steps: got 0"),
    ],
)
def test_settings_that_it_cannot_honour_are_refused(settings, message):
    with pytest.raises(SettingsError, match=message):
        open_checkpoint(SO101).resolve_settings(settings)


@pytest.mark.parametrize("path", [SO101, LIBERO], ids=["so101", "libero"])
def test_the_description_reads_back_and_a_guessed_rate_is_said_to_be_one(path):
    checkpoint = open_checkpoint(path)
    for flags in ({}, {"conditioning_fps": 10, "num_steps": 4}):
        settings = checkpoint.resolve_settings(flags)
        assert checkpoint.resolve_settings({"robot": settings.description(settings.robot)}) == settings
        assert ("--conditioning-fps" in "".join(checkpoint.warnings(flags))) == (not flags)


def test_recorded_settings_hold_only_what_is_set_and_read_back():
    """A field that is added later must not change the ids of policies that do not use it."""
    checkpoint = open_checkpoint(LIBERO)
    usual = checkpoint.resolve_settings({}).as_json()
    assert usual.keys() == {"action_chunk_size", "num_steps", "conditioning_fps", "recipe", "robot"}
    assert usual["recipe"] == {"chunk": 50, "image_side": 224, "max_tokens": 200}
    recorded = checkpoint.resolve_settings({"old_preprocessing": True, "action_chunk_size": 7}).as_json()
    assert checkpoint.resolve_settings(json.loads(json.dumps(recorded))).as_json() == recorded != usual


@pytest.mark.slow
def test_a_hub_id_whose_tokenizer_is_only_named_and_gated(folder, tmp_path):
    name_the_tokenizer(folder)
    with Hub() as hub, hub_client(hub.url, tmp_path) as ask:
        policy, google = hub.repositories["lab/pi05"], hub.repositories[GOOGLE] = Repository(), Repository(gated=True)
        policy.push({path.name: path.read_bytes() for path in folder.iterdir()})
        google.push({"tokenizer.json": (SO101 / "tokenizer/tokenizer.json").read_bytes(), MODEL: b"large"})
        assert ask("outlined", "lab/pi05").value == "pi05" and MODEL not in policy.downloads
        refusal = ask("pi05 tokens", "lab/pi05", USUAL.expected["prompt"]).error
        assert GOOGLE in refusal and "it is gated" in refusal and "HF_TOKEN" in refusal and "--tokenizer" in refusal
        ask("token", TOKEN)
        for fault in (None, "busy"):  # the second start has it cached
            google.fault = fault
            assert ask("pi05 tokens", "lab/pi05", USUAL.expected["prompt"]).value == USUAL.expected["token_ids"]
        assert google.downloads == ["tokenizer.json"]
