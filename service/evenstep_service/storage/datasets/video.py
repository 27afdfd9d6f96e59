"""Takes single frames out of a video, by their time."""

from collections.abc import Iterator
from pathlib import Path

import av

from evenstep_policy.robots.base import Array
from evenstep_service.storage.datasets.files import DatasetError

_DECODE_THROUGH_FRAMES = 3  # LeRobot writes a key frame every two, so seeking is quicker for any longer way


class Video:
    """Holds one decoded frame at a time."""

    def __init__(self, path: Path, fps: float) -> None:
        self.path, self._fps = path, fps
        try:
            self._file = av.open(str(path), format="mp4")
        except av.FFmpegError as error:
            raise DatasetError(f"{path} is not an MP4 video ({error.strerror}); was it downloaded whole?") from None
        if not self._file.streams.video:
            self._file.close()
            raise DatasetError(f"{path} holds no video")
        self._stream = self._file.streams.video[0]
        self._stream.codec_context.thread_count = 1  # threads decode ahead, which each seek throws away
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._time = float("inf")  # of the last frame that was decoded

    def frame_at(self, seconds: float) -> Array:
        """Decodes the frame that shows at this time, as uint8 RGB [H, W, 3]."""
        half_frame = 0.5 / self._fps
        try:
            if not half_frame < seconds - self._time < _DECODE_THROUGH_FRAMES / self._fps:
                assert self._stream.time_base is not None
                self._file.seek(round(seconds / self._stream.time_base), stream=self._stream)
                self._frames = self._file.decode(self._stream)
            for frame in self._frames:
                self._time = frame.time
                if abs(frame.time - seconds) < half_frame:
                    return frame.to_ndarray(format="rgb24")
                if frame.time > seconds:
                    break
        except av.FFmpegError as error:
            raise DatasetError(f"{self.path} is damaged near {seconds:.3f} s: {error.strerror}") from None
        raise DatasetError(f"{self.path} has no frame at {seconds:.3f} s; it is cut short, or not at {self._fps:g} fps")

    def close(self) -> None:
        self._file.close()
