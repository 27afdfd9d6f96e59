"""Policies that share a text tower and an encoder on one card."""

import weakref
from collections import defaultdict
from contextlib import closing

import pytest
import torch

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_engines.startup.sharing import Shared
from tests.null_gpu import card, shared_memory
from tests.null_gpu.small_policy import EXAMPLE


def test_five_fine_tunes_of_edge_take_at_most_065_of_five_servers_and_give_it_back():
    before = torch.cuda.memory_allocated() / shared_memory.GIB
    one, together, left = shared_memory.measure()
    for single, several in zip(one, together, strict=True):
        assert several <= 0.65 * shared_memory.POLICIES * single
    assert left[0] <= before


@pytest.mark.parametrize("offload_text", [False, True])
def test_borrowed_graphs_outlive_their_lender_and_are_not_captured_again(offload_text, tmp_path):
    options = EngineOptions(
        "torch-uncompiled", cache_dir=tmp_path, max_rows=1, prompt_buckets=(256,), offload_text=offload_text
    )
    lender = load_policy(EXAMPLE.checkpoint, EXAMPLE.settings, options, shared=(shared := Shared()))
    before = card.counts()
    with closing(load_policy(EXAMPLE.checkpoint, EXAMPLE.settings, options, shared=shared)) as borrower:
        lender.close()
        borrower.policy.infer(EXAMPLE.typed_observation, EXAMPLE.seed)
        plan, counts = borrower.graphs.plan, card.counts() - before
    assert (counts.captures, counts.illegal_calls) == (sum(map(plan.is_hot, plan.shapes("denoise"))), 0)


def test_no_cuda_graph_is_destroyed_while_another_of_its_stream_can_be_replayed(tmp_path, monkeypatch):
    """Later releases of torch free the stream's cuBLAS workspace with any one of its graphs."""
    captured, begin = [], torch.cuda.CUDAGraph.capture_begin

    def noted(graph, *arguments, **more):
        captured.append((torch.cuda.current_stream().cuda_stream, weakref.ref(graph)))
        begin(graph, *arguments, **more)

    def alive():
        by_stream = defaultdict(set)
        for stream, graph in captured:
            by_stream[stream].add(graph() is not None)
        return list(by_stream.values())

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", noted)
    options, shared = EngineOptions("torch-uncompiled", cache_dir=tmp_path, max_rows=1, prompt_buckets=(256,)), Shared()
    lender, borrower = (load_policy(EXAMPLE.checkpoint, EXAMPLE.settings, options, shared=shared) for _ in range(2))
    lender.close()
    assert alive() == [{True}, {True}]
    borrower.close()
    assert alive() == [{False}, {False}]
