"""Passes that run on another engine than the dense one: pruned, unrounded and trimmed."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from evenstep_client import PolicyClient, PolicyError
from evenstep_engines.backends import get_backend
from evenstep_engines.backends.torch import EagerEngine
from evenstep_engines.cosmos3.geometries import PolicyGeometries
from evenstep_engines.costs import measure_costs, read_costs
from evenstep_engines.family import open_family
from evenstep_engines.memory import graph_weight_bytes, memory_needs
from evenstep_engines.observer import Observer, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.checkpoint.synthetic import synthetic_checkpoint
from evenstep_policy.cosmos3.model.token_major import TokenMajorLayer, apply_layout
from evenstep_policy.cosmos3.variants.pruning import choose_positions
from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.model.kernel_layout import KernelLayout
from evenstep_policy.settings import Sampling
from evenstep_service.config.flags import PRESETS
from evenstep_service.runtime.rollout import check_rollout
from tests.support.cases import TINY_EDGE, TINY_NANO, TOLERANCE, case, load_cases, relative_error
from tests.support.parity import compare
from tests.support.server import QUICK_TORCH, Server

SMALL = {"resolution": "128x96", "image_height": 96, "image_width": 128}  # 12 tokens a frame
FEW_SHAPES = {"max_rows": 2, "prompt_buckets": (256,)}


@pytest.fixture(scope="module")
def load(engine_cache, observe):
    @cache
    def load(checkpoint=TINY_EDGE, backend="torch", warm=False, settings=(), **options):
        chosen = EngineOptions(backend, cache_dir=engine_cache, **FEW_SHAPES | options)
        return load_policy(checkpoint, SMALL | dict(settings), chosen, warm=warm, calibration=[observe()])

    return load


def run(policy, observation, seed=0, actions_only=True, **sampling):
    """The finished job, and the variant of each denoise call."""
    job = policy.prepare(observation, seed, Sampling(**sampling), actions_only)
    promised, shapes = policy.remaining_shapes(job), []
    while not job.done:
        shapes.append(policy.step([job]).shape)
    promised, shapes = ([shape for shape in each if shape.graph == "denoise"] for each in (promised, shapes))
    assert shapes == promised and set(shapes) <= set(policy.graphs.plan.shapes())
    return job, [shape.variant for shape in shapes]


def actions(loaded, observation, seed=0, **sampling):
    return loaded.policy.infer(observation, seed, Sampling(**sampling)).actions


@pytest.mark.parametrize("checkpoint", [TINY_EDGE, TINY_NANO], ids=lambda path: path.name)
@pytest.mark.parametrize("sampling", [{}, {"num_steps": 1}, {"guidance": 0}, {"guidance": 1}], ids=str)
def test_keeping_every_token_gives_the_dense_answer(load, observe, checkpoint, sampling):
    dense, kept = (load(checkpoint, max_rows=1, **options).policy for options in ({}, {"keep_tokens": 1.0}))
    (expected, _), (job, variants) = run(dense, observe(), **sampling), run(kept, observe(), **sampling)
    assert variants == ["", *["pruned"] * (expected.forward_passes - 1)]
    assert torch.equal(job.trajectory.state, expected.trajectory.state)


def test_positions_are_chosen_by_focus_and_then_by_steadiness():
    attention = torch.full((2, 2, 8), 0.001)
    attention[0, 0, 1], attention[0, 1, 6] = 0.4, 0.3  # each frame has a place of its own
    attention[0, :, 3] = 0.05  # steady
    attention[0, 0, 4] = 0.11  # more on average, but in one frame alone
    attention[1] = 0.1  # a layer that looks everywhere alike has almost no say
    attention[1, :, 7] = 0.15
    assert choose_positions(attention, 2).tolist() == [[1, 3], [3, 6]]


@pytest.mark.parametrize("positions", [1, 2, 7, 340])
@pytest.mark.parametrize("fill", [torch.rand, torch.zeros, lambda shape: torch.full(shape, torch.nan)])
def test_each_frame_keeps_distinct_positions_whatever_the_attention(positions, fill):
    torch.manual_seed(positions)
    for kept in {1, (positions + 1) // 2, positions}:
        for frame in choose_positions(fill((7, 3, positions)), kept).tolist():
            assert len(frame) == kept and frame == sorted(set(frame) & set(range(positions)))


def test_the_scores_are_the_attention_that_each_frames_actions_pay_to_it(load):
    spec, seen = load(keep_tokens=0.5).graphs.specs["denoise"], []

    def attention(queries, keys, values, mask):
        keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
        weights = (queries @ keys.transpose(2, 3) + mask).softmax(-1)
        seen.append(weights[0].mean(0))
        return (weights @ values).transpose(1, 2).flatten(2)

    feed = spec.probe(5) | {"valid_length": torch.tensor([3])}
    scores = spec.module(attention=attention)(feed | {name: feed[name].float() for name in ("keys", "values")})
    for layer, frame in np.ndindex(len(seen), 8):
        query, key = 9 * 12 + 1 + 4 * frame, 5 + 12 * (frame + 1)  # past the state's row, and the text and first frame
        expected = torch.tensor([1, 2, 2, 1.0]) / 6 @ seen[layer][query : query + 4, key : key + 12]
        assert relative_error(scores["attention"][0, layer, frame], expected) < 1e-5


def test_a_pruned_pass_is_the_dense_one_with_the_dropped_tokens_hidden(load, observe):
    loaded, feeds = load(keep_tokens=0.5), []

    class Keeper(Observer):
        def graph_call(self, shape, feed):
            feeds.append({name: tensor.clone() for name, tensor in feed.items()})
            return super().graph_call(shape, feed)

    loaded.graphs.observers.append(Keeper())
    job, _ = run(loaded.policy, observe(), num_steps=1, guidance=2)
    loaded.graphs.observers.pop()
    (first, second), selection = feeds[-2:], job.trajectory.selection
    assert second["video"].shape[1] == 12 + 8 * 6 and selection.video[:12].tolist() == list(range(12))
    dropped = sorted(set(range(9 * 12)) - set(selection.video.tolist()))

    tower = replace(loaded.graphs.specs["denoise"], scored_frames=0).module()
    tables = dict(
        zip(("rope_cos", "rope_sin"), loaded.policy._denoiser._tables(int(second["valid_length"])), strict=True)
    )
    whole = second | {"video": first["video"], "noisy": first["noisy"]} | {name: x[None] for name, x in tables.items()}
    state = tower.enter(whole)
    state["mask"][..., torch.tensor(dropped) + second["keys"].shape[3]] = -30000
    for index, layer in enumerate(tower.layers):
        tower.advance(state, index, layer)
    guided, unguided = tower(first), tower.leave(state)
    unguided["video_velocity"][0, dropped] = guided["video_velocity"][0, dropped]
    layout, sigma = loaded.policy.layout, job.trajectory.solver.sigmas[0]
    for name, ended in layout.split(job.trajectory.state).items():
        velocity = (2 * guided[f"{name}_velocity"] - unguided[f"{name}_velocity"])[0] * layout.split(layout.free)[name]
        assert relative_error(ended, first[name][0] - sigma * velocity) < TOLERANCE


def test_pruning_fits_another_geometry(load, observe):
    other = (("action_chunk_size", 12), ("history_length", 0), ("use_state", False), ("resolution", "96x64"))
    dense, kept, pruned = (actions(load(settings=other, keep_tokens=share), observe()) for share in (None, 1.0, 0.01))
    assert relative_error(kept, dense) < TOLERANCE < relative_error(pruned, dense)


def test_pruned_requests_share_calls_and_keep_their_own_tokens(load, observe):
    policy = load(keep_tokens=0.5, trim_last_layer=True).policy
    requests = [(observe(scene=seed), seed, Sampling(num_steps=steps)) for seed, steps in enumerate((4, 4, 2))]
    jobs, steps = [policy.prepare(*request, actions_only=True) for request in requests], []
    assert str(policy.shared_shape(jobs[:2])) == "denoise 2x256"
    while waiting := [job for job in jobs if not job.done]:
        steps.append(policy.step(sorted(waiting, key=lambda job: (job.canvas is None, job.forward_passes))))
    assert {step.shape.variant for step in steps if len(step.jobs) > 1} >= {"", "pruned"}
    for job, request in zip(jobs, requests, strict=True):
        assert relative_error(policy.finish(job).actions, policy.infer(*request).actions) < TOLERANCE


def test_a_pruning_policy_refuses_to_give_video(load, observe):
    policy = load(keep_tokens=0.5).policy
    for ask in (check_rollout, lambda policy: policy.predicted_latents(run(policy, observe(), actions_only=False)[0])):
        with pytest.raises(InvalidInput, match="return_video: this policy prunes"):
            ask(policy)


@pytest.mark.system
def test_a_pruning_server_is_warm_and_refuses_video(engine_cache):
    small = [word for name, value in SMALL.items() for word in (f"--{name.replace('_', '-')}", value)]
    flags = ["--checkpoint", TINY_EDGE, *QUICK_TORCH, *small, "--preset", "pruned", "--trim-last-layer"]
    observation = case("edge-small").observation
    with Server(*flags, cache_dir=engine_cache) as server, PolicyClient(server.grpc_address) as client:
        assert client.infer(observation, seed=1)["actions"].shape == (32, 8)
        with pytest.raises(PolicyError, match="return_video: this policy prunes"):
            client.infer(observation, return_video=True)
        assert server.metrics().total("evenstep_recompiles_total") == 0


@pytest.mark.system
@pytest.mark.parametrize("example", load_cases(), ids=lambda example: example.name)
def test_trimming_matches_nvidias_server(example, engine_cache):
    options = EngineOptions("torch", cache_dir=engine_cache, trim_last_layer=True)
    policy = load_policy(example.checkpoint, example.settings, options, warm=False).policy
    job, variants = run(policy, example.typed_observation, example.seed)
    assert variants[-1] == "trimmed" or job.prompt_tokens > 256
    assert relative_error(policy.finish(job).actions, example.expected["actions"]) < TOLERANCE


def test_a_request_for_video_is_not_trimmed(load, observe):
    trimming, plain = load(trim_last_layer=True).policy, load().policy
    (job, variants), (expected, _) = (run(policy, observe(), actions_only=False) for policy in (trimming, plain))
    assert set(variants) == {""} and torch.equal(trimming.predicted_latents(job), plain.predicted_latents(expected))


@pytest.mark.slow
def test_the_chosen_steps_run_without_fp8(load, observe):
    mixed = load(precision="fp8", unrounded_steps=(1, 2), trim_last_layer=True)
    assert run(mixed.policy, observe(), num_steps=5)[1][-4:] == ["", "", "unrounded", "trimmed"]
    assert mixed.verdicts["denoise"].passed
    all_unrounded, some = (
        relative_error(actions(mixed, observe(), num_steps=steps), actions(load(), observe(), num_steps=steps))
        for steps in (3, 4)
    )
    assert all_unrounded < TOLERANCE < some


@pytest.mark.slow
def test_only_what_changes_the_answer_is_in_the_fingerprint(load):
    assert load(trim_last_layer=True).fingerprint == load().fingerprint
    assert "variant" not in json.dumps(load(trim_last_layer=True).identities)
    others = [load(keep_tokens=0.5), load(keep_tokens=0.75), load()]
    others += [load(precision="fp8", unrounded_steps=steps, trim_last_layer=True) for steps in ((1, 2), (0, 1))]
    assert len({each.fingerprint for each in others}) == len(others)


def test_another_image_size_runs_dense_and_says_so(load, observe, engine_cache):
    def resized(main):
        variants = PolicyGeometries(
            main, EngineOptions("torch", cache_dir=engine_cache, **FEW_SHAPES), [], Observer(), run_here
        )
        return variants.make(replace(main.policy.settings, resolution="96x64")).loaded

    pruning, dense = resized(load(keep_tokens=0.5)), resized(load())
    assert pruning.fingerprint == dense.fingerprint
    assert np.array_equal(actions(pruning, observe()), actions(dense, observe()))


def test_every_variant_is_warmed_and_has_its_costs(load, tmp_path):
    loaded = load(warm=True, keep_tokens=0.5, trim_last_layer=True)
    shapes = loaded.graphs.plan.shapes()
    assert set(loaded.graphs.warmup_seconds) == set(shapes)
    table = measure_costs(loaded.graphs, loaded.identities, 1, Observer())
    assert {row["shape"].get("variant") for row in table["rows"]} == {None, "pruned", "trimmed"}
    (path := tmp_path / "costs.json").write_text(json.dumps(table))
    assert set(read_costs(path, loaded.identities, shapes).seconds) == set(shapes)
    with pytest.raises(SettingsError, match="has another identity: geometry"):
        read_costs(path, load(keep_tokens=0.75).identities, shapes)


@pytest.mark.parametrize(
    ("name", "output"),
    [("denoise", "attention"), ("denoise-pruned", "video_velocity"), ("denoise-trimmed", "action_velocity")],
)
def test_the_gate_checks_each_variant(load, name, output):
    class Skewed(EagerEngine):
        def run(self, shape, feed):
            result = super().run(shape, feed)
            return result | {output: result[output] * 1.01}

    spec = load(keep_tokens=0.5, trim_last_layer=True).graphs.specs[name]
    assert [compare(kind([spec]), spec, Observer(), run_here).passed for kind in (EagerEngine, Skewed)] == [True, False]


@pytest.mark.system
def test_built_variants_pass_the_gate_and_give_torchs_actions(load, observe):
    options = {"keep_tokens": 0.5, "trim_last_layer": True}
    built = load(backend="onnxruntime", **options)
    checked = {check.shape for check in built.verdicts["denoise"].checks}
    assert checked == {"requests", *(str(shape) for shape in built.graphs.plan.shapes() if shape.graph == "denoise")}
    assert relative_error(actions(built, observe()), actions(load(**options), observe())) < TOLERANCE


@pytest.mark.parametrize("name", ["denoise", "denoise-trimmed"])
def test_variants_take_another_layout_of_the_layers(load, name):
    spec = load(keep_tokens=0.5, trim_last_layer=True).graphs.specs[name]
    feed = {key: x.float() if x.is_floating_point() else x for key, x in spec.probe(5, loud=False).items()}
    stock, reformed = spec.module(), spec.module()
    apply_layout(reformed, KernelLayout())
    assert sum(isinstance(part, TokenMajorLayer) for part in reformed.layers.modules()) == len(stock.layers)
    results = reformed(feed)
    assert all(relative_error(results[key], expected) < TOLERANCE for key, expected in stock(feed).items())


def test_torchs_variants_share_their_weights(load):
    modules = load(keep_tokens=0.5, trim_last_layer=True).graphs.engine.own.modules
    dense, *others = (
        {tensor.data_ptr() for tensor in module.buffers()} for name, module in modules.items() if "denoise" in name
    )
    assert len(others) == 2 and all(each <= dense for each in others)


@pytest.mark.parametrize(
    ("backend", "preset", "copies"),
    [("torch", "pruned", 1), ("onnxruntime", "pruned", 2), ("tensorrt", "fp8-mixed", 1.5)],
)
def test_the_memory_check_counts_each_copy_of_the_weights(backend, preset, copies, monkeypatch):
    monkeypatch.setattr("evenstep_engines.backends.cuda.shares_host_memory", lambda: False)
    edge = synthetic_checkpoint("edge")
    plain, varied = (
        open_family(edge, {}).largest_specs(EngineOptions(**options), get_backend(backend))
        for options in ({}, PRESETS[preset].options)
    )
    added = memory_needs(varied, on_gpu=True).device - memory_needs(plain, on_gpu=True).device
    assert added / graph_weight_bytes(plain[2]) == pytest.approx(copies - 1, abs=0.02)
    assert preset != "pruned" or sum(dict(varied[-1].geometry.tokens).values()) == 1845


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"keep_tokens": 0.0}, "keep_tokens: got 0.0"),
        ({"keep_tokens": 54.0}, "keep_tokens: got 54.0"),
        ({"keep_tokens": float("nan")}, "keep_tokens: got nan"),
        ({"precision": "fp8", "unrounded_steps": (1,)}, "need two counts"),
        ({"precision": "fp8", "unrounded_steps": (1, -1)}, "need two counts"),
        ({"unrounded_steps": (0, 1)}, "only fp8 uses it"),
        ({"precision": "fp8", "unrounded_steps": (0, 1), "keep_tokens": 0.5}, "cannot be combined"),
    ],
)
def test_bad_options_are_refused(options, said):
    with pytest.raises(SettingsError, match=said):
        load_policy(open_checkpoint(TINY_EDGE), SMALL, EngineOptions("torch", **options))
