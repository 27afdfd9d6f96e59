"""Nothing is built or compiled after start-up, and the counter that says so can rise."""

from bisect import bisect_left

import pytest

from evenstep_client import PolicyClient
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.graphs import Shape
from evenstep_service.observability.metrics import CountingObserver, Metrics
from tests.support.cases import case
from tests.support.server import Server, run_evenstep

COUNTERS = ("evenstep_recompiles_total", "evenstep_engine_builds_total", "evenstep_engine_rebuilds_total")


@pytest.mark.slow
def test_after_a_build_no_prompt_length_builds_or_compiles_anything(engine_cache):
    example = case("edge-small-plain-prompt")  # with this tokenizer, any JSON caption overshoots the second bucket
    flags = ["--checkpoint", example.checkpoint, "--backend", "onnxruntime", "--cache-dir", engine_cache]
    built = run_evenstep("build", *flags, *example.flags)
    assert built.returncode == 0, built.stderr
    assert [line.split()[0] for line in built.stdout.splitlines()] == ["encode", "prefill", "denoise"]

    with Server(*flags, *example.flags) as server, PolicyClient(server.grpc_address) as client:
        observation = example.observation

        def tokens_sent(words, guidance=1):
            prompt = " ".join(["the"] * words)
            return client.infer(observation | {"prompt": prompt}, num_steps=1, guidance=guidance)["prompt_tokens"]

        assert [server.metrics().total(name) for name in COUNTERS] == [0, 0, 0]
        lengths = [tokens_sent(words) for words in range(38)]
        buckets, caption_tokens = Cosmos3Plan().buckets, lengths[-1] - 37
        edges = [length for bucket in buckets[1:-1] for length in (bucket, bucket + 1)] + [3000, buckets[-1]]
        lengths += [tokens_sent(length - caption_tokens, guidance=3) for length in edges]

        assert lengths[38:] == edges
        assert len(set(lengths)) == 50
        assert {buckets[bisect_left(buckets, length)] for length in lengths} == set(buckets)
        metrics = server.metrics()
        assert metrics.total("evenstep_requests_total", code="OK") == 50
        assert [metrics.total(name) for name in COUNTERS] == [0, 0, 0]


def test_an_unplanned_shape_counts_as_one_recompile(tmp_path):
    example, metrics = case("edge-small"), Metrics()
    options = EngineOptions("torch", cache_dir=tmp_path, max_rows=1, prompt_buckets=(256,))
    graphs = load_policy(example.checkpoint, example.settings, options, CountingObserver(metrics, Observer())).graphs

    def recompiles_after(shape):
        graphs.run(shape, graphs.specs["denoise"].zeros(shape))
        return metrics.registry.get_sample_value("evenstep_recompiles_total", {"graph": "denoise"})

    assert recompiles_after(Shape("denoise", 1, 256)) == 0
    assert recompiles_after(Shape("denoise", 1, 77)) == 1
    assert recompiles_after(Shape("denoise", 1, 77)) == 1
