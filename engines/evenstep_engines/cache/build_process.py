"""Builds engines in subprocesses, which keeps the exporter's memory and its hold on the GIL away from serving."""

import errno
import os
import re
import resource
import shutil
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from evenstep_engines.errors import NO_MEMORY, CacheError, EngineError
from evenstep_engines.worker import CallFailed, Worker
from evenstep_policy.errors import CheckpointError, EvenstepError

if TYPE_CHECKING:
    from evenstep_engines.graph_spec import GraphSpec

_RETIRE_AFTER_BYTES = 2 * 2**30  # the allocator keeps what a build peaked at, and only exiting gives it back
_FULL_BELOW_BYTES = 2**16
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written")  # numpy's `tofile` gives no errno
_STOPPED = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGQUIT)  # as a service manager stops a group
_LIBRARY_BYTES = 3 * 2**28
# Host memory and disk for each byte of weights. TensorRT's export and engine are on the disk together.
_GROWTH = {"tensorrt": (2.0, 2.1), "onnxruntime": (1.1, 1.0)}

# What a failure says: that this engine does not build, that it needs more memory, that the files are bad, or nothing.
Blame = Literal["engine", "memory", "checkpoint", "circumstance"]


class BuildError(EngineError):
    """An engine could not be built."""

    def __init__(self, message: str, blame: Blame = "circumstance") -> None:
        super().__init__(message)
        self.blame = blame


class _Reply(NamedTuple):
    problem: str | None = None
    blame: Blame = "circumstance"
    disk_errno: int | None = None
    peak_bytes: int = 0
    only_exported: bool = False


class Builder:
    """One process for each step of many engines, started on the first. They end when this one does, however that is.

    A backend builds in one step, or has `export` and `compile`, as TensorRT's does.
    """

    def __init__(self, stack: ExitStack, retire_after_bytes: int = _RETIRE_AFTER_BYTES) -> None:
        self._workers = [stack.enter_context(closing(Worker())) for _ in range(2)]
        self._retire_after_bytes = retire_after_bytes

    def build(self, backend: str, spec: "GraphSpec", folder: Path, cache_folder: Path | None = None) -> None:
        """Raises OSError for a full disk and CheckpointError for bad files, where no other backend would do better."""
        reply = _Reply()
        for worker in self._workers:
            try:
                reply = worker.call(_build, backend, spec, folder, cache_folder, reply.only_exported)
            except CallFailed as failure:
                reply = _reply_to(failure)
            if reply.problem is not None or reply.peak_bytes > self._retire_after_bytes:
                worker.close()
            if not reply.only_exported:
                break
        if reply.problem is None:
            return
        if reply.blame == "checkpoint":
            raise CheckpointError(reply.problem)
        # Native code may report a full disk as any error at all, or crash on it.
        if code := reply.disk_errno or (shutil.disk_usage(folder).free < _FULL_BELOW_BYTES and errno.ENOSPC):
            raise OSError(code, os.strerror(code))
        raise BuildError(f"cannot build the {spec.graph} engine for {backend}: {reply.problem}", reply.blame)


def build_needs(backend_name: str, weight_bytes: int) -> tuple[float, float]:
    """Estimates the peaks of host memory and disk from one graph's weights. docs/backends.md has the measurements."""
    host, disk = _GROWTH[backend_name]
    return host * weight_bytes + _LIBRARY_BYTES, disk * weight_bytes


def require_resources(backend_name: str, spec: "GraphSpec", folder: Path) -> None:
    """Refuses at once a build that would end in a kill or a full disk minutes from now."""
    if backend_name not in _GROWTH:
        return
    from evenstep_engines.memory import available_host_bytes, graph_weight_bytes, size_text  # imports torch

    host, disk = build_needs(backend_name, graph_weight_bytes(spec))
    what = f"building the {spec.graph} engine for {backend_name} needs about"
    # Memory comes first: `auto` answers that refusal with a backend that needs no disk either.
    if host > (free := available_host_bytes()):
        raise EngineError(
            f"{what} {size_text(host)} of host memory, and {size_text(free)} is free; "
            "free some, run `evenstep build` on a larger machine with the same GPU, or pass --backend torch"
        )
    if disk > (free := shutil.disk_usage(folder).free):
        raise CacheError(
            f"{what} {size_text(disk)} in {folder}, and {size_text(free)} is free; "
            "run `evenstep cache prune`, or pass another --cache-dir"
        )


def _reply_to(failure: CallFailed) -> _Reply:
    if failure.status is None:
        return _Reply(str(failure))
    if failure.status == -signal.SIGKILL:
        return _Reply("the builder was killed, perhaps for lack of memory", "memory")
    return _Reply("the builder was stopped") if failure.status in _STOPPED else _Reply("the builder crashed", "engine")


def _build(label: str, spec: "GraphSpec", folder: Path, cache_folder: Path | None, is_exported: bool) -> _Reply:
    from evenstep_engines.backends import get_backend  # imports torch

    try:
        backend: Any = get_backend(label)
        if is_exported:
            backend.compile(spec, folder, cache_folder)
        else:
            getattr(backend, "export", backend.build)(spec, folder)
    except Exception as error:
        with suppress(OSError):  # the log may be on the disk that is full
            traceback.print_exc()
        return _Reply(_first_cause(error), _blame(error), _disk_errno(error), _peak_bytes())
    return _Reply(peak_bytes=_peak_bytes(), only_exported=hasattr(backend, "export") and not is_exported)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _blame(error: BaseException) -> Blame:
    if any(NO_MEMORY.search(f"{type(cause).__name__}: {cause}") for cause in _causes(error)):
        return "memory"
    if any(isinstance(cause, CheckpointError) for cause in _causes(error)):
        return "checkpoint"
    return "circumstance" if any(isinstance(cause, OSError | ImportError) for cause in _causes(error)) else "engine"


def _disk_errno(error: BaseException) -> int | None:
    for cause in _causes(error):
        if isinstance(cause, OSError) and (cause.errno in _NO_ROOM or _SHORT_WRITE.search(str(cause))):
            return cause.errno or errno.ENOSPC
    return None


def _peak_bytes() -> int:
    with suppress(OSError):  # preferred, because on Linux getrusage starts from the parent's peak
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _first_cause(error: BaseException) -> str:
    while not isinstance(error, EvenstepError) and error.__cause__ is not None:
        error = error.__cause__
    text = str(error) if isinstance(error, EvenstepError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())[:500]
