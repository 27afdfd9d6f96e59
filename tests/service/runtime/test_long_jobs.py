"""What a job holds does not grow with its video. benchmarks/long_jobs.py measures whole processes."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch

from evenstep_client import Generation
from evenstep_client.protocol.generation import Delivery
from evenstep_client.protocol.world import task_to_proto
from evenstep_engines.cosmos3.world.loading import load_world
from evenstep_engines.observer import Observer, run_here
from evenstep_engines.options import EngineOptions
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_service.runtime.world_jobs import WorldJob
from tests.support.cases import TINY_NANO
from tests.support.world import clip
from tests.support.world_jobs import OPTIONS, generate

pytestmark = pytest.mark.slow
JOBS = {
    "InverseDynamics": ("a.json", {"domain_name": "pusht", "resolution": "32x32", "action_chunk_size": 4}),
    "Generate": ("a.mp4", {"controls": {"edge": None}, "width": 32, "height": 32, "chunk_frames": 5, "guidance": 1}),
}


@pytest.fixture(scope="module")
def world():
    options = EngineOptions("torch", prompt_buckets=(256,))
    world = load_world(open_checkpoint(TINY_NANO), options, [], None, Observer(), warm=False)
    yield world
    world.close()


def held_bytes():
    """In the arrays and tensors that were made since tracing began."""
    gc.collect()
    arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    storages = [each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor]
    return sum(each.size for each in arrays.traces) + sum(
        {each.data_ptr(): each.nbytes() for each in storages}.values()
    )


@pytest.mark.parametrize("rpc", JOBS)
def test_ten_times_the_frames_hold_no_more_memory(world, rpc, tmp_path):
    (name, options), video = JOBS[rpc], tmp_path / "video.mp4"

    def most_held(repeats):
        Generation("", 0, 24, 0, "", np.concatenate([clip(9, 0, 32, 32)] * repeats)).save(video)
        task, most = task_to_proto({"video": video, "num_steps": 1, **options}), 0
        gc.collect()
        gc.freeze()  # hides older objects from `get_objects`
        tracemalloc.start()
        try:
            with Delivery({"output": tmp_path / name}) as delivery:
                for segment in WorldJob(rpc, task, world, OPTIONS, None).segments("", run_here, lambda *_: None):
                    delivery.take(segment)
                    most = max(most, held_bytes())
                delivery.finish()
        finally:
            tracemalloc.stop()
            gc.unfreeze()
        return most

    Generation("", 0, 24, 0, "", clip(5, 0, 32, 32)).save(video)  # a first job loads the weights and fills the caches
    generate(world, rpc=rpc, prompt="", video=video, num_steps=1, **options)
    short, long = most_held(1), most_held(10)
    assert long <= 1.3 * short
    assert long - short < 81 * 32 * 32 * 3 / 4  # far less than one copy of the added frames
