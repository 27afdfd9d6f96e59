"""What a family tells the backends, the cache and the gate about each of its graphs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from evenstep_engines.kernel_names import Kernels, Sizes
from evenstep_engines.plan import Plan
from evenstep_policy.checkpoint import Checkpoint
from evenstep_policy.checkpoint.weights import Shapes, Weights
from evenstep_policy.graphs import GraphName, Shape, Specs, Tensors
from evenstep_policy.model.fp8 import Scales
from evenstep_policy.model.kernel_layout import KernelLayout
from evenstep_policy.model.layers import Attention, Source, folded_attention
from evenstep_policy.model.tower import Tower
from evenstep_policy.model.weight_pool import WeightPool

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Loaded = dict[tuple[GraphName, bool], torch.nn.Module]  # by graph, and whether it is without FP8
Forward = Callable[[Tensors], Tensors]


@dataclass(frozen=True)
class GraphSpec(ABC):
    """Everything needed to build, run and check one graph. It can be pickled. A family has a subclass for each."""

    graph: ClassVar[GraphName]
    batches: ClassVar[bool] = False  # its rows are independent, so each of `--devices` holds a copy and takes some
    kv_inputs: ClassVar[tuple[str, ...]] = ()  # keys and values of all layers, which a reference uploads layer by layer
    pads_outputs: ClassVar[bool] = False  # with zeros, after the last valid token
    channels_first: ClassVar[bool] = False  # in its outputs; otherwise tokens and then channels are the last two axes

    checkpoint: Checkpoint
    plan: Plan
    precision: str  # a key of DTYPES; with `scales`, the precision around the FP8 layers
    scales: Scales | None = None
    offloaded: bool = False  # its module is a `Tower` that stays on the host, and torch runs it whatever the backend
    variant: str = ""
    shares_weights: bool = False  # with an earlier graph of the same engine, so they take no more memory
    changes_answer: bool = True  # false for an exact shortcut, which fingerprints leave out
    steps: tuple[int, ...] = ()  # says which steps of a request run on it, where the options decide that
    kernels: Kernels = ()  # for the backend to apply; `module` stays the reference
    pool: WeightPool | None = field(default=None, compare=False, repr=False)  # of weights that torch's engines share

    @abstractmethod
    def signature(self, shape: Shape) -> tuple[Specs, Specs]:
        """Returns the inputs and the outputs. An export leaves open the axes that follow the rows or the capacity."""

    @abstractmethod
    def load(self, source: Source, resident: bool) -> nn.Module:
        """Reads the weights into a module that takes and returns a dict of tensors. `Tower` explains `resident`."""

    @abstractmethod
    def tensors(self) -> Shapes:
        """Lists every tensor of `weights` that `load` reads, with the shape in which the module holds it.

        Checkpoints that agree in these and in `dimensions` share an engine, so none may be left out.
        """

    @abstractmethod
    def identity_fields(self) -> dict[str, Any]:
        """Returns `geometry`, `graph_version`, and whatever else changes its engine that only the family knows."""

    @abstractmethod
    def probe(self, length: int, draw: int = 0, loud: bool = True) -> dict[str, Tensor]:
        """Draws one row of inputs for a prompt of `length` tokens. With `loud`, a wrong mask must change the output."""

    def padded(self, probe: Tensors, length: int, capacity: int) -> Tensors:
        """Turns a probe into a row of an engine's call."""
        return probe

    def unpadded(self, probe: Tensors) -> Tensors:
        """Turns a probe into the reference's input, with no padding to mask."""
        return probe

    def as_variant(self, module: Any) -> nn.Module:
        """Wraps a loaded module, which its other variants may share."""
        return module

    def fused(self, module: Any) -> Forward:
        """Returns what runs `module` on torch's GPU backend, through our kernels. It may take the module over."""
        return module

    def fused_by_layer(self, tower: Tower, layers: Iterable[nn.Module], feed: Tensors) -> Tensors:
        """Runs an offloaded tower through our kernels. Each of `layers` is on the device only until the next."""
        return tower(feed, layers)

    def apply_layout(self, module: nn.Module, layout: KernelLayout) -> None:
        """Gives a loaded module the attention of `kernels`, in place. A graph with `kernel_sizes` must have this."""
        raise NotImplementedError

    @property
    def kernel_sizes(self) -> Sizes | None:
        """At which the kernels are timed. None if it has only the stock ones."""
        return None

    @property
    def activation(self) -> str:
        """Of its MLPs, where a kernel could replace that."""
        return ""

    def tensor_bytes(self) -> dict[str, int]:
        return {name: math.prod(shape) * self.dtype.itemsize for name, shape in self.tensors().items()}

    def activation_bytes(self, shape: Shape) -> int:
        """Returns a lower bound of what a call holds beside its inputs."""
        return 0

    def workspace_bytes(self, shape: Shape, with_scores: bool) -> int:
        """Returns what a compiler may use for a call. `with_scores` is for attention that is not fused."""
        return 0

    @property
    def name(self) -> str:
        return Shape(self.graph, variant=self.variant).name

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def weights(self) -> Weights:
        return self.checkpoint.weights_of(self.graph)[0]

    @property
    def dimensions(self) -> object:
        """The part of the checkpoint's config on which its outputs depend."""
        return self.checkpoint.weights_of(self.graph)[1]

    @property
    def profile_names(self) -> list[str]:
        return [f"{profile.min} to {profile.max}" for profile in self.plan.profiles(self.name)]

    def inputs(self, shape: Shape) -> Specs:
        return self.signature(shape)[0]

    def outputs(self, shape: Shape) -> Specs:
        return self.signature(shape)[1]

    def zeros(self, shape: Shape, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        """Returns the feed that warms a shape: a black image, or an empty prompt. Its outputs must be finite."""
        inputs = self.inputs(shape)
        return {name: torch.zeros(each.shape, dtype=each.dtype, device=device) for name, each in inputs.items()}

    def module(
        self,
        device: torch.device | str = "cpu",
        attention: Attention = folded_attention,
        resident: bool = True,
        loaded: Loaded | None = None,
    ) -> nn.Module:
        """Loads it. The graphs of one engine pass the same `loaded`, and variants then share their modules.

        Without it the module shares nothing, not even through `pool`, as befits a reference.
        """
        pool = None if loaded is None else self.pool
        loaded, key = {} if loaded is None else loaded, (self.graph, self.scales is None)
        if key not in loaded:
            loaded[key] = self.load(
                Source(self.weights, self.dtype, torch.device(device), attention, pool=pool), resident
            )
        return self.as_variant(loaded[key]).eval()
