"""Drives the `prefill` and `denoise` graphs for any layout, one call at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from evenstep_policy.cosmos3.checkpoint.config import ModelConfig
from evenstep_policy.cosmos3.kv_cache import Prefill, PromptCache, PromptKV, prefill_shapes
from evenstep_policy.cosmos3.layout import Layout
from evenstep_policy.cosmos3.rope import Rope
from evenstep_policy.cosmos3.sampler import Solver
from evenstep_policy.cosmos3.tokenizer import Tokens
from evenstep_policy.cosmos3.variants.pruning import Selection
from evenstep_policy.draws import Guide
from evenstep_policy.graphs import Graphs, Shape, Tensors

_KEPT_NUMBERS = 1024  # tensors of a few values each


@dataclass(eq=False)
class Branch:
    """One prompt under which the model is asked. A step's velocity is the weighted sum over the branches."""

    tokens: Tokens
    weights: tuple[float, ...]  # one a step; a branch sits out the steps where it is 0
    context: Tensor | None = None  # clean values that it sees ahead of the state, as the start of its layout
    kv: PromptKV | None = None
    prefill: Prefill | None = None
    cached: bool = True  # false once a chunk of it had to be computed
    fixed_feed: tuple[object, Tensors] | None = None  # of the last call that it led, and what that depended on


class Trajectory:
    """One state on its way from noise to data."""

    def __init__(self, state: Tensor, branches: list[Branch], solver: Solver, domain: int = 0) -> None:
        self.state, self.branches, self.solver, self.domain = state, branches, solver, domain
        self.step = 0
        self.timesteps_run: list[float] = []  # one for each forward pass
        self.actions_only = False  # nobody will read the video, so the last step need not finish it
        self.selection: Selection | None = None  # under pruning, once the first pass has run
        self.guide: Guide | None = None  # for the rows at the end of the state
        self._velocities: dict[Branch, Tensor] = {}
        self._pinned: tuple[slice, Tensor] | None = None

    def pin(self, start: int, values: Tensor) -> None:
        """Makes the state from `start` end at `values`, passing through their noised form at every step.

        The state must still be noise. That path is a straight line, so it is enough to start on it and to replace the
        model's velocity with the line's.
        """
        part = slice(start, start + len(values))
        velocity = self.state[part] - values
        self.state[part] = values + self.solver.sigmas[0] * velocity
        self._pinned = part, velocity

    @property
    def done(self) -> bool:
        return self.step == len(self.solver.timesteps)

    def waiting(self, step: int) -> list[Branch]:
        """The branches that still need a pass at `step`."""
        answered = self._velocities if step == self.step else {}
        return [branch for branch in self.branches if branch.weights[step] and branch not in answered]

    def accept(self, branch: Branch, velocity: Tensor) -> None:
        """Takes one branch's `velocity`, which is 0 wherever the state is clean, and may be overwritten."""
        self._velocities[branch] = velocity
        self.timesteps_run.append(self.solver.timesteps[self.step])
        if self.waiting(self.step):
            return
        (weight, combined), *others = ((each.weights[self.step], result) for each, result in self._velocities.items())
        if weight != 1:
            combined.mul_(weight)
        for weight, result in others:
            combined.add_(result, alpha=weight)
        self.advance(combined)

    def advance(self, velocity: Tensor) -> None:
        """Takes a whole step. `velocity` is the sum over the branches, and may be overwritten."""
        if self._pinned is not None:
            velocity[self._pinned[0]] = self._pinned[1]
        if (guide := self.guide) is not None:
            moving, rows = (each[-guide.target.numel() :].view_as(guide.target) for each in (velocity, self.state))
            time, following = self.solver.sigmas[self.step : self.step + 2]
            gain = guide.gain(time, time - following)
            moving.addcmul_(guide.weights, guide.target - rows.add(moving, alpha=-time), value=-gain)
        self.state = self.solver.advance(self.step, self.state, velocity)
        self._velocities.clear()
        self.step += 1
        if self.done:  # a job outlives its last pass, and these are over 100 MB at Edge's size
            for branch in self.branches:
                branch.fixed_feed = None


Row = tuple[Trajectory, Branch]


class Denoiser:
    """Only the thread that owns the device may use it."""

    def __init__(self, config: ModelConfig, layout: Layout, graphs: Graphs, cache: PromptCache) -> None:
        self._config, self.layout, self._graphs, self._cache = config, layout, graphs, cache
        self.upload, self._rope = graphs.upload, Rope(config, graphs.device)
        self._noisy, self._free = graphs.upload(layout.noisy), graphs.upload(layout.free)
        positions, rope = graphs.upload(layout.positions), self._rope
        self._tables = lru_cache(maxsize=16)(lambda text_length: rope.media(positions, text_length))
        # Every request has the same few timesteps, and an upload costs the host more than any other part of a pass.
        self._numbers = lru_cache(_KEPT_NUMBERS, typed=True)(lambda *values: graphs.upload(torch.tensor(values)))

    def unfilled(self, trajectory: Trajectory) -> list[Branch]:
        """The branches that still need the text tower, once the others have taken their keys from the cache."""
        for branch in trajectory.branches:
            branch.kv = branch.kv or self._cache.get(branch.tokens)
        return [branch for branch in trajectory.branches if branch.kv is None]

    def prefill_shapes(self, branch: Branch) -> list[Shape]:
        return prefill_shapes(self._graphs, len(branch.tokens), branch.prefill.written if branch.prefill else 0)

    def prefill(self, branch: Branch) -> None:
        branch.cached = False
        branch.prefill = branch.prefill or Prefill(branch.tokens, self._config, self._graphs, self._rope)
        branch.kv = branch.prefill.advance()
        if branch.kv is not None:
            branch.prefill = None
            self._cache.put(branch.tokens, branch.kv)

    def ready_rows(self, trajectories: Iterable[Trajectory]) -> list[Row]:
        return [(each, branch) for each in trajectories if not each.done for branch in each.waiting(each.step)]

    def choose_rows(self, candidates: Sequence[Row], step: int | None = None) -> list[Row]:
        """The first, and as many of the others as the plan lets share its call. `step` looks ahead to that step."""
        rows = [candidates[0]]
        for row in candidates[1:]:
            if len(rows) < self._graphs.plan.rows_per_call(_longest([*rows, row])):
                rows.append(row)
        return rows

    def denoise_shape(self, rows: Sequence[Row], step: int | None = None) -> Shape:
        return Shape("denoise", len(rows), self._graphs.plan.capacity(_longest(rows)))

    def denoise(self, rows: Sequence[Row]) -> None:
        result = self._run(self.denoise_shape(rows), rows)
        joined = torch.cat([result[f"{name}_velocity"].flatten(1) for name in self.layout.shapes], 1).mul_(self._free)
        for index, (trajectory, branch) in enumerate(rows):
            trajectory.accept(branch, joined[index, -trajectory.state.shape[0] :])

    def remaining_shapes(self, *samples: Trajectory) -> list[Shape]:
        """The calls that one request's samples, which have the same branches, still need if they share none.

        Samples run a few at a time, which bounds their memory, so the last of these rows may take a few more calls.
        """
        shapes = [shape for branch in self.unfilled(samples[0]) for shape in self.prefill_shapes(branch)]
        for step in range(len(samples[0].solver.timesteps)):
            waiting = [(each, branch) for each in samples if each.step <= step for branch in each.waiting(step)]
            while waiting:
                rows = self.choose_rows(waiting, step)
                shapes.append(self.denoise_shape(rows, step))
                waiting = [row for row in waiting if row not in rows]
        return shapes

    def _run(self, shape: Shape, rows: Sequence[Row]) -> Tensors:
        return self._graphs.run(shape, self._feed(rows, shape.capacity))

    def _feed(self, rows: Sequence[Row], capacity: int) -> Tensors:
        """Nothing here is a slice that follows the prompt, so sizes, strides and offsets depend on the shape alone."""
        states = [
            self.layout.split(each.state if branch.context is None else torch.cat([branch.context, each.state]))
            for each, branch in rows
        ]
        feed = {name: _stack([state[name] for state in states]) for name in states[0]}
        feed["timestep"] = self._numbers(*[each.solver.timesteps[each.step] for each, _ in rows])
        key, first = (capacity, [(branch.tokens, each.domain) for each, branch in rows]), rows[0][1]
        if first.fixed_feed is None or first.fixed_feed[0] != key:
            first.fixed_feed = None  # so that the device never holds both
            first.fixed_feed = key, self._fixed_feed(rows, capacity)
        return {**feed, **first.fixed_feed[1]}

    def _fixed_feed(self, rows: Sequence[Row], capacity: int) -> Tensors:
        """The inputs that stay the same from step to step."""
        each_row = []
        for _, branch in rows:
            assert branch.kv is not None
            cos, sin = self._tables(len(branch.tokens))
            text = branch.kv.padded(capacity)._asdict()
            each_row.append({**text, "noisy": self._noisy, "rope_cos": cos, "rope_sin": sin})
        feed = {name: _stack([row[name] for row in each_row]) for name in each_row[0]}
        feed["valid_length"] = self._numbers(*[len(branch.tokens) for _, branch in rows])
        if "action" in self.layout.shapes:
            feed["domain"] = self._numbers(*[trajectory.domain for trajectory, _ in rows])
        if weights := self.layout.control_weights:
            feed["control_weights"] = self._numbers(*map(float, weights * len(rows))).view(len(rows), -1)
        return feed


def _longest(rows: Sequence[Row]) -> int:
    return max(len(branch.tokens) for _, branch in rows)


def _stack(tensors: list[Tensor]) -> Tensor:
    """A single row needs no copy, unless it starts in the middle of its storage."""
    return tensors[0][None] if len(tensors) == 1 and not tensors[0].storage_offset() else torch.stack(tensors)
