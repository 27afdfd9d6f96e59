"""Opens a checkpoint of any family: checks it whole, and reads no weights yet."""

import re
import shlex
from pathlib import Path

from evenstep_policy.checkpoint import files, hub
from evenstep_policy.checkpoint.base import Checkpoint as Checkpoint
from evenstep_policy.checkpoint.base import Opening
from evenstep_policy.errors import CheckpointError
from evenstep_policy.families import checkpoint_readers
from evenstep_policy.fence import check_folder

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def open_checkpoint(source: str | Path, revision: str | None = None, base: str | Path | None = None) -> Checkpoint:
    """Opens `source`, a folder or a Hub id. So is `base`, which supplies what an export or a LoRA adapter lacks."""
    return _Finder(base, downloads_weights=True).open(source, revision)


def outline_checkpoint(
    source: str | Path, revision: str | None = None, base: str | Path | None = None
) -> tuple[Checkpoint, int | None]:
    """Opens one without downloading weights, and counts the bytes still to download; None if the Hub is silent."""
    finder = _Finder(base, downloads_weights=False)
    return finder.open(source, revision), finder.missing_bytes


class _Finder:
    """Finds the folders of one checkpoint and its base."""

    def __init__(self, base: str | Path | None, downloads_weights: bool) -> None:
        self._base, self._downloads_weights, self._base_was_needed = base, downloads_weights, False
        self.missing_bytes: int | None = 0

    def open(self, source: str | Path, revision: str | None) -> Checkpoint:
        opening = self._find(source, revision, None)
        _refuse_shards_of_training(name := opening.name, folder := opening.folder)
        readers = checkpoint_readers()
        reader = next((each for each in readers if each.recognises(folder)), None)
        if reader is None and (folder / "checkpoints").is_dir():
            raise CheckpointError(f"{name} is a training run; need one of the folders under its checkpoints/")
        checkpoint: Checkpoint = (reader or readers[0]).open_folder(opening)
        if self._base is not None and not self._base_was_needed:
            raise CheckpointError(f"--base-checkpoint: {name} is whole and takes nothing from a base; leave it out")
        return checkpoint

    def _find(self, source: str | Path, revision: str | None, parts: files.Parts) -> Opening:
        path = Path(source).expanduser()
        if path.exists() or not _HUB_ID.fullmatch(str(source)):
            # The name keeps its links and the folder does not: repointing a link is how users roll out new weights.
            return Opening(str(path.absolute()), _local_policy(source, revision), True, self._find_base)
        if self._downloads_weights:
            return Opening(str(source), hub.download(str(source), revision, parts), True, self._find_base)
        folder, missing = hub.outline(str(source), revision, parts)
        self.missing_bytes = None if missing is None or self.missing_bytes is None else self.missing_bytes + missing
        return Opening(str(source), folder, False, self._find_base)

    def _find_base(self, named: str | None, revision: str | None, parts: files.Parts) -> Opening:
        self._base_was_needed = True
        if not (source := str(self._base or named or "")):
            raise CheckpointError(
                "this checkpoint does not say which model it was trained from; pass --base-checkpoint"
            )
        is_folder = Path(source).expanduser().is_dir()
        revision = None if self._base or is_folder else revision
        if not is_folder and _HUB_ID.fullmatch(source.partition("@")[0]) and "@" in source:
            source, _, revision = source.partition("@")
        try:
            return self._find(source, revision, parts)
        except CheckpointError as error:
            if self._base:
                raise CheckpointError(f"--base-checkpoint: {error}") from None
            raise CheckpointError(f"the checkpoint's base: {error}; pass a copy as --base-checkpoint") from None


def _local_policy(source: str | Path, revision: str | None) -> Path:
    """Resolves a folder. LeRobot's trainer keeps a step's policy in a subfolder, beside the optimiser's state."""
    check_folder(path := Path(source).expanduser())
    if not path.is_dir():
        raise CheckpointError(f"{source} is not a folder or a Hub id; need the folder that holds the whole checkpoint")
    if revision is not None:
        raise CheckpointError(f"revision {revision!r} was given, but {source} is a folder and not a Hub id")
    if ((folder := path.resolve()) / "transformer").exists() or not (folder / files.LIVE).is_dir():
        return folder
    if (folder / files.AVERAGED).is_dir():
        raise CheckpointError(f"{folder} holds two policies; name its {files.AVERAGED} (averaged) or {files.LIVE}")
    return folder / files.LIVE


def _refuse_shards_of_training(name: str, folder: Path) -> None:
    """PyTorch's distributed checkpoints (DCP) hold pickles, which only their trainer should read."""
    has_weights = (folder / "transformer").exists() or any(folder.glob("*model*.safetensors"))
    if has_weights or not any((*folder.glob("*.distcp"), *folder.glob("*/*.distcp"))):
        return
    if (folder / files.PREPROCESSOR).exists():
        command = f"lerobot-convert-dcp --checkpoint_dir={shlex.quote(str(folder.parent))}"
    else:
        step = folder.parent if folder.name == "model" else folder
        run = step.parent.parent if step.parent.name == "checkpoints" else step.parent
        paths = ["--checkpoint-path", step, "--config-file", run / "config.yaml", "-o", run / "export"]
        command = f"python -m cosmos_framework.scripts.export_model {shlex.join(map(str, paths))}"
    raise CheckpointError(f"{name} is a training (DCP) checkpoint; make it loadable with: {command}")
