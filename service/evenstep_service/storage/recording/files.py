"""Writes recordings into a folder that other servers may share, and keeps them under a size cap."""

import errno
import fcntl
import os
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from mcap.writer import CompressionType, Writer

from evenstep_client.v1.recording_pb2 import RecordedPolicy, RecordedRequest
from evenstep_service.storage.recording.messages import METADATA_NAME, POLICY_TOPIC, REQUEST_TOPIC, format_version_for
from evenstep_service.storage.recording.reading import format_version

_NAME = re.compile(r"evenstep-\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{8}\.mcap")
_MAX_FILE_BYTES = 256 * 2**20
_MAX_FILE_REQUESTS = 4096  # the writer holds an index entry for each until the file is closed
_FILES_PER_CAP = 16
_CHECKS_PER_CAP = 256  # how often the folder is measured while the cap's worth of bytes is written
# Upper bounds for what MCAP adds: schemas and a policy to a file, and framing and an index entry to a request.
_FILE_OVERHEAD_BYTES, _REQUEST_OVERHEAD_BYTES = 64 * 1024, 256


class OverSizeCap(Exception):
    """The cap leaves none, even without every recording that may be deleted."""


class RotatingFiles:
    """For one thread. After an OSError, the next write starts a new file."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._file: _File | None = None
        self._budget = 0  # bytes that may be written before the folder is measured again

    def write(self, policy: RecordedPolicy, request: bytes, arrived_ns: int, answered_ns: int) -> None:
        version, max_file_bytes = format_version_for(policy), min(self._max_bytes // _FILES_PER_CAP, _MAX_FILE_BYTES)
        try:
            # A later version also holds an earlier one's policies, so that two kinds of robot can share a file.
            if self._file is not None and (self._file.version < version or self._file.is_spent(max_file_bytes)):
                self.close()
            size = len(request) + (policy.ByteSize() if self._file and self._file.lacks(policy) else 0)
            self._reserve(size + size // 128 + 2 * _REQUEST_OVERHEAD_BYTES)  # LZ4 can grow noise
            self._file = self._file or _File(self._folder, version)
            self._file.add(policy, request, arrived_ns, answered_ns)
        except OSError:
            if self._file is not None:
                self._file.abandon()
            self._file, self._budget = None, 0
            raise

    def close(self) -> None:
        file, self._file, self._budget = self._file, None, 0
        if file is not None:
            file.finish()

    def _reserve(self, size: int) -> None:
        if size > self._budget:
            self._folder.mkdir(parents=True, exist_ok=True)
            budget = max(size, self._max_bytes // _CHECKS_PER_CAP)
            if budget + _FILE_OVERHEAD_BYTES > self._max_bytes:
                raise OverSizeCap
            index = self._file.requests * _REQUEST_OVERHEAD_BYTES if self._file else 0
            if not _shrink(self._folder, self._max_bytes - budget - index - _FILE_OVERHEAD_BYTES):
                self.close()  # so that it may be deleted too
                if not _shrink(self._folder, self._max_bytes - budget - _FILE_OVERHEAD_BYTES):
                    raise OverSizeCap
            self._budget = budget
        self._budget -= size


class _File:
    """Locked for as long as it is open. The kernel drops the lock if the process dies."""

    def __init__(self, folder: Path, version: str) -> None:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        stamp = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime(seconds))}.{nanoseconds // 1000:06}Z"
        self._path = folder / f"evenstep-{stamp}-{secrets.token_hex(4)}.mcap"
        self._stream = os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")
        self._written: dict[str, RecordedPolicy] = {}  # the latest, by name
        self.version, self.requests = version, 0
        try:
            fcntl.flock(self._stream, fcntl.LOCK_EX)  # while it is empty, nobody takes it for a recording
            # A chunk for each message: it is on disk at once, and damage to it spares its neighbours.
            self._writer = Writer(self._stream, chunk_size=1, compression=CompressionType.LZ4)
            self._writer.start()
            self._writer.add_metadata(METADATA_NAME, {"format_version": version})
            self._policies = self._channel(POLICY_TOPIC, RecordedPolicy)
            self._requests = self._channel(REQUEST_TOPIC, RecordedRequest)
        except OSError:
            self.abandon()
            raise

    def is_spent(self, max_bytes: int) -> bool:
        deleted = not os.fstat(self._stream.fileno()).st_nlink
        return deleted or self._stream.tell() >= max_bytes or self.requests >= _MAX_FILE_REQUESTS

    def lacks(self, policy: RecordedPolicy) -> bool:
        return self._written.get(policy.info.policy) is not policy

    def add(self, policy: RecordedPolicy, request: bytes, arrived_ns: int, answered_ns: int) -> None:
        if self.lacks(policy):
            self._writer.add_message(self._policies, answered_ns, policy.SerializeToString(), answered_ns)
            self._written[policy.info.policy] = policy
        self._writer.add_message(self._requests, answered_ns, request, arrived_ns, self.requests)
        self._stream.flush()
        self.requests += 1

    def finish(self) -> None:
        try:
            self._writer.finish()
            self._stream.flush()
            os.fsync(self._stream)
        finally:
            self.abandon()

    def abandon(self) -> None:
        with suppress(OSError):
            self._stream.close()
        if not self.requests:  # or a full disk would gain an empty file with each attempt
            with suppress(OSError):
                self._path.unlink()

    def _channel(self, topic: str, message: Any) -> int:
        schema_id = self._writer.register_schema(message.DESCRIPTOR.full_name, "protobuf", schema_of(message))
        return self._writer.register_channel(topic, "protobuf", schema_id)


def schema_of(message: Any) -> bytes:
    return _with_imports(message.DESCRIPTOR.file, FileDescriptorSet()).SerializeToString()


def _with_imports(file: Any, files: FileDescriptorSet) -> FileDescriptorSet:
    if all(each.name != file.name for each in files.file):
        for dependency in file.dependencies:
            _with_imports(dependency, files)
        file.CopyToProto(files.file.add())
    return files


def _shrink(folder: Path, max_bytes: int) -> bool:
    """Deletes the oldest recordings that nobody is writing, until the rest fit. False if they do not."""
    found = []
    for entry in list(os.scandir(folder)):
        with suppress(FileNotFoundError):  # another server was quicker
            if _NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                status = entry.stat()
                found.append((status.st_mtime_ns, Path(entry.path), status.st_size))
    total = sum(size for *_, size in found)
    for _, path, size in sorted(found):
        if total > max_bytes and _delete(path):
            total -= size
    return total <= max_bytes


def _delete(path: Path) -> bool:
    """Whether the file is gone. A name alone does not make a file ours."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if format_version(file) is None:
                return False
            path.unlink()
    except OSError as error:
        return error.errno == errno.ENOENT
    return True
