"""How much memory graphs need, and whether they fit. Asking first beats failing after minutes of building."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from evenstep_engines.backends import cuda
from evenstep_engines.graph_spec import GraphSpec
from evenstep_policy.errors import EvenstepError

_HOST_HEADROOM = 1.25  # for the one layer that is held twice while it loads, and for what the allocator keeps
_CGROUP = Path("/sys/fs/cgroup")


class DoesNotFit(EvenstepError):
    """There is too little memory, whichever backend is used."""


class MemoryBytes(NamedTuple):
    host: float
    device: float


def graph_weight_bytes(spec: GraphSpec) -> int:
    return sum(spec.tensor_bytes().values())


def unloaded_bytes(spec: GraphSpec, device: torch.device) -> int:
    """Its weights, less those that torch already holds there for another geometry."""
    held = spec.pool.held_bytes(spec.weights, spec.dtype, device) if spec.pool else 0
    return max(graph_weight_bytes(spec) - held, 0)


def memory_needs(specs: Sequence[GraphSpec], on_gpu: bool) -> MemoryBytes:
    """Estimates what serving `specs` together takes, beyond the libraries themselves."""
    offloaded = sum(graph_weight_bytes(spec) for spec in specs if spec.offloaded)
    owners = [spec for spec in specs if not spec.shares_weights]
    resident = sum(_layer_bytes(spec) if spec.offloaded else _new_bytes(spec, on_gpu) for spec in owners)
    if not on_gpu:
        return MemoryBytes(_HOST_HEADROOM * (resident + offloaded), 0)
    device = resident + max(map(working_bytes, specs))
    return MemoryBytes(offloaded + device * cuda.shares_host_memory(), device)


def free_memory(on_gpu: bool) -> MemoryBytes:
    host = available_host_bytes()
    # A Jetson's driver does not count the page cache as free, though it can have it.
    if not on_gpu or cuda.shares_host_memory():
        return MemoryBytes(host, host if on_gpu else 0)
    return MemoryBytes(host, cuda.unclaimed_bytes(torch.device("cuda", torch.cuda.current_device())))


def require_memory(specs: Sequence[GraphSpec], on_gpu: bool) -> None:
    """Refuses graphs that do not fit. A GPU would do so late in the start, and on the host Linux kills the process."""
    needs, free = memory_needs(specs, on_gpu), free_memory(on_gpu)
    even = ", even with the text tower on the host" if on_gpu and any(spec.offloaded for spec in specs) else ""
    for kind, needed, there in (("GPU memory", needs.device, free.device), ("memory", needs.host, free.host)):
        if needed > there:
            raise DoesNotFit(
                f"the model needs about {size_text(needed)} of {kind}, and {size_text(there)} is free{even}"
            )


def size_text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def available_host_bytes() -> float:
    """The lower of the machine's and the container's; infinite where neither can be read."""
    limits = [math.inf]
    with suppress(OSError, ValueError):
        limits.append(1024 * _field(Path("/proc/meminfo"), "MemAvailable:"))
    with suppress(OSError, ValueError):  # "max" means no limit
        limits.append(int((_CGROUP / "memory.max").read_text()) - _field(_CGROUP / "memory.stat", "anon"))
    return min(limits)


def _new_bytes(spec: GraphSpec, on_gpu: bool) -> int:
    if not spec.pool:
        return graph_weight_bytes(spec)
    return unloaded_bytes(spec, torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu"))


def _layer_bytes(spec: GraphSpec) -> int:
    return sum(size for name, size in spec.tensor_bytes().items() if "layers.0." in name)


def working_bytes(spec: GraphSpec, activations: bool = True) -> int:
    """The inputs and the widest activations of the largest call. No backend needs less."""
    return max(
        sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in spec.inputs(shape).values())
        + (spec.activation_bytes(shape) if activations else 0)
        for shape in spec.plan.shapes(spec.name)
    )


def _field(path: Path, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", path.read_text(), re.MULTILINE)
    return int(match[1] if match else "")
