"""Step caching skips passes only when asked to, and only where the schedule allows."""

import numpy as np
import pytest
import torch

from evenstep_policy.cosmos3.sampler import UniPC
from evenstep_policy.cosmos3.world.step_cache import StepCache, _signal
from tests.support.world import SIZE, clip
from tests.support.world_jobs import generate, world

STEPS = 11


@pytest.fixture(scope="module")
def run():
    loaded = world()
    return lambda **values: generate(loaded, **SIZE, num_steps=STEPS, **values)


@pytest.mark.parametrize("threshold", [0, 1e-9])
def test_a_threshold_that_skips_nothing_gives_the_uncached_result_bit_for_bit(run, threshold):
    uncached, cached = run(), run(step_cache_threshold=threshold)
    assert np.array_equal(cached.latents, uncached.latents) and np.array_equal(cached.video, uncached.video)
    assert cached.forward_passes == uncached.forward_passes == 2 * STEPS


def test_the_highest_threshold_computes_every_third_step_and_the_last(run):
    reports, image = [], clip()[0]
    cached = run(step_cache_threshold=10, image=image, progress=lambda *report: reports.append(report))
    assert cached.forward_passes == 2 * len([0, 3, 6, 9, 10])
    assert [report for report in reports if report[0] == "denoising"][-1] == ("denoising", 2 * STEPS, 2 * STEPS)
    uncached = run(image=image)
    assert np.allclose(cached.latents[:, 0], uncached.latents[:, 0], atol=1e-5)  # the clean frame
    assert not np.allclose(cached.latents, uncached.latents, atol=1e-3)


def sample(threshold, guidance, velocity):
    """(the last state, the computed steps)"""
    cache = StepCache(UniPC(STEPS, 5), threshold, lambda state: state.view(2, 3, 4, 5), guidance)
    state, computed = torch.randn(120, generator=torch.Generator().manual_seed(0)), []
    for step in range(STEPS):
        if (guessed := cache.guess(step, state)) is None:
            computed.append(step)
        state = cache.advance(step, state, torch.full((120,), velocity(step)) if guessed is None else guessed)
    return state, computed


def test_a_velocity_on_a_straight_line_is_guessed_exactly_once_two_steps_are_known():
    def velocity(step):
        return 0.1 * step if step not in (1, 2) else 0.0  # with one step known, its velocity is repeated

    (cached, computed), (uncached, _) = (sample(threshold, [1] * STEPS, velocity) for threshold in (10, 0))
    assert computed == [0, 3, 6, 9, 10] and torch.allclose(cached, uncached, atol=1e-6)


def test_no_velocity_is_carried_across_a_change_of_guidance():
    def velocity(step):
        return 1.0 if step < 5 else -1.0

    (cached, computed), (uncached, _) = (sample(threshold, [6] * 5 + [1] * 6, velocity) for threshold in (10, 0))
    assert computed == [0, 3, 5, 8, 10] and torch.allclose(cached, uncached, atol=1e-6)


def test_the_filter_has_the_published_gain_along_each_axis():
    sigma, latents = 0.6, torch.randn((2, 3, 4, 5), generator=torch.Generator().manual_seed(0))
    powers = (np.maximum(np.abs(np.fft.fftfreq(size)), 1e-9) ** -3 for size in (3, 4, 5))
    gain = np.einsum("t,h,w->thw", *(0.4 * power / (0.4**2 * power + sigma**2) for power in powers))
    expected = np.fft.ifftn(np.fft.fftn(latents.numpy(), axes=(1, 2, 3)) * gain / gain.mean(), axes=(1, 2, 3)).real
    assert np.allclose(_signal(latents, sigma), expected, atol=1e-5)
