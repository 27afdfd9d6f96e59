"""Finds the TensorRT that suits torch and the driver, and holds what the builder and the runner both need of it."""

import importlib
import logging
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import distributions
from typing import Any

import torch

from evenstep_engines.backends import cuda
from evenstep_engines.errors import NO_MEMORY, EngineError, OutOfMemory
from evenstep_policy.errors import EvenstepError

_log = logging.getLogger(__name__)

_LEVELS = {"VERBOSE": logging.DEBUG, "INFO": logging.DEBUG, "WARNING": logging.WARNING}
_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
    "UINT8": torch.uint8,
}

# NVIDIA's migration guides: of the releases from 11.0 to 11.5.0, only this one supports JetPack.
_FOR_JETSON, _LAST_KNOWN = (11, 4, 1), (11, 5, 0)
_EXTRAS = {12: "tensorrt-cu12", 13: "tensorrt"}  # by CUDA's major version

Listener = Callable[[str, str], None]  # (severity, such as "WARNING"; message)


class TensorRTError(EngineError):
    """TensorRT is missing, or could not build, load or run an engine."""


class TensorRTOutOfMemory(TensorRTError, OutOfMemory):
    """TensorRT gave a lack of memory as its reason."""


class Bindings:
    """`tensorrt` or `tensorrt_rtx`, with one logger: TensorRT keeps the first it is given and ignores the rest."""

    def __init__(self, module: Any) -> None:
        self.trt = module
        self.is_rtx: bool = module.__name__ == "tensorrt_rtx"
        self.version = f"{module.__name__} {module.__version__}"
        self._listener: Listener = _forward_to_logging
        self._first_error: str | None = None
        receive = self._receive

        class Logger(module.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, msg: str) -> None:
                receive(severity.name, msg)

        self.logger = Logger()

    @contextmanager
    def logging_to(self, listener: Listener) -> Iterator[None]:
        previous, self._listener, self._first_error = self._listener, listener, None
        try:
            yield
        finally:
            self._listener = previous

    def check(self, succeeded: bool, action: str) -> None:
        """Raises unless a call succeeded, with the reason that TensorRT gave only to its logger."""
        reason, self._first_error = self._first_error, None
        if not succeeded:
            kind = TensorRTOutOfMemory if NO_MEMORY.search(reason or "") else TensorRTError
            raise kind(f"TensorRT could not {action}" + (f": {' '.join(reason.split())}" if reason else ""))

    def forget_error(self) -> None:
        """Drops the reason of a failure that does not matter, so that it is not given for the next."""
        self._first_error = None

    @contextmanager
    def attempting(self, action: str) -> Iterator[None]:
        """Turns what the bindings raise in the block into a `TensorRTError`, with the reason that they logged."""
        try:
            yield
        except EvenstepError:
            raise
        except Exception as error:
            logged, self._first_error = self._first_error, None
            reason = f"{type(error).__name__}: {error}" + (f": {logged}" if logged else "")
            raise TensorRTError(f"TensorRT could not {action}: {' '.join(reason.split())}") from error

    def _receive(self, severity: str, message: str) -> None:
        if severity.endswith("ERROR") and self._first_error is None:
            self._first_error = message
        self._listener(severity, message)


def torch_dtype(dtype: Any) -> torch.dtype | None:
    """Translates a TensorRT type. None if no graph takes or returns it."""
    return _DTYPES.get(dtype.name)


@cache
def find_bindings() -> Bindings:
    """Imports TensorRT 11, which covers more GPUs, or else TensorRT-RTX. With no GPU, only the latter can build."""
    names = ["tensorrt", "tensorrt_rtx"]
    problems = []
    for name in names if cuda.compute_capability() else reversed(names):
        # Before the import, which would load the other CUDA's libraries into this process.
        if cuda.compute_capability() and (conflict := cuda_conflict(name)):
            problems.append(f"{name}: {conflict}")
            continue
        try:
            module = importlib.import_module(name)
        except Exception as error:  # importing loads native libraries, and they fail in their own ways
            problems.append(f"{name}: {error}")
            continue
        if name == "tensorrt" and _is_jetson() and not _supports_jetson(_release(module)):
            raise TensorRTError(
                f"tensorrt {module.__version__} cannot be used on a Jetson; install {tensorrt_package()}"
            )
        if name == "tensorrt" and _release(module) < (11,):
            problems.append(f"tensorrt: found version {module.__version__}")
            continue
        return Bindings(module)
    remedy = tensorrt_package() if _is_jetson() else f"tensorrt 11 or tensorrt-rtx: {install_advice()}"
    raise TensorRTError(f"TensorRT is not usable ({'; '.join(problems)}); install {remedy}")


def installed_packages(module: str) -> dict[str, str]:
    """The version of each distribution that makes up `tensorrt` or `tensorrt_rtx`."""
    names = [module, *(f"{module}_cu{major}{part}" for major in _EXTRAS for part in ("", "_bindings", "_libs"))]
    return {name: found.version for name in names if (found := next(iter(distributions(name=name)), None))}


def cuda_conflict(module: str) -> str | None:
    """Why `module` cannot run beside torch. Only a package's name tells its CUDA, so a system package passes."""
    majors = [major for major in _EXTRAS if any(f"_cu{major}" in name for name in installed_packages(module))]
    if len(majors) != 1:
        return "its packages for CUDA 12 and 13 have overwritten each other's files" if majors else None
    conflicts = []
    if _torch_major() not in (None, majors[0]):
        conflicts.append(f"torch is built for CUDA {torch.version.cuda}")
    if (driver := cuda.driver_cuda()) and driver[0] < majors[0]:
        conflicts.append("the driver runs CUDA {}.{} at most".format(*driver))
    return f"it is built for CUDA {majors[0]}, but {' and '.join(conflicts)}" if conflicts else None


def install_advice() -> str:
    """The commands that install the TensorRT for torch's CUDA, after removing one that would share its files."""
    major, driver = _torch_major() or max(_EXTRAS), cuda.driver_cuda()
    if driver and driver[0] < major:
        return f"upgrade the NVIDIA driver to one for CUDA {major}"
    removal = f"pip uninstall -y {' '.join(installed_packages('tensorrt'))} && " if cuda_conflict("tensorrt") else ""
    return f"{removal}pip install '.[{_EXTRAS.get(major, 'tensorrt')}]'"


def _torch_major() -> int | None:
    return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None


def tensorrt_package() -> str:
    """What to install for the full TensorRT on this machine."""
    return "the SBSA package of TensorRT 11.4.1, on JetPack 7.2.2 or later" if _is_jetson() else "tensorrt 11"


def _is_jetson() -> bool:
    """By the kernel's name, which a container shares with its host."""
    return "tegra" in platform.release()


def _release(module: Any) -> tuple[int, ...]:
    return tuple(map(int, module.__version__.split(".")[:3]))


def _supports_jetson(release: tuple[int, ...]) -> bool:
    return release == _FOR_JETSON or release > _LAST_KNOWN


def _forward_to_logging(severity: str, message: str) -> None:
    _log.log(_LEVELS.get(severity, logging.ERROR), "%s", message)
