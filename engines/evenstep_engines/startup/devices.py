"""`--devices`: the first device holds the whole policy, and each of the others a copy of the graphs that batch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Backend
from evenstep_engines.backends.devices import selected
from evenstep_engines.build_spec import BuildSpec
from evenstep_engines.cache.verdict import Verdict
from evenstep_engines.memory import DoesNotFit, require_memory
from evenstep_engines.observer import OnDevice
from evenstep_policy.errors import SettingsError


def other_devices(build: BuildSpec) -> Iterator[tuple[torch.device, BuildSpec]]:
    """Each device after the first, with what it runs, once it is known to be there and to have the memory."""
    specs = [spec for spec in build.specs if spec.batches]
    identities = {spec.name: build.identities[spec.name] for spec in specs}
    part = BuildSpec(build.options, build.backend, build.precision, specs, identities)
    for index in (build.options.devices or ())[1:] if specs else ():
        device = checked_device(index, build.backend)
        try:
            with selected(device):
                require_memory(specs, device.type == "cuda")
        except DoesNotFit as error:
            raise DoesNotFit(f"on device {index}, {error}") from None
        yield device, part


def checked_device(index: int, backend: Backend) -> torch.device:
    if not backend.uses_gpu:
        return torch.device("cpu")
    _check_gpu(index)
    return torch.device("cuda", index)


def with_checks_of(verdicts: Mapping[str, Verdict], more: Mapping[str, Verdict]) -> dict[str, Verdict]:
    return {**verdicts, **{graph: Verdict(verdicts[graph].checks + each.checks) for graph, each in more.items()}}


def _check_gpu(index: int) -> None:
    if index >= (count := torch.cuda.device_count()):
        raise SettingsError(f"devices: got {index}, and the GPUs that this process sees are 0 to {count - 1}")
    first = cuda.gpu_name()
    with torch.cuda.device(index):
        if (name := cuda.gpu_name()) != first:  # engines are built for one model of GPU
            raise SettingsError(f"devices: {index} is a {name} and 0 a {first}, need GPUs of one model")
    # With some IOMMU settings, copies between GPUs deliver garbage and report no error.
    here, there = (torch.arange(2**18, device=torch.device("cuda", each)) for each in (0, index))
    if not (here.to(there.device) == there).all() or not (-there).to(here.device).eq(-here).all():
        raise SettingsError(f"devices: copies between 0 and {index} arrive damaged; check the IOMMU and ACS settings")


def on_selected(on_device: OnDevice, device: torch.device, work: Callable[[], Any]) -> Any:
    """Runs `work` on the device's thread, with `device` as the current GPU."""

    def there() -> Any:
        with selected(device):
            return work()

    return on_device(there)
