"""The sizes and variants of Cosmos3's three graphs."""

from dataclasses import dataclass
from typing import NamedTuple

from evenstep_policy.graphs import PRUNED

TokenCounts = tuple[tuple[str, int], ...]  # (modality, token count), in sequence order

# Raise this when a graph's inputs, outputs or arithmetic change: it outdates every stored engine.
GRAPH_VERSION = 1

# The variants of the denoise graph, beside PRUNED.
UNROUNDED = "unrounded"  # has no FP8
TRIMMED = "trimmed"  # gives only the actions' velocity, and so skips most of the last layer


@dataclass(frozen=True)
class Geometry:
    """The sizes that are fixed for a policy, and so are built into its engines."""

    canvas_height: int
    canvas_width: int
    tokens: TokenCounts
    controls: int = 0  # that attend apart, as `Layout` explains; 0 where every token attends to every other


class VariantPlan(NamedTuple):
    """Which passes of a request run on a variant of the denoise graph. By default none does."""

    kept_share: float | None = None  # of each future frame's tokens, after the first pass
    unrounded_steps: tuple[int, int] = (0, 0)  # how many of the first steps, and of the last
    trimmed: bool = False

    @property
    def names(self) -> list[str]:
        used = {PRUNED: self.kept_share is not None, UNROUNDED: any(self.unrounded_steps), TRIMMED: self.trimmed}
        return [name for name, is_used in used.items() if is_used]

    @property
    def last(self) -> str:
        """The variant of a request's last pass, of which the trimmed one is a shorter form."""
        return PRUNED if self.kept_share is not None else UNROUNDED if self.unrounded_steps[1] else ""
