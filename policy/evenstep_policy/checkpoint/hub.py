"""Downloads the part of a Hugging Face repository that a policy needs, or finds it in the cache when the Hub fails.

Files are fetched by commit, and the cache's note of a branch moves only after the last one has arrived. So a push
between two downloads cannot mix revisions, and an interrupted update leaves the branch at its old, whole snapshot.
"""

import logging
import shutil
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from evenstep_policy.checkpoint import files
from evenstep_policy.checkpoint.files import Parts
from evenstep_policy.checkpoint.weights import shard_names
from evenstep_policy.errors import CheckpointError
from evenstep_policy.fence import check_repository

if TYPE_CHECKING:
    from huggingface_hub.hf_api import RepoFile

logger = logging.getLogger(__name__)

T = TypeVar("T")

# How long the Hub gets to list a commit and send its configs. A world model asks twice, and must start within 15 s.
_WAIT_S = 7.0
_WAIT_WITHOUT_CACHE_S = 60.0


@dataclass(frozen=True)
class _Snapshot:
    """One commit as the Hub lists it, and its place in the cache."""

    repository: str
    commit: str
    files: dict[str, "RepoFile"]

    @property
    def folder(self) -> Path:
        return _cache_of(self.repository) / "snapshots" / self.commit

    def matching(self, *patterns: str) -> list[str]:
        return [name for name in self.files if any(fnmatchcase(name, pattern) for pattern in patterns)]

    def large_files(self, parts: Parts) -> list[str]:
        """Lists the tokenizer's files and then the weights, so that a snapshot that has the last one is whole."""
        shards = files.shards(self.folder, parts)
        if absent := [name for name in shards if name not in self.files]:
            raise CheckpointError(f"commit {self.commit[:7]} has no {absent[0]}")
        return [*self.matching(*files.tokenizer_patterns(self.folder, parts)), *shards]

    def missing_bytes(self, names: Sequence[str]) -> int:
        """Counts the bytes to download. A file that another commit shares is already among the cache's blobs."""
        blobs, listed = _cache_of(self.repository) / "blobs", [self.files[name] for name in self._missing(names)]
        return sum(
            file.size for file in listed if not (blobs / (file.lfs.sha256 if file.lfs else file.blob_id)).exists()
        )

    def fetch(self, names: Sequence[str], log_level: int = logging.INFO) -> None:
        from huggingface_hub import hf_hub_download

        _check_disk(self.folder, self.missing_bytes(names))
        missing = self._missing(names)
        for number, name in enumerate(missing, 1):
            logger.log(log_level, "downloading %s of %s (%d of %d)", name, self.repository, number, len(missing))
            hf_hub_download(self.repository, name, revision=self.commit)

    def _missing(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).exists()]


def download(repository: str, revision: str | None, parts: Parts = None) -> Path:
    """Downloads what is missing, and returns the folder in the Hub's cache. Progress bars show on a terminal."""
    check_repository(repository, _cache_of(repository))
    cached = _cached(repository, revision, parts)
    try:
        snapshot = _within(_WAIT_S if cached else _WAIT_WITHOUT_CACHE_S, lambda: _fetch_configs(repository, revision))
        snapshot.fetch(snapshot.large_files(parts))
    except Exception as error:  # the Hub's errors, its HTTP library's and the disk's share no base class
        return _fall_back(repository, cached, error)
    if parts is None or not _cached(repository, revision, None):  # a few parts must not hide a whole snapshot
        _move_ref(repository, revision or "main", snapshot.commit)
    return snapshot.folder


def outline(repo_id: str, revision: str | None, parts: Parts = None) -> tuple[Path, int | None]:
    """Fetches only the configs, within seconds, and counts the bytes that a start would download.

    The count is None if the Hub failed and a start would use the cache.
    """
    cached = _cached(repo_id, revision, parts)
    try:
        snapshot = _within(_WAIT_S, lambda: _fetch_configs(repo_id, revision))
        return snapshot.folder, snapshot.missing_bytes(snapshot.large_files(parts))
    except Exception as error:
        return _fall_back(repo_id, cached, error), None


def download_part(repository: str, folder: Path, part: str) -> None:
    """Adds a subfolder that a policy does not need to a `folder` from `download`."""
    with suppress(CheckpointError):
        if all((folder / part / name).exists() for name in ("config.json", *shard_names(folder / part))):
            return
    try:
        snapshot = _within(_WAIT_S, lambda: _list(repository, folder.name))
    except Exception as error:  # the repository may have no such part, and the rest works without it
        logger.warning("going on without %s/ of %s, which is not cached: %s", part, repository, _explain(error))
        return
    try:
        snapshot.fetch(snapshot.matching(f"{part}/config.json", f"{part}/diffusion_pytorch_model*.safetensors*"))
    except Exception as error:
        raise CheckpointError(f"cannot download {part}/ of {repository}: {_explain(error)}") from None


def download_file(repository: str, name: str) -> Path:
    """Returns one file of a repository that is no policy. Once it is cached, the Hub is not asked again."""
    from huggingface_hub import hf_hub_download

    check_repository(repository, _cache_of(repository))
    with suppress(OSError, ValueError):
        return Path(hf_hub_download(repository, name, local_files_only=True))
    try:
        return Path(_within(_WAIT_WITHOUT_CACHE_S, lambda: hf_hub_download(repository, name)))
    except Exception as error:
        raise CheckpointError(f"the Hub did not provide it: {_explain(error)}") from None


def _list(repository: str, revision: str | None) -> _Snapshot:
    from huggingface_hub.hf_api import HfApi, RepoFile

    api = HfApi()
    if not (commit := api.model_info(repository, revision=revision).sha) or not commit.isalnum():
        raise ValueError("it names no commit")
    tree = api.list_repo_tree(repository, revision=commit, recursive=True)
    return _Snapshot(repository, commit, {entry.path: entry for entry in tree if isinstance(entry, RepoFile)})


def _fetch_configs(repository: str, revision: str | None) -> _Snapshot:
    snapshot = _list(repository, revision)
    layout = files.layout_of(snapshot.files.__contains__)
    layout.require(repository, snapshot.files.__contains__)
    snapshot.fetch(snapshot.matching(*layout.configs), logging.DEBUG)
    named = ["checkpoint.json"]
    for _ in range(2):  # it may name a robot's file, and that its statistics
        named = [name for file in named for name in files.named_by(snapshot.folder, file) if name in snapshot.files]
        snapshot.fetch(named, logging.DEBUG)
    return snapshot


def _within(seconds: float, ask: Callable[[], T]) -> T:
    """The Hub's client has no deadline: its timeouts are the user's, count for each read, and miss name look-ups."""
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="hub", daemon=True).start()  # an executor's thread would hold up the exit
    if not wait([answer], seconds).done:
        raise TimeoutError(f"no answer within {seconds:g} s")
    return answer.result()


def _cache_of(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{repository.replace('/', '--')}"


def _cached(repository: str, revision: str | None, parts: Parts) -> Path | None:
    """The whole snapshot that the revision last named. Asks no server."""
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        patterns = list(files.layout_of(lambda _: False).configs)
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, local_files_only=True))
        return folder if files.is_whole(folder, parts) else None
    return None


def _move_ref(repository: str, revision: str, commit: str) -> None:
    ref = _cache_of(repository) / "refs" / revision
    try:
        if revision != commit and not (ref.exists() and ref.read_text() == commit):
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft = ref.with_name(f"{ref.name}.{uuid.uuid4().hex}.tmp")
            draft.write_text(commit)
            draft.replace(ref)
    except OSError as error:
        logger.warning("cannot write %s (%s), so a start without the Hub will miss %s", ref, error.strerror, commit[:7])


def _check_disk(folder: Path, needed_bytes: int) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if (free_bytes := shutil.disk_usage(existing).free) < needed_bytes:
        raise CheckpointError(
            f"the download needs {needed_bytes / 2**30:.2f} GiB, and {existing} has {free_bytes / 2**30:.2f} GiB free; "
            "free some space, or set HF_HUB_CACHE to a folder on a larger disk"
        )


def _fall_back(repository: str, cached: Path | None, error: Exception) -> Path:
    from huggingface_hub.errors import OfflineModeIsEnabled, RevisionNotFoundError

    if cached and not isinstance(error, RevisionNotFoundError):
        level = logging.INFO if isinstance(error, OfflineModeIsEnabled) else logging.WARNING
        message = "using the cached commit %s of %s, which may not be the latest: %s"
        logger.log(level, message, cached.name[:7], repository, _explain(error))
        return cached
    problem = f"{repository} is not a folder, and the Hub did not provide it: {_explain(error)}"
    # Another commit may hold other weights, so only the user may choose it.
    if whole := sorted(folder.name for folder in _cache_of(repository).glob("snapshots/*") if files.is_whole(folder)):
        problem += f"; to use a commit that is cached, pass --revision {' or '.join(whole[:3])}"
    raise CheckpointError(problem) from None


def _explain(error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, CheckpointError):
        return str(error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its terms on its Hub page, and set HF_TOKEN to a token of that account"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such repository, or it is private and needs HF_TOKEN"
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
        return f"access was refused with status {error.response.status_code}; check that HF_TOKEN may read it"
    cause = " ".join(str(error).split())[:300] or type(error).__name__
    if isinstance(error, ValueError | TypeError | KeyError) and not isinstance(error, errors.HFValidationError):
        return f"the answer was not the Hub's, so a login page or a proxy may be in the way ({cause})"
    return cause
