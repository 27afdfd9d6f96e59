"""The shortcuts that spare the host give exactly what the plain forms give."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from evenstep_policy.cosmos3.layout import patchify
from evenstep_policy.cosmos3.noise import Noise, draw_uniform_pairs, polar_normals
from evenstep_policy.images import as_batch, as_image, resize, resize_smoothly
from evenstep_policy.settings import MAX_SEED


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize(
    ("video", "actions", "seed"),
    [((48, 9, 33, 40), (33, 64), 7), ((48, 2, 1, 1), (33, 64), 0), ((3, 1, 3, 3), (1, 5), MAX_SEED)],
)
def test_noise_is_numpys_wherever_it_is_finished(on_host, video, actions, seed):
    noise = Noise(video, actions, on_host)
    plain = [torch.from_numpy(np.random.RandomState(seed).standard_normal(each)).float() for each in (video, actions)]
    for _ in range(2):  # the remembered draw is left as it was
        state = noise.state(noise.draw(seed).result())
        assert torch.equal(state, torch.cat([patchify(plain[0]).flatten(), plain[1].flatten()]))
        state.zero_()


def test_too_few_pairs_give_nan_rather_than_other_noise():
    normals = polar_normals(draw_uniform_pairs(10, seed=0), 1000)
    assert normals[:10].isfinite().all() and normals[-1].isnan()


def test_only_a_client_that_counts_up_has_its_next_seed_drawn():
    noise = Noise((1, 1, 2, 2), (1, 2))

    def draws_after(seed):
        noise.draw(seed).result()
        return noise.draw_ahead.cache_info().misses

    assert [draws_after(seed) for seed in (50, 10, 11, 12, MAX_SEED - 1, MAX_SEED)] == [1, 2, 4, 5, 6, 7]


@pytest.mark.parametrize("size", [(180, 320), (1, 1), (7, 3)])
def test_halving_is_the_bilinear_filter_truncated(size):
    image = np.random.default_rng(0).integers(0, 256, (2 * size[0], 2 * size[1], 3), np.uint8)
    image[:2, :2] = 255
    for view in (image, image[::-1, ::-1], np.asfortranarray(image)):
        batch = torch.from_numpy(view.astype(np.float64)).permute(2, 0, 1)[None]
        plain = F.interpolate(batch, size, mode="bilinear")[0].permute(1, 2, 0).to(torch.uint8).numpy()
        assert np.array_equal(resize(view, *size), plain)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(160, 320), (300, 601)])
def test_antialiased_filters_give_the_same_on_planes_as_on_pixels(mode, size):
    image = np.random.default_rng(0).integers(0, 256, (256, 512, 3), np.uint8)[::-1]
    on_pixels = F.interpolate(as_batch(image), size, mode=mode, antialias=True).round().clamp(0, 255)
    assert np.array_equal(resize_smoothly(image, size, mode), as_image(on_pixels))
