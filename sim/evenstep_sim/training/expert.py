"""Images of random moments, each with what a scripted expert would do for every colour."""

from typing import NamedTuple

import numpy as np
import torch
from rich.progress import track
from torch import Tensor

from evenstep_policy.observation import Observation
from evenstep_policy.robots.registry import robot_for
from evenstep_sim import cameras, panda
from evenstep_sim.panda import Array
from evenstep_sim.scene import COLOURS, Scene, random_scene
from evenstep_sim.training.design import SETTINGS

CAMERA_JITTER = 0.04  # metres
_TIME_CONSTANT_TICKS = 20


class Examples(NamedTuple):
    canvases: Tensor  # uint8 [N, H, W, 3]
    rows: Tensor  # [N, colours, 1 + chunk, 8]: the present state and then the actions, as the model sees them


def expert_rows(scene: Scene, colour: str, joints: Array, gripper: float) -> Array:
    """Closes a fixed share of the gap each tick, so a plan made part of the way along continues the one before."""
    present, goal = np.append(joints, gripper), np.append(panda.pointing_down_at(scene.top_of(colour)), 1)
    left = np.exp(-np.arange(SETTINGS.action_chunk_size + 1) / _TIME_CONSTANT_TICKS)
    return goal + left[:, None] * (present - goal)


def collect(count: int, random: np.random.Generator) -> Examples:
    canvases, rows = [], []
    for _ in track(range(count), "drawing images"):
        scene = random_scene(random, CAMERA_JITTER)
        joints, gripper = _random_pose(scene, random), float(np.clip(random.uniform(-0.3, 1.1), 0, 1))
        views = dict(zip(SETTINGS.robot.cameras.names, cameras.views(scene, joints, gripper), strict=True))
        canvases.append(robot_for(SETTINGS).image(Observation("", images=views)))
        rows.append([expert_rows(scene, colour, joints, gripper) for colour in COLOURS])
    actions = np.array(rows, np.float32)
    actions[..., -1] = 1 - actions[..., -1]  # 1 is open to the model
    return Examples(torch.from_numpy(np.stack(canvases)), torch.from_numpy(actions))


def _random_pose(scene: Scene, random: np.random.Generator) -> Array:
    """On the way to any block, whatever the sentence will say, so that the pose gives nothing away."""
    near = scene.top_of(str(random.choice(list(COLOURS)))) + random.normal(0, 0.035, 3)
    near[2] = max(near[2], 0.03)
    progress = np.clip(random.uniform(-0.5, 1.3), 0, 1)
    return scene.start + progress * (panda.pointing_down_at(near) - scene.start) + random.normal(0, 0.015, 7)
