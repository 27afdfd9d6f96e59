"""The size of a generated image or video: as stated, from a tier and a shape, or from the input's shape."""

import math
from dataclasses import replace

from evenstep_policy.cosmos3.canvas import aspect_ratio, choose_canvas
from evenstep_policy.cosmos3.checkpoint.config import LATENT_SCALE
from evenstep_policy.cosmos3.world.captions import ratio_name
from evenstep_policy.cosmos3.world.task import Settings, Task, check_choice
from evenstep_policy.errors import InvalidInput

_TIERS = ("256", "480", "704", "720")
_AREA = 1280 * 720


def in_shape_of(size: tuple[int, int], defaults: Settings) -> Settings:
    """As many pixels as 720p, in the shape of `size` (height, width)."""
    tallness = size[0] / size[1]
    height, width = (round(math.sqrt(area)) for area in (_AREA * tallness, _AREA / tallness))
    return replace(defaults, height=height - height % LATENT_SCALE, width=width - width % LATENT_SCALE)


def on_tier(size: tuple[int, int], settings: Settings) -> Settings:
    """The canvas of the tier `settings.resolution` that is nearest to the shape of `size`."""
    check_choice("resolution", settings.resolution, _TIERS)
    tallness = min(max(size[0] / size[1], 0.25), 4)  # a sliver has the same nearest canvas, but would not fit on it
    canvas = choose_canvas(settings.resolution, round(10_000 * tallness), 10_000)
    return replace(settings, height=canvas.height, width=canvas.width)


def sized(task: Task, settings: Settings) -> Settings:
    """Settles the size. `settings` has the task's options, and the mode's default for a side that they leave out."""
    is_stated, asked = bool(task.options.keys() & {"width", "height"}), task.options.get("aspect_ratio")
    if is_stated and "resolution" in task.options:
        raise InvalidInput("resolution", "cannot be combined with a width or a height; need one or the other")
    if asked is not None:
        if (name := ratio_name(asked)) is None:
            raise InvalidInput("aspect_ratio", f"got {asked!r:.40}, need WIDTH:HEIGHT, such as 16:9")
        across, down = map(int, name.split(","))
        settings = replace(settings if is_stated else on_tier((down, across), settings), aspect_ratio=name)
    elif "resolution" in task.options:
        settings = on_tier((settings.height, settings.width), settings)
    for side in ("width", "height"):
        if (pixels := getattr(settings, side)) % LATENT_SCALE or not pixels:
            raise InvalidInput(side, f"got {pixels}, need a multiple of {LATENT_SCALE}")
    if asked is not None and (nearest := aspect_ratio(settings.height, settings.width)) != settings.aspect_ratio:
        size = f"{settings.width}x{settings.height}"
        problem = f"got {asked!r:.40}, but the size would be {size}, which the model knows as {nearest}"
        raise InvalidInput("aspect_ratio", problem)
    return settings
