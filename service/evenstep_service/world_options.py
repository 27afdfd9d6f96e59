"""The flags of the world model. Importing this does not import torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from evenstep_policy.errors import SettingsError
from evenstep_policy.settings import setting
from evenstep_policy.world.task import Limits
from evenstep_service.guardrails import CHOICES

if TYPE_CHECKING:
    from evenstep_policy.world.geometries import JobGeometry


@dataclass(frozen=True)
class WorldSizes:
    geometries: str | None = setting(
        None, "World-model sizes to build engines for, such as 'video:832x480x189 image:640x640'."
    )
    max_pixels: int = setting(2**20, "Most pixels in a frame that the world model generates.")
    max_frames: int = setting(401, "Most frames in a video that the world model reads or generates.")

    def __post_init__(self) -> None:
        if min(self.max_pixels, self.max_frames) < 1:
            raise SettingsError("--max-pixels and --max-frames must be at least 1")

    @property
    def limits(self) -> Limits:
        return Limits(self.max_pixels, self.max_frames)

    def planned(self) -> "list[JobGeometry]":
        from evenstep_policy.world.geometries import parse_geometry

        planned = [parse_geometry(name) for name in (self.geometries or "").replace(",", " ").split()]
        for each in planned:
            if each.width * each.height > self.max_pixels or each.frames > self.max_frames:
                raise SettingsError(f"--geometries: {each} is beyond --max-pixels or --max-frames")
        return planned


@dataclass(frozen=True)
class WorldOptions(WorldSizes):
    world_model: bool = setting(False, "Also serve WorldModelService. Needs --guardrail.")
    guardrail: str | None = setting(None, f"What checks its prompts and frames: {CHOICES}.")
    unplanned_geometries: bool = setting(True, "Run other sizes than --geometries on eager torch, rather than refuse.")
    max_queued_jobs: int = setting(4, "Most world-model jobs waiting or running.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.world_model and not self.guardrail:
            raise SettingsError(f"--world-model needs --guardrail: {CHOICES}")
        if not self.world_model and (self.guardrail or self.geometries):
            raise SettingsError("--guardrail and --geometries are for the world model; add --world-model")
        if self.max_queued_jobs < 1:
            raise SettingsError("--max-queued-jobs must be at least 1")


NO_WORLD = WorldOptions()
