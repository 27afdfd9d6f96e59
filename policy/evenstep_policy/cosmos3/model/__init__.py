"""The three graphs as torch modules. Each takes a dict of tensors and returns one; `signatures` lists them."""

import torch
from torch import nn

from evenstep_policy.checkpoint import Checkpoint
from evenstep_policy.cosmos3.model.encoder import FrameEncoder
from evenstep_policy.cosmos3.model.generation import GenerationTower
from evenstep_policy.cosmos3.model.text import TextTower
from evenstep_policy.graphs import Geometry, GraphName
from evenstep_policy.model.fp8 import Scales
from evenstep_policy.model.layers import Attention, Source, folded_attention
from evenstep_policy.model.weight_pool import WeightPool


def load_module(
    graph: GraphName,
    checkpoint: Checkpoint,
    geometry: Geometry,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    attention: Attention = folded_attention,
    resident: bool = True,
    scales: Scales | None = None,
    pool: WeightPool | None = None,
) -> nn.Module:
    """Reads the weights of one graph. `Tower` explains `resident`; `scales` turn on FP8 in the denoise graph."""
    weights = checkpoint.vae if graph == "encode" else checkpoint.transformer
    source = Source(weights, dtype, torch.device(device), attention, pool=pool)
    if graph == "encode":
        return FrameEncoder(source, checkpoint.vae_config).eval()
    if graph == "prefill":
        return TextTower(source, checkpoint.config, resident).eval()
    return GenerationTower(source, checkpoint.config, [name for name, _ in geometry.tokens], resident, scales).eval()
