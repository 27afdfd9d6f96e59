"""The folders that trainers write: LeRobot's, NVIDIA's export, LoRA weights, and what each leaves unsettled."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from safetensors.torch import load_file, save_file

from evenstep_client import PolicyClient
from evenstep_client.v1.recording_pb2 import RecordedPolicy
from evenstep_engines.cache.identity import weights_digest
from evenstep_engines.cosmos3.world.video_codecs import DiffusersCodecs
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.doctor import diagnose
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.checkpoint import schema
from evenstep_policy.errors import CheckpointError, InvalidInput, SettingsError
from evenstep_policy.observation import Observation
from evenstep_policy.robots.built_in import BUILT_IN
from evenstep_policy.robots.description import describe_robot, parse_robot
from evenstep_policy.robots.registry import robot_for
from evenstep_service.storage.recording.messages import recorded_settings
from tests.support.cases import CONFORMANCE, TINY_EDGE, TINY_NANO, TOLERANCE, case, relative_error
from tests.support.datasets import REACH
from tests.support.hub import Hub, Repository, hub_client
from tests.support.robot_cases import LEROBOT_CASES, ROBOTS, lerobot_observation, two_arms
from tests.support.server import Server, run_evenstep

SO101, EXPORT = (ROBOTS / "checkpoints" / name for name in ("tiny-lerobot-so101", "tiny-export-nano"))
PEFT = CONFORMANCE.parent / "peft"
AS_NANO = {"robot": "droid", "prompt_format": "plain"}
BEFORE, AFTER = "policy_preprocessor.json", "policy_postprocessor.json"
DATA_SET = "dataloader_train.dataloader.datasets.droid.dataset"
RUN_CONFIG = """
dataloader_train:
  datasets:
    libero:
      dataset:
        _target_: cosmos_framework.data.action_sft_dataset.get_action_libero_sft_dataset
        action_normalization: minmax
        chunk_length: 8
        fps: 10.0
        format_prompt_as_json: false
        shape: !!python/tuple [1, 2]
"""


def copy(source, folder):
    return shutil.copytree(source, folder, copy_function=shutil.copyfile)


def edit(path, changes):
    """Keys are dotted paths; a number indexes a list."""
    content = json.loads(path.read_text())
    for keys, value in changes.items():
        *outer, last = (int(key) if key.isdigit() else key for key in keys.split("."))
        inner = content
        for key in outer:
            inner = inner[key]
        inner[last] = value
    path.write_text(json.dumps(content))


@pytest.fixture
def so101(tmp_path):
    return copy(SO101, tmp_path / "pretrained_model")


@pytest.fixture
def export(tmp_path):
    return copy(EXPORT, tmp_path / "export")


@pytest.fixture
def adapter(tmp_path):
    folder = copy(SO101, tmp_path / "adapter")
    (folder / "model.safetensors").unlink()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copyfile(PEFT / name, folder / name)
    return folder


def lerobot_actions(checkpoint, example, cache):
    policy = load_policy(checkpoint, {}, EngineOptions("torch", cache_dir=cache), warm=False).policy
    given = lerobot_observation(example)
    images = {key.rpartition(".")[2]: value for key, value in given.items() if ".images." in key}
    state = {"state": np.array([given["observation.state"]])} if "observation.state" in given else {}
    observation = Observation(given["task"], images=images, state=state)
    job = policy.prepare(observation, example["seed"])
    assert (job.caption, list(job.tokens)) == (example["expected"]["caption"], example["expected"]["token_ids"])
    return policy.infer(observation, example["seed"]).actions


@pytest.mark.parametrize("name", ["lerobot-libero", "lerobot-so101"])
def test_a_lerobot_folder_gives_lerobots_answer_with_no_flags(name, tmp_path):
    example = LEROBOT_CASES[name]
    checkpoint = pickle.loads(pickle.dumps(open_checkpoint(ROBOTS / "checkpoints" / example["folder"])))
    assert checkpoint.warnings({}) == []
    assert relative_error(lerobot_actions(checkpoint, example, tmp_path), example["expected"]["actions"]) <= TOLERANCE


@pytest.mark.system
def test_serve_needs_only_a_lerobot_folder(engine_cache):
    example = LEROBOT_CASES["lerobot-so101"]
    with (
        Server("--checkpoint", SO101, cache_dir=engine_cache) as server,
        PolicyClient(server.grpc_address, timeout=120) as client,
    ):
        actions = client.infer(lerobot_observation(example), seed=example["seed"])["actions"]
        assert "onnxruntime, fp32" in server.log
    assert relative_error(actions, example["expected"]["actions"]) <= TOLERANCE


@pytest.mark.system
def test_a_lerobot_folder_builds_under_tensorrt(tensorrt_rtx, engine_cache):
    done = run_evenstep("build", "--checkpoint", SO101, "--backend", "tensorrt", "--cache-dir", engine_cache)
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["encode", "prefill", "denoise"]


def test_a_lerobot_folder_decodes_video_as_the_published_layout_does():
    latents = torch.randn(48, 2, 2, 3, generator=torch.Generator().manual_seed(0))
    codecs = (DiffusersCodecs(open_checkpoint(each), torch.device("cpu"), torch.float32) for each in (SO101, TINY_EDGE))
    ours, published = (torch.cat(list(each.decode_pieces(latents, lambda work: work()))) for each in codecs)
    assert torch.equal(ours, published)


@pytest.mark.parametrize(
    ("names", "columns", "absolute"),
    [
        (None, ["state"], None),
        ([f"{motor}.pos" for motor in "abcdef"], [f"{motor}.pos" for motor in "abcdef"], True),
        ([*(f"{motor}.pos" for motor in "abcde"), "x.vel"], [*(f"{motor}.pos" for motor in "abcde"), "x.vel"], None),
        (["a b"] * 6, ["state"], None),
    ],
)
def test_columns_come_from_the_action_names(so101, names, columns, absolute):
    edit(so101 / "config.json", {"action_feature_names": names})
    robot = open_checkpoint(so101).resolve_settings({}).robot
    assert ([column.name for column in robot.columns], robot.absolute) == (columns, absolute)


@pytest.mark.parametrize("key", ["observation.images.top", "observation.image.top", "top"])
def test_cameras_have_the_names_that_the_robot_sends(so101, key):
    edit(so101 / BEFORE, {"steps.0.config.rename_map": {key: "observation.images.front"}})
    assert open_checkpoint(so101).resolve_settings({}).robot.cameras.rows == (("top", "wrist"),)


@pytest.mark.parametrize("key", ["state", "observation.state"])
def test_a_renamed_state_is_the_same_robot(so101, key):
    edit(so101 / BEFORE, {"steps.0.config.rename_map": {key: "observation.state", "actions": "action"}})
    assert open_checkpoint(so101).resolve_settings({}) == open_checkpoint(SO101).resolve_settings({})


def settings_with(folder, **statistics):
    """Rewrites the statistics of the state's fifth value."""
    path = next(folder.glob("policy_preprocessor_step_*.safetensors"))
    saved = {name: values.clone() for name, values in load_file(path).items()}
    for name, value in statistics.items():
        saved[f"observation.state.{name}"][4] = value
    save_file(saved, path)
    return open_checkpoint(folder).resolve_settings({})


def seen(settings, value):
    state = np.array([[4, -60, 48, 70, value, 22]])
    return robot_for(settings).clean_rows(Observation("", state={"state": state}))[0, 4]


def test_an_encoder_tick_in_a_joint_that_training_never_moved_changes_nothing(so101):
    still = settings_with(so101, q01=-12, q99=-12, min=-12, max=-12)
    assert [seen(still, value) for value in (-12, -12.088, -11.912)] == pytest.approx([-1] * 3, abs=1e-6)
    assert seen(settings_with(so101, max=8), 8) == pytest.approx(4e9, rel=1e-6)  # as training saw its rare moves


def test_the_training_datas_extremes_are_in_reach_and_change_no_fingerprint(so101):
    narrow = settings_with(so101, q01=-12.125, q99=-11.875, min=-12.5, max=-11.5)
    wide = settings_with(so101, min=-14, max=8)
    assert [seen(wide, value) for value in (-14, -9, 8)] == [-16, 24, 160]
    for settings, value in ((narrow, -9), (wide, 2048), (wide, -30)):
        with pytest.raises(InvalidInput, match="state 5.*need the training data's units"):
            seen(settings, value)
    assert wide.as_json() == narrow.as_json()
    stored = RecordedPolicy(settings_json=json.dumps(wide.as_json()), robot_json=json.dumps(describe_robot(wide.robot)))
    assert parse_robot(recorded_settings(stored)["robot"], so101) == wide.robot  # so that a replay answers it too


def test_a_datasets_statistics_file_serves_for_the_state_and_the_actions(tmp_path):
    file = REACH / "meta/stats.json"
    units = {"normalization": "quantile", "statistics": str(file)}
    robot = BUILT_IN["droid"] | {"state": units | {"rows": 1}, "actions": units}
    spec, saved = parse_robot(robot, tmp_path), json.loads(file.read_text())
    for key, read in (("observation.state", spec.state_normalization), ("action", spec.action_normalization)):
        assert read.statistics == (tuple(saved[key]["q01"]), tuple(saved[key]["q99"]))
    assert spec.state_normalization != spec.action_normalization
    with pytest.raises(InvalidInput, match="state.statistics: got statistics of action; need observation.state"):
        parse_robot(robot | {"state": robot["state"] | {"statistics": {"action": saved["action"]}}}, tmp_path)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"type": "cosmos3_super"}, "type is 'cosmos3_super', need cosmos3_edge or cosmos3_nano"),
        ("config.json", {"sampler": "edm"}, "sampler is 'edm'"),
        ("config.json", {"n_obs_steps": 2}, "n_obs_steps is 2"),
        ("config.json", {"fps": None}, "fps is missing"),
        ("config.json", {"mot_backbone.text_config.rope_parameters.rope_type": "yarn"}, "rope_type is 'yarn'"),
        (BEFORE, {"steps.1": {"registry_name": "relative_actions_processor", "config": {"enabled": True}}}, "relative"),
        (AFTER, {"steps.1": {"class": "lab.Smooth"}}, "the step 'lab.Smooth'"),
        (BEFORE, {"steps.0.config.rename_map": {"observation.state": "joints"}}, "sets observation.state aside"),
        (BEFORE, {"steps.4.config.norm_map.VISUAL": "MEAN_STD"}, "VISUAL is 'MEAN_STD'"),
        (AFTER, {"steps.0.state_file": None}, "needs the statistic action.q01"),
        (BEFORE, {"steps.4.state_file": None}, "needs the statistic observation.state.q01"),
    ],
)
def test_what_lerobot_does_and_we_do_not_is_refused_by_name(so101, file, changes, message):
    edit(so101 / file, changes)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(so101)


def test_another_lerobot_policy_is_refused_by_its_type_and_not_for_its_files(so101):
    edit(so101 / "config.json", {"type": "act"})
    shutil.rmtree(so101 / "tokenizer")
    with pytest.raises(CheckpointError, match="type is 'act'"):
        open_checkpoint(so101)


def test_a_normalised_policy_is_not_served_as_droid():
    with pytest.raises(SettingsError, match='--robot droid: actions.normalization: got "none", but .* "quantile"'):
        open_checkpoint(SO101).resolve_settings({"robot": "droid"})


def test_averaged_weights_are_pointed_out_and_never_chosen(so101):
    assert open_checkpoint(so101.parent).folder == so101
    (so101.parent / "pretrained_model_ema").mkdir()
    [warning] = open_checkpoint(so101).warnings({})
    assert warning.endswith("pretrained_model_ema")
    with pytest.raises(CheckpointError, match="holds two policies"):
        open_checkpoint(so101.parent)


def test_a_peft_adapter_equals_the_weights_that_peft_merged(adapter, so101, tmp_path):
    example, whole = LEROBOT_CASES["lerobot-so101"], so101 / "model.safetensors"
    save_file(load_file(SO101 / whole.name) | load_file(PEFT / "merged.safetensors"), whole)
    edit(adapter / "adapter_config.json", {"base_model_name_or_path": str(SO101)})
    ours, merged = (lerobot_actions(folder, example, tmp_path) for folder in (adapter, so101))
    assert relative_error(ours, merged) <= TOLERANCE
    assert relative_error(ours, example["expected"]["actions"]) > 100 * TOLERANCE


def test_the_adapter_and_its_scale_count_in_the_digest(adapter, tmp_path):
    def digest():
        return weights_digest(open_checkpoint(adapter, base=SO101).transformer, tmp_path)

    digests = {weights_digest(open_checkpoint(SO101).transformer, tmp_path), digest()}
    edit(adapter / "adapter_config.json", {"use_rslora": True})
    digests.add(digest())
    assert open_checkpoint(adapter, base=SO101).transformer.scale == pytest.approx(6 / 2**0.5)
    tensors = load_file(PEFT / "adapter_model.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, adapter / "adapter_model.safetensors")
    assert len(digests | {digest()}) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora is True"),
        ({"alpha_pattern": {"q_proj_gen": 1}}, "alpha_pattern is"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"r": 4}, r"lora_A.weight has shape \(2, 64\)"),
    ],
)
def test_other_kinds_of_adapter_are_refused_by_name(adapter, changes, message):
    edit(adapter / "adapter_config.json", changes)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(adapter, base=SO101)


def test_a_base_must_be_needed_and_of_the_right_kind(adapter):
    for folder, base, message in (
        (adapter, TINY_EDGE, "is not the whole cosmos3_edge policy"),
        (EXPORT, TINY_EDGE, "--base-checkpoint names another"),
        (EXPORT, adapter / "absent", "--base-checkpoint: .* is not a folder"),
        (TINY_NANO, TINY_NANO, "leave it out"),
    ):
        with pytest.raises(CheckpointError, match=message):
            open_checkpoint(folder, base=base)


def test_an_export_gives_the_actions_of_its_source(tmp_path):
    example, options = case("nano-small"), EngineOptions("torch", cache_dir=tmp_path)
    ours, source = (
        load_policy(checkpoint, AS_NANO | example.settings, options, warm=False)
        .policy.infer(example.typed_observation, example.seed)
        .actions
        for checkpoint in (open_checkpoint(EXPORT, base=TINY_NANO), TINY_NANO)
    )
    assert_array_equal(ours, source)
    assert relative_error(ours, example.expected["actions"]) <= TOLERANCE


def test_an_exports_lora_is_merged(export):
    tensors, random = load_file(EXPORT / "model.safetensors"), torch.Generator().manual_seed(0)
    module = "model.net.language_model.model.layers.1.self_attn.o_proj_moe_gen"
    down, up = torch.randn(4, 128, generator=random), torch.randn(64, 4, generator=random)
    save_file(tensors | {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}, export / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"does not explain: .*lora_A"):
        open_checkpoint(export, base=TINY_NANO)
    edit(export / "config.json", {"model.config.lora_enabled": True, "model.config.lora_rank": 4})
    ours, base = open_checkpoint(export, base=TINY_NANO), open_checkpoint(TINY_NANO)
    for name in schema.transformer_shapes(base.config):
        change = 32 / 4 * up @ down if name == "layers.1.self_attn.to_add_out.weight" else 0
        torch.testing.assert_close(ours.transformer.read(name).float(), base.transformer.read(name).float() + change)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"prompt_format": "json"}, "nothing says that this fine-tune is for DROID"),
        ({"robot": "droid"}, "pass --prompt-format"),
        ({"domain_name": "umi", "prompt_format": "json"}, "the domain umi is not DROID's"),
    ],
)
def test_an_export_is_never_guessed_at(flags, message):
    with pytest.raises(SettingsError, match=message):
        open_checkpoint(EXPORT, base=TINY_NANO).resolve_settings(flags)


def test_a_recipe_and_its_overrides_settle_an_export(export):
    def settings():
        return open_checkpoint(export, base=TINY_NANO).resolve_settings({})

    edit(export / "checkpoint.json", {"experiment": "action_policy_droid_nano"})
    assert (settings().robot.name, settings().prompt_format) == ("droid", "json")
    overrides = [f"{DATA_SET}.format_prompt_as_json=False", f"+{DATA_SET}.chunk_length=16"]
    edit(export / "checkpoint.json", {"experiment_overrides": overrides})
    assert (settings().prompt_format, settings().action_chunk_size) == ("plain", 16)


def test_the_robocasa_recipe_settles_an_export_unless_its_rows_or_cameras_were_changed(export):
    edit(export / "checkpoint.json", {"experiment": "action_policy_robocasa_nano"})
    settings = open_checkpoint(export, base=TINY_NANO).resolve_settings({})
    assert (settings.robot.name, settings.robot.width, settings.history_length) == ("robocasa", 15, 1)
    assert (settings.prompt_format, settings.action_chunk_size, settings.conditioning_fps) == ("json", 32, 20)
    for override in ("base_encoding=ego", "camera_set=wrist_lr", "use_state=False"):
        edit(export / "checkpoint.json", {"experiment_overrides": [f"{DATA_SET}.{override}"]})
        with pytest.raises(SettingsError, match="nothing describes its robot"):
            open_checkpoint(export, base=TINY_NANO).resolve_settings({})


@pytest.mark.parametrize("place", ["export", "outputs/train/run"])
def test_the_runs_config_file_settles_an_export(export, tmp_path, place):
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    (tmp_path / place / "config.yaml").write_text(RUN_CONFIG, "utf-8-sig", newline="\r\n")
    (statistics := tmp_path / "statistics.json").write_text(json.dumps({"min": [0] * 10, "max": [1] * 10}))
    checkpoint = open_checkpoint(export, base=TINY_NANO)
    with pytest.raises(SettingsError, match="pass --action-stats-path"):
        checkpoint.resolve_settings({})
    settings = checkpoint.resolve_settings({"action_stats_path": statistics})
    assert (settings.robot.name, settings.robot.action_normalization.method) == ("libero", "minmax")
    assert (settings.prompt_format, settings.action_chunk_size, settings.conditioning_fps) == ("plain", 8, 10)


@pytest.mark.parametrize(
    ("stored", "robot", "name"),
    [
        ({"experiment": "action_policy_robocasa_nano", "policy": {"domain_name": 24}}, None, "domain_name"),
        ({"experiment": "action_policy_robocasa_nano", "policy": {"use_state": False}}, None, "use_state"),
        ({"robot": two_arms(), "policy": {"conditioning_fps": 7}}, None, "conditioning_fps"),
        ({"robot": two_arms(), "policy": {"prompt_format": "plain"}}, None, "prompt_format"),
        ({"policy": {"resolution": 480}}, two_arms(), "resolution"),
        ({"policy": {"image_width": 128}}, two_arms(), "image_width"),
    ],
)
def test_a_description_never_replaces_a_stored_setting_without_a_word(export, stored, robot, name):
    (export / "checkpoint.json").write_text(json.dumps(stored))
    checkpoint, value = open_checkpoint(export, base=TINY_NANO), stored["policy"][name]
    with pytest.raises(
        SettingsError, match=f"^training had {name} {value}, .*pass --{name.replace('_', '-')} to choose$"
    ):
        checkpoint.resolve_settings({"robot": robot})
    assert getattr(checkpoint.resolve_settings({"robot": robot, name: value}), name) in (value, str(value))


def test_a_checkpoints_own_description_beats_its_recipe_and_may_be_repeated_by_its_settings(export):
    policy = {"domain_name": "robomind-franka-dual", "resolution": 256, "action_chunk_size": 8.0, "use_state": True}
    stored = {"experiment": "action_policy_droid_nano", "robot": two_arms(), "policy": policy}
    stored["policy"]["action_normalization"] = "minmax"
    (export / "checkpoint.json").write_text(json.dumps(stored))
    settings = open_checkpoint(export, base=TINY_NANO).resolve_settings({})
    assert settings.conditioning_fps == two_arms()["settings"]["conditioning_fps"] != 15


def test_a_robots_file_among_the_settings_is_the_checkpoints_and_not_the_working_folders(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, name in ((export, "trained"), (tmp_path, "stray")):
        (folder / "robot.json").write_text(json.dumps(two_arms() | {"name": name}))
    (export / "checkpoint.json").write_text(json.dumps({"policy": {"robot": "robot.json"}}))
    assert open_checkpoint(export, base=TINY_NANO).resolve_settings({}).robot.name == "trained"


def test_a_conversion_is_never_guessed_at(tmp_path):
    folder = copy(TINY_NANO, tmp_path / "converted")
    assert open_checkpoint(folder).warnings({}) == open_checkpoint(TINY_EDGE).warnings({}) == []
    shutil.copyfile(EXPORT / "checkpoint.json", folder / "checkpoint.json")
    with pytest.raises(SettingsError, match="--robot.*--prompt-format"):
        open_checkpoint(folder).resolve_settings({})
    config = json.loads((path := folder / "transformer/config.json").read_text())
    path.write_text(json.dumps({key: value for key, value in config.items() if key != "hidden_act"}))
    assert open_checkpoint(folder).config == open_checkpoint(TINY_NANO).config
    assert open_checkpoint(folder).warnings(AS_NANO) == []
    with pytest.raises(SettingsError, match="--prompt-format"):
        open_checkpoint(folder).resolve_settings({})


def test_a_misspelt_setting_is_refused_and_foreign_or_repeated_keys_are_warned_of(tmp_path):
    folder = copy(TINY_EDGE, tmp_path / "edited")
    (folder / "checkpoint.json").write_text('{"policy": {"author": "me", "shift": 3, "shift": 4}}')
    repeated, unknown = open_checkpoint(folder).warnings({})
    assert "'shift' is there twice" in repeated and "'author' is ignored" in unknown
    for key, meant in (("conditioning-fps", "conditioning_fps"), ("promt_format", "prompt_format")):
        (folder / "checkpoint.json").write_text(json.dumps({"policy": {key: 5}}))
        with pytest.raises(CheckpointError, match=f"did you mean {meant}"):
            open_checkpoint(folder)


def test_training_shards_are_refused_with_the_command_that_converts_them(tmp_path, so101):
    (step := tmp_path / "run/checkpoints/iter_000001500").joinpath("model").mkdir(parents=True)
    (step / "model/__0_0.distcp").touch()
    for folder in (step, step / "model"):
        with pytest.raises(CheckpointError, match=f"export_model --checkpoint-path {step} --config-file .*run/config"):
            open_checkpoint(folder)
    (so101 / "shards").mkdir()
    (so101 / "model.safetensors").rename(so101 / "shards/__0_0.distcp")
    with pytest.raises(CheckpointError, match=f"lerobot-convert-dcp --checkpoint_dir={tmp_path}$"):
        open_checkpoint(so101)


def test_doctor_understands_the_layouts(adapter, tmp_path):
    def problems(folder, base, flags):
        found = diagnose(str(folder), None, flags, EngineOptions("torch", cache_dir=tmp_path), base and str(base))
        return [problem.problem for problem in found.problems]

    assert problems(SO101, None, {}) == problems(adapter, SO101, {}) == problems(EXPORT, TINY_NANO, AS_NANO) == []
    assert "pass --robot droid" in problems(EXPORT, TINY_NANO, {})[0]


@pytest.mark.slow
def test_the_hub_sends_only_what_each_layout_needs(adapter, tmp_path):
    def files(folder):
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    folders = {
        "lab/export": EXPORT,
        "nvidia/Cosmos3-Nano": TINY_NANO,
        "lab/lora": adapter,
        "lerobot/Cosmos3-Edge": SO101,
    }
    with Hub() as hub, hub_client(hub.url, tmp_path) as ask:
        for name, folder in folders.items():
            hub.repositories[name] = Repository()
            hub.repositories[name].push(files(folder) | {"training_state/optimizer.safetensors": b"big"})
        assert ask("outline", "lerobot/Cosmos3-Edge", None).value[1] > (SO101 / "model.safetensors").stat().st_size
        online = [ask("open", name) for name in ("lab/export", "lab/lora")]
        assert [(each.error, each.warnings) for each in online] == [(None, [])] * 2
        for name in ("lab/export", "lab/lora", "lerobot/Cosmos3-Edge"):
            needed = files(folders[name])  # by content, because equal files are sent once
            assert {needed[file] for file in hub.repositories[name].downloads} == set(needed.values())
        large = [name for name in hub.repositories["nvidia/Cosmos3-Nano"].downloads if not name.endswith(".json")]
        assert large == ["vae/diffusion_pytorch_model.safetensors"]
        for repository in hub.repositories.values():
            repository.fault = "portal"
        assert [ask("open", name).value for name in ("lab/export", "lab/lora")] == [each.value for each in online]


@pytest.mark.slow
def test_base_checkpoint_reaches_a_command_from_the_config_file(tmp_path):
    copy(TINY_NANO, tmp_path / "base")
    (file := tmp_path / "evenstep.toml").write_text(f'checkpoint = "{EXPORT}"\nbase-checkpoint = "base"')
    flags = "--robot", "droid", "--prompt-format", "plain", "--backend", "torch", "--json"
    done = run_evenstep("doctor", "--config", file, *flags, env={"HF_HUB_OFFLINE": "1"})
    assert json.loads(done.stdout)["checkpoint"]["family"] == "nano", done.stdout
