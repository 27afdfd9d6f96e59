"""float16 ends at 65504, which the product in either kind of MLP can pass."""

import re

import pytest
import torch
import torch.nn.functional as F

from evenstep_engines.backends import get_backend
from evenstep_engines.backends.tensorrt.builder import ENGINE_FILE, LOG_FILE
from evenstep_engines.cosmos3.graphs import graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.model.layers import MLP, Source
from tests.support.cases import TINY_EDGE, TINY_NANO, relative_error


@pytest.mark.parametrize("path", [TINY_EDGE, TINY_NANO], ids=["relu2", "silu"])
def test_products_beyond_float16_stay_accurate_and_spare_quiet_tokens(path):
    checkpoint = open_checkpoint(path)
    exact, half = (
        MLP(Source(checkpoint.transformer, dtype).at("layers.0.mlp_moe_gen"), checkpoint.config)
        for dtype in (torch.float32, torch.float16)
    )
    x = torch.randn(3, checkpoint.config.hidden_size, generator=torch.Generator().manual_seed(0))
    x *= torch.tensor([[2.0], [1000.0], [30000.0]]) / exact.up(x).abs().amax(-1, keepdim=True)

    inner = half.up(x)
    unguarded = F.silu(inner.chunk(2, -1)[0]) * inner.chunk(2, -1)[1] if half.gated else F.relu(inner) ** 2
    assert inner.isfinite().all()
    assert unguarded.isinf().any(-1).tolist() == [False, True, True]
    for actual, expected in zip(half(x), exact(x), strict=True):
        assert relative_error(actual, expected) < 3e-3


@pytest.mark.system
@pytest.mark.usefixtures("tensorrt_rtx")
def test_tensorrt_builds_it_with_fused_attention(tmp_path):
    checkpoint, plan = open_checkpoint(TINY_EDGE), Cosmos3Plan(buckets=(32,), max_rows=1, batched_up_to=32)
    geometry = Geometry(96, 128, (("video", 24), ("action", 9)))
    get_backend("tensorrt").build(graph_spec("denoise", checkpoint, geometry, plan, "fp16"), tmp_path)
    log = (tmp_path / LOG_FILE).read_text()
    assert (tmp_path / ENGINE_FILE).stat().st_size > 10_000
    assert "Name: values, IOMode: Input, DataType: Half" in log
    fused = re.findall(r"^Name: \w*mha\w*, LayerType", log, re.MULTILINE)
    assert len(fused) == checkpoint.config.num_hidden_layers * len(plan.profiles("denoise"))
