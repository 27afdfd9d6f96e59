"""Checkpoints that agree in what a graph reads have one engine for it."""

import copy
import json
import shutil
from dataclasses import fields, replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from evenstep_engines.backends import get_backend
from evenstep_engines.cache.identity import tensors_digest
from evenstep_engines.family import open_family
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import build_engines, load_policy
from evenstep_engines.store import file_digest
from evenstep_policy.checkpoint import open_checkpoint, weights
from tests.support import pi05
from tests.support.cases import ROOT, TINY_EDGE, TINY_NANO, TOLERANCE, case, relative_error
from tests.support.robot_cases import ROBOTS
from tests.support.weights import nudged_copy

SO101, EXPORT = (ROBOTS / "checkpoints" / name for name in ("tiny-lerobot-so101", "tiny-export-nano"))


def specs_of(checkpoint):
    settings = {} if checkpoint.describes_its_robot else {"robot": "droid", "prompt_format": "json"}
    return open_family(checkpoint, settings).specs(EngineOptions(), get_backend("torch"))


@pytest.fixture
def changed(tmp_path):
    """The graphs for which two checkpoints need different engines."""

    def changed(*checkpoints):
        pairs = zip(*map(specs_of, checkpoints), strict=True)
        return [a.name for a, b in pairs if tensors_digest(a, tmp_path) != tensors_digest(b, tmp_path)]

    return changed


def lora(folder, module, scale=1):
    """NVIDIA's export of tiny-nano, with an adapter on one module."""
    shutil.copytree(EXPORT, folder, copy_function=shutil.copyfile)
    tensors, module = load_file(folder / "model.safetensors"), f"model.net.language_model.model.layers.0.{module}"
    rows, columns = tensors[f"{module}.weight"].shape
    factors = {"lora_A": torch.full((4, columns), 0.01), "lora_B": torch.full((rows, 4), 0.01)}
    save_file(
        tensors | {f"{module}.{name}.weight": each for name, each in factors.items()}, folder / "model.safetensors"
    )
    config = json.loads((folder / "config.json").read_text())
    config["model"]["config"] |= {"lora_enabled": True, "lora_rank": 4, "lora_alpha": 4 * scale}
    (folder / "config.json").write_text(json.dumps(config))
    return open_checkpoint(folder, base=TINY_NANO)


@pytest.mark.parametrize("folder", [TINY_EDGE, TINY_NANO, SO101, pi05.LIBERO], ids=lambda folder: folder.name)
def test_a_graph_lists_every_tensor_that_it_reads(folder, monkeypatch):
    read, real = [], weights.TensorFiles.read
    monkeypatch.setattr(weights.TensorFiles, "read", lambda self, name: read.append(name) or real(self, name))
    for spec in specs_of(open_checkpoint(folder)):
        read.clear()
        spec.module()
        assert set() < set(read) <= set(spec.tensors())


def test_the_text_tower_runs_without_the_fields_that_it_leaves_out():
    for folder in (TINY_EDGE, TINY_NANO):
        spec = specs_of(open_checkpoint(folder))[1]
        unused = {each.name: None for each in fields(spec.config) if each.name not in spec.dimensions}
        blanked = replace(spec, checkpoint=copy.copy(spec.checkpoint))
        vars(blanked.checkpoint)["config"] = replace(spec.config, **unused)  # which no checkpoint would accept
        assert unused and {"rope_theta", "mrope_section", "rms_norm_eps"} <= spec.dimensions.keys()
        torch.testing.assert_close(blanked.module()(blanked.probe(9)), spec.module()(spec.probe(9)), rtol=0, atol=0)


def test_each_change_outdates_only_the_graphs_that_read_it(changed, tmp_path):
    base = open_checkpoint(TINY_EDGE)
    for only, graphs in {"moe_gen": ["denoise"], "k_norm_und_for_gen": ["prefill"], "lm_head": []}.items():
        assert changed(base, open_checkpoint(nudged_copy(TINY_EDGE, tmp_path / only, only))) == graphs
    assert changed(base, replace(base, config=replace(base.config, base_fps=30))) == ["denoise"]
    assert changed(base, replace(base, config=replace(base.config, rope_theta=1e4))) == ["prefill", "denoise"]
    assert changed(base, replace(base, vae_config=replace(base.vae_config, latents_std=(2,) * 48))) == ["encode"]


def test_an_adapter_counts_where_it_applies_whatever_the_layout(changed, tmp_path):
    base, text = open_checkpoint(TINY_NANO), lora(tmp_path / "text", "self_attn.k_proj")
    assert changed(base, open_checkpoint(EXPORT, base=TINY_NANO)) == []
    assert changed(base, lora(tmp_path / "generation", "self_attn.o_proj_moe_gen")) == ["denoise"]
    assert changed(base, text) == changed(text, lora(tmp_path / "stronger", "self_attn.k_proj", 2)) == ["prefill"]


def test_an_fp8_exports_scales_count_with_its_weights(changed, tmp_path):
    export = shutil.copytree(TINY_NANO, tmp_path / "export", ignore=shutil.ignore_patterns("transformer"))
    shutil.copytree(ROOT / "tests/data/modelopt/transformer", export / "transformer")
    rescaled = nudged_copy(export, tmp_path / "rescaled", "add_k_proj.weight_scale")
    assert changed(open_checkpoint(export), open_checkpoint(rescaled)) == ["denoise"]


def test_a_file_is_read_once_even_if_the_cache_takes_no_notes(tmp_path, monkeypatch):
    read, real, checkpoint = [], weights.hash_file, open_checkpoint(TINY_EDGE)
    monkeypatch.setattr(weights, "hash_file", lambda path: read.append(path) or real(path))
    (tmp_path / "cache").touch()
    for spec in specs_of(checkpoint):
        tensors_digest(spec, tmp_path / "cache")
    assert sorted(read) == sorted(checkpoint.transformer.files | checkpoint.vae.files)
    assert all(real(path)["file"] == file_digest(path) for path in [*read, TINY_EDGE / "vae/config.json"])


@pytest.mark.system
@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_a_fine_tune_and_a_lora_each_build_one_engine(backend, request, engine_cache, tmp_path):
    if backend == "tensorrt":
        request.getfixturevalue("tensorrt_rtx")
    example = case("nano-small")
    settings = example.settings | {"robot": "droid", "prompt_format": "json"}
    options = EngineOptions(backend, cache_dir=engine_cache, max_rows=1, prompt_buckets=(256,))
    base = build_engines(TINY_NANO, settings, options)
    options = replace(options, cache_dir=tmp_path / "cache")  # which has only the base's, however often this runs
    for entry in base:
        shutil.copytree(entry.path, options.cache_dir / "engines" / entry.path.name)
    tuned, adapted = (
        nudged_copy(TINY_NANO, tmp_path / "tuned", "moe_gen"),
        lora(tmp_path / "lora", "mlp_moe_gen.up_proj"),
    )
    for checkpoint in (tuned, adapted):
        assert [entry.graph for entry in build_engines(checkpoint, settings, options) if entry.fresh] == ["denoise"]
    if backend == "onnxruntime":
        built, eager = (
            load_policy(tuned, settings, replace(options, backend=each, build=False), warm=False)
            for each in (backend, "torch")
        )
        actions = (each.policy.infer(example.typed_observation, example.seed).actions for each in (built, eager))
        assert relative_error(*actions) <= TOLERANCE and built.policy_id == eager.policy_id
