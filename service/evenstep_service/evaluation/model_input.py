"""What the model is shown for one observation: the canvas, the caption and the rows of state."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from evenstep_policy.errors import SettingsError
from evenstep_policy.observation import Observation
from evenstep_policy.policy import Policy
from evenstep_policy.robots.base import Array
from evenstep_service.observability.terminal import one_line


@dataclass(frozen=True)
class ModelInput:
    canvas: Array  # uint8 RGB [H, W, 3]
    caption: str
    state_rows: Array  # [history_length, width], flipped and normalised

    @classmethod
    def of(cls, policy: Policy, observation: Observation) -> "ModelInput":
        return cls(*policy.shown(observation))

    def save(self, path: Path) -> None:
        try:
            Image.fromarray(self.canvas).save(path, "PNG")
        except OSError as error:
            raise SettingsError(f"--save-input: cannot write {path}: {error.strerror}") from None

    def as_json(self) -> dict[str, Any]:
        return {"caption": self.caption, "state_rows": self.state_rows.tolist()}

    def lines(self) -> list[str]:
        rows = [" ".join(f"{value:.4f}" for value in row) for row in self.state_rows] or ["none"]
        return [f"Caption: {one_line(self.caption)}", "State, as the model sees it:", *(f"  {row}" for row in rows)]
