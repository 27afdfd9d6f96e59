"""What a request may decide about its samples, for any family: their seeds, their noise, and rows to draw them to."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evenstep_policy.errors import InvalidInput
from evenstep_policy.robots.base import Array
from evenstep_policy.settings import MAX_SEED, Sampling
from evenstep_policy.values import check_number

_LARGEST_NOISE = 100  # standard deviations; more is not noise, but actions or pixels under the wrong key
_HORIZON, _MAX_WEIGHT = 10, 10.0  # LeRobot's defaults


class Guide(NamedTuple):
    """Guided real-time chunking, which needs no gradient.

    A step from `x` at time `t` goes by `v - gain(t) * weights * (target - (x - t * v))` in place of the velocity `v`.
    """

    target: Tensor  # [chunk, model width]; zero beyond the rows given and the robot's columns
    weights: Tensor  # [chunk, 1], from 0 to 1
    max_weight: float

    def gain(self, time: float, step: float) -> float:
        """`time` falls by `step` from 1, which is noise. A gain above 1 / step would carry rows past their targets."""
        wanted = (time**2 + (1 - time) ** 2) / (time * (1 - time)) if time < 1 else math.inf
        return min(wanted, self.max_weight, 1 / step)


class Draws(NamedTuple):
    """One request's samples. Tensors are float32, on the host."""

    seeds: range
    noise: Tensor | None  # [samples, chunk, model width], in place of the seeds' own
    guide: Guide | None


def checked_seeds(seed: int, count: int) -> range:
    seed = check_number("seed", seed, 0, MAX_SEED, whole=True)
    if seed + count - 1 > MAX_SEED:
        problem = f"got {seed}, need at most {MAX_SEED - count + 1} for {count} samples, as sample i takes seed + i"
        raise InvalidInput("seed", problem)
    return range(seed, seed + count)


def checked_noise(noise: Array, count: int, shape: tuple[int, int]) -> Tensor:
    """Several samples need noise for each: with one block for all, their spread would say that the policy is sure."""
    if noise.shape != (count, *shape) and (noise.shape, count) != (shape, 1):
        need = f"{shape}: [chunk, model width]" if count == 1 else f"{(count, *shape)}: [samples, chunk, model width]"
        raise InvalidInput("noise", f"got shape {noise.shape}, need {need}")
    if (wrong := noise[~(abs(noise) <= _LARGEST_NOISE)]).size:
        raise InvalidInput("noise", f"got {wrong[0]:g}, need finite values from -{_LARGEST_NOISE} to {_LARGEST_NOISE}")
    return torch.from_numpy(np.array(noise, np.float32, order="C")).view(count, *shape)


def guide_toward(rows: Array, sampling: Sampling, shape: tuple[int, int]) -> Guide:
    """Makes the guide for the previous chunk's remaining `rows`, which are in the model's units."""
    if (delay := sampling.inference_delay) is None:
        raise InvalidInput("inference_delay", "missing; need how many of previous_actions will run during the wait")
    horizon = max(_HORIZON, delay) if sampling.execution_horizon is None else sampling.execution_horizon
    weights = row_weights(sampling.prefix_attention_schedule or "linear", delay, min(horizon, len(rows)), shape[0])
    target = np.zeros(shape, np.float32)
    target[: len(rows), : rows.shape[1]] = rows
    max_weight = _MAX_WEIGHT if sampling.max_guidance_weight is None else sampling.max_guidance_weight
    return Guide(torch.from_numpy(target), torch.from_numpy(weights).float()[:, None], max_weight)


def row_weights(schedule: str, delay: int, horizon: int, chunk: int) -> Array:
    """Gives 1 for each row below the delay and 0 from the horizon on. The schedule decides those in between."""
    delay, rows = min(delay, horizon), np.arange(chunk)
    linear = ((horizon - rows) / (horizon - delay + 1)).clip(0, 1)
    exp = linear * np.expm1(linear) / (math.e - 1)
    return {"linear": linear, "exp": exp, "ones": rows < horizon, "zeros": rows < delay}[schedule]
