"""The contract that every backend keeps. Building an engine is separate from running it."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from evenstep_engines.backends import cuda
from evenstep_engines.kernel_names import Kernels
from evenstep_engines.options import CPU_BACKENDS
from evenstep_engines.plan import Plan
from evenstep_policy.checkpoint import Checkpoint
from evenstep_policy.cosmos3.model import load_module
from evenstep_policy.cosmos3.model.signatures import TensorSpec as TensorSpec
from evenstep_policy.cosmos3.model.signatures import signature
from evenstep_policy.cosmos3.model.variants import ScoringTower, TrimmedTower
from evenstep_policy.graphs import TRIMMED, Geometry, GraphName, Shape, Tensors
from evenstep_policy.model.fp8 import Scales as Scales
from evenstep_policy.model.layers import Attention, folded_attention
from evenstep_policy.model.weight_pool import WeightPool

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Loaded = dict[tuple[GraphName, bool], torch.nn.Module]  # by graph, and whether it is without FP8


@dataclass(frozen=True)
class GraphSpec:
    """Everything needed to build one graph. It can be pickled."""

    graph: GraphName
    checkpoint: Checkpoint
    geometry: Geometry
    plan: Plan
    precision: str  # a key of DTYPES; with `scales`, the precision around the FP8 layers
    scales: Scales | None = None
    offloaded: bool = False  # its weights stay on the host, and torch runs it whatever the backend
    variant: str = ""
    scored_frames: int = 0  # future frames for which it also gives the `attention` that chooses what to prune
    shares_weights: bool = False  # with an earlier graph of the same engine, so they take no more memory
    kernels: Kernels = ()  # for the backend to apply; `module` stays the reference
    pool: WeightPool | None = field(default=None, compare=False, repr=False)  # of weights that torch's engines share

    @property
    def name(self) -> str:
        return Shape(self.graph, variant=self.variant).name

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def inputs(self, shape: Shape) -> Mapping[str, TensorSpec]:
        return signature(self.checkpoint.config, self.geometry, self.plan.prefill_chunk, self.dtype, shape)[0]

    def outputs(self, shape: Shape) -> Mapping[str, TensorSpec]:
        config = self.checkpoint.config
        outputs = signature(config, self.geometry, self.plan.prefill_chunk, self.dtype, shape)[1]
        if self.scored_frames:
            outputs["attention"] = TensorSpec((shape.rows, config.num_hidden_layers, *self._scored_tokens))
        return {"action_velocity": outputs["action_velocity"]} if self.variant == TRIMMED else outputs

    def zeros(self, shape: Shape, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        """A valid feed: a black image, or an empty prompt."""
        return {
            name: torch.zeros(spec.shape, dtype=spec.dtype, device=device) for name, spec in self.inputs(shape).items()
        }

    def module(
        self,
        device: torch.device | str = "cpu",
        attention: Attention = folded_attention,
        resident: bool = True,
        loaded: Loaded | None = None,
    ) -> torch.nn.Module:
        """The graphs of one engine pass the same `loaded`, and variants then share their modules.

        Without it the module shares nothing, not even through `pool`, as befits a reference.
        """
        pool = None if loaded is None else self.pool
        loaded, key = {} if loaded is None else loaded, (self.graph, self.scales is None)
        if key not in loaded:
            loaded[key] = load_module(
                self.graph, self.checkpoint, self.geometry, self.dtype, device, attention, resident, self.scales, pool
            )
        return self._wrapped(loaded[key])

    def _wrapped(self, module: Any) -> torch.nn.Module:
        if self.scored_frames:
            return ScoringTower(module, *self._scored_tokens, dict(self.geometry.tokens)["action"]).eval()
        return TrimmedTower(module, dict(self.geometry.tokens)["action"]).eval() if self.variant == TRIMMED else module

    @property
    def _scored_tokens(self) -> tuple[int, int]:
        """(future frames, tokens in each)"""
        return self.scored_frames, dict(self.geometry.tokens)["video"] // (self.scored_frames + 1)


class Engine:
    """The loaded graphs of one policy. One thread at a time may use it.

    The defaults suit the CPU, where a call has finished by the time it returns.
    """

    device = torch.device("cpu")

    def prepare(self, shape: Shape) -> None:
        """Compiles or captures whatever `shape` needs."""

    def run(self, shape: Shape, feed: Tensors) -> Tensors:
        """Leaves `feed` unchanged. The caller owns the result, which the device may still be computing."""
        raise NotImplementedError

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def synchronize(self) -> None:
        pass

    def close(self) -> None:
        pass


class Backend(ABC):
    name: str  # the runtime
    label: str  # as `--backend` takes it: the runtime, and for a fallback what sets it apart
    builds = True  # False if it runs straight from the checkpoint
    needs_gpu = False  # its engines are made for a GPU, even on a machine that has none
    has_own_scratch = False  # a loaded engine holds the memory for its activations

    @property
    @abstractmethod
    def precisions(self) -> tuple[str, ...]:
        """The default comes first."""

    @property
    def uses_gpu(self) -> bool:
        return self.name not in CPU_BACKENDS and cuda.compute_capability() is not None

    @property
    def is_eager(self) -> bool:
        """True if it calls the torch modules as they are."""
        return not self.builds and not self.uses_gpu

    def device_name(self) -> str:
        if self.uses_gpu:
            return cuda.gpu_name()
        return "no GPU" if self.needs_gpu else f"CPU ({platform.machine()})"

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def unavailable(self) -> str | None:
        """Why it cannot run here."""

    def build(self, spec: GraphSpec, folder: Path) -> None:
        """Writes an engine into an empty folder."""
        raise NotImplementedError(f"{self.label} builds no engines")

    @abstractmethod
    def load(self, built: Sequence[tuple[GraphSpec, Path]]) -> Engine: ...
