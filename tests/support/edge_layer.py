"""Edge's generation layers at the DROID workload, for counting what a compiler makes of them."""

from dataclasses import dataclass, replace

import torch

from evenstep_engines.backends.base import GraphSpec
from evenstep_engines.build_spec import chosen_settings
from evenstep_engines.plan import Plan
from evenstep_policy.cosmos3.checkpoint.synthetic import RandomWeights, synthetic_checkpoint
from evenstep_policy.cosmos3.policy import policy_geometry
from evenstep_policy.graphs import Shape

SHAPE = Shape("denoise", 1, 192)
MB = 1e6


@dataclass(frozen=True)
class OneShapePlan(Plan):
    @property
    def _routes(self):
        return {SHAPE: self.route(SHAPE.capacity)}


@dataclass(frozen=True)
class UnsetWeights(RandomWeights):
    """For the null GPU, which never reads them."""

    def read(self, name):
        return torch.empty(self.shapes[name], dtype=torch.bfloat16)


def edge_spec(kernels, layers=1, weights=RandomWeights):
    checkpoint = synthetic_checkpoint("edge", layers)
    checkpoint = replace(checkpoint, transformer=weights(checkpoint.transformer.shapes, 0))
    geometry = policy_geometry(checkpoint.config, chosen_settings(checkpoint, {}))
    return GraphSpec("denoise", checkpoint, geometry, OneShapePlan(), "bf16", kernels=kernels)
