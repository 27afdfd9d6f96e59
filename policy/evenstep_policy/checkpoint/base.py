"""An opened checkpoint of any family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from evenstep_policy.checkpoint.weights import Weights
from evenstep_policy.graphs import GraphName
from evenstep_policy.settings import PolicySettings


@dataclass(frozen=True)
class Checkpoint(ABC):
    """Small and picklable, so that another process can build engines from it."""

    family: ClassVar[str]  # a key of FAMILIES
    name: str  # an absolute path or a Hub id
    folder: Path | None  # None for seeded random weights

    @abstractmethod
    def resolve_settings(self, overrides: Mapping[str, Any]) -> PolicySettings:
        """Lays the user's flags over its own settings. Refuses flags that it has no use for, and unsafe guesses."""

    @abstractmethod
    def weights_of(self, graph: GraphName) -> tuple[Weights, object]:
        """Returns the weights that a graph reads from, and a dataclass of their dimensions."""

    def warnings(self, overrides: Mapping[str, Any]) -> list[str]:
        """Lists what a user should hear before it drives a robot with these flags."""
        return []

    def why_no_policy(self, overrides: Mapping[str, Any]) -> str | None:
        """Says why it can serve only as a world model: it is no policy, or one for a robot that nothing describes."""
        return self.not_a_policy

    @property
    def not_a_policy(self) -> str | None:
        """Why it cannot drive a robot, whatever the flags."""
        return None

    @property
    def describes_its_robot(self) -> bool:
        return True

    @property
    def model_name(self) -> str:
        """What clients and metrics call it."""
        return self.family

    @property
    def revision(self) -> str | None:
        """The Hub commit, after which the Hub's cache names the folder. None unless it came from the Hub."""
        return self.folder.name if self.folder and not Path(self.name).is_absolute() else None

    @property
    def origin(self) -> str:
        """The Hub id, or the folder's path with its links resolved. A link's `name` outlives the weights behind it."""
        return str(self.folder) if self.folder and Path(self.name).is_absolute() else self.name


class Opening(NamedTuple):
    """What the reader of a layout works from."""

    name: str
    folder: Path
    has_weights: bool  # false where only the configs were downloaded
    # (the base that the folder names, its revision, the parts needed or None for all) -> the base.
    # --base-checkpoint beats the name.
    find_base: Callable[[str | None, str | None, tuple[str, ...] | None], "Opening"]
