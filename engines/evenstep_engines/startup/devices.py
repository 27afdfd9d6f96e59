"""`--devices`: the first device holds the whole policy, and each of the others a copy of the graphs that batch."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

import torch

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Backend, Engine
from evenstep_engines.backends.cuda import selected
from evenstep_engines.build_spec import BuildSpec
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.memory import DoesNotFit, require_memory
from evenstep_policy.errors import SettingsError
from evenstep_policy.graphs import Shape, Tensors


class SpreadEngine(Engine):
    """Inputs and outputs are on the first engine's device, which also runs every call that cannot be split.

    Rows are a guided request's two branches, or different requests. No thread is needed to run them side by side,
    since a GPU's engine only queues its work.
    """

    def __init__(self, engines: Sequence[Engine], specs: Iterable[GraphSpec]) -> None:
        super().__init__(device=engines[0].device)
        self._engines, self._batching = engines, {spec.name for spec in specs if spec.batches}

    def prepare(self, shape: Shape) -> None:
        for engine, part in self._shares(shape):
            with selected(engine.device):
                engine.prepare(part)

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        if len(shares := self._shares(shape)) == 1:
            return self._engines[0].run(shape, feed)
        # A copy between GPUs waits for what both have queued. So all inputs are copied before any engine is given its
        # work, and all outputs after, or the devices would take turns.
        feeds: list[Tensors] = [{name: tensor[: shares[0][1].rows] for name, tensor in feed.items()}]
        start = shares[0][1].rows
        for engine, part in shares[1:]:
            rows = slice(start, start := start + part.rows)
            feeds.append({name: tensor[rows].to(engine.device, copy=True) for name, tensor in feed.items()})
        results = []
        for (engine, part), own in zip(shares, feeds, strict=True):
            with selected(engine.device):
                results.append(engine.run(part, own))
        return {name: torch.cat([result[name].to(self.device) for result in results]) for name in results[0]}

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._engines[0].upload(tensor)

    def synchronize(self) -> None:
        for engine in self._engines:
            with selected(engine.device):
                engine.synchronize()

    def close(self) -> None:
        with ExitStack() as stack:  # closes every one, even if another has failed
            for engine in self._engines:
                stack.callback(selected(engine.device)(engine.close))

    def _shares(self, shape: Shape) -> list[tuple[Engine, Shape]]:
        engines = self._engines[: shape.rows if shape.name in self._batching else 1]
        each, extra = divmod(shape.rows, len(engines))
        return [(engine, shape._replace(rows=each + (index < extra))) for index, engine in enumerate(engines)]


def other_devices(build: BuildSpec) -> Iterator[tuple[torch.device, BuildSpec]]:
    """Each device after the first, with what it runs, once it is known to be there and to have the memory."""
    specs = [spec for spec in build.specs if spec.batches]
    for index in (build.options.devices or ())[1:] if specs else ():
        device = checked_device(index, build.backend)
        try:
            with selected(device):
                require_memory(specs, device.type == "cuda")
        except DoesNotFit as error:
            raise DoesNotFit(f"on device {index}, {error}") from None
        yield device, BuildSpec(build.options, build.backend, specs)


def checked_device(index: int, backend: Backend) -> torch.device:
    if not backend.uses_gpu:
        return torch.device("cpu")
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
    return torch.device("cuda", index)
