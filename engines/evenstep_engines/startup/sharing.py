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
    loaded: set[str]  # the names of the graphs that `engine` still holds; they all have this one set
    users: int = 1
    key: str | None = None  # once it may be borrowed
    verdict: Verdict | None = None
    warmup_seconds: Mapping[Shape, float] = field(default_factory=dict)


class Shared:
    """What the policies of one process have in common. Load them one at a time, and run them all on one thread."""

    def __init__(self) -> None:
        self.prompts = PromptStore()
        self._graphs: dict[str, _Graph] = {}
        self._lock = threading.Lock()  # a policy may be closed while another loads

    def lacking(self, specs: Sequence[GraphSpec], options: EngineOptions, backend: Backend) -> list[GraphSpec]:
        """Lists the graphs that would have to be loaded. It hashes only weights of a size that is loaded already."""
        with self._lock:
            held = dict(self._graphs)
        sizes = [graph.spec.tensors() for graph in held.values()]
        return [spec for spec in specs if spec.tensors() not in sizes or _key(spec, options, backend) not in held]

    def borrow(self, key: str | None) -> _Graph | None:
        with self._lock:
            if graph := self._graphs.get(key or ""):
                graph.users += 1
            return graph

    def offer(self, key: str, graph: _Graph) -> None:
        with self._lock:
            if self._graphs.setdefault(key, graph) is graph:
                graph.key = key

    def release(self, graph: _Graph) -> None:
        with self._lock:
            graph.users -= 1
            if graph.users:
                return
            self._graphs.pop(graph.key or "", None)
            graph.loaded.remove(graph.spec.name)
            if graph.loaded:
                graph.engine.drop(graph.spec.name)
            else:
                graph.engine.close()


class SharingEngine(Engine):
    """One policy's graphs on the first device: those that it borrows, and those of its own engine."""

    def __init__(self, shared: Shared, build: BuildSpec) -> None:
        self._shared, self._own = shared, Engine()
        self._keys = {spec.name: _key(spec, build.options, build.backend) for spec in build.specs}
        self._graphs = {name: graph for name, key in self._keys.items() if (graph := shared.borrow(key))}
        self.borrowed = dict(self._graphs)
        self.verdicts: dict[str, Verdict] = {
            each.spec.graph: each.verdict for each in self.borrowed.values() if each.verdict
        }
        if self.borrowed:
            logger.info("sharing %s with a policy that is loaded", " and ".join(self.borrowed))

    def around(self, engine: Engine, specs: Sequence[GraphSpec]) -> Engine:
        """Takes over the engine that has loaded the other graphs."""
        self._own, self.device, loaded = engine, engine.device, {spec.name for spec in specs}
        self._graphs |= {spec.name: _Graph(spec, engine, loaded) for spec in specs}
        return self

    def pass_on(self, runner: GraphRunner) -> None:
        """Gives `runner` what comes with the borrowed graphs: their warm-up and their prompts."""
        runner.prompts = replace(self._shared.prompts, tower=self._graphs.get("prefill"))
        for graph in self.borrowed.values():
            runner.count_as_warm(graph.warmup_seconds)

    def lend(self, verdicts: Mapping[str, Verdict], seconds: Mapping[Shape, float]) -> None:
        """Offers its own graphs, which must be warm, to later policies. One that failed the gate is kept back."""
        for name, graph in self._graphs.items():
            verdict = verdicts.get(graph.spec.graph)
            if (key := self._keys[name]) and name not in self.borrowed and (verdict is None or verdict.passed):
                graph.verdict = verdict
                graph.warmup_seconds = {shape: seconds[shape] for shape in graph.spec.plan.shapes(name)}
                self._shared.offer(key, graph)

    def prepare(self, shape: Shape) -> None:
        self._graphs[shape.name].engine.prepare(shape)

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        return self._graphs[shape.name].engine.run(shape, feed)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._own.upload(tensor)

    def synchronize(self) -> None:
        self._own.synchronize()  # which waits for the caller's stream too, and so for the borrowed graphs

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
