"""What is legal in an observation, and yet more often a fault of the robot than what its user meant."""

from itertools import combinations

import numpy as np

from evenstep_policy.observation import Observation
from evenstep_policy.robots.base import Array, Cameras
from evenstep_policy.settings import PolicySettings

WARNING_KINDS = ("blank_camera", "identical_cameras", "stacked_observations")

_SAMPLES_PER_SIDE = 32  # so that an image's size costs nothing
_BLANK_LEVELS = 4  # of 255: sensor noise and JPEG's rounding
_ALL_BLANK = "every camera is blank"  # runners hold on these words
_PLACEHOLDER_GREYS = (32, 120)  # above a covered lens, and below the 128 of a video decoder that lost its stream


def observation_warnings(
    observation: Observation, cameras: Cameras, settings: PolicySettings, stacked: int
) -> dict[str, str]:
    """A sentence by kind, for an observation that the policy has accepted.

    `stacked` is how many images and states came in stacks of one length, or 0.
    """
    views = observation.images if observation.image is None else _tiles(cameras, observation.image)
    samples = {name: _sample(views[name]) for name in cameras.names if name in views and views[name].size}
    warnings = {}
    if blank := [name for name, sample in samples.items() if _is_blank(sample)]:
        warnings["blank_camera"] = f"the image of {' and '.join(blank)} is blank, so check that camera"
        if len(blank) == len(samples) and not (observation.image is not None and _is_placeholder(observation.image)):
            warnings["blank_camera"] = f"{_ALL_BLANK}: {warnings['blank_camera']}"
    pairs = combinations([name for name in samples if name not in blank], 2)
    if same := next((pair for pair in pairs if np.array_equal(samples[pair[0]], samples[pair[1]])), None):
        warnings["identical_cameras"] = f"{' and '.join(same)} show the same image, so check that they are two cameras"
    if stacked > 1 and settings.state_rows <= 1:
        warnings["stacked_observations"] = (
            f"got {stacked} images and states stacked alike, and answered only the last, as this policy has "
            "no history (for several environments, use infer_batch)"
        )
    return warnings


def _tiles(cameras: Cameras, image: Array) -> dict[str, Array]:
    """Each camera's part of an image that was tiled at any scale."""
    heights = np.cumsum([0] + [row[0][0] for row in cameras.tile_sizes(cameras.view_size or (360, 640))])
    tops, width = heights * len(image) // heights[-1], image.shape[1]
    return {
        name: image[tops[index] : tops[index + 1], place * (width // len(row)) : (place + 1) * (width // len(row))]
        for index, row in enumerate(cameras.rows)
        for place, name in enumerate(row)
    }


def _sample(view: Array) -> Array:
    """A grid that keeps off the edges, where resizing mixes in the neighbouring tile."""
    down, across = (max(1, side // _SAMPLES_PER_SIDE) for side in view.shape[:2])
    inner = view[down // 2 : len(view) - down // 2 : down, across // 2 : view.shape[1] - across // 2 : across]
    return inner.transpose(2, 0, 1).reshape(3, -1).copy()


def _is_placeholder(tiled: Array) -> bool:
    """One exact grey over all tiles, which programs send to try a loop without cameras."""
    sample = _sample(tiled)
    return bool(_PLACEHOLDER_GREYS[0] <= sample.min() == sample.max() <= _PLACEHOLDER_GREYS[1])


def _is_blank(sample: Array) -> bool:
    return bool((sample.max(1) - sample.min(1)).max() <= _BLANK_LEVELS)
