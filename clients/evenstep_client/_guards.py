"""Why a runner holds although its policy answers: blank cameras, a loop that is too fast, rows it cannot limit."""

from collections.abc import Mapping
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from evenstep_client._errors import PolicyError
from evenstep_client._limits import Limits
from evenstep_client.protocol.messages import ALL_BLANK

_BLANK_LEVELS, _SAMPLES_PER_SIDE = 4, 32  # as the server has them
_PACE_SLACK = 1.05  # for a period that was rounded, and so that a loop at the right pace loses what it gained
_EARLY_TICKS, _MOST_EARLY_TICKS = 2, 2.5  # the second is capped so that a hold ends after about 10 good ticks


class Pace:
    """How many ticks a loop has gained on its clock. Lateness earns no credit: catching up would speed the arm."""

    def __init__(self) -> None:
        self._gained = 0.0

    def add_step(self, seconds: float, rate_hz: float) -> None:
        if seconds > 0:  # a clock that stands still is not real time
            self._gained = min(max(self._gained + 1 - seconds * rate_hz * _PACE_SLACK, 0), _MOST_EARLY_TICKS)

    def error(self, rate_hz: float) -> PolicyError | None:
        if self._gained <= _EARLY_TICKS:
            return None
        advice = "A simulator that runs faster than real time should pass its own clock"
        return _refusal("LOOP_TOO_FAST", f"step is called faster than the policy's {rate_hz:g} Hz. {advice}")


def check_cameras(reply: Mapping[str, Any], observation: Mapping[str, Any]) -> None:
    """Raises if every camera is blank. An evenstep server says so; for another policy, the image arrays do."""
    if "warnings" in reply:
        is_blank = ALL_BLANK in str(reply["warnings"])
    else:
        images = [each for each in observation.values() if _is_image(each)]
        is_blank = bool(images) and all(map(_is_blank, images))
    if is_blank:
        raise _refusal("CAMERAS_BLANK", f"{ALL_BLANK}, so the policy's answer is not used")


def cut_motions(rows: NDArray[Any], limits: Limits) -> NDArray[Any]:
    """Shortens motions to their range. A range without 0 is left to `check_range`: clipping would invent a motion."""
    holds_rest = (limits.lowest <= 0) & (limits.highest >= 0)
    return np.where(holds_rest, rows.clip(limits.lowest, limits.highest), rows).astype(np.float32)


def check_range(rows: NDArray[Any], limits: Limits) -> None:
    if len(outside := np.argwhere((rows < limits.lowest) | (rows > limits.highest))):
        row, at = outside[0]
        span = f"{limits.lowest[at]:g} to {limits.highest[at]:g}"
        raise _refusal("LIMIT_EXCEEDED", f"value {at + 1} would be {rows[row, at]:g}, and cannot be kept within {span}")


def _refusal(reason: str, details: str) -> PolicyError:
    return PolicyError(grpc.StatusCode.FAILED_PRECONDITION, details, reason)


def _is_image(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim >= 3 and value.size > 0 and value.dtype.kind in "uif"


def _is_blank(image: NDArray[Any]) -> bool:
    frame = image[(-1,) * (image.ndim - 3)]
    frame = np.moveaxis(frame, int(np.argmin(frame.shape)), 0)  # channels first
    down, across = (max(1, side // _SAMPLES_PER_SIDE) for side in frame.shape[1:])
    sample = frame[:, ::down, ::across].astype(np.float64)
    level = 1 / 255 if image.dtype.kind == "f" and sample.max() <= 1.01 else 1
    return bool(np.ptp(sample, axis=(1, 2)).max() <= _BLANK_LEVELS * level)
