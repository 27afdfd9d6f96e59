"""DROID's three views of a scene, and one for people."""

import math

import numpy as np

from evenstep_sim import panda
from evenstep_sim.panda import Array
from evenstep_sim.raycast import Camera, Capsule, Cube, render
from evenstep_sim.scene import BLOCK_SIZE, COLOURS, Scene

VIEW_KEYS = ("observation/wrist_image_left", "observation/exterior_image_1_left", "observation/exterior_image_2_left")
VIEW_HEIGHT, VIEW_WIDTH = 72, 128

_WHITE, _DARK = (238, 238, 238), (60, 60, 64)
_WRIST_TILT = math.radians(12)  # towards the fingers
_SPECTATOR = Camera.looking(np.array([1.3, -0.85, 0.85]), np.array([0.36, 0.0, 0.31]), 53)


def views(scene: Scene, joints: Array, gripper: float) -> list[Array]:
    """Renders the three cameras, in the order of VIEW_KEYS."""
    poses = panda.frames(joints)
    (forward, sideways, outward, tip), solids = poses[-1, :3].T, _solids(scene, poses, gripper)
    cos, sin = math.cos(_WRIST_TILT), math.sin(_WRIST_TILT)
    axes = np.stack([sideways, -cos * forward - sin * outward, cos * outward - sin * forward])
    wrist = Camera(tip + 0.06 * forward - 0.13 * outward, axes, 90)
    exteriors = [Camera.looking(eye, aim, 52) for eye, aim in zip(scene.camera_eyes, scene.camera_aims, strict=True)]
    return [render(camera, solids, VIEW_HEIGHT, VIEW_WIDTH) for camera in (wrist, *exteriors)]


def spectator_view(scene: Scene, joints: Array, gripper: float, height: int, width: int) -> Array:
    return render(_SPECTATOR, _solids(scene, panda.frames(joints), gripper), height, width)


def _solids(scene: Scene, poses: Array, gripper: float) -> list[Cube | Capsule]:
    _, sideways, outward, tip = poses[-1, :3].T
    shoulder, _, upper, elbow, wrist, _, flange = poses[:7, :3, 3]
    palm, half_gap = tip - 0.075 * outward, (0.04 - 0.032 * gripper) * sideways
    return [
        *(Cube(scene.blocks[i], scene.yaws[i], BLOCK_SIZE, colour) for i, colour in enumerate(COLOURS.values())),
        Capsule(np.zeros(3), shoulder, 0.06, _WHITE),
        Capsule(shoulder, upper, 0.052, _WHITE),
        Capsule(upper, elbow, 0.054, _DARK),
        Capsule(elbow, wrist, 0.042, _WHITE),
        Capsule(wrist, flange, 0.044, _DARK),
        Capsule(flange, palm, 0.03, _WHITE),
        Capsule(palm - 0.06 * sideways, palm + 0.06 * sideways, 0.02, _WHITE),
        *(Capsule(palm + side, tip + side - 0.008 * outward, 0.008, _DARK) for side in (half_gap, -half_gap)),
    ]
