"""The calls that π0.5 makes on a GPU. interpreted.py checks their numbers."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from evenstep_engines.backends import cuda
from evenstep_engines.memory import memory_needs
from evenstep_engines.observer import Observer
from evenstep_policy.settings import Sampling
from scripts.gpu_parts import pi05
from tests.null_gpu import card
from tests.null_gpu.full_pi05 import load


class Recompiles(Observer):
    count = 0

    def recompiled(self, shape):
        self.count += 1


def calls(policy, jobs):
    """What the card counts from the first call of these jobs to the last."""
    before = card.counts()
    while waiting := [job for job in jobs if not job.done]:
        policy.step(sorted(waiting, key=lambda job: -len(policy.remaining_shapes(job))))
    counts = card.counts() - before
    assert (counts.captures, counts.host_syncs) == (0, 0)
    assert all(policy.finish(job).actions.shape == (50, 6) for job in jobs)
    return counts.replays


def test_at_full_size_a_request_is_three_replays_with_no_recompile_and_no_host_sync(tmp_path):
    before, observer, observations = card.counts(), Recompiles(), pi05.observations(50)
    with closing(load(tmp_path, observer=observer)) as loaded:
        policy, compiled = loaded.policy, cuda.specialisations.count
        estimate = memory_needs(list(loaded.graphs.specs.values()), on_gpu=True).device
        assert 0.9 < torch.cuda.memory_allocated() / estimate < 1.1
        jobs = [policy.prepare(each, seed) for seed, each in enumerate(observations)]
        assert len({job.length for job in jobs}) > 5
        assert {policy.graphs.plan.capacity(job.length) for job in jobs} == {576, 720}
        assert [calls(policy, [job]) for job in jobs] == [3] * 50

        first = observations[0]
        assert calls(policy, [policy.prepare(each, 0) for each in observations[7:11]]) == 4 + 4 + 1
        committed = replace(first, committed_actions=np.tile(first.state["state"], (3, 1)))
        assert calls(policy, [policy.prepare(committed, 0, Sampling(3))]) == 2 + 3
        spare = replace(first, images=first.images | {"empty_camera_0": first.images["front"]})
        assert calls(policy, [policy.prepare(spare, 0)]) == 1  # the long route is not captured
        assert (observer.count, cuda.specialisations.count, (card.counts() - before).illegal_calls) == (0, compiled, 0)
