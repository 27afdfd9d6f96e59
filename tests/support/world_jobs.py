"""World-model jobs in the test's own process, so that it can watch each turn."""

from evenstep_client.protocol.generation import joined
from evenstep_client.protocol.world import task_to_proto
from evenstep_engines.cosmos3.world.loading import load_world
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_service.config.options import WorldOptions, WorldSizes
from evenstep_service.runtime.world_jobs import WorldJob, planned_geometries
from tests.support.cases import TINY_NANO

OPTIONS = WorldOptions(world_model=True, guardrail="none")


class Recompiles(Observer):
    count = 0

    def recompiled(self, shape):
        self.count += 1


def world(geometries=None, backend="torch", policy=None, observer=None, **options):
    """On tiny-nano, or beside `policy`."""
    checkpoint = policy.checkpoint if policy else open_checkpoint(TINY_NANO)
    planned = planned_geometries(WorldSizes(geometries))
    options = EngineOptions(backend, prompt_buckets=(256,), **options)
    return load_world(checkpoint, options, planned, policy, observer or Observer())


def generate(loaded, turn=lambda work: work(), progress=lambda *_: None, rpc="Generate", options=OPTIONS, **values):
    task = task_to_proto({"prompt": "A robot stacks the blocks.", "seed": 4, "return_latents": True} | values)
    return joined(WorldJob(rpc, task, loaded, options, None).segments("", turn, progress))
