"""Lets policies run each other's encoders and text towers where those are equal, and frees each with its last user.

A borrowed graph stays in the engine that loaded it, with that engine's stream, scratch memory and CUDA graphs' pool.
Every engine orders its stream with the caller's, and one thread makes all calls, so no two of them overlap.
"""

import logging
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch

from evenstep_engines.backends.base import Backend, Engine
from evenstep_engines.build_spec import BuildSpec
from evenstep_engines.cache.identity import execution_identity, tensors_digest
from evenstep_engines.cache.verdict import Verdict
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.options import EngineOptions
from evenstep_engines.runner import GraphRunner
from evenstep_engines.store import digest
from evenstep_policy.graphs import Shape, Tensors
from evenstep_policy.prompt_store import PromptStore

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Graph:
    spec: GraphSpec
    engine: Engine
    users: int = 1
    key: str | None = None  # once it may be borrowed
    verdict: Verdict | None = None
    warmup_seconds: Mapping[Shape, float] = field(default_factory=dict)


class Shared:
    """What the policies of one process have in common. Load them one at a time, and run them all on one thread."""

    def __init__(self) -> None:
        self.prompts = PromptStore()
        self.graphs: list[_Graph] = []  # all that are loaded
        self._lock = threading.Lock()  # a policy may be closed while another loads

    def loaded_specs(self) -> list[GraphSpec]:
        return [graph.spec for graph in self.graphs.copy()]

    def lacking(self, specs: Sequence[GraphSpec], options: EngineOptions, backend: Backend) -> list[GraphSpec]:
        """Lists the graphs that would have to be loaded. It hashes only weights of a size that is loaded already."""
        offered = {graph.key: graph.spec.tensors() for graph in self.graphs.copy() if graph.key}
        return [
            spec
            for spec in specs
            if spec.tensors() not in offered.values() or _key(spec, options, backend) not in offered
        ]

    def borrow(self, key: str | None) -> _Graph | None:
        with self._lock:
            if graph := next((each for each in self.graphs if key and each.key == key), None):
                graph.users += 1
            return graph

    def release(self, graph: _Graph) -> None:
        with self._lock:
            graph.users -= 1
            if graph.users:
                return
            self.graphs.remove(graph)
            if any(other.engine is graph.engine for other in self.graphs):
                graph.engine.drop(graph.spec.name)
            else:
                graph.engine.close()


class SharingEngine(Engine):
    """One policy's graphs on one device: those that it borrows, and those of its `own` engine."""

    def __init__(self, shared: Shared, build: BuildSpec) -> None:
        super().__init__()
        self._shared, self.own = shared, Engine()
        self._keys = {spec.name: _key(spec, build.options, build.backend) for spec in build.specs}
        self._graphs = {name: graph for name, key in self._keys.items() if (graph := shared.borrow(key))}
        self.borrowed = dict(self._graphs)
        if self.borrowed:
            logger.info("sharing %s with a policy that is loaded", " and ".join(self.borrowed))

    def take_over(self, engine: Engine, specs: Sequence[GraphSpec]) -> None:
        """Makes the engine that has loaded the other graphs its own."""
        self.own, self.device = engine, engine.device
        self._graphs |= {spec.name: _Graph(spec, engine) for spec in specs}
        self._shared.graphs += [self._graphs[spec.name] for spec in specs]

    def pass_on(self, runner: GraphRunner) -> None:
        """Gives `runner` the borrowed graphs' warm-up and prompts, and a view of the other policies."""
        runner.prompts = replace(self._shared.prompts, tower=self._graphs.get("prefill"))
        runner.loaded_specs = self._shared.loaded_specs
        for graph in self.borrowed.values():
            runner.warmup_seconds |= graph.warmup_seconds

    def lend(self, verdicts: Mapping[str, Verdict], seconds: Mapping[Shape, float]) -> None:
        """Offers its own graphs, which must be warm, to later policies. One that failed the gate is kept back."""
        for name, graph in self._graphs.items():
            verdict = verdicts.get(graph.spec.graph)
            if name not in self.borrowed and (verdict is None or verdict.passed):
                graph.warmup_seconds = {shape: seconds[shape] for shape in graph.spec.plan.shapes(name)}
                graph.verdict, graph.key = verdict, self._keys[name]

    def prepare(self, shape: Shape) -> None:
        self._graphs[shape.name].engine.prepare(shape)

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        return self._graphs[shape.name].engine.run(shape, feed)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.own.upload(tensor)

    def synchronize(self) -> None:
        self.own.synchronize()  # which waits for the caller's stream too, and so for the borrowed graphs

    def close(self) -> None:
        with ExitStack() as stack:  # releases every one, even if another has failed
            while self._graphs:
                stack.callback(self._shared.release, self._graphs.popitem()[1])


def _key(spec: GraphSpec, options: EngineOptions, backend: Backend) -> str | None:
    """Names all that decides a loaded graph's results. None for a graph that is never shared."""
    # Other geometries use a generation tower's weights, and `--devices` has copies of a graph that batches.
    if spec.graph == "denoise" or (spec.batches and len(options.devices or ()) > 1):
        return None
    folder = options.cache_folder
    identity = {**execution_identity(spec, backend, folder), "weights": tensors_digest(spec, folder)}
    return digest(identity, backend.label, [(shape, spec.plan.is_hot(shape)) for shape in spec.plan.shapes(spec.name)])
