"""Plants each usual mistake in a simulated dataset, and prints what `eval --diagnose` says of it and of clean ones.

python -m benchmarks.diagnosis [NUMBER_OF_CLEAN_DATASETS]
"""

import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_service.config.source import PolicySource
from evenstep_service.evaluation.episodes.candidates import LocalCandidate, Refused
from evenstep_service.evaluation.episodes.diagnosis import diagnose
from evenstep_service.evaluation.episodes.scoring import Errors, predictions
from evenstep_service.storage.datasets.lerobot import Dataset
from evenstep_service.storage.datasets.moments import FrameIndices, Moments
from evenstep_sim import DEMO_CHECKPOINT
from tests.support.datasets import DROID_CAMERAS, scripted_episode, write_dataset

EPISODES = 2
WRIST, FIRST, SECOND = DROID_CAMERAS


def images(change, keys=DROID_CAMERAS):
    return lambda each: replace(each, images=each.images | {key: change(each.images[key]) for key in keys})


def values(change, keys=("observation.state", "action")):
    return lambda each: replace(each, values=each.values | {key: change(each.values[key]) for key in keys})


def swapped(one, other):
    return lambda each: replace(each, images=each.images | {one: each.images[other], other: each.images[one]})


def late(frames):
    return lambda rows: rows[(np.arange(len(rows)) - frames).clip(0)]


# name: the kind that should be named, the change to each episode, and the change to the policy's settings
PLANTED = {
    "BGR": ("colour_order", images(lambda frames: frames[..., ::-1]), {}),
    "Wrist and an outside camera swapped": ("camera_order", swapped(WRIST, FIRST), {}),
    "Outside cameras swapped": ("camera_order", swapped(FIRST, SECOND), {}),
    "Upside down": ("orientation", images(lambda frames: frames[:, ::-1]), {}),
    "One outside camera mirrored": ("orientation", images(lambda frames: frames[:, :, ::-1], [FIRST]), {}),
    "Turned by 90 degrees": ("orientation", images(lambda frames: np.rot90(frames, -1, (1, 2))), {}),
    "Gripper flipped": ("gripper_sense", values(lambda rows: np.c_[rows[:, :7], 1 - rows[:, 7]]), {}),
    "Degrees": ("angle_unit", values(lambda rows: np.c_[np.degrees(rows[:, :7]), rows[:, 7]]), {}),
    "Plain caption for JSON": ("caption_format", lambda each: each, {"prompt_format": "plain"}),
    "Actions 1 frame late": ("frame_offset", values(late(1), ["action"]), {}),
    "Pictures 2 frames late": ("frame_offset", images(late(2)), {}),
}


def examine(episodes, settings):
    """The mean absolute error, or None if the policy refuses, and the findings."""
    candidate = LocalCandidate("demo", PolicySource(str(DEMO_CHECKPOINT), None, settings, EngineOptions("torch")))
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Dataset(str(write_dataset(Path(folder), episodes)))) as dataset,
        candidate.run(Observer()) as running,
    ):
        moments, places, errors = (
            Moments(dataset, candidate.robot, None),
            FrameIndices(dataset.episodes, 8),
            Errors(candidate.robot),
        )
        findings = diagnose(running, moments, places, 0, Observer()).mistakes
        try:
            for moment, (chunk,) in predictions(running.predict, moments.read(places), 0):
                errors.add(chunk, moment.actions)
        except Refused:
            return None, findings
        return errors.mean, findings


def main(clean_datasets=10):
    faults = 0
    for number in range(clean_datasets):
        episodes = [scripted_episode(EPISODES * number + each) for each in range(EPISODES)]
        clean, found = examine(episodes, {})
        faults += bool(found)
        print(f"clean {number}: error {clean:.4f}; named {[each.description for each in found]}", flush=True)
        for name, (kind, change, settings) in PLANTED.items() if number == 0 else ():
            error, found = examine(list(map(change, episodes)), settings)
            faults += (error is None or error >= 2 * clean) and kind not in [each.kind for each in found]
            size = "refused" if error is None else f"{error:.4f}, {error / clean:.1f} times the clean"
            print(f"{name}: error {size}; named {[each.description for each in found]}", flush=True)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
