"""Where a dataset's files are: a folder, or a Hub repository whose files are downloaded as they are needed."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from evenstep_policy.errors import SettingsError

INFO = "meta/info.json"
VERSIONS = ("v3.0", "v2.1", "v2.0")  # LeRobot trains on the tag of its format, which `main` may have left behind
_HUB_ID = re.compile(r"(\w[\w.-]*)/([\w.-]+)(?:@([\w.-]+))?")


class DatasetError(SettingsError):
    """The dataset is missing or damaged, or does not fit the robot."""


class MissingFile(DatasetError):
    """The folder lacks a file, or the Hub did not provide it."""


@dataclass(frozen=True)
class DatasetFiles:
    name: str  # as the user gave it
    folder: Path  # of a repository, one commit's snapshot in the Hub's cache
    repository: str | None = None

    def path(self, name: str) -> Path:
        """Returns a file's path, after downloading it if need be. Raises `DatasetError` if it cannot be had."""
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise DatasetError(f"{self.name}: {INFO} names {name!r:.200}, which is outside the dataset")
        if os.path.isfile(path := self.folder / name):
            return path
        if self.repository is None:
            raise MissingFile(f"{self.name}: {name} is missing")
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.repository, name, repo_type="dataset", revision=self.folder.name))
        except Exception as error:  # the Hub's errors, its HTTP library's and the disk's share no base class
            raise MissingFile(f"{self.name}: cannot download {name}: {_cause(error)}") from None

    def lacks(self, name: str) -> bool:
        """Says whether a folder lacks the file. A repository's gaps show only when a file is downloaded."""
        return self.repository is None and not os.path.isfile(self.folder / name)


def is_dataset(path: Path) -> bool:
    return os.path.isfile(path / INFO) or _hub_id(str(path)) is not None


def locate(name: str) -> DatasetFiles:
    if os.path.isfile((folder := Path(os.path.expanduser(name))) / INFO):
        return DatasetFiles(name, folder)
    if (hub_id := _hub_id(name)) is None:
        problem = f"has no {INFO}" if os.path.exists(folder) else "does not exist"
        raise DatasetError(f"{name} {problem}; need a LeRobot dataset's folder, or its Hub id")
    repository = f"{hub_id[1]}/{hub_id[2]}"
    try:
        snapshot = _metadata(repository, [hub_id[3]] if hub_id[3] else [*VERSIONS, "main"])
    except Exception as error:
        raise DatasetError(f"{name} is not a folder, and the Hub did not provide it: {_cause(error)}") from None
    return DatasetFiles(name, Path(snapshot), repository)


def _metadata(repository: str, revisions: list[str]) -> str:
    """Downloads `meta/` at the first of the revisions that exists, and returns its snapshot's folder."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RevisionNotFoundError

    download = partial(snapshot_download, repository, repo_type="dataset", allow_patterns="meta/*")
    for index, revision in enumerate(revisions[:-1]):
        try:
            return str(download(revision=revision))
        except RevisionNotFoundError:
            continue
        except LocalEntryNotFoundError:  # the Hub did not say whether it exists, so only the cache may stand in
            for later in revisions[index + 1 :]:
                with suppress(LocalEntryNotFoundError):
                    return str(download(revision=later, local_files_only=True))
            raise
    return str(download(revision=revisions[-1]))


def _hub_id(name: str) -> re.Match[str] | None:
    """Under a folder that exists, OWNER/NAME is a misspelt path."""
    found = _HUB_ID.fullmatch(name)
    return found if found and not os.path.exists(found[1]) else None


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
