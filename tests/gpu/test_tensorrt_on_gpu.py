"""Real engines on a real GPU."""

import pytest

from evenstep_engines.backends import get_backend
from evenstep_engines.backends.torch import EagerEngine
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_engines.runner import GraphRunner
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.cosmos3.kv_cache import PromptCache
from evenstep_policy.cosmos3.policy import Cosmos3Policy

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["edge-default", "edge-long-prompt", "nano-default"])
def test_tensorrt_is_as_close_to_nvidias_answer_as_bfloat16_allows(name, engine_cache):
    if reason := get_backend("tensorrt").unavailable():
        pytest.skip(reason)
    pytest.importorskip("PIL")  # this folder must load where there is little more than torch
    from tests.support.cases import case, relative_error

    example = case(name)
    options = EngineOptions("tensorrt", "bf16", engine_cache, max_rows=2, prompt_buckets=(256,), kernels="stock")
    loaded = load_policy(example.checkpoint, example.settings, options)
    policy, specs = loaded.policy, list(loaded.graphs.specs.values())
    on_cpu = GraphRunner(EagerEngine(specs), specs, Observer())
    eager = Cosmos3Policy(policy.config, policy.settings, policy.tokenizer, on_cpu, PromptCache(0))
    error, eager_error = (
        relative_error(each.infer(example.typed_observation, example.seed).actions, example.expected["actions"])
        for each in (policy, eager)
    )
    loaded.close()
    assert error <= 3 * eager_error
