"""A world-model job's events, on their way from its thread to its reader. Few frames are in memory at any time."""

import asyncio
import math
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any

from evenstep_client.protocol.generation import Generation, joined
from evenstep_client.protocol.world import PIECE_BYTES, StoredFrames, result_events
from evenstep_client.v1 import world_model_pb2 as pb
from evenstep_service.errors import ServingError
from evenstep_service.runtime.world_jobs import WorldJob

_SEGMENTS_IN_MEMORY = 2
_UNSPOOLED_BYTES = 8 * 2**20  # an image or a short clip needs no file
_CHECK_SECONDS = 0.05

Events = Iterator[pb.GenerationEvent]


class Outbox:
    """A job waits for a slow reader, but not while `others_wait`: then its frames go to a temporary file, and it ends.

    They also go there for a reader that wants one header with the whole shape, which is known only at the end.
    """

    def __init__(self, others_wait: Callable[[], bool]) -> None:
        self._others_wait, self._loop = others_wait, asyncio.get_running_loop()
        self._queue: asyncio.Queue[pb.GenerationEvent | Events | None] = asyncio.Queue()
        self._sending: Events | None = None
        self._room = threading.Semaphore(_SEGMENTS_IN_MEMORY)
        self._file = tempfile.SpooledTemporaryFile(_UNSPOOLED_BYTES)  # noqa: SIM115
        self._file_lock, self._file_bytes = threading.Lock(), 0

    def report(self, stage: str, done: int, total: int) -> None:
        """From any thread."""
        self._put(pb.GenerationEvent(progress=pb.GenerationProgress(stage=stage, done=done, total=total)))

    def fill(self, job: WorldJob, segments: Iterator[Generation]) -> None:
        """On the job's thread."""
        if not job.in_stretches:
            for events in [self._spooled(job, output) for _, output in groupby(segments, attrgetter("index"))]:
                self._put(events)
            return
        for segment in segments:
            self._put(self._held(job, segment) if self._wait_for_room(job) else self._spooled(job, [segment]))

    def end(self) -> None:
        """After the job's last event."""
        self._put(None)

    async def next_event(self) -> pb.GenerationEvent | None:
        while True:
            if self._sending is None:
                if (item := await self._queue.get()) is None or isinstance(item, pb.GenerationEvent):
                    return item
                self._sending = item
            if (event := await asyncio.to_thread(next, self._sending, None)) is not None:  # it may read the disk
                return event
            self._sending = None

    def close(self) -> None:
        """Once the job's thread has ended."""
        self._queue, self._sending = asyncio.Queue(), None  # their frames, which refer back to this
        self._loop.run_in_executor(None, self._close_file)  # freeing gigabytes of disk takes a while

    def _close_file(self) -> None:
        with suppress(OSError):  # after a failed write, it fails to flush again
            self._file.close()

    def _put(self, item: pb.GenerationEvent | Events | None) -> None:
        self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    def _wait_for_room(self, job: WorldJob) -> bool:
        while not self._room.acquire(timeout=0 if self._others_wait() else _CHECK_SECONDS):
            job.check()
            if self._others_wait():
                return False
        return True

    def _held(self, job: WorldJob, segment: Generation) -> Events:
        yield from result_events(segment, job.output_count)
        self._room.release()

    def _spooled(self, job: WorldJob, segments: Iterable[Generation]) -> Events:
        """The segments under one header."""
        start, shape, rest = self._file_bytes, None, []
        for segment in segments:
            if (frames := segment.video) is not None:
                shape = (len(frames) + (shape[0] if shape else 0), *frames.shape[1:])
                for frame in frames:
                    self._append(frame)
            rest.append(replace(segment, video=None))
        stored = None if shape is None else StoredFrames(shape, self._read(start, start + math.prod(shape)))
        return result_events(joined(rest), job.output_count, stored)

    def _append(self, frame: Any) -> None:
        try:
            with self._file_lock:
                self._file.seek(self._file_bytes)
                self._file_bytes += self._file.write(frame.tobytes())
                self._file.flush()
        except OSError as error:
            cause = f"the server cannot keep this result in its TMPDIR ({os.strerror(error.errno or 0)})"
            raise ServingError("DOES_NOT_FIT", f"{cause}; take it in segments, with output or on_stretch") from None

    def _read(self, start: int, end: int) -> Iterator[bytes]:
        for position in range(start, end, PIECE_BYTES):
            with self._file_lock:
                self._file.seek(position)
                data = self._file.read(min(PIECE_BYTES, end - position))
            yield data
