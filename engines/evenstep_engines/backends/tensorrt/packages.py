"""Which of NVIDIA's TensorRT packages are installed, and whether their CUDA suits torch and the driver."""

from importlib.metadata import distributions

import torch

from evenstep_engines.backends import cuda

_EXTRAS = {12: "tensorrt-cu12", 13: "tensorrt"}  # by CUDA's major version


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
