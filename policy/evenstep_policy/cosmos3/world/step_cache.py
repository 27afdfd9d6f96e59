"""Skips the steps of a long schedule at which the image hardly changes. The test for that is SeaCache's.

See "Spectral-Evolution-Aware Cache for Accelerating Diffusion Models", https://arxiv.org/abs/2602.18993.
"""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from evenstep_policy.cosmos3.sampler import Solver

_MOST_SKIPS_IN_A_ROW = 2
_SPECTRUM_EXPONENT = 3  # a video's power falls with this power of the frequency


class StepCache:
    """A solver that remembers the velocities that it is given, and can offer one in place of a step's passes.

    `latents` turns a state into its video, [C, T, h, w]. `guidance` has, for each step, the weights of the branches.
    """

    def __init__(
        self, solver: Solver, threshold: float, latents: Callable[[Tensor], Tensor], guidance: Sequence[object]
    ) -> None:
        self.timesteps, self.sigmas = solver.timesteps, solver.sigmas
        self._solver, self._threshold, self._latents, self._guidance = solver, threshold, latents, guidance
        self._computed: deque[tuple[int, Tensor]] = deque(maxlen=2)  # (step, velocity)
        self._signal: Tensor | None = None
        self._change = 0.0  # since the last computed step
        self._skipped_step = -1

    def guess(self, step: int, state: Tensor) -> Tensor | None:
        """The velocity, or None if the step must be computed. Ask once at the start of every step."""
        before, self._signal = self._signal, _signal(self._latents(state), self.timesteps[step] / 1000)
        if before is None:
            return None
        self._change += float((self._signal - before).abs().mean() / before.abs().mean())
        if self._guidance[step] != self._guidance[step - 1]:  # the old velocities are of another field
            self._computed.clear()
        may_skip = self._computed and step - self._computed[-1][0] <= _MOST_SKIPS_IN_A_ROW
        if not (may_skip and step < len(self.timesteps) - 1 and self._change < self._threshold):
            self._change = 0.0
            return None
        self._skipped_step = step
        (first, older), (last, newer) = self._computed[0], self._computed[-1]
        return older.lerp(newer, (step - first) / (last - first)) if last > first else newer.clone()

    def advance(self, index: int, state: Tensor, velocity: Tensor) -> Tensor:
        if index != self._skipped_step:
            self._computed.append((index, velocity.clone()))
        return self._solver.advance(index, state, velocity)


def _signal(latents: Tensor, sigma: float) -> Tensor:
    """What a Wiener filter keeps of latents with this much noise, with a mean gain of 1.

    It filters each axis by a circulant matrix, since a GPU's FFT would first make plans while robots wait.
    """
    for size in latents.shape[1:]:
        gain = 1 / ((1 - sigma) ** 2 + sigma**2 * torch.fft.fftfreq(size).abs() ** _SPECTRUM_EXPONENT)
        kernel, index = torch.fft.ifft(gain / gain.mean()).real, torch.arange(size)
        latents = latents.movedim(1, -1) @ kernel[index - index[:, None]].to(latents.device)
    return latents
