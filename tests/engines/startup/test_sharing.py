"""Policies that hold their equal graphs and prompts once."""

import weakref
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from evenstep_engines import memory
from evenstep_engines.backends import get_backend
from evenstep_engines.cosmos3 import family
from evenstep_engines.cosmos3.world import memory_budget
from evenstep_engines.errors import EngineError, ParityError
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_engines.startup.sharing import Shared
from evenstep_policy.observation import Observation
from tests.support import pi05, sabotage
from tests.support.cases import TINY_EDGE, case
from tests.support.weights import nudged_copy

EXAMPLE = case("edge-small")
SMALL = {"resolution": "128x96", "image_height": 96, "image_width": 128, "action_chunk_size": 4, "num_steps": 1}
OBSERVATION = Observation("lift it", np.full((96, 128, 3), 90, np.uint8), state=EXAMPLE.typed_observation.state)


class Calls(Observer):
    def __init__(self):
        self.graphs, self.recompiles = [], []

    def graph_call(self, shape, feed):
        self.graphs.append(shape.graph)
        return super().graph_call(shape, feed)

    def recompiled(self, shape):
        self.recompiles.append(shape)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("tuned")
    changes = {"tuned": "moe_gen", "actions": "action_proj", "text": "embed_tokens"}
    return {"base": TINY_EDGE} | {name: nudged_copy(TINY_EDGE, root / name, only) for name, only in changes.items()}


@pytest.fixture
def modules(monkeypatch):
    """Counts the loaded copies of each graph that are still in memory."""
    made, backend = [], type(get_backend("torch"))
    real = backend.load

    def load(self, built):
        engine = real(self, built)
        made.extend((name, weakref.ref(module)) for name, module in engine.modules.items())
        return engine

    monkeypatch.setattr(backend, "load", load)
    graphs = ("encode", "prefill", "denoise")
    return lambda: tuple(sum(name == graph and each() is not None for name, each in made) for graph in graphs)


@pytest.fixture
def load(folders, tmp_path):
    def load(name, shared, settings=SMALL, **options):
        common = EngineOptions("torch", cache_dir=tmp_path, max_rows=1, prompt_buckets=(256,))
        return load_policy(folders[name], settings, replace(common, **options), Calls(), shared=shared)

    return load


def answer(loaded):
    """Its actions, and whether it had to run the text tower."""
    [calls] = loaded.graphs.observers
    calls.graphs.clear()
    actions = loaded.policy.infer(OBSERVATION, seed=1).actions.tolist()
    assert not calls.recompiles
    return actions, "prefill" in calls.graphs


def test_each_answers_as_it_does_alone_whatever_is_closed_first(load, modules):
    alone = {}
    for name in ("base", "tuned", "actions"):
        alone[name] = answer(loaded := load(name, None))[0], loaded.policy_id, loaded.fingerprint
        loaded.close()
    assert len({str(actions) for actions, *_ in alone.values()}) == 3
    shared = Shared()
    for order in list(permutations(alone))[::2]:
        policies = {name: load(name, shared) for name in alone}
        assert [answer(each)[1] for each in policies.values()] == [True, False, False]
        for closed in order:
            assert modules() == (1, 1, len(policies))
            for name, each in policies.items():
                assert (*answer(each), each.policy_id, each.fingerprint) == (alone[name][0], False, *alone[name][1:])
                assert set(each.graphs.warmup_seconds) == set(each.graphs.plan.shapes())
            policies[closed].close()
            policies.pop(closed).close()  # which must not count twice
        assert modules() == (0, 0, 0) and not shared.prompts.prompts and not shared.prompts.limits


@pytest.mark.parametrize(
    ("name", "changes", "copies"),
    [
        ("text", {}, (1, 2, 2)),
        ("base", {"prompt_buckets": (64, 256)}, (1, 2, 2)),
        ("base", {"backend": "torch-uncompiled"}, (2, 2, 2)),
        ("base", {"settings": SMALL | {"resolution": "96x96"}}, (2, 1, 2)),
        ("base", {"max_rows": 2}, (1, 1, 2)),
    ],
)
def test_only_equal_graphs_and_their_prompts_are_shared(load, modules, name, changes, copies):
    first = load("base", shared := Shared())
    answer(first)
    second = load(name, shared, **changes)
    assert modules() == copies
    assert second.policy.cached_bytes == (first.policy.cached_bytes if copies[1] == 1 else 0)


def test_a_fine_tune_of_pi05s_expert_shares_the_rest(modules, tmp_path):
    example, tuned = next(each for each in pi05.CASES.values() if each.checkpoint == pi05.LIBERO), tmp_path / "tuned"
    tensors = load_file(file := pi05.copy_of(pi05.LIBERO, tuned) / "model.safetensors")
    save_file({name: each * 1.1 if "expert.model" in name else each for name, each in tensors.items()}, file)
    options, shared = EngineOptions("torch", cache_dir=tmp_path, max_rows=1), Shared()
    loaded = [load_policy(folder, {}, options, shared=shared) for folder in (pi05.LIBERO, tuned)]
    assert modules() == (1, 1, 2)
    loaded.append(load_policy(tuned, {}, options, warm=False))
    base, borrower, alone = (each.policy.infer(example.typed_observation, 1).actions.tolist() for each in loaded)
    assert base != borrower == alone


def test_all_prompts_stay_within_the_smallest_budget(load):
    first = load("base", shared := Shared())
    answer(first)
    second = load("text", shared, prompt_cache_bytes=(room := first.policy.cached_bytes))
    assert [answer(each)[1] for each in (first, second, first)] == [False, True, True]
    assert (first.policy.cached_bytes, second.policy.cached_bytes) == (room, 0)


def test_the_memory_check_counts_what_is_not_shared_and_a_refusal_leaves_nothing(load, modules, monkeypatch):
    first = load("base", shared := Shared())
    denoise = replace(first.graphs.specs["denoise"], pool=None)
    monkeypatch.setattr(memory, "available_host_bytes", lambda: memory.memory_needs([denoise], on_gpu=False).host)
    with pytest.raises(memory.DoesNotFit):
        load("text", shared)
    load("tuned", shared).close()
    assert modules() == (1, 1, 1)
    first.close()
    assert modules() == (0, 0, 0)


def test_a_policy_that_cannot_be_made_leaves_no_limit_on_the_others_prompts(load, monkeypatch):
    first = load("base", shared := Shared())
    monkeypatch.setattr(family, "Cosmos3Policy", lambda *_: 1 / 0)
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        load("tuned", shared, prompt_cache_bytes=0)
    assert [answer(first)[1] for _ in range(2)] == [True, False]


def test_a_rollout_leaves_room_for_the_requests_of_every_policy(load, monkeypatch):
    small = load("base", shared := Shared())
    monkeypatch.setattr(memory_budget, "available_host_bytes", lambda: 2**40)
    alone = (budget := small.policy.codecs._budget).spare_bytes()
    large = load("tuned", shared, settings=SMALL | {"action_chunk_size": 32})
    assert budget.spare_bytes() == large.policy.codecs._budget.spare_bytes() < alone
    large.close()
    assert budget.spare_bytes() == alone


@pytest.mark.slow
def test_a_borrower_is_gated_with_the_lenders_verdicts_and_its_failure_harms_nobody(load, modules, monkeypatch):
    exact = load("base", shared := Shared())
    first = load("base", shared, precision="bf16")
    before, second = answer(first)[0], load("tuned", shared, precision="bf16")
    assert modules() == (2, 2, 3) and exact.policy.cached_bytes == 0
    assert second.verdicts["prefill"] is first.verdicts["prefill"] and second.verdicts["denoise"].actions.passed
    real = (backend := type(get_backend("torch"))).load
    monkeypatch.setattr(backend, "load", lambda self, built: sabotage.Sabotaged(real(self, built), sabotage.nan))
    with pytest.raises(ParityError):
        load("actions", shared, precision="bf16")
    assert answer(first)[0] == before
    for each in (first, second, exact):
        each.close()
    assert modules() == (0, 0, 0)
