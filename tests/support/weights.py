"""Other checkpoints to load beside the first, or to swap to."""

import shutil

from safetensors.torch import load_file, save_file


def nudged_copy(checkpoint, folder, only=""):
    """The same model with every transformer weight that has `only` in its name a tenth larger."""
    shutil.copytree(checkpoint, folder, copy_function=shutil.copyfile)
    for shard in checkpoint.glob("transformer/*.safetensors"):
        tensors = {name: tensor * 1.1 if only in name else tensor for name, tensor in load_file(shard).items()}
        save_file(tensors, folder / "transformer" / shard.name)
    return folder
