from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F

from evenstep_engines.build_spec import resolve_precision
from evenstep_engines.family import Family
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.parity.probes import generator, random_image
from evenstep_engines.plan import Plan
from evenstep_policy.graphs import Shape, TensorSpec
from evenstep_policy.model.layers import Module
from evenstep_policy.observation import Observation
from tests.support.toy_family.checkpoint import SHAPES
from tests.support.toy_family.policy import LONGEST, ToyPolicy
from tests.support.toy_family.settings import CHUNK, HIDDEN, SIDE, WIDTH


@dataclass(frozen=True)
class ToyPlan(Plan):
    longest = LONGEST

    @cached_property
    def routes(self):
        rows = range(1, self.max_rows + 1)
        prefill = [Shape("prefill", each, bucket) for bucket in self.buckets for each in rows]
        return dict.fromkeys([Shape("encode"), *prefill, *(Shape("denoise", each) for each in rows)], self.route(1))


class ToyModule(Module):
    def __init__(self, weight, compute):
        super().__init__()
        self.compute = compute
        self.hold(weight=weight)

    def forward(self, feed):
        return self.compute(self.weight.float(), **feed)


class ToySpec(GraphSpec):
    def load(self, source, resident):
        return ToyModule(source.get(f"{self.graph}.weight"), self.compute)

    def tensors(self):
        return {name: shape for name, shape in SHAPES.items() if name.startswith(self.graph)}

    def identity_fields(self):
        return {"geometry": (), "graph_version": 1}

    def probe(self, length, draw=0, loud=True):
        random, inputs = generator(length, draw), self.inputs(Shape(self.graph, 1, length))
        probe = {name: (torch.rand(each.shape, generator=random) * 4).to(each.dtype) for name, each in inputs.items()}
        return probe | ({"length": torch.tensor([length])} if "length" in probe else {})


class Vision(ToySpec):
    graph = "encode"

    def signature(self, shape):
        return {"image": TensorSpec((1, SIDE, SIDE, 3), torch.uint8)}, {"seen": TensorSpec((1, SIDE, HIDDEN))}

    @staticmethod
    def compute(weight, image):
        return {"seen": F.linear(image.float().mean(2) / 255, weight)}


class Prefix(ToySpec):
    graph, batches = "prefill", True

    def signature(self, shape):
        rows = shape.rows
        text = {"tokens": TensorSpec((rows, shape.capacity), torch.int64), "length": TensorSpec((rows,), torch.int64)}
        return {"seen": TensorSpec((rows, SIDE, HIDDEN)), **text}, {"context": TensorSpec((rows, 1, HIDDEN))}

    def padded(self, probe, length, capacity):
        return probe | {"tokens": F.pad(probe["tokens"], (0, capacity - length))}

    @staticmethod
    def compute(weight, seen, tokens, length):
        valid = torch.arange(tokens.shape[1], device=tokens.device) < length[:, None]
        text = (F.embedding(tokens, weight) * valid[..., None]).sum(1, keepdim=True)
        return {"context": text / length.clamp(min=1)[:, None, None] + seen.mean(1, keepdim=True)}


class Expert(ToySpec):
    graph, batches = "denoise", True

    def signature(self, shape):
        chunk = TensorSpec((shape.rows, CHUNK, WIDTH))
        return {"context": TensorSpec((shape.rows, 1, HIDDEN)), "noise": chunk}, {"actions": chunk}

    @staticmethod
    def compute(weight, context, noise):
        for _ in range(2):
            noise = noise - F.linear(torch.cat([context.expand(-1, CHUNK, -1), noise], 2), weight).tanh() / 2
        return {"actions": noise}


class ToyFamily(Family):
    tokenizer_digest = "bytes"

    def specs(self, options, backend, scales=None):
        plan = ToyPlan.from_options(options, buckets=(16,), max_rows=2, batched_up_to=LONGEST)
        return [kind(self.checkpoint, plan, resolve_precision(options, backend)) for kind in (Vision, Prefix, Expert)]

    def make_policy(self, graphs, options):
        return ToyPolicy(self.settings, graphs)

    def answer_requests(self, graphs, count):
        policy, images = ToyPolicy(self.settings, graphs), {"top": random_image(SIDE, SIDE, generator())[0].numpy()}
        prompts = ["lift it" * (1 + 2 * index) for index in range(count)]
        chunks = [policy.infer(Observation(prompt, images=images), seed=0) for prompt in prompts]
        return [torch.from_numpy(chunk.actions) for chunk in chunks], [1 + len(prompt) for prompt in prompts]


FAMILY = ToyFamily
