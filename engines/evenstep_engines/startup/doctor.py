"""What a start would meet on this machine, found without loading weights or building anything."""

import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

import torch
from huggingface_hub.constants import HF_HUB_CACHE

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Backend
from evenstep_engines.backends.tensorrt.bindings import install_advice, installed_packages
from evenstep_engines.cache.build_process import build_needs
from evenstep_engines.cache.identity import policy_id
from evenstep_engines.errors import CacheError
from evenstep_engines.family import open_family
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.memory import free_memory, graph_weight_bytes, memory_needs, size_text
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.candidates import PolicyCandidate, candidates, survey_backends
from evenstep_policy.checkpoint import Checkpoint, open_checkpoint, outline_checkpoint
from evenstep_policy.errors import EvenstepError
from evenstep_policy.observation import Observation

_LIBRARIES = ("torch", "triton", "tensorrt", "tensorrt_rtx_cu13", "onnxruntime", "onnx", "onnxscript", "transformers")
# A phrase of a backend's reason, and the command that removes it. The first that matches counts.
_FIXES = {
    "Jetson": "install the SBSA package of TensorRT 11.4.1, on JetPack 7.2.2 or later",
    "has no bfloat16": "CUDA_VISIBLE_DEVICES='' evenstep serve ...",
    "tensorrt": "{tensorrt}",
    "Triton needs a C compiler": "apt-get install gcc",
    "needs Triton": "pip install triton",
    "onnxruntime": "pip install onnxruntime",
    "it has no": "leave out --precision",
    "no CUDA GPU": "evenstep serve --backend auto ...",
}


@dataclass(frozen=True)
class Problem:
    severity: Literal["error", "warning"]  # a server starts in spite of a warning
    problem: str
    fix: str


@dataclass(frozen=True)
class Need:
    resource: str
    needed_bytes: int
    free_bytes: int | None  # None where it cannot be read


@dataclass
class Diagnosis:
    """Its fields are the keys of `evenstep doctor --json`."""

    gpu: dict[str, Any] | None = None
    libraries: dict[str, str | None] = field(default_factory=dict)
    backend: str | None = None
    backends: dict[str, str | None] = field(default_factory=dict)  # best first, with why each cannot be used
    checkpoint: dict[str, Any] | None = None
    needs: list[Need] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def weigh(self, resource: str, needed: float, free: float, fix: str, fatal: bool = True) -> None:
        if needed:
            self.needs.append(Need(resource, int(needed), None if free == float("inf") else int(free)))
        if needed > free:
            problem = f"{resource}: about {size_text(needed)} is needed, and {size_text(free)} is free"
            self.problems.append(Problem("error" if fatal else "warning", problem, fix))


def diagnose(
    source: str | None,
    revision: str | None,
    settings: dict[str, Any],
    options: EngineOptions,
    base: str | None = None,
    calibration: Callable[[], Sequence[Observation]] = tuple,
    check: Callable[[Checkpoint], None] = lambda _: None,
) -> Diagnosis:
    """`check` raises what a server would have against the checkpoint, besides its engines' problems."""
    found = Diagnosis(libraries={"python": platform.python_version()} | {name: _version(name) for name in _LIBRARIES})
    found.libraries |= installed_packages("tensorrt") | installed_packages("tensorrt_rtx")
    _find_gpu(found)
    usable = _find_backends(found, options)
    if source is not None and usable:
        try:
            outline, download_bytes = outline_checkpoint(source, revision, base)
            first = _find_needs(found, outline, download_bytes, settings, options, usable)
            check(outline)
            if found.checkpoint and download_bytes == 0:
                whole = open_checkpoint(source, revision, base)  # the outline of a Hub id has no weights
                first = next(candidates(open_family(whole, settings), options, usable))
                found.checkpoint["policy_id"] = _policy_id(first, calibration())
        except EvenstepError as error:
            found.problems.append(Problem("error", str(error), "correct that, and run `evenstep doctor` again"))
    return found


def _find_gpu(found: Diagnosis) -> None:
    if capability := cuda.compute_capability():
        found.gpu = {
            "name": torch.cuda.get_device_name(),
            "compute_capability": "{}.{}".format(*capability),
            "memory_bytes": torch.cuda.get_device_properties().total_memory,
            "driver": cuda.driver_version(),
        }
        found.libraries |= {"cuda": torch.version.cuda, "cudnn": str(torch.backends.cudnn.version())}
    elif card := _card_seen_by_driver():
        if torch.version.cuda is None:
            cause, fix = "this is a CPU build of torch", "pip install --force-reinstall torch"
        elif "CUDA_VISIBLE_DEVICES" in os.environ:
            cause, fix = "CUDA_VISIBLE_DEVICES may hide it", "unset CUDA_VISIBLE_DEVICES"
        else:
            cause, fix = f"torch needs a driver for CUDA {torch.version.cuda}", "upgrade the NVIDIA driver"
        found.problems.append(Problem("warning", f"the driver sees {card}, but torch sees no GPU: {cause}", fix))


def _find_backends(found: Diagnosis, options: EngineOptions) -> list[Backend]:
    surveyed = survey_backends(options)
    usable = [backend for backend, reason in surveyed if reason is None]
    found.backends = {backend.label: reason for backend, reason in surveyed}
    found.backend = usable[0].label if usable else None
    blocked: dict[str, list[str]] = {}
    for backend, reason in surveyed:
        if reason is not None:
            blocked.setdefault(reason, []).append(backend.label)
    for reason, labels in blocked.items():
        fix = next((fix for phrase, fix in _FIXES.items() if phrase in reason), "choose another --backend")
        fix = fix.format(tensorrt=install_advice())
        found.problems.append(Problem("warning" if usable else "error", f"{', '.join(labels)}: {reason}", fix))
    return usable


def _find_needs(
    found: Diagnosis,
    checkpoint: Checkpoint,
    download_bytes: int | None,
    overrides: dict[str, Any],
    options: EngineOptions,
    backends: list[Backend],
) -> PolicyCandidate:
    for warning in checkpoint.warnings(overrides):
        found.problems.append(Problem("warning", warning, "settle that before it drives a robot"))
    first = next(candidates(open_family(checkpoint, overrides), options, backends))
    backend, options, specs, on_gpu = first.backend, first.options, first.largest_specs, first.backend.uses_gpu
    found.checkpoint = {
        "name": checkpoint.origin,
        "policy_id": None,
        "family": checkpoint.model_name,
        "download_bytes": download_bytes,
        "offload_text": bool(options.offload_text),
    }
    needs, free = memory_needs(specs, on_gpu), free_memory(on_gpu)
    smaller = "lower --max-rows" if options.offload_text else "add --offload-text"
    found.weigh("GPU memory", needs.device, free.device, f"stop what `nvidia-smi` lists, {smaller} or use a larger GPU")
    found.weigh("host memory", needs.host, free.host, "free some, or raise the container's memory limit")
    hub_cache = Path(HF_HUB_CACHE)
    found.weigh("disk for the download", download_bytes or 0, _free_disk(hub_cache), "export HF_HOME=/a/larger/disk")
    if backend.builds:
        _find_build_needs(found, specs, backend, options)
    return first


def _policy_id(candidate: PolicyCandidate, calibration: Sequence[Observation]) -> str | None:
    """Hashes the weights unless the cache remembers them, and writes nothing there. None until FP8 is calibrated."""
    with tempfile.TemporaryDirectory() as scratch:
        for notes in ("digests", "calibrations"):
            with suppress(OSError):
                shutil.copytree(candidate.options.cache_folder / notes, Path(scratch, notes))
        options = replace(candidate.options, cache_dir=Path(scratch), build=False)
        try:
            build = replace(candidate, options=options).build_spec(calibration, Observer())
        except CacheError:
            return None
    return policy_id(build.answering, build.family.tokenizer_digest, build.family.settings)


def _find_build_needs(found: Diagnosis, specs: list[GraphSpec], backend: Backend, options: EngineOptions) -> None:
    """The engines may already be stored, so these are only warnings."""
    sizes = sorted(graph_weight_bytes(spec) for spec in specs if not spec.offloaded)
    host, disk = build_needs(backend.name, sizes[-1])
    elsewhere = "run `evenstep build` on a larger machine with the same GPU, or add --backend torch"
    found.weigh("host memory for the first build", host, free_memory(False).host, elsewhere, fatal=False)
    prune = "evenstep cache prune, or pass another --cache-dir"
    found.weigh(
        "disk for the first build", disk + sum(sizes[:-1]), _free_disk(options.cache_folder), prune, fatal=False
    )


def _free_disk(folder: Path) -> int:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(nearest).free


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _card_seen_by_driver() -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.partition("\n")[0]
    return None
