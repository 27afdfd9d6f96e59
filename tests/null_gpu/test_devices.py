"""`--devices` on two cards. tests/engines/startup/test_devices.py checks the numbers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from evenstep_engines.cache.verdict import open_verdicts
from evenstep_engines.memory import DoesNotFit
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.cosmos3.checkpoint.synthetic import synthetic_checkpoint
from evenstep_policy.errors import SettingsError
from tests.null_gpu import card
from tests.support.cases import case

EXAMPLE = case("edge-small")


def options(folder):
    return EngineOptions("torch-uncompiled", cache_dir=folder, max_rows=2, prompt_buckets=(), devices=(0, 1))


def load(folder):
    return load_policy(EXAMPLE.checkpoint, EXAMPLE.settings, options(folder))


def test_a_card_that_is_not_there_is_named(tmp_path):
    with pytest.raises(SettingsError, match="devices: got 1, .* are 0 to 0"):
        load(tmp_path)


def test_two_cards_share_a_guided_step(tmp_path):
    """The number of cards is fixed when a process starts."""
    command = [sys.executable, "-m", "tests.null_gpu.test_devices", tmp_path]
    subprocess.run(command, env=os.environ | {"NULL_GPU_CARDS": "2"}, check=True, cwd=Path(__file__).parents[2])


def on_two_cards(folder):
    replayed_on, replay = [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: (replayed_on.append(torch.cuda.current_stream()), replay(graph))
    taken = torch.empty(torch.cuda.mem_get_info(1)[0] - 2**30, dtype=torch.uint8, device="cuda:1")
    with pytest.raises(DoesNotFit, match="on device 1, the model needs"):
        load_policy(synthetic_checkpoint("edge", 16), {}, options(folder))
    del taken
    torch.cuda.empty_cache()

    loaded = load(folder)
    assert torch.cuda.memory_allocated(1) > 0 and torch.cuda.current_device() == 0
    stored = [open_verdicts(path) for path in folder.glob("verdicts/*.json")]
    [denoise] = [each for each in stored if each.identity["graph"] == "denoise"]
    assert len({context.partition("/")[0] for context in denoise.verdicts}) == 2  # one for each card

    job, before = loaded.policy.prepare(EXAMPLE.typed_observation, EXAMPLE.seed), card.counts()
    cards = []
    while not job.done:
        replayed_on.clear()
        if loaded.policy.step([job]).shape.graph == "denoise":
            cards.append([stream.device.index for stream in replayed_on])
    served = card.counts() - before
    assert cards == [[0, 1], [0], [0], [0]]
    assert (served.captures, served.host_syncs, card.counts().illegal_calls) == (0, 0, 0)
    assert loaded.policy.finish(job).actions.shape == (32, 8)
    loaded.close()


if __name__ == "__main__":
    on_two_cards(Path(sys.argv[1]))
