"""Our kernels' numbers, in Triton's interpreter. That is chosen at import, so test_kernels.py runs this file."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from evenstep_engines.backends import get_backend
from evenstep_engines.backends.base import Engine
from evenstep_engines.backends.offload import StreamedTower
from evenstep_engines.backends.torch import gpu_module, operations
from evenstep_engines.cosmos3.graphs import graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.family import open_family
from evenstep_engines.observer import Observer, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.parity.limits import distance
from evenstep_engines.parity.probes import Call, engine_feed
from evenstep_engines.runner import GraphRunner
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.graphs import TRIMMED, Geometry
from evenstep_policy.cosmos3.kv_cache import PromptCache
from evenstep_policy.cosmos3.model import generation
from evenstep_policy.cosmos3.model.quantised import ROLES, layer_paths
from evenstep_policy.cosmos3.policy import Cosmos3Policy, policy_geometry
from evenstep_policy.cosmos3.tokenizer import load_tokenizer
from evenstep_policy.graphs import Shape
from evenstep_policy.model import fp8
from evenstep_policy.model.weight_pool import WeightPool
from tests.support import pi05, sabotage
from tests.support.cases import TINY_EDGE, TINY_NANO, TOLERANCE, case, relative_error
from tests.support.parity import compare

CPU = torch.device("cpu")
GEOMETRY = Geometry(32, 64, (("video", 4), ("action", 5)))  # one future frame of two tokens
CALLS = {
    "encode": Call(Shape("encode"), (0,)),
    "prefill": Call(Shape("prefill", 1, 32), (21,)),
    "denoise": Call(Shape("denoise", 2, 5), (5, 1)),
}
both_checkpoints = pytest.mark.parametrize("checkpoint", [TINY_EDGE, TINY_NANO], ids=lambda path: path.name)


@pytest.fixture(autouse=True)
def _skip_the_interpreters_repeated_work(monkeypatch):
    """At each call of a helper it patches Triton's language again, which takes most of its time."""

    def call(function, *arguments, **options):
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **options)

    patched = set()
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)  # its result is never read
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)


@pytest.fixture(autouse=True)
def _round_as_a_gpu_does(monkeypatch):
    """The interpreter's own conversions to bfloat16 and FP8 do not round to nearest even."""
    kinds = {
        tl.float32: (torch.float32, np.int32),
        tl.bfloat16: (torch.bfloat16, np.int16),
        tl.float8e4nv: (fp8.E4M3, np.int8),
    }

    def convert(data, source, target, rounding):
        values = torch.from_numpy(np.array(data).view(kinds[source][1])).view(kinds[source][0])
        return values.to(kinds[target][0]).view(getattr(torch, kinds[target][1].__name__)).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


class Interpreted(Engine):
    def __init__(self, *specs):
        loaded = {}
        super().__init__({spec.name: gpu_module(spec, CPU, loaded) for spec in specs})


def spec_of(checkpoint, graph="denoise", precision="fp32", geometry=GEOMETRY, **more):
    return graph_spec(graph, open_checkpoint(checkpoint), geometry, Cosmos3Plan(prefill_chunk=16), precision, **more)


def feed_of(spec):
    call = CALLS[spec.graph]
    return engine_feed(spec, call, {length: spec.probe(length) for length in call.lengths})


def error_of(spec, run=None, reference=None):
    """The worst distance of any output's row or layer from the plain module's."""
    feed = feed_of(spec)
    kept = {name: x.clone() for name, x in feed.items()}
    actual = (run or gpu_module(spec, CPU))(feed)
    expected = (reference or spec).module()(feed_of(reference or spec))
    assert actual.keys() == expected.keys() and all(torch.equal(feed[name], kept[name]) for name in feed)
    return max(distance(a, b) for name in expected for a, b in zip(actual[name], expected[name], strict=True))


def fp8_scales(spec, scale, roles=ROLES):
    paths = layer_paths(spec.checkpoint.config.num_hidden_layers)
    return replace(spec, scales={path: scale for path in paths if path.endswith(roles)})


@both_checkpoints
@pytest.mark.parametrize("graph", CALLS)
def test_a_graph_equals_plain_torch_in_float32(checkpoint, graph):
    assert error_of(spec_of(checkpoint, graph)) < 1e-5


@both_checkpoints
@pytest.mark.parametrize("scale", [2.0**-3, 2.0**-9], ids=["fitting", "saturating"])
def test_the_tower_equals_plain_torch_with_fp8_rounding(checkpoint, scale):
    plain = spec_of(checkpoint)
    spec = fp8_scales(plain, scale)
    assert error_of(spec) < 1e-3  # a value at the edge of an FP8 code may round the other way
    assert error_of(spec, reference=plain) > 1e-2


@pytest.mark.parametrize("roles", [("qkv", "mlp.down"), ("out", "mlp.up")])
def test_a_layer_may_have_only_some_products_in_fp8(roles):
    assert error_of(fp8_scales(spec_of(TINY_NANO), 2.0**-3, roles)) < 1e-3


@both_checkpoints
def test_an_exports_column_scales_are_applied(checkpoint, monkeypatch):
    def exported(source, *names, input_scale):
        weights = [source.get(f"{name}.weight") for name in names]
        scales = [float(weight.abs().max()) / 448 * (1 + index) for index, weight in enumerate(weights)]
        parts = [(fp8.quantise(weight, scale), scale) for weight, scale in zip(weights, scales, strict=True)]
        return fp8.Fp8Linear(source, parts, input_scale)

    monkeypatch.setattr(generation, "fp8_linear", exported)
    assert error_of(fp8_scales(spec_of(checkpoint), 0.11)) < 1e-3


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("graph", CALLS)
def test_16_bits_are_about_as_close_to_float32_as_in_plain_torch(graph, precision):
    spec, exact = spec_of(TINY_EDGE, graph, precision), spec_of(TINY_EDGE, graph)
    assert 0 < error_of(spec, reference=exact) < 2 * error_of(spec, spec.module(), exact)


@pytest.mark.parametrize("kernels", [("flash",), ("cudnn", "fused-up"), ("split",)], ids=",".join)
def test_variants_that_share_a_tower_equal_plain_torch(kernels):
    base = spec_of(TINY_EDGE, kernels=kernels)
    specs, loaded = [replace(base, scored_frames=1), replace(base, variant=TRIMMED)], {}
    runs = [gpu_module(spec, CPU, loaded) for spec in specs]
    assert all(error_of(spec, run) < 1e-5 for spec, run in zip(specs, runs, strict=True))


def test_an_offloaded_text_tower_equals_plain_torch():
    spec = spec_of(TINY_EDGE, "prefill")
    assert error_of(spec, StreamedTower(spec, CPU, triton=True)) < 1e-5


@pytest.mark.parametrize("controls", [2, 3])
def test_several_controls_equal_plain_torch(controls):
    geometry = Geometry(0, 0, (("video", 3 * (controls + 1)),), controls=controls)
    assert error_of(spec_of(TINY_NANO, geometry=geometry)) < 1e-5


def test_towers_share_a_pools_weights_and_leave_them_unchanged():
    spec = spec_of(TINY_EDGE, pool=WeightPool())
    plain, first, second = spec.module(loaded={}), {}, {}
    kept = {name: x.clone() for name, x in plain.named_buffers()}
    for loaded in (first, second):
        assert error_of(spec, gpu_module(spec, CPU, loaded)) < 1e-5
    assert all(torch.equal(x, kept[name]) for name, x in plain.named_buffers())
    ours, theirs = ([x for x in each["denoise", True].layers.buffers() if x.dim() == 2] for each in (first, second))
    assert ours and all(a is b for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("capability", [(9, 0), (12, 0)])
def test_the_fused_up_product_equals_cublas_and_the_activation(capability, monkeypatch):
    monkeypatch.setattr(operations.cuda, "compute_capability", lambda: capability)
    random = torch.Generator().manual_seed(0)
    # More than one band, and tiles that overhang both edges.
    x, weight = torch.randn(1100, 128, generator=random), torch.randn(300, 128, generator=random)
    expected = (x @ weight.T).relu() ** 2
    assert distance(operations.fused_up(x, weight), expected) < 1e-6
    assert distance(operations.up_then_activation(x[:3], weight), expected[:3]) < 1e-6


def test_fp8_codes_are_torchs_and_keep_nan():
    x = torch.cat([torch.linspace(-300, 300, 2500), torch.tensor([torch.inf, -torch.inf, torch.nan])])[None]
    codes = operations.activation(x, "none", torch.tensor(0.5)).float()
    torch.testing.assert_close(codes, fp8.quantise(x, 0.5).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("fault", [None, "mask_ignored", "length_one_short", "length_one_long", "nan"])
def test_the_gate_passes_the_kernels_and_catches_planted_faults(fault):
    class OneShape(Cosmos3Plan):
        @property
        def routes(self):
            return {Shape("denoise", 1, 16): self.route(16)}

    spec = replace(spec_of(TINY_EDGE, precision="bf16"), plan=OneShape(buckets=(16,)))
    engine = sabotage.Sabotaged(Interpreted(spec), getattr(sabotage, fault) if fault else dict)
    assert compare(engine, spec, Observer(), run_here).passed == (fault is None)


def test_a_conformance_case_gives_nvidias_actions():
    example = case("edge-small-one-step")
    checkpoint = open_checkpoint(example.checkpoint)
    settings = checkpoint.resolve_settings(example.settings)
    geometry = policy_geometry(checkpoint.config, settings)
    specs = [graph_spec(graph, checkpoint, geometry, Cosmos3Plan(buckets=(224,)), "fp32") for graph in CALLS]
    graphs = GraphRunner(Interpreted(*specs), specs, Observer())
    policy = Cosmos3Policy(checkpoint.config, settings, load_tokenizer(checkpoint), graphs, PromptCache(0))
    actions = policy.infer(example.typed_observation, example.seed).actions
    assert relative_error(actions, example.expected["actions"]) < TOLERANCE


def pi05_specs(precision):
    family = open_family(open_checkpoint(pi05.LIBERO), {"num_steps": 2})
    checkpoint = replace(family.checkpoint, recipe=replace(family.checkpoint.recipe, chunk=3))  # a program a token
    return replace(family, checkpoint=checkpoint).specs(EngineOptions(precision=precision), get_backend("torch"))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("index", [1, 2, 3], ids=["prefill", "denoise", "one step"])
def test_a_graph_of_pi05_is_as_close_to_float32_as_plain_torch(index, precision):
    spec, exact = pi05_specs(precision)[index], pi05_specs("fp32")[index]
    call = Call(Shape(spec.graph, 2, 7), (7, 2)) if index == 2 else Call(Shape(spec.graph, 1, 7), (5,))
    feed = engine_feed(spec, call, {length: spec.probe(length) for length in call.lengths})
    kept = {name: x.clone() for name, x in feed.items()}
    ours, plain, expected = gpu_module(spec, CPU)(feed), spec.module()(feed), exact.module()(feed)
    assert all(torch.equal(feed[name], kept[name]) for name in feed)
    for name, wanted in expected.items():
        assert distance(ours[name], wanted) < max(1e-5, 2 * distance(plain[name], wanted))
