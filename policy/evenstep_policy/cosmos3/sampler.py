"""Noise schedules and their solvers. The usual one is second-order UniPC (bh2), as a table of coefficients."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

# Rounded to float32, as in NVIDIA's scheduler. With the float64 value, two thirds of it truncate to 665 and not 666.
_FIRST_SIGMA = float(np.float32(0.999))


class Solver(Protocol):
    """Carries one state from noise to data. A solver serves one job."""

    @property
    def timesteps(self) -> tuple[float, ...]: ...

    @property
    def sigmas(self) -> tuple[float, ...]:
        """The share of noise before each step, and 0 after the last."""

    def advance(self, index: int, state: Tensor, velocity: Tensor) -> Tensor:
        """The state after step `index`. It may take over the memory of `velocity`."""


class _Row(NamedTuple):
    """Weights of a base state, then of the estimates of the data, newest first."""

    sigma: float
    corrector: tuple[float, ...]  # on the last step's corrected state; empty on the first step
    predictor: tuple[float, ...]  # on this step's corrected state; empty on the last step


class UniPC:
    def __init__(self, steps: int, shift: float) -> None:
        self._table = _table(steps, shift)
        self.timesteps = tuple(float(int(1000 * row.sigma)) for row in self._table)
        self.sigmas = (*(row.sigma for row in self._table), 0.0)
        self._memory: list[Tensor] = []  # the last corrected state, then the last two estimates

    def advance(self, index: int, state: Tensor, velocity: Tensor) -> Tensor:
        row = self._table[index]
        estimates = [torch.add(state, velocity, alpha=-row.sigma, out=velocity), *self._memory[1:]]
        if index == len(self._table) - 1:
            self._memory = []  # a finished sample may wait long for the others
            return estimates[0]  # no noise is left to keep
        corrected = _mix(row.corrector, [self._memory[0], *estimates]) if index else state
        self._memory = [corrected, *estimates[:2]]
        return _mix(row.predictor, self._memory)


class Renoising:
    """A distilled model's solver: each step jumps to its estimate of the data, and adds fresh noise to that."""

    def __init__(self, sigmas: Sequence[float], free: Tensor, draw_noise: Callable[[], Tensor]) -> None:
        self.sigmas, self._free, self._draw_noise = (*sigmas, 0.0), free.bool(), draw_noise
        self.timesteps = tuple((torch.tensor(sigmas) * 1000).tolist())

    def advance(self, index: int, state: Tensor, velocity: Tensor) -> Tensor:
        estimate = torch.add(state, velocity, alpha=-self.sigmas[index])
        renoised = estimate.lerp(self._draw_noise().to(state.device), self.sigmas[index + 1])
        return renoised.where(self._free.to(state.device), state)


def _mix(weights: tuple[float, ...], terms: list[Tensor]) -> Tensor:
    total = terms[0] * weights[0]
    for weight, term in zip(weights[1:], terms[1:], strict=False):  # a first-order row skips the oldest estimate
        total.add_(term, alpha=weight)
    return total


@lru_cache(maxsize=64)
def _table(steps: int, shift: float) -> tuple[_Row, ...]:
    plain = np.linspace(_FIRST_SIGMA, 0, steps + 1)[:-1]
    sigmas = (shift * plain / (1 + (shift - 1) * plain)).tolist()
    return tuple(_Row(sigma, _corrector(sigmas, i), _predictor(sigmas, i)) for i, sigma in enumerate(sigmas))


def _predictor(sigmas: list[float], index: int) -> tuple[float, ...]:
    if index == len(sigmas) - 1:
        return ()
    keep, gain, _, ratio = _interval(sigmas, index)
    slope = 0.5 / ratio if index else 0.0
    return (keep, gain * (1 - slope), gain * slope)[: 3 if index else 2]


def _corrector(sigmas: list[float], index: int) -> tuple[float, ...]:
    if index == 0:
        return ()
    keep, gain, length, ratio = _interval(sigmas, index - 1)
    if index == 1:
        return keep, gain / 2, gain / 2
    decay = math.expm1(-length)
    first = decay / -length - 1
    moments = np.array([first, 2 * first / -length - 1]) / decay
    older, newest = np.linalg.solve(np.array([[1.0, 1.0], [ratio, 1.0]]), moments).tolist()
    return keep, gain * newest, gain * (1 - newest - older / ratio), gain * older / ratio


def _interval(sigmas: list[float], index: int) -> tuple[float, float, float, float]:
    """From `index` to the next sigma: the first-order weights of the state and of the estimate, the interval's length
    in log signal-to-noise ratio, and where the step before lies in units of that length."""
    before, start, end = (math.log((1 - sigmas[i]) / sigmas[i]) for i in (max(index - 1, 0), index, index + 1))
    gain = -(1 - sigmas[index + 1]) * math.expm1(start - end)
    return sigmas[index + 1] / sigmas[index], gain, end - start, (before - start) / (end - start)
