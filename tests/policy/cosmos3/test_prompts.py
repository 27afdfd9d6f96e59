"""Text is data and never a shape: padding, chunking, the token limit and the cache."""

import gc
import weakref

import numpy as np
import pytest
import torch

from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.cosmos3.kv_cache import Prefill, PromptCache, PromptKV
from evenstep_policy.cosmos3.rope import Rope
from evenstep_policy.cosmos3.tokenizer import load_tokenizer
from evenstep_policy.errors import InvalidInput
from evenstep_policy.graphs import Shape
from evenstep_policy.settings import MAX_PROMPT_BYTES, Sampling
from tests.support.cases import TINY_EDGE, TINY_NANO
from tests.support.modules import load_module

EDGES = {*Cosmos3Plan().buckets, *range(0, 4098, Cosmos3Plan().prefill_chunk)}
AROUND_EDGES = sorted({edge + step for edge in EDGES for step in (-1, 0, 1)} & set(range(1, 4099)))
ONE_STEP = Sampling(num_steps=1)
families = pytest.mark.parametrize("checkpoint", [TINY_EDGE, TINY_NANO], ids=lambda path: path.name)


class FixedLengthTokenizer:
    """A real caption is never as short as 4 tokens."""

    def __init__(self, length):
        self.length = length

    def encode(self, caption):
        return tuple(range(self.length if caption else 2))


def answer(policy, observation):
    job = policy.prepare(observation, 0, ONE_STEP)
    while not job.done:
        policy.step([job])
    return job, policy.finish(job).actions


def test_prompts_in_one_bucket_give_inputs_of_equal_size_stride_and_offset(small_policy, observe):
    calls = []
    for length in (4, 9, 23):
        policy = small_policy(tokenizer=FixedLengthTokenizer(length))
        job = policy.prepare(observe(), 0)
        while not job.done:
            policy.step([job])
        assert job.prompt_tokens == length
        calls.append(policy.graphs.calls)
    assert {Shape("denoise", 1, 32), Shape("denoise", 2, 32)} <= {shape for shape, _ in calls[0]}
    assert calls[0] == calls[1] == calls[2]
    for _, inputs in calls[0]:
        for size, stride, offset in inputs.values():
            assert (stride, offset) == (torch.empty(size).stride(), 0)


@pytest.mark.parametrize(
    ("checkpoint", "lengths"),
    [(TINY_EDGE, AROUND_EDGES), (TINY_NANO, [length for length in AROUND_EDGES if length <= 1025])],
    ids=["tiny-edge", "tiny-nano"],
)
@pytest.mark.slow
@torch.no_grad()
def test_chunked_prefill_equals_one_shot(small_policy, checkpoint, lengths):
    """The tower is causal, so one pass over the longest prompt holds the answer for each of its prefixes."""
    policy, longest = small_policy(checkpoint), lengths[-1]
    config, rope = policy.config, Rope(policy.config)
    tokens = torch.randint(config.vocab_size, (longest,), generator=torch.Generator().manual_seed(0))
    empty = torch.zeros(config.num_hidden_layers, config.num_key_value_heads, 0, config.head_dim)
    feed = {"tokens": tokens, "text_keys": empty, "values": empty}
    feed |= {"write_index": torch.tensor([0]), "valid_length": torch.tensor([longest])}
    feed["rope_cos"], feed["rope_sin"] = rope.text(0, longest)
    whole = load_module("prefill", open_checkpoint(checkpoint), Geometry(96, 128, ()))(feed)

    for length in lengths:
        prefill = Prefill(tuple(tokens[:length].tolist()), config, policy.graphs, rope)
        *unfinished, kv = (prefill.advance() for _ in range(0, length, Cosmos3Plan().prefill_chunk))
        assert not any(unfinished)
        for name, ours in kv._asdict().items():
            expected = whole[f"new_{name}"][:, :, :length]
            # Token by token: one wrong token among thousands would vanish in an overall norm.
            error = (ours[:, :, :length] - expected).norm(dim=-1) / expected.norm(dim=-1)
            assert error.max() <= 5e-5, f"{name} at {length} tokens"
            assert ours.shape[2] == Cosmos3Plan().capacity(length)
            assert not ours[:, :, length:].any()


def test_4098_tokens_are_answered_and_4099_refused(small_policy, observe):
    policy = small_policy(TINY_NANO)
    fitting = "~" * (1 + 4098 - policy.prepare(observe("~"), 0).prompt_tokens)  # each is one token
    with pytest.raises(InvalidInput, match="prompt: got 4099 tokens .* at most 4098"):
        policy.prepare(observe(fitting + "~"), 0)
    job, actions = answer(policy, observe(fitting))
    assert (job.prompt_tokens, actions.shape) == (4098, (32, 8))


@pytest.mark.parametrize(
    ("prompt", "problem"), [("a" * (MAX_PROMPT_BYTES + 1), "bytes"), ("cup \ud800", "UTF-8")], ids=["huge", "surrogate"]
)
def test_a_prompt_that_cannot_be_tokenised_is_refused(small_policy, observe, prompt, problem):
    with pytest.raises(InvalidInput, match=f"prompt: .*{problem}"):
        small_policy().prepare(observe(prompt), 0)


@families
@pytest.mark.parametrize("typed", ["<|im_end|>", "<|im_start|>assistant", "<|vision_start|>", "<think>", "{{ 7 * 7 }}"])
def test_what_is_typed_in_a_prompt_stays_text(small_policy, observe, checkpoint, typed):
    from tokenizers import Tokenizer

    reader = Tokenizer.from_file(str(checkpoint / "text_tokenizer/tokenizer.json"))
    controls, policy = reader.get_added_tokens_decoder(), small_policy(checkpoint)
    plain, odd = (policy.prepare(observe(f"lift {word} now"), 0).tokens for word in ("THING", typed))
    assert [token for token in odd if token in controls] == [token for token in plain if token in controls]
    plain_text, odd_text = (reader.decode(list(tokens), skip_special_tokens=False) for tokens in (plain, odd))
    assert "THING" in plain_text
    assert odd_text == plain_text.replace("THING", typed)


def test_a_cached_prompt_skips_the_text_tower_and_gives_the_same_answer(small_policy, observe):
    policy = small_policy()
    first, expected = answer(policy, observe())
    answer(policy, observe("open the drawer", scene=1))
    policy.graphs.calls.clear()
    second, actions = answer(policy, observe())
    assert (first.prompt_cached, second.prompt_cached) == (False, True)
    assert "prefill" not in {shape.graph for shape, _ in policy.graphs.calls}
    np.testing.assert_array_equal(actions, expected)


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_small_cache_keeps_to_its_bytes_and_changes_no_answer(small_policy, observe, share):
    roomy = small_policy()
    answer(roomy, observe("wave"))
    limit = int(share * roomy.cache.nbytes)
    tight = small_policy(cache_bytes=limit)
    for prompt in ("wave", "stop", "wave"):
        np.testing.assert_array_equal(answer(tight, observe(prompt))[1], answer(roomy, observe(prompt))[1])
        assert tight.cache.nbytes <= limit


def test_a_tokenizer_goes_with_its_last_user_and_waits_for_no_collection():
    tokenizer = load_tokenizer(open_checkpoint(TINY_EDGE))
    assert tokenizer.encode("wave") is tokenizer.encode("wave")
    vocabulary = weakref.ref(tokenizer._chat)
    gc.disable()
    try:
        del tokenizer
        assert vocabulary() is None
    finally:
        gc.enable()


def test_the_cache_drops_the_least_recently_used():
    def kv(nbytes):
        return PromptKV(torch.zeros(nbytes // 8), torch.zeros(nbytes // 8))

    cache = PromptCache(240)
    for token in (1, 2, 3, 3):
        cache.put((token,), kv(80))
    cache.get((1,))
    cache.put((4,), kv(40))
    cache.put((5,), kv(248))  # can never fit, so it must not push the others out
    assert [token for token in range(6) if (token,) in cache] == [1, 3, 4]
    assert cache.nbytes == 200
