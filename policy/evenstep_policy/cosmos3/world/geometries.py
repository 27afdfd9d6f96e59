"""Names for the sizes that a job can have, such as `video:832x480x189`, and the token counts that each one needs."""

import re
from dataclasses import dataclass

from evenstep_policy.cosmos3.checkpoint.config import LATENT_SCALE, PATCH
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.cosmos3.world.frames import latent_count, whole_latents
from evenstep_policy.cosmos3.world.model import SoundFormat
from evenstep_policy.cosmos3.world.task import CONTROLS
from evenstep_policy.errors import SettingsError

FORMS = "image:WxH, video:WxHxFRAMES, sound:WxHxFRAMES@FPS, dynamics:WxHxFRAMES+ACTIONS or transfer:WxHxFRAMES+CONTROLS"
_SIZE = r"(?P<width>\d{2,5})x(?P<height>\d{2,5})"
_CLIP = _SIZE + r"x(?P<frames>[1-9]\d{0,4})"
_PATTERNS = {
    "image": _SIZE,
    "video": _CLIP,
    "sound": _CLIP + r"(@(?P<extra>[1-9]\d{0,2}(\.\d+)?))?",
    "dynamics": _CLIP + r"(\+(?P<extra>[1-9]\d{0,4}))?",
    "transfer": _CLIP + rf"(\+(?P<extra>[1-{len(CONTROLS)}]))?",
}


@dataclass(frozen=True)
class JobGeometry:
    kind: str  # a key of _PATTERNS
    width: int
    height: int
    frames: int = 1
    extra: float = 0  # frames a second for sound, rows for dynamics, and controls for transfer

    def __str__(self) -> str:
        frames = "" if self.kind == "image" else f"x{self.frames}"
        extra = f"{'@' if self.kind == 'sound' else '+'}{self.extra:g}" if self.extra else ""
        return f"{self.kind}:{self.width}x{self.height}{frames}{extra}"

    def graph_geometries(self, sound: SoundFormat | None) -> list[Geometry]:
        """Lists the geometry of each denoise engine that the job needs, the largest first."""
        rows, columns = (-(-(side // LATENT_SCALE) // PATCH) for side in (self.height, self.width))
        count, extra = latent_count(self.frames) * rows * columns, int(self.extra)
        video = ("video", count)
        if self.kind == "sound" and sound is not None:
            return [Geometry(0, 0, (video, ("sound", sound.tokens(self.frames, self.extra))))]
        if self.kind == "dynamics":
            return [Geometry(0, 0, (video, ("action", extra)))]
        if self.kind == "transfer":  # a single control needs no attention of its own
            return [Geometry(0, 0, (("video", count * (extra + 1)),), extra * (extra > 1)), Geometry(0, 0, (video,))]
        return [Geometry(0, 0, (video,))]


def parse_geometry(name: str) -> JobGeometry:
    kind, _, sizes = name.lower().partition(":")
    found = re.fullmatch(_PATTERNS[kind], sizes) if kind in _PATTERNS else None
    if found is None:
        raise SettingsError(f"--geometries: got {name!r:.60}, need {FORMS}")
    numbers = {key: float(value) for key, value in found.groupdict().items() if value}
    width, height, frames = int(numbers["width"]), int(numbers["height"]), whole_latents(int(numbers.get("frames", 1)))
    if min(width, height) < LATENT_SCALE or (kind != "dynamics" and (width % LATENT_SCALE or height % LATENT_SCALE)):
        raise SettingsError(f"--geometries: got {name!r}, need a width and a height in multiples of {LATENT_SCALE}")
    if frames == 1 and kind in ("sound", "dynamics"):
        raise SettingsError(f"--geometries: got {name!r}, need more than one frame")
    usual = {"sound": 24, "dynamics": frames - 1, "transfer": 1}.get(kind, 0)
    return JobGeometry(kind, width, height, frames, numbers.get("extra", usual))
