"""Trains the VAE's encoder to reconstruct images. It is never told where a block is."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from rich.progress import track
from torch import Tensor

from evenstep_policy.cosmos3.checkpoint.config import LATENT_SCALE, VaeConfig
from evenstep_policy.cosmos3.checkpoint.schema import encoder_shapes
from evenstep_policy.cosmos3.model.encoder import FrameEncoder
from evenstep_policy.model.layers import Source
from evenstep_sim.training.design import VAE
from evenstep_sim.training.learner import Learner

_BATCH, _RATE = 16, 5e-3
_CELL = LATENT_SCALE // 2  # pixels across a latent cell in the reconstruction, which has half the resolution
_HEAD = {"head.0.weight": (128, VAE.z_dim, 1, 1), "head.1.weight": (3 * _CELL**2, 128, 1, 1)}  # thrown away after
_COLOURFUL_WEIGHT = 10  # blocks cover few pixels


def train_encoder(canvases: Tensor, count: int) -> tuple[dict[str, Tensor], VaeConfig, Tensor]:
    """The encoder's tensors, its config, and the normalised latent of each canvas."""
    shapes = encoder_shapes(VAE)
    # One frame meets only the last temporal slice of a kernel.
    flat = {name: (*shape[:2], *shape[3:]) if len(shape) == 5 else shape for name, shape in shapes.items()}
    tensors = {name: _initial(name, shape) for name, shape in (flat | _HEAD).items()}
    learner = Learner(tensors, lambda name: name.endswith(".weight"), _RATE, count)
    for _ in track(range(count), "training the encoder"):
        learner.learn(_loss(learner, canvases[torch.randint(len(canvases), (_BATCH,))]))
    with torch.no_grad():
        latents = torch.cat([_encode(learner, batch) for batch in canvases.split(64)])
    deviation, mean = torch.std_mean(latents, (0, 2, 3), keepdim=True)
    config = replace(VAE, latents_mean=tuple(mean.flatten().tolist()), latents_std=tuple(deviation.flatten().tolist()))
    trained = learner.result()
    for name, shape in shapes.items():
        if len(shape) == 5:
            trained[name] = F.pad(trained[name][:, :, None], (0, 0, 0, 0, shape[2] - 1, 0))
    return {name: trained[name] for name in shapes}, config, (latents - mean) / deviation


def _initial(name: str, shape: tuple[int, ...]) -> Tensor:
    if name.endswith(".weight"):
        return torch.randn(shape) / math.sqrt(math.prod(shape[1:])) * (0.3 if "conv2" in name else 1)
    return torch.ones(shape) if name.endswith(".gamma") else torch.zeros(shape)


def _encode(learner: Learner, canvases: Tensor) -> Tensor:
    return FrameEncoder(Source(learner), VAE)({"canvas": canvases})["latent"]


def _loss(learner: Learner, canvases: Tensor) -> Tensor:
    target = F.avg_pool2d(canvases.permute(0, 3, 1, 2) / 127.5 - 1, 2)
    first, second = map(learner.read, _HEAD)
    drawn = F.pixel_shuffle(F.conv2d(F.silu(F.conv2d(_encode(learner, canvases), first)), second), _CELL)
    is_colourful = target.amax(1, keepdim=True) - target.amin(1, keepdim=True) > 0.35
    return ((drawn - target).square() * torch.where(is_colourful, _COLOURFUL_WEIGHT, 1)).mean()
