"""Where the segments of a world-model result go: into files, to the caller's function, or together in memory."""

import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from evenstep_client.protocol.generation import Generation, joined
from evenstep_client.protocol.messages import InputError
from evenstep_client.protocol.result_files import IMAGE_FORMATS, SAVED_AS, ResultFiles

_SUFFIXES = {
    "Generate": [suffix for suffix in SAVED_AS if suffix != ".json"],
    "ForwardDynamics": [".mp4", ".npy"],
    "InverseDynamics": [".json"],
    "PredictActions": [".json", ".mp4", ".npy"],
}


def output_paths(options: Mapping[str, Any]) -> list[Path]:
    output = options.get("output") or ()
    return [Path(each) for each in ([output] if isinstance(output, str | os.PathLike) else output)]


def implied_by_output(rpc: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the files need. A file that the job cannot fill is refused now, not after minutes of work."""
    paths, possible = output_paths(options), _SUFFIXES[rpc]
    for path in paths:
        if (suffix := path.suffix.lower()) not in possible:
            raise InputError("output", f"got {path}, need a name that ends in {' or '.join(possible)} in this mode")
        if suffix in IMAGE_FORMATS and options.get("frames") not in (None, 1):
            raise InputError("output", f"a {IMAGE_FORMATS[suffix]} holds one frame; use .mp4, or set frames to 1")
    needs = {".wav": ("sound", True), ".npy": ("return_latents", True), **dict.fromkeys(IMAGE_FORMATS, ("frames", 1))}
    return dict(needs[suffix] for path in paths if (suffix := path.suffix.lower()) in needs)


class Delivery:
    """With `output` or `on_stretch` among the options, it keeps no frames and no latents."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        paths = output_paths(options)
        self._files, self._keeps_all = ResultFiles(paths), not paths and options.get("on_stretch") is None
        self._kept: list[Generation] = []
        self._writing = threading.Lock()  # a cancelled asyncio task leaves while its thread may still write

    def __enter__(self) -> "Delivery":
        self._files.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        with self._writing:
            self._files.__exit__()

    def take(self, segment: Generation) -> None:
        with self._writing:
            self._files.write(segment)
        self._kept.append(segment if self._keeps_all else replace(segment, video=None, latents=None))

    def finish(self) -> Generation:
        with self._writing:
            self._files.finish()
        return joined(self._kept)
