"""An opened π0.5 checkpoint, whichever trainer wrote its folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenstep_policy.checkpoint import Checkpoint
from evenstep_policy.checkpoint.weights import Weights
from evenstep_policy.errors import SettingsError
from evenstep_policy.graphs import GraphName
from evenstep_policy.pi05.checkpoint.schema import Pi05Config
from evenstep_policy.pi05.settings import Pi05Settings, Recipe, resolve_settings
from evenstep_policy.robots.choice import StoredRobot


@dataclass(frozen=True)
class Pi05Checkpoint(Checkpoint):
    family = "pi05"
    config: Pi05Config
    weights: Weights
    robot: StoredRobot
    recipe: Recipe
    num_steps: int
    tokenizer: Path | str  # its own folder, or the name of one that it does not hold

    def resolve_settings(self, overrides: Mapping[str, Any]) -> Pi05Settings:
        if overrides.get("openpi_config"):
            raise SettingsError(f"--openpi-config: {self.name} is LeRobot's, whose files say enough; leave it out")
        return resolve_settings(self.robot, self.recipe, self.num_steps, overrides)

    def weights_of(self, graph: GraphName) -> tuple[Weights, object]:
        return self.weights, self.config

    def warnings(self, overrides: Mapping[str, Any]) -> list[str]:
        return list(self.resolve_settings(overrides).warnings)
