"""Two engines on the CPU, which compute real numbers. tests/null_gpu/test_devices.py has two cards."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from evenstep_engines.backends.torch import EagerEngine
from evenstep_engines.errors import ParityError
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy, verify_engines
from evenstep_policy.errors import SettingsError
from tests.support import pi05
from tests.support.cases import case

EXAMPLE = case("edge-small")


def load(folder, **options):
    options = EngineOptions("torch", cache_dir=folder, prompt_buckets=(256,), **options)
    return closing(load_policy(EXAMPLE.checkpoint, EXAMPLE.settings, options, warm=False))


def distance(actions, expected):
    return np.linalg.norm(actions - expected) / np.linalg.norm(expected)


@pytest.fixture
def calls(monkeypatch):
    """The engine and the rows of each denoise call."""
    seen, run = [], EagerEngine.run

    def noted(engine, shape, feed):
        if shape.graph == "denoise":
            seen.append((engine, shape.rows))
        return run(engine, shape, feed)

    monkeypatch.setattr(EagerEngine, "run", noted)
    return seen


def test_each_guidance_branch_has_a_device_and_the_actions_are_one_devices(tmp_path, calls):
    with load(tmp_path) as one, load(tmp_path, devices=(0, 1)) as two:
        expected = one.policy.infer(EXAMPLE.typed_observation, EXAMPLE.seed).actions
        assert calls[0][1] == 2
        calls.clear()
        assert distance(two.policy.infer(EXAMPLE.typed_observation, EXAMPLE.seed).actions, expected) < 5e-5
        assert one.fingerprint == two.fingerprint
    assert calls[0][0] is not calls[1][0] and {rows for _, rows in calls} == {1}


@pytest.mark.parametrize(("devices", "shares"), [((0, 1), [2, 1]), ((0, 1, 2, 3), [1, 1, 1])])
def test_devices_take_different_requests_and_each_gets_its_own_answer(tmp_path, calls, devices, shares):
    observations = [replace(EXAMPLE.typed_observation, prompt=prompt) for prompt in ("lift", "push it", "let go now")]
    with load(tmp_path) as one, load(tmp_path, devices=devices) as several:
        policy = several.policy
        jobs = [policy.prepare(observation, seed) for seed, observation in enumerate(observations)]
        for job in jobs:
            while job.trajectory.step == 0:  # the guided step
                policy.step([job])
        while not jobs[0].done:
            calls.clear()
            policy.step(jobs)
            assert [rows for _, rows in calls] == shares and len({engine for engine, _ in calls}) == len(shares)
        for seed, (observation, job) in enumerate(zip(observations, jobs, strict=True)):
            assert distance(policy.finish(job).actions, one.policy.infer(observation, seed).actions) < 5e-5


def test_a_graph_that_only_the_first_device_holds_runs_there_whatever_its_rows(tmp_path):
    """π0.5's encoder has a row for each camera."""
    example = pi05.CASES["so101-usual"]
    with closing(pi05.load(pi05.SO101, tmp_path, max_rows=2, devices=(0, 1))) as loaded:
        actions = loaded.policy.infer(example.typed_observation, example.seed).actions
    assert distance(actions, example.expected["actions"]) < 5e-5


@pytest.mark.slow
def test_a_second_device_that_computes_wrongly_is_refused(tmp_path, monkeypatch):
    first, run = [], EagerEngine.run

    def wrong_on_the_second(engine, shape, feed):
        first.append(first[0] if first else engine)
        return {name: x if engine is first[0] else -x for name, x in run(engine, shape, feed).items()}

    monkeypatch.setattr(EagerEngine, "run", wrong_on_the_second)
    settings = {"resolution": "32x32", "image_height": 32, "image_width": 32, "num_steps": 2, "action_chunk_size": 4}
    options = EngineOptions("torch", "bf16", tmp_path, max_rows=2, prompt_buckets=(), devices=(0, 1))
    with pytest.raises(ParityError, match="denoise engine failed the parity gate"):
        load_policy(EXAMPLE.checkpoint, settings, options)
    first.clear()
    verdicts = verify_engines(EXAMPLE.checkpoint, settings, options)[1]
    assert verdicts["denoise"].checks[0].passed and not verdicts["denoise"].passed


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"devices": ()}, "begin with 0"),
        ({"devices": (1, 2)}, "CUDA_VISIBLE_DEVICES"),
        ({"devices": (0, 0)}, "different numbers"),
        ({"devices": (0, -1)}, "different numbers"),
        ({"devices": (0, 1), "max_rows": 1}, "need --max-rows 2"),
    ],
)
def test_bad_devices_are_named(options, problem):
    with pytest.raises(SettingsError, match=f"devices: .*{problem}"):
        EngineOptions(**options)
