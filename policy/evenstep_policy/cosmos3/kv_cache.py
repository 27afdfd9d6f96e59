"""A prompt's keys and values: computed a chunk at a time, and kept across requests."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from evenstep_policy.cosmos3.checkpoint.config import ModelConfig
from evenstep_policy.cosmos3.rope import Rope
from evenstep_policy.cosmos3.tokenizer import Tokens
from evenstep_policy.graphs import Graphs, Shape
from evenstep_policy.prompt_store import PromptStore

_MAX_CACHED_PROMPTS = 128  # so that a small model's cache also stops growing soon


class PromptKV(NamedTuple):
    """Each tensor is [layers, KV heads, capacity, head size], and zero past the prompt's length."""

    keys: Tensor
    values: Tensor

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    def padded(self, capacity: int) -> "PromptKV":
        extra = capacity - self.keys.shape[2]
        return PromptKV(*(F.pad(tensor, (0, 0, 0, extra)) for tensor in self)) if extra else self


def prefill_shapes(graphs: Graphs, length: int, written: int = 0) -> list[Shape]:
    """Lists a prompt's remaining calls. The KV cache grows with the text, so first chunks do not attend to padding."""
    plan, chunk = graphs.plan, graphs.plan.prefill_chunk
    return [Shape("prefill", 1, plan.capacity(min(start + chunk, length))) for start in range(written, length, chunk)]


class Prefill:
    """One prompt on its way through the text tower."""

    def __init__(self, tokens: Tokens, config: ModelConfig, graphs: Graphs, rope: Rope) -> None:
        self._tokens, self._graphs, self._rope = tokens, graphs, rope
        capacity = prefill_shapes(graphs, len(tokens))[0].capacity
        size = config.num_hidden_layers, config.num_key_value_heads, capacity, config.head_dim
        names = ("text_keys", "keys", "values")
        self._kv = {name: torch.zeros(size, dtype=graphs.dtype, device=graphs.device) for name in names}
        self.written = 0

    def advance(self) -> PromptKV | None:
        """Runs the next chunk, and returns the KV cache once it is complete."""
        graphs, start, chunk = self._graphs, self.written, self._graphs.plan.prefill_chunk
        tokens = self._tokens[start : start + chunk]
        end = start + len(tokens)  # the valid length counts this chunk too
        host = {"tokens": tokens + (0,) * (chunk - len(tokens)), "write_index": [start], "valid_length": [end]}
        feed = {name: graphs.upload(torch.tensor(values)) for name, values in host.items()}
        feed["rope_cos"], feed["rope_sin"] = self._rope.text(start, chunk)
        shape = prefill_shapes(graphs, end, start)[0]
        if extra := shape.capacity - self._kv["keys"].shape[2]:
            for name in self._kv:  # one at a time, so that a small card never holds all three twice
                self._kv[name] = F.pad(self._kv[name], (0, 0, 0, extra))
        result = graphs.run(shape, feed | {name: self._kv[name] for name in ("text_keys", "values")})
        for name, tensor in self._kv.items():
            tensor[:, :, start:end] = result[f"new_{name}"][:, :, : len(tokens)]
        self.written = end
        return PromptKV(self._kv["keys"], self._kv["values"]) if end == len(self._tokens) else None


class PromptCache:
    """Drops the least recently used. A job that holds a dropped prompt can still use it.

    The caches of one `store` together stay within the smallest of their limits, and those of one tower share prompts.
    """

    def __init__(self, max_bytes: int, store: PromptStore | None = None) -> None:
        self._store = store = store or PromptStore()
        with store.lock:
            store.limits[store.tower, id(self)] = max_bytes
            self._trim()

    @property
    def nbytes(self) -> int:
        """Of its own tower's prompts."""
        with self._store.lock:
            return sum(kv.nbytes for (tower, _), kv in self._store.prompts.items() if tower is self._store.tower)

    @property
    def unfilled_bytes(self) -> int:
        with self._store.lock:
            return max(self._max_bytes - self._all_bytes, 0)

    def __contains__(self, tokens: Tokens) -> bool:
        return (self._store.tower, tokens) in self._store.prompts

    def get(self, tokens: Tokens) -> PromptKV | None:
        store = self._store
        with store.lock:
            if tokens in self:
                store.prompts.move_to_end((store.tower, tokens))
            return store.prompts.get((store.tower, tokens))

    def put(self, tokens: Tokens, kv: PromptKV) -> None:
        store = self._store
        with store.lock:
            if tokens not in self and kv.nbytes <= self._max_bytes:
                store.prompts[store.tower, tokens] = kv
                self._trim()

    def clear(self) -> None:
        store = self._store
        with store.lock:
            for key in [key for key in store.prompts if key[0] is store.tower]:
                del store.prompts[key]

    def close(self) -> None:
        """Withdraws its limit. The prompts go with the last cache of their tower."""
        store = self._store
        with store.lock:
            store.limits.pop((store.tower, id(self)), None)
            is_last = all(tower is not store.tower for tower, _ in store.limits)
        if is_last:
            self.clear()

    @property
    def _max_bytes(self) -> int:
        return min(self._store.limits.values(), default=0)

    @property
    def _all_bytes(self) -> int:
        return sum(kv.nbytes for kv in self._store.prompts.values())

    def _trim(self) -> None:
        while self._all_bytes > self._max_bytes or len(self._store.prompts) > _MAX_CACHED_PROMPTS:
            self._store.prompts.popitem(last=False)
