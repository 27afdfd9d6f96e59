"""What building one graph's engine takes of the host. Importing this does not import torch."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from evenstep_engines.errors import CacheError, EngineError

if TYPE_CHECKING:
    from evenstep_engines.graph_spec import GraphSpec

_GIB = 2**30
_LIBRARY_BYTES = 3 * _GIB // 4
# Host memory and disk for each byte of weights. TensorRT's export and engine are on the disk together.
_GROWTH = {"tensorrt": (2.0, 2.1), "onnxruntime": (1.1, 1.0)}


class BuildNeeds(NamedTuple):
    host_bytes: int  # at the peak, beside what the process that asks for the build holds
    disk_bytes: int  # at the peak, in the cache folder


def build_needs(backend_name: str, weight_bytes: int) -> BuildNeeds:
    """Estimates a build from one graph's weights in the engine's precision. docs/backends.md has the measurements."""
    if backend_name not in _GROWTH:  # it runs straight from the checkpoint
        return BuildNeeds(0, 0)
    host, disk = _GROWTH[backend_name]
    return BuildNeeds(int(host * weight_bytes) + _LIBRARY_BYTES, int(disk * weight_bytes))


def require_resources(backend_name: str, spec: "GraphSpec", folder: Path) -> None:
    """Refuses at once a build that would end in a kill or a full disk minutes from now."""
    if backend_name not in _GROWTH:
        return
    from evenstep_engines import memory  # imports torch

    needs = build_needs(backend_name, memory.graph_weight_bytes(spec))
    what = f"building the {spec.graph} engine for {backend_name} needs about"
    # Memory comes first: `auto` answers that refusal with a backend that needs no disk either.
    if needs.host_bytes > (free := memory.available_host_bytes()):
        raise EngineError(
            f"{what} {needs.host_bytes / _GIB:.1f} GiB of host memory, and {free / _GIB:.1f} GiB is free; "
            "free some, run `evenstep build` on a larger machine with the same GPU, or pass --backend torch"
        )
    if needs.disk_bytes > (free := shutil.disk_usage(folder).free):
        raise CacheError(
            f"{what} {needs.disk_bytes / _GIB:.1f} GiB in {folder}, and {free / _GIB:.1f} GiB is free; "
            "run `evenstep cache prune`, or pass another --cache-dir"
        )
