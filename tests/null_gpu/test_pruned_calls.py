"""Tokens are chosen on the device, between two captured calls."""

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from tests.null_gpu import card
from tests.support.cases import case


def test_a_pruned_request_only_replays_and_never_waits_for_the_device(tmp_path):
    example, variants = case("edge-small"), {"keep_tokens": 0.5, "trim_last_layer": True}
    options = EngineOptions(
        "torch", cache_dir=tmp_path, max_rows=1, prompt_buckets=(256,), kernels="masked", **variants
    )
    loaded = load_policy(example.checkpoint, example.settings, options)
    job = loaded.policy.prepare(example.typed_observation, example.seed, actions_only=True)
    started, shapes = card.counts(), []
    while not job.done:
        shapes.append(loaded.policy.step([job]).shape)
    served = card.counts() - started
    assert {shape.variant for shape in shapes} == {"", "pruned", "trimmed"}
    assert (served.captures, served.host_syncs, served.illegal_calls, served.replays) == (0, 0, 0, len(shapes))
    loaded.close()
