"""Trainable tensors that the policy's own modules read in place of a checkpoint."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from evenstep_policy.checkpoint.weights import Digests, Stamp

_WARM_UP_STEPS = 40
_DECAY_SHARE = 0.7


class _WithoutBfloat16(TorchFunctionMode):
    """torch's Muon multiplies in bfloat16. Most processors emulate that, and it took half of the training time."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if function is Tensor.bfloat16 else function(*args, **kwargs or {})


class Learner:
    """Muon for the tensors that `is_matrix` picks, and AdamW for the rest."""

    files: Mapping[Path, Stamp] = {}

    def __init__(self, tensors: dict[str, Tensor], is_matrix: Callable[[str], bool], rate: float, steps: int) -> None:
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        matrices = {name: tensor.flatten(1).clone() for name, tensor in tensors.items() if is_matrix(name)}
        others = {name: tensor for name, tensor in tensors.items() if name not in matrices}
        self._leaves = {name: tensor.requires_grad_() for name, tensor in (matrices | others).items()}
        self._optimisers = [
            torch.optim.Muon(list(matrices.values()), rate, weight_decay=0.0, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(list(others.values()), rate, betas=(0.9, 0.95), weight_decay=0.0),
        ]

        def schedule(step: int) -> float:
            return min((step + 1) / _WARM_UP_STEPS, 1.0, (1 - step / steps) / _DECAY_SHARE)

        self._schedules = [torch.optim.lr_scheduler.LambdaLR(each, schedule) for each in self._optimisers]

    def read(self, name: str) -> Tensor:
        return self._leaves[name].view(self._shapes[name])

    def describe(self, name: str, digests: Digests) -> object:
        raise TypeError("weights that are being trained have no digest")

    def result(self) -> dict[str, Tensor]:
        return {name: self.read(name).detach() for name in self._shapes}

    def learn(self, loss: Tensor) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(list(self._leaves.values()), 1.0)
        for optimiser, schedule in zip(self._optimisers, self._schedules, strict=True):
            with _WithoutBfloat16() if isinstance(optimiser, torch.optim.Muon) else nullcontext():
                optimiser.step()
            optimiser.zero_grad()
            schedule.step()
