"""A ray caster for cubes and capsules on a table, in NumPy alone."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from evenstep_sim.panda import Array

Colour = tuple[int, int, int]

_LIGHT = np.array([0.45, 0.25, 0.857], np.float32)
_TABLE_CENTRE_X, _TABLE_HALF_SIZE, _TILE = 0.35, 0.6, 0.1
_BACKDROP = np.array([(70, 74, 84), (188, 180, 168), (176, 168, 156)], np.uint8)  # the room, then the table's tiles
_NEAREST = 0.01
_CORNERS = np.array([(x, y, z) for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)])


@dataclass(frozen=True)
class Camera:
    eye: Array
    axes: Array  # [3, 3]: its rows point right, down and forward
    field_degrees: float  # across the width

    @classmethod
    def looking(cls, eye: Array, aim: Array, field_degrees: float) -> "Camera":
        forward = (aim - eye) / math.dist(aim, eye)
        right = np.array([forward[1], -forward[0], 0]) / math.hypot(*forward[:2])
        return cls(eye, np.stack([right, np.cross(forward, right), forward]), field_degrees)


class Cube(NamedTuple):
    centre: Array
    yaw: float
    size: float
    colour: Colour

    def corners(self) -> Array:
        """Returns the corners of a box that holds it."""
        return self.centre + _CORNERS * self.size * 0.71

    def hit(self, eye: Array, rays: Array) -> tuple[Array, Array]:
        """The distance along each unit ray, infinite for a miss, and how squarely the light falls there."""
        cos, sin = math.cos(self.yaw), math.sin(self.yaw)
        turn = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]], np.float32)
        origin, directions = (eye - self.centre) @ turn, rays @ turn + 1e-9
        middle, half = -origin / directions, self.size / 2 / abs(directions)
        entries = middle - half
        distance, facing = entries.max(-1), -np.sign(directions) * (_LIGHT @ turn)
        light = np.take_along_axis(facing, entries.argmax(-1)[..., None], -1)[..., 0]
        return np.where(distance <= (middle + half).min(-1), distance, np.inf), light


class Capsule(NamedTuple):
    start: Array
    end: Array
    radius: float
    colour: Colour

    def corners(self) -> Array:
        return np.concatenate([point + _CORNERS * self.radius for point in (self.start, self.end)])

    def hit(self, eye: Array, rays: Array) -> tuple[Array, Array]:
        """Hits the sphere around the point of the axis that is nearest the ray: the outline is exact, and cheap."""
        offset, axis = (self.start - eye).astype(np.float32), (self.end - self.start).astype(np.float32)
        offset_along, axis_along = rays @ offset, rays @ axis
        share = ((offset_along * axis_along - offset @ axis) / (axis @ axis - axis_along**2 + 1e-7)).clip(0, 1)
        along = offset_along + share * axis_along
        room = self.radius**2 + along**2 - (offset @ offset + share * (2 * offset @ axis + share * (axis @ axis)))
        distance = along - np.sqrt(room.clip(min=0))
        light = (distance * (rays @ _LIGHT) - offset @ _LIGHT - share * (axis @ _LIGHT)) / self.radius
        return np.where(room > 0, distance, np.inf), light


def render(camera: Camera, solids: Iterable[Cube | Capsule], height: int, width: int) -> Array:
    """Draws the solids on the table, as uint8 RGB [height, width, 3]."""
    focal = width / 2 / math.tan(math.radians(camera.field_degrees) / 2)
    rays = _pixel_rays(height, width, focal) @ camera.axes.astype(np.float32)
    depth, image = _table(camera.eye.astype(np.float32), rays)
    for solid in solids:
        window = _window((solid.corners() - camera.eye) @ camera.axes.T, height, width, focal)
        if window is None:
            continue
        distance, light = solid.hit(camera.eye, rays[window])
        nearer = (distance > _NEAREST) & (distance < depth[window])
        depth[window][nearer] = distance[nearer]
        image[window][nearer] = (0.6 + 0.4 * light[nearer, None].clip(-0.3, 1)) * solid.colour
    return image


@lru_cache(maxsize=8)
def _pixel_rays(height: int, width: int, focal: float) -> Array:
    right, down = np.meshgrid(np.arange(width) - (width - 1) / 2, np.arange(height) - (height - 1) / 2)
    rays = np.stack([right, down, np.full_like(right, focal)], -1)
    return (rays / np.linalg.norm(rays, axis=-1, keepdims=True)).astype(np.float32)


def _table(eye: Array, rays: Array) -> tuple[Array, Array]:
    distance = max(eye[2], _NEAREST) / (-rays[..., 2]).clip(min=1e-4)
    x, y = eye[0] + distance * rays[..., 0], eye[1] + distance * rays[..., 1]
    on_table = np.maximum(abs(x - _TABLE_CENTRE_X), abs(y)) < _TABLE_HALF_SIZE
    tile = (np.floor(x / _TILE) + np.floor(y / _TILE)).astype(np.int32) & 1
    return np.where(on_table, distance, np.inf), _BACKDROP.take(on_table * (1 + tile), axis=0)


def _window(corners: Array, height: int, width: int, focal: float) -> tuple[slice, slice] | None:
    """The pixels that a box could cover, given its corners in the camera's frame."""
    if corners[:, 2].max() <= _NEAREST:
        return None
    pixels = corners[:, :2] / corners[:, 2:].clip(min=1e-4) * focal + (width / 2, height / 2)
    (left, top), (right, bottom) = np.array([pixels.min(0), pixels.max(0) + 1]).clip(0, (width, height)).astype(int)
    return (slice(top, bottom), slice(left, right)) if left < right and top < bottom else None
