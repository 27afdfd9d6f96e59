"""Reads recordings from the front, one request at a time, so that a file without its index still opens."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from mcap.records import Channel, Chunk, Message, Metadata
from mcap.stream_reader import StreamReader, breakup_chunk

from evenstep_client.v1.recording_pb2 import RecordedPolicy, RecordedRequest
from evenstep_policy.errors import SettingsError
from evenstep_service.storage.recording.messages import (
    FORMAT_VERSIONS,
    METADATA_NAME,
    POLICY_TOPIC,
    REQUEST_TOPIC,
    ended_in_nan,
)
from evenstep_service.storage.user_files import visible_files

SUFFIX = ".mcap"
_MAGIC = b"\x89MCAP0\r\n"
_HEAD_BYTES = 4096  # the header and our metadata fit well within this
_MAX_RECORD_BYTES = 2**29  # above any request; a damaged length must not be allocated

Entry = tuple[RecordedPolicy, RecordedRequest]


def format_version(file: BinaryIO) -> str | None:
    """None unless the file begins as one of our recordings."""
    try:
        _, record = islice(StreamReader(file, emit_chunks=True, record_size_limit=_HEAD_BYTES).records, 2)
    except Exception:  # mcap passes on whatever struct and the codecs raise
        return None
    if isinstance(record, Metadata) and record.name == METADATA_NAME:
        return record.metadata.get("format_version")
    return None


@dataclass
class Recording:
    """One file. The counts are those of the latest pass through `entries`."""

    path: Path
    size_bytes: int = 0
    read_bytes: int = 0
    requests: int = 0
    damaged_records: int = 0
    complete: bool = False  # it was read to its footer

    def check(self) -> None:
        """Raises unless this version can read the file, or the file was cut off before it said what it is."""
        try:
            if not self.path.is_file():
                raise SettingsError(f"{self.path}: no such file; need a recording or a folder of them")
            with self.path.open("rb") as file:
                version = format_version(file)
                file.seek(0)
                head = file.read(_HEAD_BYTES).rstrip(b"\0")  # a power cut leaves zeros for what was not yet on disk
        except OSError as error:
            raise SettingsError(f"cannot read {self.path}: {error.strerror}") from None
        if version is None and not (len(head) < 128 and _MAGIC.startswith(head[: len(_MAGIC)])):
            raise SettingsError(f"{self.path} does not begin as an evenstep recording; need a file from `--record`")
        if version not in (None, *FORMAT_VERSIONS):
            problem = f"has format version {version!r:.20}, and this evenstep reads up to {FORMAT_VERSIONS[-1]}"
            raise SettingsError(f"{self.path} {problem}; upgrade evenstep")

    @property
    def problem(self) -> str | None:
        parts = [f"skipped {self.damaged_records} damaged records"] if self.damaged_records else []
        if not self.complete:
            parts.append(f"cut off, damaged or still being written after {self.read_bytes} of {self.size_bytes} bytes")
        return f"{self.path}: read {self.requests} requests; {'; '.join(parts)}" if parts else None

    def entries(self) -> Iterator[Entry]:
        return ((policy, request) for policy, request, _ in self.timed_entries())

    def timed_entries(self) -> Iterator[tuple[RecordedPolicy, RecordedRequest, int]]:
        """With each request's arrival, in nanoseconds since 1970."""
        self.read_bytes, self.requests, self.damaged_records, self.complete = 0, 0, 0, False
        topics, policies = dict[int, str](), dict[tuple[str, str], RecordedPolicy]()
        for record in self._records():
            if isinstance(record, Channel):
                topics[record.id] = record.topic
            elif isinstance(record, Message):
                topic = topics.get(record.channel_id)
                if topic == POLICY_TOPIC:
                    policy = RecordedPolicy.FromString(record.data)
                    policies[policy.info.policy, policy.info.policy_fingerprint] = policy
                    continue
                request = RecordedRequest.FromString(record.data) if topic == REQUEST_TOPIC else None
                if request is not None and (key := (request.policy, request.policy_fingerprint)) in policies:
                    self.requests += 1
                    yield policies[key], request, record.publish_time
                elif topic in (None, REQUEST_TOPIC):  # what explains it was lost
                    self.damaged_records += 1

    def _records(self) -> Iterator[object]:
        """Those inside chunks, whose checksums vouch for them."""
        try:
            with self.path.open("rb") as file:
                self.size_bytes = os.fstat(file.fileno()).st_size
                for record in StreamReader(file, emit_chunks=True, record_size_limit=_MAX_RECORD_BYTES).records:
                    if file.tell() > self.size_bytes:  # or a replay on the server that writes it would never end
                        return
                    if isinstance(record, Chunk):
                        try:
                            yield from breakup_chunk(record, validate_crc=True)
                        except Exception:
                            if not file.peek(1):
                                return
                            self.damaged_records += 1
                    self.read_bytes = file.tell()
                self.read_bytes, self.complete = file.tell(), True
        except Exception:  # as in `format_version`; a server's size cap may also have deleted the file by now
            return


def open_recordings(paths: Sequence[Path]) -> list[Recording]:
    """Takes files and folders of them. Checks them all before any is read."""
    files: dict[str, Recording] = {}
    for path in (each.expanduser() for each in paths):
        if not (found := visible_files(path, SUFFIX) if path.is_dir() else [path]):
            raise SettingsError(f"{path} holds no {SUFFIX} file; need recordings from `serve --record`")
        files |= {os.path.realpath(file): Recording(file) for file in found}
    for recording in files.values():
        recording.check()
    return list(files.values())


def entries(recordings: Sequence[Recording], fingerprint: str | None) -> Iterator[Entry]:
    """Yields the requests of all, or only those that the policy with this fingerprint answered."""
    for recording in recordings:
        yield from (entry for entry in recording.entries() if fingerprint in (None, entry[1].policy_fingerprint))


def sample_evenly(recordings: Sequence[Recording], count: int) -> list[tuple[Path, RecordedRequest]]:
    """Up to `count` requests, from first to last, but none that ended in NaN. One pass, holding twice as many."""
    kept, stride = list[tuple[Path, RecordedRequest]](), 1
    requests = ((recording.path, request) for recording in recordings for _, request in recording.entries())
    for index, request in enumerate(each for each in requests if not ended_in_nan(each[1])):
        if index % stride == 0:
            kept.append(request)
            if len(kept) == 2 * count:
                kept, stride = kept[::2], stride * 2
    return kept if len(kept) <= count else [kept[(2 * i + 1) * len(kept) // (2 * count)] for i in range(count)]
