"""What a mode is, and how the modes settle a rate, a length and a size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from evenstep_policy.cosmos3.canvas import aspect_ratio, choose_canvas
from evenstep_policy.cosmos3.checkpoint.config import LATENT_SCALE
from evenstep_policy.cosmos3.world.captions import ratio_name
from evenstep_policy.cosmos3.world.frames import whole_latents
from evenstep_policy.cosmos3.world.geometries import JobGeometry
from evenstep_policy.cosmos3.world.model import WorldModel
from evenstep_policy.cosmos3.world.run import Run
from evenstep_policy.cosmos3.world.task import Clip, Output, Settings, Task
from evenstep_policy.errors import InvalidInput
from evenstep_policy.values import check_choice

SAMPLING_OPTIONS = frozenset(
    {"num_steps", "guidance", "guidance_interval", "shift", "fps", "step_cache_threshold", "num_outputs"}
)
SYSTEM_OPTIONS = frozenset({"system_prompt", "system_text"})
FORMAT_OPTIONS = frozenset(
    {"width", "height", "resolution", "aspect_ratio", "frames"}
    | {"describe_format", "describe_duration", "describe_resolution", "negative_format"}
)
_TIERS = ("256", "480", "704", "720")


@dataclass(frozen=True)
class Mode:
    name: str
    options: frozenset[str]  # those that it reads; it refuses the others
    settle: Callable[[Task, WorldModel], Settings]  # the task's options over the model's defaults; decodes nothing
    generate_one: Callable[[Task, Run], Iterator[Output]]
    geometry: Callable[[Task, Settings], JobGeometry]

    def generate(self, task: Task, run: Run) -> Iterator[Output]:
        """Yields each output's segments as they are read. A later output draws its noise where the last one stopped."""
        for index in range(run.settings.num_outputs):
            for piece in self.generate_one(task, run):
                yield replace(piece, index=index)


def at_rate_of(clip: Clip | None, defaults: Settings) -> Settings:
    return replace(defaults, fps=min(max(clip.fps, 1), 240)) if clip and clip.fps else defaults


def on_tier(size: tuple[int, int], settings: Settings) -> Settings:
    """The canvas of the tier `settings.resolution` that is nearest to the shape of `size`."""
    check_choice("resolution", settings.resolution, _TIERS)
    tallness = min(max(size[0] / size[1], 0.25), 4)  # a sliver has the same nearest canvas, but would not fit on it
    canvas = choose_canvas(settings.resolution, round(10_000 * tallness), 10_000)
    return replace(settings, height=canvas.height, width=canvas.width)


def with_options(defaults: Settings, task: Task) -> Settings:
    """Lays the task's options over `defaults`. The size is as stated, or from a tier and a shape."""
    settings = replace(defaults, **task.options)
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
    return replace(settings, frames=whole_latents(settings.frames))
