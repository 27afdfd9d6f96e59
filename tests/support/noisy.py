"""Copies of the demo policy that are worse by a chosen amount."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from evenstep_sim import DEMO_CHECKPOINT


def noisy_demo(folder, share):
    """Adds noise of `share` times its own spread to each of the transformer's matrices."""
    file = shutil.copytree(DEMO_CHECKPOINT, folder) / "transformer/diffusion_pytorch_model.safetensors"
    tensors, random = load_file(DEMO_CHECKPOINT / file.relative_to(folder)), torch.Generator().manual_seed(0)
    for name, each in sorted(tensors.items()):
        if each.ndim > 1:
            tensors[name] = (each + share * each.float().std() * torch.randn(each.shape, generator=random)).to(
                each.dtype
            )
    save_file(tensors, file)
    return folder
