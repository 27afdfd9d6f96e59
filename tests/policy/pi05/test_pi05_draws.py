"""The caller's noise, several samples and guided chunking, in π0.5's policy."""

from dataclasses import replace

import numpy as np
import pytest

from evenstep_policy.settings import Sampling
from tests.support.cases import TOLERANCE, relative_error
from tests.support.pi05 import CASES, SO101, shared_policy

SEEN = CASES["so101-usual"].typed_observation


def guided(case):
    options = dict(case.rtc)
    previous, schedule = np.array(options.pop("previous_actions")), options.pop("schedule").lower()
    return replace(case.sampling, previous_actions=previous, prefix_attention_schedule=schedule, **options)


GUIDED = guided(CASES["so101-guided"])


@pytest.fixture
def policy(engine_cache):
    return shared_policy(SO101, engine_cache)


@pytest.mark.parametrize("name", ["so101-guided", "libero-guided-short"])
def test_a_guided_case_gives_lerobots_actions(name, engine_cache):
    case = CASES[name]
    policy, expected = shared_policy(case.checkpoint, engine_cache), case.expected
    job = policy.prepare(case.typed_observation, case.seed, guided(case))
    while not job.done:
        policy.step([job])
    actions = policy.finish(job).actions
    assert relative_error(actions, expected["actions"]) <= TOLERANCE
    assert relative_error(job.samples[0][0, :, : actions.shape[1]], expected["normalized_actions"]) <= TOLERANCE


@pytest.mark.parametrize(("num_steps", "weight"), [(1, None), (2, None), (2, 100)])
def test_guidance_carries_no_row_further_from_the_previous_one_than_none_would(policy, num_steps, weight):
    previous, plain = (policy.infer(SEEN, seed, Sampling(num_steps)).actions[:10] for seed in (1, 2))
    sampling = Sampling(num_steps, previous_actions=previous, inference_delay=3, max_guidance_weight=weight)
    miss = abs(policy.infer(SEEN, 2, sampling).actions[:10] - previous).max(1)
    assert (miss < abs(plain - previous).max(1)).all() and miss[:3].max() < 1e-3


def test_the_seeds_own_noise_and_guidance_with_no_weight_give_the_plain_answer(policy):
    plain, noise = policy.infer(SEEN, 5).actions, np.random.RandomState(5).standard_normal(policy.noise_shape)
    np.testing.assert_array_equal(policy.infer(SEEN, 0, Sampling(noise=noise)).actions, plain)
    weightless = replace(GUIDED, max_guidance_weight=0)
    np.testing.assert_array_equal(policy.infer(SEEN, 5, weightless).actions, plain)


@pytest.mark.parametrize(
    ("sampling", "count", "rows"),
    [(Sampling(), 8, [2] * 4), (GUIDED, 3, [2, 1]), (replace(GUIDED, num_steps=3), 2, [1] * 6)],
)
def test_samples_are_their_seeds_answers_from_one_prefix(policy, sampling, count, rows):
    job = policy.prepare(SEEN, 40, replace(sampling, num_samples=count))
    promised, shapes = policy.remaining_shapes(job), []
    while not job.done:
        shapes.append(policy.step([job]).shape)
    assert shapes == promised and all(map(policy.graphs.plan.holds, shapes))
    assert [shape.graph for shape in shapes[:2]] == ["encode", "prefill"] and [each.rows for each in shapes[2:]] == rows
    expected = [policy.infer(SEEN, 40 + index, sampling).actions for index in range(count)]
    assert max(map(relative_error, policy.finish(job).samples, expected)) <= TOLERANCE


def test_a_last_sample_shares_its_call_with_another_request(policy):
    noise = np.stack([np.random.RandomState(seed).standard_normal(policy.noise_shape) for seed in (3, 1, 2)])
    jobs = [policy.prepare(SEEN, 0, Sampling(num_samples=3, noise=noise)), policy.prepare(SEEN, 9)]
    for job in (*jobs, *jobs):  # the pictures, and then the prefixes
        policy.step([job])
    assert [len(policy.step(jobs).jobs) for _ in range(2)] == [1, 2]
    answers = [each for job in jobs for each in policy.finish(job).samples]
    assert relative_error(answers, [policy.infer(SEEN, seed).actions for seed in (3, 1, 2, 9)]) <= TOLERANCE


def test_every_input_is_laid_out_as_in_a_plain_request(policy, monkeypatch):
    """A compiled graph would specialise on another stride or offset."""
    run, layouts = policy.graphs.run, set()

    def recording(shape, feed):
        layouts.add((shape, tuple((name, x.dtype, x.stride(), x.storage_offset()) for name, x in sorted(feed.items()))))
        return run(shape, feed)

    monkeypatch.setattr(policy.graphs, "run", recording)
    noise = np.zeros((32, 50, 3)).T
    for sampling in (Sampling(), Sampling(num_samples=2), GUIDED, replace(GUIDED, num_samples=3, noise=noise)):
        policy.infer(SEEN, 0, sampling)
    assert sorted(shape.rows for shape, _ in layouts if shape.graph == "denoise") == [1, 2]
