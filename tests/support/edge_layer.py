"""Edge's generation layers at the DROID workload, for counting what a compiler makes of them."""

from dataclasses import dataclass, replace

import torch

from evenstep_engines.cosmos3.graphs import graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_policy.cosmos3.checkpoint.synthetic import RandomWeights, synthetic_checkpoint
from evenstep_policy.cosmos3.policy import policy_geometry
from evenstep_policy.graphs import Shape

SHAPE = Shape("denoise", 1, 192)
MB = 1e6


@dataclass(frozen=True)
class OneShapePlan(Cosmos3Plan):
    @property
    def routes(self):
        return {SHAPE: self.route(SHAPE.capacity)}


@dataclass(frozen=True)
class UnsetWeights(RandomWeights):
    """For the null GPU, which never reads them."""

    def read(self, name):
        return torch.empty(self.shapes[name], dtype=torch.bfloat16)


def edge_spec(kernels, layers=1, weights=RandomWeights):
    checkpoint = synthetic_checkpoint("edge", layers)
    checkpoint = replace(checkpoint, transformer=weights(checkpoint.transformer.shapes, 0))
    geometry = policy_geometry(checkpoint.config, checkpoint.resolve_settings({}))
    return graph_spec("denoise", checkpoint, geometry, OneShapePlan(), "bf16", kernels=kernels)
