"""A broken checkpoint gets one clear line, and an odd but sound one the same weights as a clean one."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.checkpoint.weights import INDEX_FILE, SINGLE_FILE
from evenstep_policy.cosmos3.checkpoint import schema
from evenstep_policy.cosmos3.tokenizer import load_tokenizer
from evenstep_policy.errors import CheckpointError
from tests.support.cases import TINY_EDGE

SHARD = "transformer/diffusion_pytorch_model-00002-of-00003.safetensors"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 445576\n"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY_EDGE, tmp_path / "checkpoint", copy_function=shutil.copyfile)


def rewrite_tensors(folder, change):
    """Leaves the changed tensors in a single file, with no index."""
    shards = sorted((folder / "transformer").glob("*.safetensors"))
    tensors = change({name: tensor for shard in shards for name, tensor in load_file(shard).items()})
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / "transformer" / SINGLE_FILE)
    for path in (*shards, folder / "transformer" / INDEX_FILE):
        path.unlink()


def edit_json(path, change):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


def assert_refused(folder, message):
    with pytest.raises(CheckpointError, match=message) as caught:
        load_tokenizer(open_checkpoint(folder))
    assert "\n" not in str(caught.value)
    assert str(folder) in str(caught.value)


def assert_same_as_original(folder):
    ours, original = open_checkpoint(folder), open_checkpoint(TINY_EDGE)
    assert (ours.config, ours.vae_config) == (original.config, original.vae_config)
    assert ours.stored_settings == original.stored_settings
    for name in schema.transformer_shapes(original.config):
        assert torch.equal(ours.transformer.read(name), original.transformer.read(name))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"proj_in.bias": None}, "lacks 1 of its tensors, starting with proj_in.bias"),
        ({"proj_in.bias": torch.zeros(1)}, r"proj_in.bias has shape \(1,\), config.json needs \(64,\)"),
        ({"proj_in.bias": torch.zeros(64, dtype=torch.int8)}, "proj_in.bias has type I8"),
        ({"proj_in.lora_A.weight": torch.zeros(4)}, "does not explain: proj_in.lora_A.weight"),
        ({"layers.0.mlp.up_proj.weight_scale": torch.ones(())}, "quantised export .*weight_scale"),
        ({"layers.0.mlp.up_proj.input_scale": torch.ones(())}, "quantised export .*input_scale"),
        ({"model.proj_in.bias": torch.zeros(64)}, "holds proj_in.bias twice"),
    ],
)
def test_wrong_tensors(folder, change, message):
    rewrite_tensors(folder, lambda tensors: tensors | change)
    assert_refused(folder, message)


@pytest.mark.parametrize("name", [SHARD, f"vae/{SINGLE_FILE}"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: LFS_POINTER], ids=["cut", "empty", "pointer"]
)
def test_damaged_weights(folder, name, damage):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    assert_refused(folder, f"{name} is damaged, incomplete or a Git LFS pointer")


@pytest.mark.parametrize("name", [SHARD, "transformer/config.json", "vae/config.json", f"vae/{SINGLE_FILE}"])
def test_a_missing_file(folder, name):
    (folder / name).unlink()
    assert_refused(folder, name)


@pytest.mark.parametrize(
    "name", ["transformer/config.json", f"transformer/{INDEX_FILE}", "vae/config.json", "checkpoint.json"]
)
@pytest.mark.parametrize("content", [b'{"a": ', b"[]", b"\xff\x00\xfe"])
def test_bad_json(folder, name, content):
    (folder / name).write_bytes(content)
    assert_refused(folder, f"{name} (is not valid JSON|holds a list)")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("transformer/config.json", {"_class_name": "FluxTransformer2DModel"}, "only 'Cosmos3OmniTransformer'"),
        ("transformer/config.json", {"hidden_act": "gelu"}, "need relu2 .* or silu"),
        ("transformer/config.json", {"hidden_size": None}, "hidden_size is missing"),
        ("transformer/config.json", {"rope_theta": "1e8"}, "rope_theta is '1e8'"),
        ("transformer/config.json", {"video_temporal_causal": True}, "video_temporal_causal is True"),
        ("transformer/config.json", {"manifest": {"video_temporal_causal": True}}, "attends causally"),
        ("transformer/config.json", {"cosmos3_nano_sim_bimanual": {}}, "attends causally"),
        ("model_index.json", {"_class_name": "Cosmos3NanoSimTransferPipeline"}, "attends causally"),
        ("transformer/config.json", {"num_hidden_layers": 2}, "does not explain: layers.2."),
        ("vae/config.json", {"latents_std": [1.0]}, "latents_std has 1 values, need 48"),
        (f"transformer/{INDEX_FILE}", {"weight_map": {"a": f"../vae/{SINGLE_FILE}"}}, "in its own folder"),
        ("checkpoint.json", {"policy": "droid"}, "policy is 'droid', need a JSON object"),
    ],
)
def test_wrong_configs(folder, name, change, message):
    edit_json(folder / name, change)
    assert_refused(folder, message)


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja"])
def test_a_damaged_tokenizer(folder, name):
    (folder / "text_tokenizer" / name).write_bytes(b"{% if")
    assert_refused(folder, "cannot use the tokenizer")


@pytest.mark.parametrize("content", [b"", LFS_POINTER], ids=["empty", "pointer"])
def test_a_chat_template_that_drops_the_prompt(folder, content):
    (folder / "text_tokenizer/chat_template.jinja").write_bytes(content)
    assert_refused(folder, "cannot use the tokenizer")


def test_paths_that_are_not_checkpoints(folder):
    assert_refused(folder / "absent", "is not a folder or a Hub id")
    assert_refused(folder / SHARD, "is not a folder or a Hub id")
    assert_refused(folder / "transformer", "is not a checkpoint: it has no policy_preprocessor.json")
    (folder / "run/checkpoints").mkdir(parents=True)
    assert_refused(folder / "run", "is a training run")
    with pytest.raises(CheckpointError, match="revision 'main' was given"):
        open_checkpoint(folder, "main")


def test_a_model_without_action_weights_is_not_a_policy(folder):
    rewrite_tensors(folder, lambda tensors: {name: t for name, t in tensors.items() if "action" not in name})
    edit_json(folder / "transformer/config.json", {"action_gen": False})
    with pytest.raises(CheckpointError, match="not a policy"):
        open_checkpoint(folder).resolve_settings({})


def test_overwriting_a_shard_stops_a_load_and_leaves_loaded_tensors_alone(folder):
    name, tensor = next(iter(load_file(TINY_EDGE / SHARD).items()))
    weights = open_checkpoint(folder).transformer
    loaded = weights.read(name)
    save_file({name: torch.zeros_like(tensor)}, folder / "other")
    (folder / SHARD).write_bytes((folder / "other").read_bytes())
    assert torch.equal(loaded, tensor)
    with pytest.raises(CheckpointError, match="changed while it was being loaded"):
        weights.read(name)


@pytest.mark.parametrize("prefix", ["", "model.", "transformer."])
def test_a_single_file_with_prefixed_names(folder, prefix):
    rewrite_tensors(folder, lambda tensors: {prefix + name: tensor for name, tensor in tensors.items()})
    assert_same_as_original(folder)


def test_stray_files_and_unknown_keys_are_ignored(folder):
    save_file({"proj_in.bias": torch.zeros(64)}, folder / "transformer/cosmos_framework_model.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"stale": "gone.safetensors"}}')
    (folder / "scheduler/scheduler_config.json").write_text("broken")
    edit_json(folder / "transformer/config.json", {"backbone_type": None, "added_later": 1})
    assert_same_as_original(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_by_a_windows_editor(folder, encoding):
    for name in ("transformer/config.json", f"transformer/{INDEX_FILE}", "vae/config.json", "checkpoint.json"):
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    assert_same_as_original(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_chat_template_saved_by_a_windows_editor(folder, encoding):
    template = folder / "text_tokenizer/chat_template.jinja"
    template.write_text(template.read_text(), encoding, newline="\r\n")
    ours, original = (load_tokenizer(open_checkpoint(path)) for path in (folder, TINY_EDGE))
    assert ours.encode("pick up the cup") == original.encode("pick up the cup")
