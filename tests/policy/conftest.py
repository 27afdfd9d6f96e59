from functools import cache

import numpy as np
import pytest

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.cosmos3.kv_cache import PromptCache
from evenstep_policy.cosmos3.policy import Cosmos3Policy
from evenstep_policy.observation import Observation
from tests.support.cases import TINY_EDGE

SMALL = {"resolution": "128x96", "image_height": 96, "image_width": 128}


@pytest.fixture(scope="session")
def small_policy(engine_cache):
    """Makes policies that share their graphs, each with an empty prompt cache and its own `graphs.calls`."""

    @cache
    def load(checkpoint, **settings):
        return load_policy(checkpoint, SMALL | settings, EngineOptions("torch", "fp32", engine_cache), warm=False)

    def make(checkpoint=TINY_EDGE, tokenizer=None, cache_bytes=2**30, **settings):
        shared = load(checkpoint, **settings).policy
        graphs = RecordingGraphs(shared.graphs)
        return Cosmos3Policy(
            shared.config, shared.settings, tokenizer or shared.tokenizer, graphs, PromptCache(cache_bytes)
        )

    return make


@pytest.fixture(scope="session")
def observe():
    def make(prompt="pick up the cup", scene=0):
        random = np.random.default_rng(scene)
        image = random.integers(0, 256, (96, 128, 3), np.uint8)
        return Observation(
            prompt,
            image,
            state={"joint_position": random.uniform(-1, 1, (1, 7)), "gripper_position": random.random((1, 1))},
        )

    return make


class RecordingGraphs:
    def __init__(self, graphs):
        self.plan, self.device, self.dtype, self.upload = graphs.plan, graphs.device, graphs.dtype, graphs.upload
        self._graphs = graphs
        self.calls = []  # (shape, {input: (size, stride, storage offset)})

    def run(self, shape, feed):
        self.calls.append((shape, {name: (x.shape, x.stride(), x.storage_offset()) for name, x in feed.items()}))
        return self._graphs.run(shape, feed)
