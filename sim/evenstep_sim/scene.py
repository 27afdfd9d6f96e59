"""What is on the table, where the cameras stand, and how the task is put into words."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from evenstep_sim import panda
from evenstep_sim.panda import Array

RATE_HZ = 15
BLOCK_SIZE = 0.05  # metres, as are all lengths
COLOURS = {"red": (215, 40, 35), "green": (40, 175, 60), "blue": (40, 80, 220)}

_MIN_BLOCK_DISTANCE = 0.12
_OPENINGS = (
    "", "", "please ", "now ", "robot, ", "could you ", "I would like you to ", "when you are ready, go ahead and ",
    "there are three blocks on the table in front of you, and your job is to ",
)  # fmt: skip
_VERBS = (
    "touch", "reach", "tap", "point at", "move to", "go to", "reach for", "put your finger on",
    "move the gripper to", "lower your hand onto the top of",
)  # fmt: skip
_NOUNS = ("block", "cube", "box", "one")
_ENDINGS = ("", "", "", " please", " on the table", " and stay there", " without bumping into anything else on the way")


@dataclass(frozen=True)
class Scene:
    blocks: Array  # [3, 3]: the centre of each, in the order of COLOURS
    yaws: Array  # [3]
    camera_eyes: Array  # [2, 3], of the exterior cameras
    camera_aims: Array  # [2, 3]
    start: Array  # [7] joint angles

    def top_of(self, colour: str) -> Array:
        return self.blocks[list(COLOURS).index(colour)] + (0, 0, BLOCK_SIZE / 2)


def random_scene(random: np.random.Generator, camera_jitter: float = 0.01) -> Scene:
    while True:
        blocks = random.uniform((0.35, -0.25, BLOCK_SIZE / 2), (0.65, 0.25, BLOCK_SIZE / 2), (len(COLOURS), 3))
        if all(math.dist(*pair) >= _MIN_BLOCK_DISTANCE for pair in combinations(blocks, 2)):
            break
    shifts = random.uniform(-camera_jitter, camera_jitter, (2, 2, 3))
    return Scene(
        blocks=blocks,
        yaws=random.uniform(0, math.pi / 2, len(COLOURS)),
        camera_eyes=np.array([[1.0, 0.42, 0.62], [1.0, -0.42, 0.62]]) + shifts[0],
        camera_aims=np.array([0.5, 0.0, 0.05]) + shifts[1] / 4,
        start=panda.pointing_down_at(random.uniform((0.35, -0.15, 0.28), (0.55, 0.15, 0.42))),
    )


def random_sentence(random: np.random.Generator, colour: str) -> str:
    opening, verb, noun, ending = (part[random.integers(len(part))] for part in (_OPENINGS, _VERBS, _NOUNS, _ENDINGS))
    sentence = f"{opening}{verb} the {colour} {noun}{ending}"
    return sentence[0].upper() + sentence[1:]
