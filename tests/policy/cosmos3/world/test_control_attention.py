"""With several controls, the target attends beside each in turn, and takes the weighted sum."""

import re
from dataclasses import replace

import pytest
import torch
from diffusers.models.transformers import transformer_cosmos3

from evenstep_engines.backends import get_backend
from evenstep_engines.backends.tensorrt.builder import LOG_FILE
from evenstep_engines.cache.identity import differing_field, execution_identity
from evenstep_engines.cosmos3.graphs import graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.observer import Observer, run_here
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.cosmos3.world.geometries import parse_geometry
from tests.support.cases import TINY_NANO, relative_error
from tests.support.parity import compare
from tests.support.sabotage import Sabotaged
from tests.support.world import FRAMES, HEIGHT, SIZE, WIDTH, Oracle, clip, pil
from tests.support.world_jobs import Recompiles, generate, world

TOLERANCE = 1e-4
CLIP_TOKENS = 3 * 2 * 3  # latent frames, rows, columns
WEIGHTS = [{"depth": 0.8, "wsm": 0.2}, {"edge": 0.1, "depth": 0.6, "seg": 0.3}]
PLAIN_CAPTIONS = {"describe_format": False, "describe_controls": False, "negative_prompt": "blurry"}


@pytest.fixture(scope="module")
def eager():
    return world()


def videos(kinds):
    return {kind: clip(start=40 * index) for index, kind in enumerate(kinds)}


def transfer(loaded, weights, **values):
    asked = {"num_steps": 2, "guidance": 3, "control_guidance": 1.5} | SIZE | PLAIN_CAPTIONS | values
    return generate(loaded, controls=videos(weights), control_weights=weights, **asked).latents


def by_the_formula(queries, keys, values, weights):
    """[1, tokens, heads, size] each. One dense softmax for each control, with the other controls' keys hidden."""
    keys, values = (each.repeat_interleave(queries.shape[2] // keys.shape[2], 2) for each in (keys, values))
    scores = torch.einsum("bqhd,bkhd->bhqk", queries, keys) / queries.shape[3] ** 0.5
    query_clip = torch.arange(queries.shape[1]) // CLIP_TOKENS
    key_clip = (torch.arange(keys.shape[1]) - (keys.shape[1] - queries.shape[1])) // CLIP_TOKENS  # below 0 for text
    result, target = torch.zeros_like(queries), len(weights)
    for control, weight in enumerate(weights):
        seen = (key_clip < 0) | (key_clip == control) | (key_clip == target)
        mixed = torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), values)
        result += mixed * ((query_clip == control) + weight * (query_clip == target))[:, None, None]
    return result


@pytest.mark.parametrize("weights", WEIGHTS, ids=len)
@pytest.mark.slow
def test_transfer_is_diffusers_with_the_formula_for_its_attention(eager, weights, monkeypatch):
    joint = transformer_cosmos3.dispatch_attention_fn

    def attend(queries, keys, values, is_causal, **options):
        if is_causal or queries.shape[1] == CLIP_TOKENS:  # the text, or the branch without controls
            return joint(queries, keys, values, is_causal=is_causal, **options)
        return by_the_formula(queries, keys, values, list(weights.values()))

    monkeypatch.setattr(transformer_cosmos3, "dispatch_attention_fn", attend)
    expected = Oracle(TINY_NANO).transfer(
        "A robot stacks the blocks.",
        4,
        negative_prompt="blurry",
        control_videos={kind: pil(video) for kind, video in videos(weights).items()},
        num_video_frames_per_chunk=FRAMES,
        width=WIDTH,
        height=HEIGHT,
        num_inference_steps=2,
        guidance_scale=3,
        control_guidance=1.5,
    )[0]
    assert relative_error(transfer(eager, weights), expected) <= TOLERANCE
    assert relative_error(transfer(eager, dict.fromkeys(weights, 1)), expected) > 100 * TOLERANCE


def test_a_control_of_weight_zero_might_as_well_be_absent(eager):
    both, alone = transfer(eager, {"depth": 1, "wsm": 0}), transfer(eager, {"depth": 1})
    assert relative_error(both, alone) <= TOLERANCE


@pytest.mark.system
def test_onnx_runtime_agrees_and_new_weights_and_prompt_lengths_compile_nothing(eager, engine_cache):
    recompiles, weights = Recompiles(), WEIGHTS[1]
    built = world("transfer:80x48x9+3", "onnxruntime", observer=recompiles, cache_dir=engine_cache)
    built._media._load = None  # so that only its engines can answer
    for words in (1, 7, 400):
        asked = {"prompt": " ".join(["the"] * words), "num_steps": 1}
        changed = weights | {"depth": 1 / words}
        assert relative_error(transfer(built, changed, **asked), transfer(eager, changed, **asked)) <= TOLERANCE
    assert recompiles.count == 0


def spec_of(geometry, precision="fp32"):
    return graph_spec("denoise", open_checkpoint(TINY_NANO), geometry, Cosmos3Plan((), 1, batched_up_to=0), precision)


@pytest.mark.slow
def test_an_engine_of_one_softmax_is_never_taken_for_several_controls(tmp_path):
    def identity(geometry):
        return execution_identity(spec_of(geometry), get_backend("onnxruntime"), tmp_path)

    one, two = (parse_geometry(f"transfer:80x48x9+{count}").graph_geometries(None)[0] for count in (1, 2))
    assert differing_field(identity(Geometry(0, 0, (("video", 3 * CLIP_TOKENS),))), identity(two)) == "controls"
    assert identity(Geometry(0, 0, (("video", 2 * CLIP_TOKENS),))) == identity(one)
    assert "controls" not in identity(one)  # or every stored engine would be outdated


FAULTS = {
    "none": lambda feed: feed,
    "one softmax": lambda feed: {name: feed[name] for name in feed if name != "control_weights"},
    "equal weights": lambda feed: feed | {"control_weights": torch.full((1, 3), 1 / 3)},
    "weights reversed": lambda feed: feed | {"control_weights": feed["control_weights"].flip(1)},
}


@pytest.mark.parametrize(("fault", "precision"), [*((fault, "fp32") for fault in FAULTS), ("equal weights", "bf16")])
@pytest.mark.slow
def test_the_gate_catches_an_engine_that_mixes_controls_wrongly(fault, precision):
    spec = spec_of(parse_geometry("transfer:80x48x9+3").graph_geometries(None)[0], precision)
    spec = replace(spec, plan=replace(spec.plan, buckets=(32,)))
    engine = Sabotaged(get_backend("torch").load([(spec, None)]), FAULTS[fault])
    assert compare(engine, spec, Observer(), run_here).passed == (fault == "none")


@pytest.mark.system
@pytest.mark.usefixtures("tensorrt_rtx")
def test_tensorrt_fuses_the_attention_of_each_control(tmp_path):
    layers = open_checkpoint(TINY_NANO).config.num_hidden_layers
    for controls in (2, 3):
        spec = spec_of(parse_geometry(f"transfer:80x48x9+{controls}").graph_geometries(None)[0], "bf16")
        (folder := tmp_path / str(controls)).mkdir()
        get_backend("tensorrt").build(spec, folder)
        log = (folder / LOG_FILE).read_text()
        assert len(re.findall(r"^Name: \w*mha\w*, LayerType", log, re.MULTILINE)) == layers * controls
        assert "Name: control_weights, IOMode: Input, DataType: Float," in log
