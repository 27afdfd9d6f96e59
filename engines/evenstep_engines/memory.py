"""Whether another policy fits in the host's memory. A GPU refuses an allocation; Linux kills the process instead."""

import math
import re
from contextlib import suppress
from pathlib import Path

from evenstep_policy.checkpoint import Checkpoint, schema
from evenstep_policy.errors import EvenstepError

_HEADROOM = 1.25  # for activations, and the one layer that is held twice while it loads
_CGROUP = Path("/sys/fs/cgroup")


def require_host_memory(checkpoint: Checkpoint, bytes_per_weight: int) -> None:
    shapes = schema.transformer_shapes(checkpoint.config) | schema.encoder_shapes(checkpoint.vae_config)
    needed = _HEADROOM * bytes_per_weight * sum(map(math.prod, shapes.values()))
    if needed > (free := _available_bytes()):
        raise EvenstepError(f"it needs about {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} GiB is free")


def _available_bytes() -> float:
    """The lower of the machine's and the container's; infinite where neither can be read."""
    limits = [math.inf]
    with suppress(OSError, ValueError):
        limits.append(1024 * _field(Path("/proc/meminfo"), "MemAvailable:"))
    with suppress(OSError, ValueError):  # "max" means no limit
        limits.append(int((_CGROUP / "memory.max").read_text()) - _field(_CGROUP / "memory.stat", "anon"))
    return min(limits)


def _field(path: Path, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", path.read_text(), re.MULTILINE)
    return int(match[1] if match else "")
