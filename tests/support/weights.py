"""Other checkpoints to load beside the first, or to swap to."""

import json
import shutil
import struct

from safetensors.torch import load_file, save_file


def nudged_copy(checkpoint, folder, only=""):
    """The same model with every transformer weight that has `only` in its name a tenth larger."""
    shutil.copytree(checkpoint, folder, copy_function=shutil.copyfile)
    for shard in checkpoint.glob("transformer/*.safetensors"):
        tensors = {name: tensor * 1.1 if only in name else tensor for name, tensor in load_file(shard).items()}
        save_file(tensors, folder / "transformer" / shard.name)
    return folder


def too_large(folder):
    """A valid checkpoint with 4 billion embeddings, in a sparse file."""
    folder, count, tensors = folder / "transformer", 2**32, {}
    for shard in folder.glob("*.safetensors"):
        tensors |= load_file(shard)
    width = tensors.pop("embed_tokens.weight").shape[1]
    save_file(tensors, folder / "rest")
    entry = {"dtype": "BF16", "shape": [count, width], "data_offsets": [0, count * width * 2]}
    header = json.dumps({"embed_tokens.weight": entry}).encode()
    with (folder / "huge").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.seek(file.tell() + (count - 1) * width * 2)
        file.write(b"\x01" * width * 2)  # a file that ends in zeros would be refused sooner
    next(folder.glob("*.index.json")).write_text(json.dumps({"weight_map": {"a": "rest", "b": "huge"}}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": count}))
