"""The caller's noise, several samples and guided chunking, in Cosmos3's policy."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from evenstep_policy.draws import row_weights
from evenstep_policy.errors import InvalidInput
from evenstep_policy.settings import Sampling
from tests.support.cases import TOLERANCE, case, relative_error

ROWS = np.full((4, 8), 0.25)


def noise_of(seed):
    return np.random.RandomState(seed).standard_normal((33, 64))[1:]  # the first row is the state's


def test_the_seeds_own_noise_gives_its_answer_and_other_noise_does_not(small_policy, observe):
    policy = small_policy()
    plain = policy.infer(observe(), 5).actions
    np.testing.assert_array_equal(policy.infer(observe(), 5, Sampling(noise=noise_of(5))).actions, plain)
    first, second = policy.infer(observe(), 4, Sampling(num_samples=2, noise=np.stack([noise_of(5)] * 2))).samples
    assert relative_error(second, plain) <= TOLERANCE
    assert relative_error(first, plain) > 10 * TOLERANCE  # its video starts from another seed
    assert relative_error(first, policy.infer(observe(), 4).actions) > 0.1


def test_eight_samples_are_eight_seeds_with_the_image_and_the_text_done_once(small_policy, observe):
    policy, seed = small_policy(cache_bytes=0), 2**32 - 8
    job = policy.prepare(observe(), seed, Sampling(num_samples=8))
    promised, shapes = policy.remaining_shapes(job), []
    while not job.done:
        shapes.append(policy.step([job]).shape)
    calls = Counter(shape.graph for shape in shapes)
    assert (calls["encode"], calls["prefill"]) == (1, 2)  # the task, and the empty prompt
    assert calls["denoise"] <= job.forward_passes / 2
    assert sum(shape.rows for shape in promised) == sum(shape.rows for shape in shapes)
    assert all(map(policy.graphs.plan.holds, shapes))
    assert len({(shape, str(layout)) for shape, layout in policy.graphs.calls}) == len(set(shapes))
    alone = small_policy()
    expected = [alone.infer(observe(), seed + index).actions for index in range(8)]
    assert max(map(relative_error, policy.finish(job).samples, expected)) <= TOLERANCE
    assert job.forward_passes == sum(shape.rows for shape, _ in alone.graphs.calls if shape.graph == "denoise")


def test_every_sample_begins_with_the_committed_actions(small_policy, observe):
    chunk = small_policy().infer(replace(observe(), committed_actions=ROWS), 0, Sampling(num_samples=2))
    np.testing.assert_allclose(np.array(chunk.samples)[:, :4], [ROWS, ROWS], atol=1e-4)


@pytest.mark.parametrize(
    ("schedule", "delay", "expected"),
    [
        ("linear", 2, [1, 1, 0.75, 0.5, 0.25, 0, 0]),
        ("exp", 2, [1, 1, 0.48755, 0.18877, 0.04132, 0, 0]),
        ("ones", 2, [1, 1, 1, 1, 1, 0, 0]),
        ("zeros", 2, [1, 1, 0, 0, 0, 0, 0]),
        ("zeros", 9, [1, 1, 1, 1, 1, 0, 0]),
        ("linear", 9, [1, 1, 1, 1, 1, 0, 0]),
    ],
)
def test_the_weights_fall_from_the_delay_to_the_horizon(schedule, delay, expected):
    np.testing.assert_allclose(row_weights(schedule, delay, 5, 7), expected, atol=1e-5)


def test_guidance_with_no_weight_is_the_plain_answer(small_policy, observe):
    policy, sampling = small_policy(), Sampling(previous_actions=ROWS, inference_delay=2, max_guidance_weight=0)
    np.testing.assert_array_equal(policy.infer(observe(), 1, sampling).actions, policy.infer(observe(), 1).actions)


@pytest.mark.parametrize(("name", "steps"), [("edge-small", 4), ("edge-small", 1), ("edge-small-eef", 4)])
def test_guided_rows_are_drawn_to_the_previous_ones_up_to_the_horizon(name, steps, small_policy):
    example = case(name)
    policy, observation = small_policy(**example.settings), example.typed_observation
    previous, plain = (policy.infer(observation, seed, Sampling(steps)).actions for seed in (1, 2))
    sampling = Sampling(steps, previous_actions=previous[:20], inference_delay=3, execution_horizon=12)
    guided = policy.infer(observation, 2, sampling).actions
    np.testing.assert_allclose(guided[:3], previous[:3], atol=1e-3)
    before, after = (abs(each - previous)[:, -1] for each in (plain, guided))  # a pose depends on all rows before it
    assert after[3:12].mean() < 0.5 * before[3:12].mean() and after[12:].mean() > 0.8 * before[12:].mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": np.zeros((32, 8))}, r"noise: got shape \(32, 8\), need \(32, 64\)"),
        ({"noise": np.zeros((2, 32, 64))}, r"noise: got shape \(2, 32, 64\), need \(32, 64\)"),
        ({"noise": np.zeros((32, 64)), "num_samples": 2}, r"noise: .* need \(2, 32, 64\)"),
        ({"noise": np.full((32, 64), np.nan)}, "noise: got nan"),
        ({"noise": np.full((32, 64), 1e300)}, r"noise: got 1e\+300"),
        ({"num_samples": 0}, "num_samples: got 0"),
        ({"num_samples": 33}, "num_samples: got 33, need a whole number from 1 to 32"),
        ({"num_samples": 4}, "seed: got 4294967293, need at most 4294967292 for 4 samples"),
        ({"previous_actions": ROWS}, "inference_delay: missing"),
        ({"previous_actions": np.zeros((33, 8)), "inference_delay": 1}, "previous_actions: .* at most 32 rows"),
        ({"previous_actions": np.zeros((3, 7)), "inference_delay": 1}, "previous_actions: .* rows of 8 values"),
        ({"previous_actions": ROWS * np.nan, "inference_delay": 1}, "previous_actions: got NaN"),
        ({"max_guidance_weight": np.nan}, "max_guidance_weight: got nan"),
    ],
)
def test_bad_requests_are_refused(options, message, small_policy, observe):
    with pytest.raises(InvalidInput, match=f"^{message}"):
        small_policy().prepare(observe(), 2**32 - 3, Sampling(**options))
