"""Downloads the part of a Hugging Face repository that a policy needs."""

import logging
from pathlib import Path

from evenstep_policy.checkpoint.weights import INDEX_FILE, shard_names
from evenstep_policy.errors import CheckpointError

logger = logging.getLogger(__name__)

_SMALL_FILES = ["checkpoint.json", "scheduler/*.json", "text_tokenizer/*", "transformer/config.json", "vae/config.json"]
_PARTS = ("transformer", "vae")


def download(repository: str, revision: str | None) -> Path:
    """The folder in the Hub's cache. The Hub's own progress bars show on a terminal."""
    folder = _fetch(repository, revision, [*_SMALL_FILES, *(f"{part}/{INDEX_FILE}" for part in _PARTS)])
    if not (folder / "transformer/config.json").exists():
        raise CheckpointError(f"{repository} is not a Cosmos3 checkpoint: it has no transformer/config.json")
    shards = [f"{part}/{name}" for part in _PARTS for name in shard_names(folder / part)]
    missing = [name for name in shards if not (folder / name).exists()]
    for number, name in enumerate(missing, 1):
        logger.info("downloading %s of %s (%d of %d)", name, repository, number, len(missing))
        # The folder is named after the commit, so a push between two downloads cannot mix revisions.
        _fetch(repository, folder.name, [name])
    return folder


def download_part(repository: str, folder: Path, part: str) -> None:
    """Adds a subfolder that a policy does not need to a `folder` from `download`."""
    _fetch(repository, folder.name, [f"{part}/config.json", f"{part}/diffusion_pytorch_model*.safetensors*"])


def _fetch(repository: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the Hub's errors, its HTTP library's and the disk's share no base class
        cause = " ".join(str(error).split())[:300]
        raise CheckpointError(f"{repository} is not a folder, and the Hub did not provide it: {cause}") from None
