"""Full-size policies on the cards that they should fit."""

import re

import pytest
import torch

from evenstep_engines.memory import DoesNotFit
from tests.null_gpu.memory_table import SETUPS, Setup, measure


@pytest.mark.parametrize(
    ("setup", "backend", "offloaded"),
    [
        (SETUPS["edge"], "torch", False),
        (SETUPS["nano"], "torch-uncompiled", False),
        (SETUPS["nano-offloaded"]._replace(offload_text=None), "torch", True),
    ],
    ids=list(SETUPS),
)
def test_it_starts_on_its_card_with_no_more_than_a_tenth_above_servings_peak(setup, backend, offloaded):
    usage = measure(setup, backend)
    assert usage.offloaded == offloaded
    assert usage.start.tensors <= 1.1 * usage.serving.tensors, usage
    assert usage.start.reserved <= 1.1 * usage.serving.reserved, usage
    assert usage.estimate <= usage.serving.reserved, "the check would refuse a card that is large enough"


@pytest.mark.parametrize("setup", [Setup("nano", False, 23.5), Setup("nano", None, 7.6), Setup("edge", None, 2)])
def test_a_card_that_is_too_small_gets_one_line_before_anything_is_loaded(setup):
    with pytest.raises(DoesNotFit) as refusal:
        measure(setup, "auto")
    needed = re.fullmatch(r".*needs about ([\d.]+) GiB of GPU memory, and [\d.]+ GiB is free.*", str(refusal.value))
    assert needed and float(needed[1]) > setup.card_gib
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
