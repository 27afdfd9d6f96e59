"""Sends each denoise pass of a policy to the variant that the plan has for it."""

from collections.abc import Iterable, Sequence

import torch

from evenstep_policy.cosmos3.denoising import Denoiser, Row, Trajectory
from evenstep_policy.cosmos3.graphs import TRIMMED, UNROUNDED
from evenstep_policy.cosmos3.variants.pruning import Selection
from evenstep_policy.graphs import PRUNED, Shape, Tensors


class VariantDenoiser(Denoiser):
    def ready_rows(self, trajectories: Iterable[Trajectory]) -> list[Row]:
        """Leaves out a pruned pass until the pass that chooses its tokens has run."""
        rows = super().ready_rows(trajectories)
        return [row for row in rows if row[0].selection is not None or self._variant(row, None) != PRUNED]

    def choose_rows(self, candidates: Sequence[Row], step: int | None = None) -> list[Row]:
        variant = self._variant(candidates[0], step)
        return super().choose_rows([row for row in candidates if self._variant(row, step) == variant])

    def denoise_shape(self, rows: Sequence[Row], step: int | None = None) -> Shape:
        """Adds the variant. Trimming is exact, so it keeps no rows apart: a call uses it if all its rows allow that."""
        plan, shape = self._graphs.plan, super().denoise_shape(rows)._replace(variant=self._variant(rows[0], step))
        trimmed = shape._replace(variant=TRIMMED)
        is_last = all(each.actions_only and _steps_left(each, step) == 1 for each, _ in rows)
        return trimmed if is_last and shape.variant == plan.variants.last and plan.holds(trimmed) else shape

    def _run(self, shape: Shape, rows: Sequence[Row]) -> Tensors:
        feed, share = self._feed(rows, shape.capacity), self._graphs.plan.variants.kept_share
        selections = [each.selection for each, _ in rows if each.selection is not None]
        result = dict(self._graphs.run(shape, _pruned(feed, selections) if selections else feed))
        if shape.variant == TRIMMED:
            result["video_velocity"] = feed["video"].new_zeros(()).expand_as(feed["video"])
        elif selections:
            result["video_velocity"] = torch.stack(list(map(Selection.restored, selections, result["video_velocity"])))
        elif share is not None:
            action_rows = feed["action"].shape[1]
            for (each, _), attention, velocity in zip(rows, result["attention"], result["video_velocity"], strict=True):
                each.selection = Selection.after(attention, velocity, action_rows, share)
        return result

    def _variant(self, row: Row, step: int | None) -> str:
        (trajectory, branch), variants = row, self._graphs.plan.variants
        step = trajectory.step if step is None else step
        if variants.kept_share is not None:
            is_first = step == 0 and branch is next(each for each in trajectory.branches if each.weights[0])
            return "" if is_first else PRUNED
        first, last = variants.unrounded_steps
        return UNROUNDED if step < first or _steps_left(trajectory, step) <= last else ""


def _steps_left(trajectory: Trajectory, step: int | None) -> int:
    """Counting `step` itself."""
    return len(trajectory.solver.timesteps) - (trajectory.step if step is None else step)


def _pruned(feed: Tensors, selections: Sequence[Selection]) -> Tensors:
    """Kept tokens keep their RoPE rows, and so their places in the image."""
    video, tokens = [each.video for each in selections], [each.tokens for each in selections]
    kept = {"video": video, "noisy": tokens, "rope_cos": tokens, "rope_sin": tokens}
    pruned = dict(feed)
    for name, indices in kept.items():
        pruned[name] = torch.stack([row.index_select(0, index) for row, index in zip(feed[name], indices, strict=True)])
    return pruned
