"""Every layout of the generation layer computes what the stock one does."""

from dataclasses import replace

import pytest
import torch

from evenstep_engines.backends.tensorrt.layouts import tensorrt_layout
from evenstep_engines.backends.torch.attention import torch_layout
from evenstep_policy.cosmos3.model.quantised import layer_paths
from evenstep_policy.cosmos3.model.token_major import apply_layout
from evenstep_policy.model.kernel_layout import masked_attention
from tests.support.cases import TINY_EDGE, TINY_NANO
from tests.support.denoise_feed import spec_and_feed, worst_distance

LAYOUTS = {
    **{name: torch_layout((name,)) for name in ("masked", "flash", "cudnn", "split")},
    "tensorrt": tensorrt_layout(("masked",)),
    # Only TensorRT can run its own attention node.
    "tensorrt-folded": replace(tensorrt_layout(("folded",)), attend=masked_attention),
}


@pytest.mark.parametrize("checkpoint", [TINY_EDGE, TINY_NANO], ids=lambda path: path.name)
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_equals_the_stock_layer_in_float64(checkpoint, name, monkeypatch):
    spec, feed = spec_and_feed(checkpoint)
    stock, other = spec.module().double(), spec.module().double()
    for tower in (stock, other):
        tower.source = replace(tower.source, dtype=torch.float64)
        for layer in tower.layers:
            layer.dtype = torch.float64
    apply_layout(other, LAYOUTS[name])
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)  # norms and RoPE ask for float32 by name
    feed = {key: x.double() if x.is_floating_point() else x for key, x in feed.items()}
    assert worst_distance(stock, other, feed) < 1e-10
    longer = feed | {"valid_length": feed["valid_length"] + torch.tensor([0, 1, 0])}
    assert worst_distance(stock, lambda _: other(longer), feed) > 1e-3


def test_the_inherited_parts_of_a_folded_layer_read_its_reordered_weights():
    spec, feed = spec_and_feed(TINY_EDGE)
    stock, other = spec.module(), spec.module()
    apply_layout(other, LAYOUTS["flash"])
    apply_layout(other, LAYOUTS["flash"])  # as for a second graph that shares the weights
    for layer in other.layers:
        layer.forward = super(type(layer), layer).forward
    assert worst_distance(stock, other, feed) < 1e-5


def test_fp8_weights_are_reordered_too():
    spec, feed = spec_and_feed(TINY_EDGE)
    outs = [path for path in layer_paths(spec.checkpoint.config.num_hidden_layers) if path.endswith(".out")]
    spec = replace(spec, scales=dict.fromkeys(outs, 1.0))
    stock, other = spec.module(), spec.module()
    apply_layout(other, LAYOUTS["flash"])
    assert worst_distance(stock, other, feed) < 1e-3  # a value at the edge of an FP8 code may round the other way
