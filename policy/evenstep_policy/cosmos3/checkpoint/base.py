"""An opened Cosmos3 checkpoint, whichever trainer wrote its folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evenstep_policy.checkpoint import Checkpoint
from evenstep_policy.checkpoint.weights import Weights
from evenstep_policy.cosmos3.checkpoint.config import ModelConfig, VaeConfig
from evenstep_policy.cosmos3.checkpoint.training import Training
from evenstep_policy.cosmos3.settings import Cosmos3Settings, resolve_settings
from evenstep_policy.errors import CheckpointError
from evenstep_policy.graphs import GraphName
from evenstep_policy.robots.registry import robot_for


@dataclass(frozen=True)
class Cosmos3Checkpoint(Checkpoint):
    family = "cosmos3"
    config: ModelConfig
    vae_config: VaeConfig
    transformer: Weights
    vae: Weights
    stored_settings: Mapping[str, Any]
    distilled_sigmas: tuple[float, ...] | None = None  # the only noise levels that a distilled model knows
    training: Training = field(default_factory=Training)
    elsewhere: Mapping[str, Path] = field(default_factory=dict)  # parts that the published layout has in another place
    vae_arguments: Mapping[str, Any] | None = None  # for diffusers' class, if the VAE has no folder of its own

    def __post_init__(self) -> None:
        if (channels := self.vae_config.z_dim) != self.config.latent_channel:
            raise CheckpointError(
                f"{self.name}: the VAE has {channels} channels, the model {self.config.latent_channel}"
            )

    @property
    def not_a_policy(self) -> str | None:
        if self.distilled_sigmas is not None:
            return "this checkpoint is distilled for images and video, so it is not a policy"
        return None if self.config.action_gen else "this checkpoint has no action weights, so it is not a policy"

    def resolve_settings(self, overrides: Mapping[str, Any]) -> Cosmos3Settings:
        if self.not_a_policy:
            raise CheckpointError(f"{self.not_a_policy}; `serve --world-model` and `generate` can use it")
        settings = resolve_settings(self.model_name, self.stored_settings, overrides)
        self.training.require_settled(settings, self.stored_settings, overrides)
        return settings

    def why_no_policy(self, overrides: Mapping[str, Any]) -> str | None:
        if self.not_a_policy:
            return self.not_a_policy
        settings = resolve_settings(self.model_name, self.stored_settings, overrides)
        return "; and ".join(self.training.why_not_droid(settings, self.stored_settings, overrides)) or None

    def warnings(self, overrides: Mapping[str, Any]) -> list[str]:
        settings = self.resolve_settings(overrides)
        return [*robot_for(settings).warnings, *self.training.warnings(settings, self.stored_settings, overrides)]

    def weights_of(self, graph: GraphName) -> tuple[Weights, object]:
        return (self.vae, self.vae_config) if graph == "encode" else (self.transformer, self.config)

    @property
    def describes_its_robot(self) -> bool:
        return "robot" in self.stored_settings

    @property
    def model_name(self) -> str:
        return self.config.model_name

    def part(self, name: str) -> Path:
        """The folder of what the published layout keeps under `name`."""
        assert self.folder is not None
        return self.elsewhere.get(name, self.folder / name)
