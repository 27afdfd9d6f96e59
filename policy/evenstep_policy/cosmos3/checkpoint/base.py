"""An opened checkpoint, whichever trainer wrote its folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from evenstep_policy.checkpoint.weights import Weights
from evenstep_policy.cosmos3.checkpoint.config import ModelConfig, VaeConfig
from evenstep_policy.cosmos3.checkpoint.training import Training


@dataclass(frozen=True)
class Checkpoint:
    """Small and picklable, so that another process can build engines from it."""

    name: str  # an absolute path or a Hub id
    folder: Path | None  # None for seeded random weights
    config: ModelConfig
    vae_config: VaeConfig
    transformer: Weights
    vae: Weights
    stored_settings: Mapping[str, Any]
    distilled_sigmas: tuple[float, ...] | None = None  # the only noise levels that a distilled model knows
    training: Training = field(default_factory=Training)
    elsewhere: Mapping[str, Path] = field(default_factory=dict)  # parts that the published layout has in another place
    vae_arguments: Mapping[str, Any] | None = None  # for diffusers' class, if the VAE has no folder of its own

    @property
    def revision(self) -> str | None:
        """The Hub commit, after which the Hub's cache names the folder. None unless it came from the Hub."""
        return self.folder.name if self.folder and not Path(self.name).is_absolute() else None

    @property
    def origin(self) -> str:
        """The Hub id, or the folder's path with its links resolved. A link's `name` outlives the weights behind it."""
        return str(self.folder) if self.folder and Path(self.name).is_absolute() else self.name

    @property
    def not_a_policy(self) -> str | None:
        """Why it cannot drive a robot."""
        if self.distilled_sigmas is not None:
            return "this checkpoint is distilled for images and video, so it is not a policy"
        return None if self.config.action_gen else "this checkpoint has no action weights, so it is not a policy"

    def part(self, name: str) -> Path:
        """The folder of what the published layout keeps under `name`."""
        assert self.folder is not None
        return self.elsewhere.get(name, self.folder / name)


class Opening(NamedTuple):
    """What the reader of a layout works from."""

    name: str
    folder: Path
    has_weights: bool  # false where only the configs were downloaded
    # (the base that the folder names, its revision, the parts needed or None for all) -> the base's folder, and
    # whether its weights are there. --base-checkpoint beats the name.
    find_base: Callable[[str | None, str | None, tuple[str, ...] | None], tuple[Path, bool]]
