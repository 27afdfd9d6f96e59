"""A ModelOpt FP8 export: what opens, the precision that it gets, and that its own codes and scales are used."""

import json
import logging
import re
import shutil
from dataclasses import replace
from statistics import median

import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file

from evenstep_engines.backends import cuda, get_backend
from evenstep_engines.backends.onnx_export import export_onnx
from evenstep_engines.backends.tensorrt.builder import LOG_FILE
from evenstep_engines.cosmos3.calibration import report_precision
from evenstep_engines.cosmos3.family import Cosmos3Family
from evenstep_engines.cosmos3.graphs import graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.memory import graph_weight_bytes
from evenstep_engines.options import EngineOptions
from evenstep_engines.parity.compare import run_from_host
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.checkpoint.weights import SINGLE_FILE
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.cosmos3.model.quantised import ROLES, exported_scales
from evenstep_policy.errors import CheckpointError
from evenstep_policy.graphs import Shape
from tests.support.cases import ROOT, TINY_NANO, TOLERANCE, case, relative_error

SAMPLE = ROOT / "tests/data/modelopt/transformer"
TENSORS = load_file(SAMPLE / SINGLE_FILE)
SMALL = {"resolution": "128x96", "image_height": 96, "image_width": 128}
GEOMETRY = Geometry(96, 128, (("video", 24), ("action", 9)))
PLAN = Cosmos3Plan(buckets=(32,), max_rows=1, batched_up_to=32)
SHAPE = Shape("denoise", 1, 32)
KEY = "layers.1.self_attn.add_k_proj"


def write_export(folder, tensors=TENSORS, **quantization):
    """Tensors of None are left out. `quantization` is laid over the sample's `quantization_config`."""
    shutil.copytree(TINY_NANO, folder, ignore=shutil.ignore_patterns("transformer"), dirs_exist_ok=True)
    (folder / "transformer").mkdir()
    config = json.loads((SAMPLE / "config.json").read_text())
    config["quantization_config"] |= quantization
    (folder / "transformer/config.json").write_text(json.dumps(config))
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / "transformer" / SINGLE_FILE)
    return folder


def dequantised(*layers):
    """The changes that turn these layers back into plain ones."""
    weights = {f"{each}.weight": TENSORS[f"{each}.weight"].float() * TENSORS[f"{each}.weight_scale"] for each in layers}
    return weights | {f"{each}.{scale}": None for each in layers for scale in ("weight_scale", "input_scale")}


def step_policy(count):
    steps = {"count": count, "mode": "a16"}
    policy = {"schema_version": 1, "type": "first_last_n", "default_mode": "native", "reasoner": "a16"}
    return {"diffusion_step_policy": policy | {"first_steps": steps, "last_steps": steps}}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modelopt")
    shutil.copytree(TINY_NANO, folder, ignore=shutil.ignore_patterns("transformer"), dirs_exist_ok=True)
    shutil.copytree(SAMPLE, folder / "transformer")
    return open_checkpoint(folder)


@pytest.fixture(scope="module")
def spec(export):
    return graph_spec("denoise", export, GEOMETRY, PLAN, "fp32", exported_scales(export))


class Separate(torch.nn.Module):
    """ModelOpt's definition of its layers, each on its own, from the file and in float64."""

    def __init__(self, prefix, *names):
        super().__init__()
        self.layers = [prefix + name for name in names]

    def forward(self, x):
        outputs = []
        for layer in self.layers:
            scale = TENSORS[f"{layer}.input_scale"]
            rounded = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale
            outputs.append(rounded @ (TENSORS[f"{layer}.weight"].double() * TENSORS[f"{layer}.weight_scale"]).T)
        return torch.cat(outputs, -1).float()


def distance_from_reference(spec, run):
    """The median of some passes: in a few, float32's last bit rounds an input to another code, which spreads."""
    reference = replace(spec, checkpoint=open_checkpoint(TINY_NANO), scales=None).module()
    for index, layer in enumerate(reference.layers):
        attention, mlp = f"layers.{index}.self_attn.", f"layers.{index}.mlp_moe_gen."
        layer.qkv = Separate(attention, "add_q_proj", "add_k_proj", "add_v_proj")
        layer.out = Separate(attention, "to_add_out")
        layer.mlp.up, layer.mlp.down = Separate(mlp, "gate_proj", "up_proj"), Separate(mlp, "down_proj")
    types = {name: tensor.dtype for name, tensor in spec.inputs(SHAPE).items()}
    feeds = [{name: x.to(types[name]) for name, x in spec.unpadded(spec.probe(32, draw)).items()} for draw in range(9)]
    return median(relative_error(run(feed)["action_velocity"], reference(feed)["action_velocity"]) for feed in feeds)


@pytest.mark.parametrize("backend", ["torch", pytest.param("onnxruntime", marks=pytest.mark.system)])
def test_it_equals_separate_layers_with_the_same_scales(spec, backend, tmp_path):
    chosen = get_backend(backend)
    if chosen.builds:
        chosen.build(spec, tmp_path)
    engine = chosen.load([(spec, tmp_path)])
    engine.prepare(SHAPE)
    assert distance_from_reference(spec, lambda feed: run_from_host(engine, SHAPE, feed)) < TOLERANCE
    engine.close()


def test_that_comparison_would_notice_scales_rounded_to_bfloat16(spec):
    rounded = {path: float(torch.tensor(scale).bfloat16()) for path, scale in spec.scales.items()}
    assert distance_from_reference(spec, replace(spec, scales=rounded).module()) > 100 * TOLERANCE


@pytest.mark.slow
def test_a_bfloat16_graph_holds_the_exports_scales_exactly(spec, tmp_path):
    one_layer = replace(spec.checkpoint, config=replace(spec.checkpoint.config, num_hidden_layers=1))
    graph = onnx.load(export_onnx(replace(spec, checkpoint=one_layer, precision="bf16"), tmp_path)).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    held = {value for each in constants.values() if each.dtype == "float32" for value in each.ravel().tolist()}
    wanted = {float(each) for name, each in TENSORS.items() if re.match("layers.0.*(add_|moe_gen).*_scale", name)}
    assert len(wanted) == 11 and wanted <= held


@pytest.mark.system
@pytest.mark.usefixtures("tensorrt_rtx")
def test_tensorrt_multiplies_it_in_fp8_and_still_fuses_attention(spec, tmp_path):
    get_backend("tensorrt").build(replace(spec, precision="bf16"), tmp_path)
    log = (tmp_path / LOG_FILE).read_text()
    passes = spec.checkpoint.config.num_hidden_layers * len(PLAN.profiles("denoise"))
    assert len(re.findall(r"^Name: \w*mha\w*, LayerType", log, re.MULTILINE)) == passes
    both_in_fp8 = r"^Name: .*LayerType: gemm, Inputs: [^}]*Datatype: FP8.*Constants: [^}]*Datatype: FP8"
    assert len(re.findall(both_in_fp8, log, re.MULTILINE)) == passes * len(ROLES)


@pytest.mark.slow
def test_fp8_needs_no_calibration_and_passes_the_gate(export, tmp_path):
    options = EngineOptions("torch", "fp8", tmp_path, max_rows=1, prompt_buckets=(32,))
    loaded = load_policy(export, SMALL, options, warm=False)
    assert loaded.precision == "fp8" and loaded.verdicts["denoise"].passed
    assert loaded.graphs.specs["denoise"].scales["layers.1.qkv"] == float(TENSORS[f"{KEY}.input_scale"])
    assert not (tmp_path / "calibrations").exists()


def test_on_a_cpu_it_answers_as_its_dequantised_weights_do_and_says_so(export, tmp_path, caplog):
    layers = [name.removesuffix(".weight_scale") for name in TENSORS if name.endswith(".weight_scale")]
    plain = write_export(tmp_path / "plain", TENSORS | dequantised(*layers))
    shutil.copy(TINY_NANO / "transformer/config.json", plain / "transformer")
    options, observation = EngineOptions("torch", cache_dir=tmp_path), case("edge-small").typed_observation
    ours, expected = (
        load_policy(each, SMALL, options, warm=False).policy.infer(observation, seed=0) for each in (export, plain)
    )
    assert relative_error(ours.actions, expected.actions) == 0
    assert caplog.text.count("runs in fp32 on dequantised weights, because only a GPU of SM89 or later") == 1


@pytest.mark.parametrize(
    ("capability", "asked", "unrounded", "decided", "said"),
    [
        ((8, 9), None, 0, "fp8", "21 layers of this FP8 export run in FP8 with its own scales, and 21 on dequantised"),
        ((8, 6), None, 0, None, "runs in bf16 on dequantised weights, because only a GPU of SM89"),
        ((9, 0), "fp16", 0, "fp16", "runs in fp16 on dequantised weights, because --precision says so"),
        ((9, 0), None, 2, None, "keeps the inputs of all 4 steps in 16 bits"),
        ((9, 0), None, 1, None, "keeps some steps in 16 bits; `--precision fp8 --unrounded-steps 1 1` follows"),
        ((9, 0), "fp8", 3, "fp8", "but fp8 rounds them in every step"),
    ],
)
def test_the_precision_that_it_gets(capability, asked, unrounded, decided, said, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "compute_capability", lambda: capability)
    caplog.set_level(logging.INFO)
    checkpoint = open_checkpoint(write_export(tmp_path, runtime=step_policy(unrounded)))
    settings, backend = checkpoint.resolve_settings({"num_steps": 4}), get_backend("tensorrt")
    options = Cosmos3Family(checkpoint, settings).decide_precision(EngineOptions(precision=asked), backend)
    report_precision(checkpoint, settings, options, backend)
    assert options.precision == decided and said in caplog.text
    denoise = Cosmos3Family(checkpoint, settings).largest_specs(EngineOptions(precision=asked), backend)[2]
    assert (denoise.scales is not None) == (decided == "fp8")


@pytest.mark.parametrize("changes", [dequantised(KEY), {f"{KEY}.input_scale": torch.tensor(0.5)}])
def test_a_product_whose_parts_disagree_is_not_rounded(spec, changes, tmp_path):
    checkpoint = open_checkpoint(write_export(tmp_path, TENSORS | changes))
    partly = replace(spec, checkpoint=checkpoint, scales=exported_scales(checkpoint))
    assert spec.scales.keys() - partly.scales.keys() == {"layers.1.qkv"}
    weight = partly.module().layers[1].qkv.weight
    assert torch.equal(weight[128:192], dequantised(KEY)[f"{KEY}.weight"])
    assert graph_weight_bytes(partly) - graph_weight_bytes(spec) == 3 * weight.numel()


def test_the_cosmos3_recipes_extra_tensors_and_a_root_config_open(spec, tmp_path):
    repeated = ("weight_quantizer._amax", "weight_quantizer._scale", "input_quantizer._amax")
    folder = write_export(tmp_path, TENSORS | {f"{KEY}.{name}": torch.ones(()) for name in repeated})
    shutil.copy(TINY_NANO / "transformer/config.json", folder / "transformer")
    for config in ({"quant_method": "modelopt", "quant_algo": "FP8"}, {"quantization": {"quant_algo": "FP8"}}):
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
        assert exported_scales(open_checkpoint(folder)) == spec.scales


@pytest.mark.parametrize(
    ("changes", "quantization", "message"),
    [
        ({}, {"quant_algo": "NVFP4"}, "quant_algo is 'NVFP4'"),
        ({}, {"quant_algo": "MIXED_PRECISION"}, "quant_algo is 'MIXED_PRECISION'"),
        ({}, {"quant_method": "torchao"}, "quant_method is 'torchao'"),
        ({}, {"runtime": {"diffusion_step_policy": {"type": "by_sigma"}}}, "diffusion_step_policy is .*by_sigma"),
        ({f"{KEY}.weight_scale": None}, {}, f"{KEY}.weight_scale is missing"),
        ({f"{KEY}.input_scale": None}, {}, f"{KEY}.input_scale is missing"),
        ({f"{KEY}.weight_scale": torch.ones(64)}, {}, "need one scale for the layer"),
        ({f"{KEY}.input_scale": torch.zeros(())}, {}, "input_scale is 0.0"),
        ({f"{KEY}.weight_scale": torch.tensor(torch.nan)}, {}, "weight_scale is nan"),
        ({f"{KEY}.pre_quant_scale": torch.ones(64)}, {}, "pre_quant_scale"),
        ({f"{KEY}.weight": TENSORS[f"{KEY}.weight"].bfloat16()}, {}, f"{KEY}.(weight|input)_scale"),
    ],
)
def test_what_cannot_be_computed_as_exported_is_refused_by_name(changes, quantization, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(write_export(tmp_path, TENSORS | changes, **quantization))
