"""What start-up and the gate need of a model family. `evenstep_policy.families` has the table."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from evenstep_engines.backends.base import Backend
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.observer import Observer, OnDevice, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.runner import GraphRunner
from evenstep_policy.checkpoint import Checkpoint
from evenstep_policy.errors import SettingsError
from evenstep_policy.families import FAMILIES
from evenstep_policy.graphs import Shape, Tensors
from evenstep_policy.model.fp8 import Scales
from evenstep_policy.observation import Observation
from evenstep_policy.policy import Policy
from evenstep_policy.settings import PolicySettings

# Fields of `EngineOptions` that are refused unless the family lists them in `Family.options`.
_OPTIONAL = ("offload_text", "keep_tokens", "unrounded_steps", "trim_last_layer")


class HostGraphs:
    """Graphs that take and return host tensors, wherever `run` computes. The gate runs requests on them.

    Eager torch also has a `reference`, which runs the named graph on feeds of any size and reads its weights once.
    """

    device = torch.device("cpu")

    def __init__(
        self,
        specs: Sequence[GraphSpec],
        run: Callable[[Shape, Tensors], Tensors],
        reference: Callable[[str, Sequence[Tensors]], list[Tensors]] | None = None,
    ) -> None:
        self.specs, self.dtype, self.reference = {spec.name: spec for spec in specs}, specs[0].dtype, reference
        self.run: Callable[..., Tensors] = run
        self.plan: Any = specs[0].plan

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor


class Calibration(NamedTuple):
    """What finding FP8's scales may use."""

    observations: Sequence[Observation]
    observer: Observer
    on_device: OnDevice = run_here


@dataclass
class Family(ABC):
    """Turns one checkpoint, under one choice of settings, into graphs and a policy. Making one reads no weights."""

    options: ClassVar[tuple[str, ...]] = ()  # those of `_OPTIONAL` that it has
    checkpoint: Checkpoint
    settings: PolicySettings

    @property
    @abstractmethod
    def tokenizer_digest(self) -> str:
        """Reading it loads the tokenizer, and so refuses a damaged one."""

    @abstractmethod
    def specs(self, options: EngineOptions, backend: Backend, scales: Scales | None = None) -> list[GraphSpec]:
        """Lists the graphs, which share one plan. One must be `denoise`, whose verdict also covers whole requests."""

    @abstractmethod
    def make_policy(self, graphs: GraphRunner, options: EngineOptions) -> Policy:
        """Runs on the device's thread, and calls no graph."""

    @abstractmethod
    def answer_requests(self, graphs: HostGraphs, count: int) -> tuple[list[Tensor], list[int]]:
        """Runs the same `count` made-up requests at every call. Returns their actions and their prompts' lengths."""

    def decide_precision(self, options: EngineOptions, backend: Backend) -> EngineOptions:
        """Names a precision where the user has not, and the checkpoint is not meant for the backend's default."""
        return options

    def largest_specs(self, options: EngineOptions, backend: Backend) -> list[GraphSpec]:
        """Lists what a start must have memory for."""
        return self.specs(options, backend)

    def find_scales(self, options: EngineOptions, backend: Backend, calibration: Calibration) -> Scales | None:
        """Returns FP8's scales, or None in another precision."""
        if options.precision == "fp8":
            raise SettingsError(f"precision: {self.checkpoint.model_name} has no fp8; leave it out")
        return None

    def check_options(self, options: EngineOptions) -> None:
        for name in _OPTIONAL:
            if getattr(options, name) and name not in self.options:
                raise SettingsError(f"{name}: it does not apply to {self.checkpoint.model_name}; leave it out")


def open_family(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Family:
    """Finds the checkpoint's family, and resolves its settings with the user's `overrides`."""
    _, package = FAMILIES[checkpoint.family]
    return import_module(f"{package}.family").FAMILY(checkpoint, checkpoint.resolve_settings(overrides))
