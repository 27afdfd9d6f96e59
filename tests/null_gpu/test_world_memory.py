"""The world model's memory at the published widths. Add -s to see the figures."""

import gc
import json
import os
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch

from evenstep_engines.backends import cuda
from evenstep_engines.cosmos3.world.memory_budget import MemoryBudget
from evenstep_engines.cosmos3.world.video_codecs import _GAPS, DiffusersCodecs
from evenstep_engines.errors import OverBudget
from evenstep_engines.memory import graph_weight_bytes
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.cosmos3.checkpoint.synthetic import PUBLISHED_VAE
from evenstep_policy.cosmos3.model.generation import GenerationTower
from tests.null_gpu import card
from tests.null_gpu.memory_table import blank_checkpoint, blank_probes, serve_largest_calls
from tests.support.cases import TINY_NANO
from tests.support.world import SIZE
from tests.support.world_jobs import generate, world

GB = 1e9
GPU = torch.device("cuda", 0)


def published_vae(*_):
    fixed = {"in_channels": 12, "out_channels": 12, "patch_size": 2, "is_residual": True, "scale_factor_spatial": 16}
    with torch.device("meta"):
        vae = diffusers.AutoencoderKLWan(**json.loads(json.dumps(vars(PUBLISHED_VAE))), **fixed, decoder_base_dim=256)
    return vae.bfloat16().to_empty(device="cpu")


@pytest.fixture(autouse=True)
def _blank_vae(monkeypatch):
    monkeypatch.setattr(DiffusersCodecs, "_load", published_vae)


@contextmanager
def peak_of(name):
    """Gives a list that ends up holding the most bytes in tensors, beyond those at the start."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, peak = torch.cuda.memory_allocated(), []
    yield peak
    peak.append(torch.cuda.max_memory_allocated() - before)
    print(f"{name}: {peak[0] / GB:.2f} GB")


@pytest.mark.parametrize("stage", ["decode", "encode"])
@pytest.mark.parametrize(("width", "height"), [(1280, 720), (832, 480), (640, 528)])
def test_the_vae_stays_under_4_gb_with_its_weights_and_within_its_estimate(stage, width, height):
    codecs, turns = DiffusersCodecs(blank_checkpoint("edge"), GPU, torch.bfloat16), []

    def turn(work):
        turns.append(None)
        return work()

    with peak_of("weights") as weights:
        codecs.load_vae()
    with peak_of(f"{stage} {width}x{height}") as peak, mock.patch.object(MemoryBudget, "require") as require:
        if stage == "decode":
            pieces = codecs.decode_pieces(torch.zeros(48, 4, height // 16, width // 16), turn)
            assert [piece.shape for piece in pieces] == [(count, height, width, 3) for count in (1, 4, 4, 4)]
        else:
            latents = codecs.encode_video(np.zeros((13, height, width, 3), np.uint8), turn)
            assert latents.shape == (48, 4, height // 16, width // 16)
    print("tiles:", tiles := len(turns) // 4 - (stage == "encode"))
    assert weights[0] + peak[0] < 4 * GB
    assert 0.9 < peak[0] / (require.call_args.args[0] / _GAPS) <= 1
    assert tiles == 1 or width > 640  # a DROID rollout is not slowed by tiles


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    options = EngineOptions(
        "torch", cache_dir=folder, prompt_buckets=(256,), prompt_cache_bytes=2**29, kernels="masked"
    )
    with blank_probes(), closing(load_policy(blank_checkpoint("edge"), {}, options)) as loaded:
        yield loaded


@pytest.mark.parametrize("geometries", [None, "video:832x480x189"])
def test_on_the_smallest_card_that_takes_a_job_robots_are_served_between_its_turns(policy, geometries, tmp_path):
    before = torch.cuda.memory_allocated()
    with blank_probes():
        loaded = world(geometries, "torch", policy, cache_dir=tmp_path)
    asked, stages, reports = {"width": 832, "height": 480, "frames": 189, "num_steps": 3}, [], []

    class Accepted(Exception):
        pass

    def stop_at_the_start(stage, *_):
        raise Accepted

    def turn(work):
        result = work()
        stages.append(reports[-1] if reports else None)
        if stages.count(stages[-1]) == 4 and stages[-1]:  # well into denoising, and into decoding
            serve_largest_calls(policy.policy, 4000 + len(stages) + 40 * bool(geometries))  # a new prompt
            if stages[-1] == "decoding":
                raise Accepted
        return result

    with closing(loaded):
        torch.cuda.empty_cache()
        used = card.memory().used_bytes
        for free in range(2**28, 2**34, 2**26):
            try:
                with card.memory_limit(used + free), pytest.raises(Accepted):
                    generate(loaded, progress=stop_at_the_start, **asked)
                break
            except OverBudget as refusal:
                assert "on GPU 0" in str(refusal) and "kept for robots' requests" in str(refusal)
        print(f"accepted with {free / GB:.2f} GB free")
        vae_bytes = sum(each.nbytes for each in loaded.model.codecs.load_vae().parameters())
        tower = graph_weight_bytes(policy.graphs.specs["denoise"])
        assert torch.cuda.memory_allocated() - before - vae_bytes < 0.05 * tower  # not even its output matrices
        with card.memory_limit(used + free), pytest.raises(Accepted):
            generate(loaded, turn, lambda stage, *_: reports.append(stage), **asked)


def test_the_graphs_pool_is_not_taken_for_free_memory(policy):
    pooled = [each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]
    idle = sum(each["total_size"] - each["allocated_size"] for each in pooled)
    unallocated = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    assert idle > 2**27 and cuda.unclaimed_bytes(GPU) <= unallocated - idle


def test_two_cards_share_a_jobs_guided_step(tmp_path):
    """The number of cards is fixed when a process starts."""
    command = [sys.executable, "-m", "tests.null_gpu.test_world_memory", tmp_path]
    subprocess.run(command, env=os.environ | {"NULL_GPU_CARDS": "2"}, check=True, cwd=Path(__file__).parents[2])


def on_two_cards(folder):
    options = {"cache_dir": folder, "devices": (0, 1), "max_rows": 2}
    policy = load_policy(TINY_NANO, {}, EngineOptions("torch-uncompiled", prompt_buckets=(256,), **options), warm=False)
    loaded, turns, forward = world("video:80x48x9", "torch-uncompiled", policy, **options), [], GenerationTower.forward

    def noted(tower, feed):
        assert feed["video"].device == tower.norm.weight.device
        turns[-1].append((feed["video"].device.index, card.counts().host_syncs))
        return forward(tower, feed)

    def turn(work):
        turns.append([])
        return work()

    GenerationTower.forward = noted
    for frames in (9, 5):  # planned, and eager
        turns.clear()
        assert generate(loaded, turn, **SIZE | {"frames": frames}, num_steps=2).forward_passes == 4
        assert [[index for index, _ in each] for each in turns if each] == [[0, 1], [0, 1]]
        assert all(each[0][1] == each[1][1] for each in turns if each)  # the host did not wait in between
    assert generate(loaded, turn, **SIZE, num_steps=4, step_cache_threshold=1).forward_passes == 4  # every change is 0
    torch.cuda.empty_cache()
    with card.memory_limit(card.memory(1).used_bytes, 1), pytest.raises(OverBudget, match="memory on GPU 1"):
        generate(loaded, **SIZE)
    assert torch.cuda.current_device() == 0


if __name__ == "__main__":
    on_two_cards(Path(sys.argv[1]))
