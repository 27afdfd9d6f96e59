"""What jobs share with the policy, what they leave it, and how they use a second device."""

import gc
import threading
from concurrent.futures import CancelledError, Future
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from evenstep_engines.backends.base import Engine
from evenstep_engines.cosmos3.world import memory_budget
from evenstep_engines.errors import OverBudget
from evenstep_engines.memory import working_bytes
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.cosmos3.model.generation import GenerationTower
from evenstep_policy.cosmos3.model.token_major import apply_layout
from evenstep_policy.model.kernel_layout import KernelLayout
from evenstep_service.errors import describe
from evenstep_service.runtime import background
from tests.support.cases import TINY_NANO, relative_error
from tests.support.world import SIZE, clip
from tests.support.world_jobs import Recompiles, generate, world

SMALL = {"resolution": "128x96", "image_height": 96, "image_width": 128}
QUICK = SIZE | {"num_steps": 2}


@pytest.fixture
def policy(engine_cache):
    options = EngineOptions("torch", cache_dir=engine_cache, prompt_buckets=(256,))
    with closing(load_policy(TINY_NANO, SMALL, options, warm=False)) as loaded:
        yield loaded


def towers_of(checkpoint):
    towers = [each for each in gc.get_objects() if type(each) is GenerationTower]
    return [tower for tower in towers if tower.source.weights is checkpoint.transformer]


def test_the_policy_planned_geometries_and_the_eager_tower_hold_one_copy_of_the_weights(policy):
    loaded = world("video:80x48x9 transfer:80x48x9+2", policy=policy)
    before = generate(loaded, **QUICK).latents
    generate(loaded, **QUICK | {"frames": 5})
    towers = towers_of(policy.checkpoint)
    assert len(towers) == 4
    for name, weight in towers[0].layers.named_buffers():
        if weight.dim() == 2:
            assert {tower.layers.get_buffer(name).data_ptr() for tower in towers} == {weight.data_ptr()}

    apply_layout(
        policy.graphs.engine.own.modules["denoise"], KernelLayout()
    )  # reorders weights, which must not reach the others
    assert np.array_equal(generate(loaded, **QUICK).latents, before)


def test_a_job_that_would_take_the_robots_share_is_refused_before_it_denoises(policy, monkeypatch):
    loaded, reports = world(policy=policy), []
    needed_by_robots = max(map(working_bytes, policy.graphs.specs.values()))
    monkeypatch.setattr(
        memory_budget, "available_host_bytes", lambda: memory_budget._REQUEST_HEADROOM * needed_by_robots
    )
    with pytest.raises(OverBudget, match="is free, but .* is kept for robots' requests") as refused:
        generate(loaded, **QUICK, progress=lambda *report: reports.append(report))
    assert (describe(refused.value).reason, reports) == ("DOES_NOT_FIT", [])
    monkeypatch.setattr(memory_budget, "available_host_bytes", lambda: 10 * needed_by_robots)
    assert generate(loaded, **QUICK).video.shape == (9, 48, 80, 3)


def test_a_rollout_that_does_not_fit_is_refused_before_any_turn(policy, monkeypatch):
    monkeypatch.setattr(
        memory_budget, "available_host_bytes", lambda: max(map(working_bytes, policy.graphs.specs.values()))
    )
    with pytest.raises(OverBudget, match="decoding 128x96 video needs about .* kept for robots' requests"):
        next(policy.policy.codecs.decode_pieces(torch.zeros(48, 9, 6, 8), None))


@pytest.mark.parametrize("geometries", [None, "transfer:80x48x9+2"])
@pytest.mark.slow
def test_two_devices_each_make_one_pass_in_a_turn_and_give_one_devices_result(geometries, monkeypatch):
    asked = QUICK | {"controls": {"edge": clip(), "depth": clip(start=50)}, "guidance": 3, "control_guidance": 2}
    asked |= {"prompt": "the " * 300, "control_weights": {"edge": 3}}  # longer than the negative prompt's bucket
    recompiles, expected = Recompiles(), generate(world(), **asked)
    loaded, turns, forward = world(geometries, observer=recompiles, devices=(0, 1)), [], GenerationTower.forward

    def noted(tower, feed):
        turns[-1].append((tower, len(feed["timestep"])))
        return forward(tower, feed)

    monkeypatch.setattr(GenerationTower, "forward", noted)
    result = generate(loaded, lambda work: turns.append([]) or work(), **asked)
    assert relative_error(result.latents, expected.latents) <= 1e-4
    assert (result.forward_passes, recompiles.count) == (expected.forward_passes, 0)
    # In each step, both prompts with the controls, and then the branch without them.
    assert [[rows for _, rows in turn] for turn in turns if turn] == [[1, 1], [1]] * 2
    assert all(len({tower for tower, _ in turn}) == len(turn) for turn in turns)


def test_a_long_pass_is_remembered_across_the_vaes_short_turns(monkeypatch):
    clock, spare, waits, idle = [0.0], [100], [], threading.Event()
    monkeypatch.setattr(background, "time", SimpleNamespace(monotonic=lambda: sum(clock), sleep=lambda _: turns.stop()))

    def at_once(work):
        (done := Future()).set_result(work())
        return done

    idle.set()
    scheduler = SimpleNamespace(robots_can_spare=lambda: spare[-1], call_in_spare_time=at_once)
    turns = background.JobTurns(scheduler, Engine(), idle, 50, lambda *seconds: waits.append(seconds))
    turns.take(lambda: clock.append(10))
    turns.trust_timings()
    for _ in range(20):
        turns.take(lambda: clock.append(1))
    spare.append(5)  # a robot has come, between two chunks
    with pytest.raises(CancelledError):
        turns.take(lambda: clock.append(10))
    assert waits == [(10, 5)]
