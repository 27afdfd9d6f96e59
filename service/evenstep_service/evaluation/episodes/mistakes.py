"""The usual ways in which data and a policy disagree without an error, each with the change that would fix it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, permutations

import numpy as np

from evenstep_policy.robots.base import Array, Column
from evenstep_service.storage.datasets.features import Robot
from evenstep_service.storage.datasets.moments import Moment

Images = Mapping[str, Array]

_SHIFTS = (-4, -2, -1, 1, 2, 4)  # frames
_MOST_CAMERAS_TO_PERMUTE = 3  # beyond it, only pairs are swapped
# How the dataset's images lie: what puts them right.
_ORIENTATIONS: dict[str, Callable[[Array], Array]] = {
    "flipped upside down": np.flipud,
    "mirrored left to right": np.fliplr,
    "turned by 180 degrees": partial(np.rot90, k=2),
    "turned by 90 degrees clockwise": np.rot90,
    "turned by 90 degrees anticlockwise": partial(np.rot90, k=-1),
}


@dataclass(frozen=True, eq=False)
class Rescale:
    """The policy's value is `scale` times the dataset's, plus `offset`. Each is a number, or one for each value."""

    scale: Array | float = 1.0
    offset: Array | float = 0.0


@dataclass(frozen=True, eq=False)
class Mistake:
    kind: str  # stable, for programs
    description: str
    images: Callable[[Images], Images] = dict
    state: Rescale = Rescale()
    actions: Rescale = Rescale()
    image_shift: int = 0
    action_shift: int = 0
    other_caption: bool = False

    def fix(self, moments: Iterator[Moment]) -> Iterator[Moment]:
        for moment in moments:
            seen = moment.observation
            state = {name: rows * self.state.scale + self.state.offset for name, rows in seen.state.items()}
            yield replace(moment, observation=replace(seen, images=self.images(seen.images), state=state))

    def in_dataset_terms(self, predicted: Array) -> Array:
        """Undoes the fix on predictions. In the policy's units, reading radians as degrees would shrink errors."""
        return (predicted - self.actions.offset) / self.actions.scale


def usual_mistakes(robot: Robot, format_advice: str | None) -> Iterator[Mistake]:
    yield from _in_images(robot.cameras)
    yield from _camera_orders(robot.cameras)
    yield from _in_values(robot)
    if format_advice is not None:
        yield Mistake("caption_format", format_advice, other_caption=True)
    for shift in _SHIFTS:
        frames = f"{abs(shift)} {'frames' if abs(shift) > 1 else 'frame'} {'late' if shift > 0 else 'early'}"
        yield Mistake("frame_offset", f"the images are about {frames} for the state", image_shift=shift)
        yield Mistake("frame_offset", f"the actions are about {frames} for the observations", action_shift=shift)


def _in_images(cameras: Sequence[str]) -> Iterator[Mistake]:
    groups = {"the images": cameras} | {f"the images of {name}": [name] for name in cameras if len(cameras) > 1}
    for which, names in groups.items():
        swapped = partial(_changed, names, lambda image: image[..., ::-1])
        yield Mistake("colour_order", f"{which} have red and blue swapped (BGR for RGB)", swapped)
        for how, change in _ORIENTATIONS.items():
            yield Mistake("orientation", f"{which} are {how}", partial(_changed, names, change))


def _changed(names: Sequence[str], change: Callable[[Array], Array], images: Images) -> Images:
    return {**images, **{name: np.ascontiguousarray(change(images[name])) for name in names}}


def _camera_orders(cameras: Sequence[str]) -> Iterator[Mistake]:
    if len(cameras) <= _MOST_CAMERAS_TO_PERMUTE:
        orders = [dict(zip(cameras, order, strict=True)) for order in permutations(cameras)][1:]
    else:
        orders = [{first: second, second: first} for first, second in combinations(cameras, 2)]
    for order in orders:
        moves = ", ".join(f"{name} is under {found}" for name, found in order.items() if name != found)
        yield Mistake("camera_order", f"the cameras are in another order: {moves}", partial(_reordered, order))


def _reordered(order: Mapping[str, str], images: Images) -> Images:
    return {name: images[order.get(name, name)] for name in images}


def _in_values(robot: Robot) -> Iterator[Mistake]:
    changes, units = [], np.array([each.unit for each in robot.columns for _ in range(each.width)])
    if grippers := [(column, part) for column, part in robot.parts if "gripper" in column.name]:
        # With neither limits nor a unit, a gripper runs from -1 to 1 or from 0 to 1.
        for unstated in (0, 1) if any(_range_sum(column) is None for column, _ in grippers) else (0,):
            signs, offsets = np.ones(robot.width), np.zeros(robot.width)
            for column, part in grippers:
                signs[part], offsets[part] = -1, unstated if (total := _range_sum(column)) is None else total
            changes.append(("gripper_sense", "the gripper's open and closed are swapped", Rescale(signs, offsets)))
    for unit, found, factor in (("radian", "degree", math.pi / 180), ("degree", "radian", 180 / math.pi)):
        if (angles := units == unit).any():
            change = Rescale(np.where(angles, factor, 1))
            changes.append(("angle_unit", f"angles are in {found}s, not {unit}s,", change))
    for kind, what, change in changes:
        if not robot.state_width:  # or nothing says what the state's values are
            yield Mistake(kind, f"{what} in the state and the actions", state=change, actions=change)
        yield Mistake(kind, f"{what} in the actions", actions=change)
        if robot.state_rows and not robot.state_width:
            yield Mistake(kind, f"{what} in the state", state=change)


def _range_sum(column: Column) -> Array | float | None:
    """Its lowest value plus its highest."""
    return np.add(*column.limits) if column.limits else {"fraction": 1, "percent": 100}.get(column.unit)
