"""Files of weights that are unfinished, or change while they are read."""

import json
import shutil
import struct

import pytest
import torch
from numpy import s_ as at
from safetensors.torch import load_file, save_file

from evenstep_engines.cosmos3.world.video_codecs import DiffusersCodecs
from evenstep_policy.checkpoint import open_checkpoint, weights
from evenstep_policy.checkpoint.weights import TensorFiles
from evenstep_policy.errors import CheckpointError
from tests.support.cases import ROOT, TINY_EDGE

DATA = ROOT / "tests/data"
FILES = [
    *sorted(TINY_EDGE.glob("*/*.safetensors")),
    DATA / "modelopt/transformer/diffusion_pytorch_model.safetensors",
    DATA / "peft/adapter_model.safetensors",
    DATA / "conformance/robots/checkpoints/tiny-lerobot-so101/model.safetensors",
]


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_tensors_are_those_that_the_safetensors_library_reads(path):
    ours, theirs = TensorFiles([path], str), load_file(path)
    assert ours.headers.keys() == theirs.keys()
    for name, tensor in theirs.items():
        read = ours.read(name)
        assert read.dtype == tensor.dtype and torch.equal(read.double(), tensor.double())


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_an_unfinished_download_is_refused(path, share, tmp_path):
    content = path.read_bytes()
    body = 8 + struct.unpack("<Q", content[:8])[0]
    (tmp_path / "shard").write_bytes(content[: body + int(share * (len(content) - body))].ljust(len(content), b"\0"))
    with pytest.raises(CheckpointError, match="shard ends in zeros"):
        TensorFiles([tmp_path / "shard"], str)


def first_rows_only():
    return torch.cat([torch.rand(3, 512), torch.zeros(29, 512)])


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("norm.bias", torch.zeros(4096)),
        ("q_proj.lora_B.weight", torch.zeros(512, 8)),
        ("proj_out.weight", torch.zeros(64, 64)),
        ("action_proj_out.fc.weight", torch.zeros(32, 512)),
        ("action_proj_in.fc.weight", first_rows_only()),
        ("embed_tokens.weight", first_rows_only()),
        ("observation.state.min", torch.zeros(256)),
    ],
)
def test_a_models_own_zeros_are_accepted(name, tensor, tmp_path):
    save_file({"a.weight": torch.rand(64, 64), name: tensor}, tmp_path / "shard")
    assert (tmp_path / "shard").read_bytes().endswith(bytes(1024))
    assert torch.equal(TensorFiles([tmp_path / "shard"], str).read(name), tensor)


def read_all(path):
    tensors = TensorFiles([path], str)
    return {name: tensors.read(name) for name in tensors.headers}


@pytest.mark.parametrize("share", [0.25, 0.375, 0.5, 0.75])
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_download_that_lacks_a_part_is_refused(path, share, tmp_path):
    content = bytearray(path.read_bytes())
    body = 8 + struct.unpack("<Q", content[:8])[0]
    start, length = body + int(share * (len(content) - body)), (len(content) - body) // 8
    content[start : start + length] = bytes(length)
    (tmp_path / "shard").write_bytes(content)
    with pytest.raises(CheckpointError, match="shard has a run of zeros"):
        read_all(tmp_path / "shard")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("name", ["mlp.down_proj.weight", "embed_tokens.weight", "action_proj_in.fc.weight"])
@pytest.mark.parametrize("length", [1024, 2**16])
def test_a_hole_within_one_tensor_is_refused(name, dtype, length, tmp_path):
    tensor = torch.randn(64, 4096, generator=torch.Generator().manual_seed(0)).bfloat16().to(dtype)
    tensor.view(-1).view(torch.uint8)[5000 + 64 : 5000 + 64 + length] = 0
    save_file({name: tensor}, tmp_path / "shard")
    with pytest.raises(CheckpointError, match=f"has a run of zeros where {name} should be"):
        read_all(tmp_path / "shard")


def zeroed(shape, *places):
    tensor = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    for place in places:
        tensor[place] = 0
    return tensor


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_models_own_zeros_are_accepted_in_the_middle_of_a_file(dtype, tmp_path):
    unused_domains = (slice(0, 8), slice(9, 20))
    own = {
        "action_proj_in.fc.weight": zeroed((32, 64, 512), *unused_domains, at[:, 3:5], at[:, 8:]).flatten(1),
        "action_proj_out.fc.weight": zeroed((32, 512, 64), *unused_domains, at[..., 8:]).flatten(1),
        "action_proj_in.bias.weight": torch.zeros(32, 512),
        "embed_tokens.weight": zeroed((64, 512), at[10:20], at[50:]),
        "mlp.up_proj.weight": zeroed((64, 512), 7),
        "norm.bias": torch.zeros(4096),
        "proj_out.weight": torch.zeros(64, 512),
        "q_proj.lora_B.weight": torch.zeros(512, 8),
        "quant_conv.weight": torch.eye(1024),
        "z.weight": torch.rand(64, 64),
    }
    save_file(own := {name: tensor.to(dtype) for name, tensor in own.items()}, tmp_path / "shard")
    assert all(torch.equal(tensor, own[name]) for name, tensor in read_all(tmp_path / "shard").items())


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"a": 1},
        {"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}},
        {"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}},
    ],
)
def test_a_header_that_does_not_fit_the_file_is_refused(header, tmp_path):
    text = json.dumps(header).encode()
    (tmp_path / "shard").write_bytes(struct.pack("<Q", len(text)) + text + b"\x01" * 8)
    with pytest.raises(CheckpointError, match="is damaged"):
        TensorFiles([tmp_path / "shard"], str)


def test_a_file_that_is_emptied_in_the_middle_of_a_read_is_an_error(tmp_path, monkeypatch):
    """`cp` begins by emptying its target. Through a mapping, this would be SIGBUS."""
    save_file({"a.weight": torch.rand(512, 512)}, path := tmp_path / "shard")
    tensors = TensorFiles([path], str)

    def open_then_empty(self, mode):
        file = open(self, mode)  # noqa: SIM115 (the caller closes it)
        open(self, "wb").close()
        return file

    monkeypatch.setattr(weights.Path, "open", open_then_empty)
    with pytest.raises(CheckpointError, match="changed while it was being loaded"):
        tensors.read("a.weight")


def test_the_video_vae_is_loaded_without_the_library_that_maps_files(tmp_path, monkeypatch):
    def mapped(*arguments, **options):
        raise AssertionError("a file of weights was mapped")

    checkpoint = open_checkpoint(shutil.copytree(TINY_EDGE, tmp_path / "copy", copy_function=shutil.copyfile))
    monkeypatch.setattr("safetensors.safe_open", mapped)
    monkeypatch.setattr("safetensors.torch.safe_open", mapped)
    vae = DiffusersCodecs(checkpoint, torch.device("cpu"), torch.float32).load_vae()
    assert torch.equal(vae.quant_conv.weight, checkpoint.vae.read("quant_conv.weight").float())
