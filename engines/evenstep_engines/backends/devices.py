"""Several devices behind one engine. The rows of a batched call are independent, so each device takes some of them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

import torch

from evenstep_engines.backends.base import Engine
from evenstep_policy.graphs import Shape, Tensors


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Makes a GPU the calling thread's current one, which is where engines are loaded and where they launch."""
    return torch.cuda.device(device.index) if device.type == "cuda" else nullcontext()


class SpreadEngine(Engine):
    """Inputs and outputs are on the first engine's device, which also runs every call of one row.

    Rows are a guided request's two branches, or different requests. No thread is needed to run them side by side,
    since a GPU's engine only queues its work.
    """

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines, self.device = engines, engines[0].device

    def prepare(self, shape: Shape) -> None:
        for engine, part in self._shares(shape):
            with selected(engine.device):
                engine.prepare(part)

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        if shape.rows == 1:
            return self._engines[0].run(shape, feed)
        shares = self._shares(shape)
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
                stack.callback(_close_on_its_device, engine)

    def _shares(self, shape: Shape) -> list[tuple[Engine, Shape]]:
        each, extra = divmod(shape.rows, len(self._engines))
        engines = enumerate(self._engines[: shape.rows])
        return [(engine, shape._replace(rows=each + (index < extra))) for index, engine in engines]


@contextmanager
def closed_on_failure(engine: Engine) -> Iterator[None]:
    """Closes `engine` if the block fails. It may fail to close too, which must not hide what broke it."""
    try:
        yield
    except BaseException:
        with suppress(Exception):
            _close_on_its_device(engine)
        raise


def _close_on_its_device(engine: Engine) -> None:
    with selected(engine.device):
        engine.close()
