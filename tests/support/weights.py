"""A second checkpoint to swap to."""

import shutil

from safetensors.torch import load_file, save_file


def nudged_copy(checkpoint, folder):
    """The same model with every transformer weight a tenth larger."""
    shutil.copytree(checkpoint, folder)
    for shard in checkpoint.glob("transformer/*.safetensors"):
        tensors = {name: tensor * 1.1 for name, tensor in load_file(shard).items()}
        save_file(tensors, folder / "transformer" / shard.name)
    return folder
