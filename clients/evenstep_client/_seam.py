"""Joins a new plan to the one that the robot is following."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_QUATERNION = slice(3, 7)


def blend(old: NDArray[Any], new: NDArray[Any], ticks: int, action_space: str) -> NDArray[Any]:
    """`new`, with its first `ticks` rows faded in from `old`. Both start at the same tick.

    The last column is the gripper, which is not faded: half closed is what neither plan wanted.
    """
    count = min(ticks, len(old), len(new))  # padding `old` would brake a robot whose two plans agree
    old = old[:count]
    weights = (np.arange(1, count + 1) / (count + 1))[:, None]
    blended = new.copy()
    blended[:count, :-1] = (old + weights * (new[:count] - old))[:, :-1]
    if action_space == "midtrain":
        blended[:count, _QUATERNION] = _slerp(old[:, _QUATERNION], new[:count, _QUATERNION], weights)
    return blended


def _slerp(start: NDArray[Any], end: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    start, end = _unit(start), _unit(end)
    cosine = np.sum(start * end, axis=1, keepdims=True)
    start = np.where(cosine < 0, -start, start)  # q and -q are one rotation; this takes the short way round
    angle = np.arccos(np.minimum(np.abs(cosine), 1)) / np.pi
    # t * sinc(t * angle) is proportional to the usual sin(t * angle), and stays defined where the angle is zero.
    return _unit((1 - weights) * np.sinc((1 - weights) * angle) * start + weights * np.sinc(weights * angle) * end)


def _unit(quaternions: NDArray[Any]) -> NDArray[Any]:
    return quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)
