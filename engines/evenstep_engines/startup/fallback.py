"""Which backends to try, in which order, and what happens when one fails."""

import gc
import logging
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from evenstep_engines.backends import cuda, get_backend
from evenstep_engines.backends.base import Backend
from evenstep_engines.backends.kernels import backend_unsupported_reason
from evenstep_engines.build_spec import resolve_precision
from evenstep_engines.errors import EngineError, OutOfMemory, ParityError
from evenstep_engines.kernel_names import STOCK
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_policy.errors import EvenstepError, SettingsError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_ON_A_GPU = ("tensorrt", "tensorrt-opset20", "torch", "torch-uncompiled")
_ON_THE_CPU = ("onnxruntime", "torch")


@dataclass
class Candidate:
    """One way to start."""

    backend: Backend
    options: EngineOptions
    failure: EngineError | None = field(default=None, init=False)  # why it did not start, once it has been tried


C = TypeVar("C", bound=Candidate)


def survey_backends(options: EngineOptions) -> list[tuple[Backend, str | None]]:
    """The backend that was named, or all that `auto` considers here, best first, each with why it cannot serve."""
    automatic = _ON_A_GPU if cuda.compute_capability() else _ON_THE_CPU
    backends = map(get_backend, automatic if options.backend == "auto" else [options.backend])
    return [(backend, _unsupported_reason(backend, options)) for backend in backends]


def candidate_backends(options: EngineOptions) -> list[Backend]:
    """The backends that can serve, best first. Where none can, one is left to say why, and may still build."""
    surveyed = survey_backends(options)
    usable = [backend for backend, reason in surveyed if reason is None]
    if not usable:
        # Where kernels were asked for, torch has more to say about them than its uncompiled fallback.
        usable = [get_backend("torch") if options.asked_kernels and surveyed[1:] else surveyed[-1][0]]
    if surveyed[1:]:
        for backend, reason in surveyed:
            if backend not in usable:
                logger.info("backend auto: not %s, because %s", backend.label, reason)
        logger.info("backend auto: %s", ", then ".join(backend.label for backend in usable))
    resolve_precision(options, usable[0])
    return usable


def runnable(backend: Backend) -> Backend:
    if reason := backend.unavailable():
        raise SettingsError(f"backend {backend.label} cannot run here: {reason}")
    return backend


def start_first(candidates: Iterable[C], start: Callable[[C], T], observer: Observer) -> T:
    """Starts each candidate in turn until one works. If none does, the last one's error is raised."""
    failed: C | None = None
    for candidate in candidates:
        if failed is not None:
            _report_fallback(failed, candidate, observer)
            gc.collect()  # here, since the `except` block's traceback held what had been loaded
            torch.cuda.empty_cache()
        try:
            with blamed_on(candidate.backend, "start"):
                return start(candidate)
        except EngineError as error:
            # A new error, since the traceback of this one holds the failed engine's memory.
            failed, candidate.failure = candidate, type(error)(*error.args)
    assert failed and failed.failure
    raise failed.failure


def _report_fallback(failed: Candidate, following: Candidate, observer: Observer) -> None:
    label = failed.backend.label
    if following.options.offload_text != failed.options.offload_text:
        successor = f"{following.backend.label} --offload-text"
    else:
        successor = f"{label} --kernels {STOCK}" if following.backend is failed.backend else following.backend.label
    if cuda.is_lost():
        advice = f"the GPU cannot be used again by this process, so start with --backend {successor}"
        raise EngineError(f"{failed.failure}; {advice}")
    logger.error("FALLING BACK from %s to %s: %s", label, successor, str(failed.failure))
    if not successor.endswith(STOCK):  # the backend itself goes on serving
        observer.fell_back(failed.backend.label, "parity" if isinstance(failed.failure, ParityError) else "engine")


@contextmanager
def blamed_on(backend: Backend, action: str) -> Iterator[None]:
    """Runtimes raise errors of any type. Each becomes one line that another backend may get past."""
    try:
        yield
    except EvenstepError:
        raise
    except Exception as error:
        logger.debug("%s could not %s:\n%s", backend.label, action, traceback.format_exc())
        if _is_lack_of_memory(error):
            raise OutOfMemory(f"{backend.label} could not {action}: {_out_of_memory(error)}") from error
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:500]
        raise EngineError(f"{backend.label} could not {action}: {cause}") from error


def _unsupported_reason(backend: Backend, options: EngineOptions) -> str | None:
    if options.precision not in (None, *backend.precisions):
        return f"it has no {options.precision}"
    for name in options.asked_kernels:
        if reason := backend_unsupported_reason(name, backend):
            return f"it cannot use {name}: {reason}"
    return backend.unavailable()


def _is_lack_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error).lower()


def _out_of_memory(error: BaseException) -> str:
    advice = "`evenstep doctor` says what it needs"
    if isinstance(error, MemoryError):
        return f"the host ran out of memory; {advice}"
    return f"the GPU ran out of memory; a lower --max-rows or --offload-text needs less, and {advice}"
