"""Real engines on a real GPU."""

import pytest

from evenstep_engines.backends import get_backend
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup import load_policy
from tests.support.cases import case, relative_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["edge-default", "edge-long-prompt", "nano-default"])
def test_tensorrt_is_as_close_to_nvidias_answer_as_bfloat16_allows(name, engine_cache):
    if reason := get_backend("tensorrt").unavailable():
        pytest.skip(reason)
    example, errors = case(name), {}
    for backend in ("tensorrt", "torch"):
        loaded = load_policy(example.checkpoint, example.settings, EngineOptions(backend, "bf16", engine_cache))
        actions = loaded.policy.infer(example.typed_observation, example.seed).actions
        errors[backend] = relative_error(actions, example.expected["actions"])
        loaded.close()
    assert errors["tensorrt"] <= 3 * errors["torch"]
