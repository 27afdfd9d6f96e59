"""What a policy sees of a backend: checked calls, and a count of every one that was not warm."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache

from evenstep_engines.backends.base import Engine
from evenstep_engines.backends.cuda import CallTimer, specialisations
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.observer import Observer
from evenstep_policy.errors import CheckpointError
from evenstep_policy.graphs import Shape, Tensors
from evenstep_policy.prompt_store import PromptStore


class GraphRunner:
    def __init__(self, engine: Engine, specs: Sequence[GraphSpec], observer: Observer) -> None:
        self.engine, self.specs = engine, {spec.name: spec for spec in specs}
        self.upload = engine.upload
        self.observers = [observer]  # others may join and leave between calls
        self.plan, self.dtype, self.device = specs[0].plan, specs[0].dtype, engine.device
        self.warmup_seconds: dict[Shape, float] = {}
        self.prompts = PromptStore()  # for a policy that keeps what `prefill` gave
        self.loaded_specs: Callable[[], Sequence[GraphSpec]] = lambda: specs  # with those of the policies beside it
        self.timer = CallTimer() if self.device.type == "cuda" else None
        self._run_cold: set[Shape] = set()
        by_name = self.specs
        self._inputs = cache(lambda shape: by_name[shape.name].inputs(shape))

    def warm(self, shape: Shape) -> None:
        """Prepares `shape`, and times one run of it."""
        feed = self.specs[shape.name].zeros(shape, self.device)
        self.engine.prepare(shape)
        self.engine.synchronize()
        started = time.perf_counter()
        result = self.engine.run(shape, feed)
        self.engine.synchronize()
        self.warmup_seconds[shape] = time.perf_counter() - started
        if not all(tensor.isfinite().all() for tensor in result.values()):
            raise CheckpointError(f"the weights give NaN or infinity in the {shape.graph} graph")

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        self._check(shape, feed)
        before = specialisations.count
        try:
            with ExitStack() as hooks:
                for observer in self.observers:
                    hooks.enter_context(observer.graph_call(shape, feed))
                if self.timer:
                    hooks.enter_context(self.timer.timing(shape))
                return self.engine.run(shape, feed)
        finally:
            if specialisations.count > before or not (shape in self.warmup_seconds or shape in self._run_cold):
                self._run_cold.add(shape)
                for observer in self.observers:
                    observer.recompiled(shape)

    def _check(self, shape: Shape, feed: Tensors) -> None:
        """An engine would broadcast or convert a wrong input without a word."""
        wanted = self._inputs(shape)
        given = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in feed.items()}
        if given != wanted:
            wrong = min(name for name in {*given, *wanted} if given.get(name) != wanted.get(name))
            raise ValueError(f"{shape}: input {wrong} is {given.get(wrong)}, need {wanted.get(wrong)}")
