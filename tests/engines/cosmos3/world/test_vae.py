"""The VAE runs a few frames at a time, and in tiles where memory is short. Neither changes its result."""

from concurrent.futures import CancelledError

import pytest
import torch

from evenstep_engines.cosmos3.world import memory_budget
from evenstep_engines.cosmos3.world.video_codecs import DiffusersCodecs
from evenstep_engines.errors import OverBudget
from evenstep_policy.checkpoint import open_checkpoint
from tests.support.cases import TINY_NANO, relative_error
from tests.support.world import clip

LATENTS = torch.randn((48, 3, 17, 18), generator=torch.Generator().manual_seed(0))


class Turns(list):
    def __call__(self, work):
        self.append(None)
        return work()


@pytest.fixture(scope="module")
def codecs():
    return DiffusersCodecs(open_checkpoint(TINY_NANO), torch.device("cpu"), torch.float32)


def leave_free(monkeypatch, size):
    monkeypatch.setattr(memory_budget, "available_host_bytes", lambda: size)


def statistics(vae):
    return (torch.tensor(each)[:, None, None, None] for each in (vae.config.latents_mean, vae.config.latents_std))


def decoded_by_diffusers(vae, latents, decode):
    mean, std = statistics(vae)
    return decode((latents * std + mean)[None]).sample[0].permute(1, 2, 3, 0)


@pytest.mark.slow
def test_tiled_frames_are_the_untiled_ones_which_diffusers_tiles_are_not(codecs, monkeypatch):
    vae, turns = codecs.load_vae(), Turns()
    untiled, their_tiles = (decoded_by_diffusers(vae, LATENTS, each) for each in (vae.decode, vae.tiled_decode))
    leave_free(monkeypatch, 30e6)
    ours = torch.cat(list(codecs.decode_pieces(LATENTS, turns)))
    assert len(turns) == 4 * 3  # tiles, latent frames
    assert (ours - untiled).abs().max() < 1e-4 < (their_tiles - untiled).abs().max()
    assert relative_error(ours.numpy(), untiled.numpy()) < relative_error(their_tiles.numpy(), untiled.numpy())


@pytest.mark.parametrize(("free", "tiles"), [(1e9, 1), (14e6, 4)])
def test_encoding_matches_diffusers_whether_tiled_or_not(codecs, monkeypatch, free, tiles):
    vae, frames, turns = codecs.load_vae(), clip(9, width=16 * 13, height=16 * 12), Turns()
    mean, std = statistics(vae)
    pixels = torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1
    expected = (vae.encode(pixels).latent_dist.mode()[0] - mean) / std
    leave_free(monkeypatch, free)
    assert (codecs.encode_video(frames, turns) - expected).abs().max() < 1e-4
    assert len(turns) == (tiles + 1) * 3


def test_frames_come_as_they_are_decoded_and_a_refused_turn_ends_it(codecs):
    turns = Turns()

    def two_turns(work):
        if len(turns) == 2:
            raise CancelledError
        return turns(work)

    pieces = codecs.decode_pieces(LATENTS[:, :, :3, :5], two_turns)
    assert (next(pieces).shape, len(turns)) == ((1, 48, 80, 3), 1)
    assert (next(pieces).shape, len(turns)) == ((4, 48, 80, 3), 2)
    with pytest.raises(CancelledError):
        next(pieces)


def test_an_image_whose_smallest_tiles_do_not_fit_is_refused_before_any_turn(codecs, monkeypatch):
    leave_free(monkeypatch, 2**22)
    with pytest.raises(OverBudget, match=r"decoding 288x272 video needs about \d+ MiB of memory, and 4 MiB is free$"):
        next(codecs.decode_pieces(LATENTS, None))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_no_convolution_over_time_unfolds_its_input(codecs):
    with torch.profiler.profile() as profile:
        list(codecs.decode_pieces(codecs.encode_video(clip(5), Turns()), Turns()))
    kernels = {event.name for event in profile.events()}
    assert "aten::mkldnn_convolution" in kernels and "aten::slow_conv3d" not in kernels
