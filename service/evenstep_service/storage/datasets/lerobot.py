"""LeRobot's layouts. In v3.0 episodes share their files, and in v2.0 and v2.1 each has its own."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from evenstep_client.protocol.images import decode_image
from evenstep_policy.robots.base import Array
from evenstep_service.storage.datasets.files import INFO, VERSIONS, DatasetError, MissingFile, locate
from evenstep_service.storage.datasets.sources import Source
from evenstep_service.storage.datasets.video import Video
from evenstep_service.storage.user_files import read_json_object

try:
    import pyarrow
    import pyarrow.parquet as parquet
except ImportError:
    raise DatasetError("reading a dataset needs pyarrow: pip install '.[datasets]'") from None

_MODALITY = "meta/modality.json"
_MALFORMED = (pyarrow.ArrowException, OSError, ValueError, TypeError, AttributeError, IndexError, OverflowError)
_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")


class Episode(NamedTuple):
    number: int
    length: int
    data_file: str
    videos: dict[str, tuple[str, float]]  # by feature: the file, and the second in it at which the episode starts
    next_data_file: str | None = None  # LeRobot's converter from v2.1 listed the file before an episode's own


class Dataset:
    """Holds the list of episodes, the row groups of one of them, and one open video for each camera."""

    def __init__(self, name: str) -> None:
        self.name, self.files = name, locate(name)
        self.cameras, self._video_keys = list[str](), list[str]()
        self.widths, self.names = dict[str, int](), dict[str, list[str]]()  # of numeric features and of their values
        self._videos: dict[str, Video] = {}
        self._data_files: dict[int, str] = {}  # by episode: where its rows were found
        self._indexed: tuple[str, Any, Array, Array] | None = None
        self._last_read: dict[tuple[str, ...], tuple[Any, Any]] = {}  # by columns: which row groups, and their table
        with self._reading(INFO):
            self._info = info = read_json_object(self.files.path(INFO), "dataset", "codebase_version")
            if (version := info["codebase_version"]) not in VERSIONS:
                raise DatasetError(f"{name} has the format {version!r:.20}, need LeRobot's {' or '.join(VERSIONS)}")
            if (storage := info.get("storage_format")) not in (None, "lerobot"):
                raise DatasetError(f"{name} has the storage_format {storage!r:.20}, need Parquet and MP4 files")
            self.fps = float(info["fps"] or 0)
            if not 0 < self.fps < math.inf:
                raise ValueError(f"fps is {info['fps']!r}")
            for key, feature in info["features"].items():
                with self._reading(f"the feature {key:.200} in {INFO}"):
                    self._note_feature(key, feature)
            counted = int(info.get("total_episodes") or 0)
        with self._reading(_MODALITY):
            self.parts = self._named_parts()
        with self._reading("meta/tasks"):
            self._tasks = self._tasks_v3() if version == "v3.0" else self._tasks_v2()
        with self._reading("meta/episodes"):
            found = self._episodes_v3() if version == "v3.0" else self._episodes_v2()
            listed = {each.number: each for each in found}
            if odd := [each for each in listed.values() if type(each.length) is not int or each.length < 0]:
                raise ValueError(f"episode {odd[0].number} has the length {odd[0].length!r}")
            self.episodes = [each for _, each in sorted(listed.items()) if each.length > 0]
        if not self.episodes:
            raise DatasetError(f"{name} has no episode under meta/; was its recording finalized?")
        if len(listed) < counted:
            problem = f"meta/episodes lists {len(listed)} episodes, and {INFO} counts {counted}"
            raise DatasetError(f"{name}: {problem}; copy all of meta/, or correct total_episodes")

    def episodes_in(self, text: str) -> list[Episode]:
        """Returns those that `--episodes` names."""
        numbers, wanted = {each.number for each in self.episodes}, set[int]()
        for part in text.replace(",", " ").split() or [""]:
            found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
            first, last = (int(found[1]), int(found[2] or found[1])) if found else (-1, -1)
            if first > last or not {first, last} <= numbers:
                need = f"numbers or ranges from {min(numbers)} to {max(numbers)}, such as 0-9,40"
                raise DatasetError(f"--episodes: got {part!r:.40}, need {need}")
            wanted |= {number for number in numbers if first <= number <= last}
        return [each for each in self.episodes if each.number in wanted]

    def missing_videos(self, episodes: Sequence[Episode], keys: Sequence[str]) -> list[str]:
        files = dict.fromkeys(each.videos[key][0] for each in episodes for key in keys if key in each.videos)
        return list(filter(self.files.lacks, files))

    def values(self, episode: Episode, keys: Sequence[str]) -> dict[str, Array]:
        """Reads an episode's numeric features, each as float64 [length, width]."""
        with self._reading(episode.data_file):
            rows, values = self._rows(episode, keys), {}
            for key in keys:
                values[key] = np.array(rows[key].to_pylist(), np.float64).reshape(episode.length, -1)
                where = f"{self.name}: {key} of episode {episode.number}"
                if (width := values[key].shape[1]) != (stated := self.widths.get(key, 1)):
                    raise DatasetError(f"{where} has {width} values a frame, and {INFO} says {stated}")
                if len(frames := np.flatnonzero(~np.isfinite(values[key]).all(1))):
                    raise DatasetError(f"{where} is empty, NaN or infinite at frame {frames[0]}")
            return values

    def task(self, number: int) -> str:
        """Returns a task's text, which is empty if it has none."""
        if number not in self._tasks:
            raise DatasetError(f"{self.name}: a frame has the task_index {number}, which meta/tasks does not list")
        return text if isinstance(text := self._tasks[number], str) else ""

    def image(self, episode: Episode, key: str, frame: int, timestamp: float) -> Array:
        """Reads one frame of a camera, as uint8 RGB [H, W, 3]."""
        if key not in episode.videos:
            with self._reading(episode.data_file):
                return decode_image(key, self._rows(episode, [key])[key][frame]["bytes"].as_py())
        file, start = episode.videos[key]
        path = self.files.path(file)
        if key in self._videos and self._videos[key].path != path:
            self._videos.pop(key).close()
        if key not in self._videos:
            self._videos[key] = Video(path, self.fps)
        return self._videos[key].frame_at(start + timestamp)

    def close(self) -> None:
        while self._videos:
            self._videos.popitem()[1].close()

    def _note_feature(self, key: str, feature: dict[str, Any]) -> None:
        if not isinstance(kind := feature["dtype"], str):
            raise ValueError(f"dtype is {kind!r}")
        if kind in ("video", "image") and not _is_depth_map(feature):
            self.cameras.append(key)
            self._video_keys += [key] if kind == "video" else []
        elif kind.startswith(("float", "int", "uint", "bool")) and key not in _BOOKKEEPING:
            self.widths[key] = math.prod(map(int, feature["shape"]))
            if len(names := _flat_names(feature.get("names"))) == self.widths[key]:
                self.names[key] = names

    def _index(self, name: str) -> tuple[Any, Array, Array]:
        """Opens a data file. Returns it, each row's episode, and the row at which each row group starts."""
        if self._indexed is None or self._indexed[0] != name:
            file = parquet.ParquetFile(self.files.path(name))
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            numbers = file.read(["episode_index"], use_threads=False)["episode_index"].to_numpy()
            self._indexed, self._last_read = (name, file, numbers, np.cumsum([0, *sizes])), {}
        return self._indexed[1:]

    def _find(self, episode: Episode) -> str:
        """Returns the file with an episode's rows. In v3.0 LeRobot looks in all, so the listed one may be wrong."""

        def candidates() -> Iterator[str]:
            yield episode.data_file
            if episode.next_data_file:
                yield episode.next_data_file  # which the Hub may have yet to provide
                folder = self.files.folder
                yield from sorted(each.relative_to(folder).as_posix() for each in folder.glob("data/*/[!.]*.parquet"))

        for name in candidates():
            with suppress(MissingFile):
                if episode.number in self._index(name)[1]:
                    return name
        return episode.data_file

    def _rows(self, episode: Episode, keys: Sequence[str]) -> Any:
        if episode.number not in self._data_files:
            self._data_files[episode.number] = self._find(episode)
        file, numbers, starts = self._index(name := self._data_files[episode.number])
        rows = np.flatnonzero(numbers == episode.number)
        if len(rows) != episode.length or rows[-1] - rows[0] != len(rows) - 1:
            problem = f"has {len(rows)} rows of episode {episode.number}, need its {episode.length} in one run"
            raise DatasetError(f"{self.name}: {name} {problem}")
        first, last = np.searchsorted(starts, rows[[0, -1]], "right") - 1
        groups, columns = list(range(first, last + 1)), tuple(dict.fromkeys(keys))
        if self._last_read.get(columns, [None])[0] != groups:
            self._last_read[columns] = groups, file.read_row_groups(groups, columns, use_threads=False)
        return self._last_read[columns][1].slice(rows[0] - starts[first], episode.length)

    def _named_parts(self) -> dict[str, Source]:
        """Reads GR00T's names for parts of the state and the action, as if each were a feature `STEM.NAME`."""
        if not (path := self.files.folder / _MODALITY).is_file():
            return {}
        modality = read_json_object(path, "dataset", "state")
        return {
            f"{stem}.{name}": Source(each.get("original_key") or stem, range(each["start"], each["end"]))
            for kind, stem in (("state", "observation.state"), ("action", "action"))
            for name, each in modality.get(kind, {}).items()
        }

    def _tasks_v3(self) -> dict[int, Any]:
        tasks = parquet.ParquetFile(self.files.path("meta/tasks.parquet")).read().to_pydict()
        # Older releases of LeRobot keep the sentences in pandas' unnamed index.
        sentences = tasks["__index_level_0__" if "task" not in tasks and "__index_level_0__" in tasks else "task"]
        return dict(zip(tasks["task_index"], sentences, strict=True))

    def _tasks_v2(self) -> dict[int, Any]:
        return {each["task_index"]: each["task"] for each in _json_lines(self.files.path("meta/tasks.jsonl"))}

    def _episodes_v3(self) -> Iterator[Episode]:
        for path in self.files.folder.glob("meta/episodes/chunk-*/file-*.parquet"):
            file = parquet.ParquetFile(path)
            wanted = [name for name in file.schema_arrow.names if not name.startswith(("stats/", "tasks"))]
            for row in file.read(wanted, use_threads=False).to_pylist():
                videos = {}
                for key in self._video_keys:
                    start = row.get(f"videos/{key}/from_timestamp")
                    start = row["dataset_from_index"] / self.fps if start is None else start
                    videos[key] = self._shared_file("video_path", row, f"videos/{key}", key), float(start)
                data, following = (self._shared_file("data_path", row, "data", later=later) for later in (False, True))
                yield Episode(row["episode_index"], row["length"], data, videos, following)

    def _shared_file(self, template: str, row: dict[str, Any], stem: str, key: str = "", later: bool = False) -> str:
        """NVIDIA's example has other names in its templates, and lists no files because it has one of each."""
        chunk, file = row.get(f"{stem}/chunk_index", 0), row.get(f"{stem}/file_index", 0)
        if later:
            chunk, file = (chunk + 1, 0) if file + 1 == self._info.get("chunks_size") else (chunk, file + 1)
        return self._info[template].format(
            video_key=key, chunk_index=chunk, file_index=file, episode_chunk=chunk, episode_file=file
        )

    def _episodes_v2(self) -> Iterator[Episode]:
        info = self._info
        for row in _json_lines(self.files.path("meta/episodes.jsonl")):
            number = row["episode_index"]
            place = {"episode_index": number, "episode_chunk": number // info["chunks_size"]}
            videos = {key: (info["video_path"].format(video_key=key, **place), 0.0) for key in self._video_keys}
            yield Episode(number, row["length"], info["data_path"].format(**place), videos)

    @contextmanager
    def _reading(self, file: str) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise DatasetError(f"{self.name}: {file} lacks {error.args[0]!s:.200}") from None
        except _MALFORMED as error:
            raise DatasetError(f"{self.name}: {file} is not as LeRobot writes it: {error!s:.300}") from None


def _is_depth_map(feature: dict[str, Any]) -> bool:
    """LeRobot has marked them in three ways."""
    details = (feature.get("video_info") or {}) | (feature.get("info") or {})
    return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))


def _flat_names(names: Any) -> list[str]:
    """Reads a feature's `names`: a list, lists by group, or each name with its index."""
    if isinstance(names, dict):
        is_indexed = all(type(each) is int for each in names.values())
        names = sorted(names, key=names.__getitem__) if is_indexed else list(names.values())
    if isinstance(names, list):
        return [name for each in names for name in _flat_names(each)]
    return [] if names is None else [str(names)]


def _json_lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8-sig") as lines:
        yield from (json.loads(line) for line in lines if line.strip())
