"""The captions of generated pictures and video. Every character of the fixed text matters, its typo included."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from evenstep_policy.canvas import aspect_ratio
from evenstep_policy.world.task import Settings, Task


class Captions(NamedTuple):
    prompt: str
    negative: str
    system: str | None = None


def media_captions(task: Task, settings: Settings) -> Captions:
    kind = "images" if settings.frames == 1 else "videos"
    system = f"You are a helpful assistant who will generate {kind} from a give prompt."
    prompt, negative = task.prompt.strip(), task.negative_prompt.strip()
    if settings.describe_format:
        prompt, negative = with_format(prompt, settings), with_sentences(negative, settings, negated=True)
    return Captions(prompt, negative, system if settings.system_prompt else None)


def with_format(prompt: str, settings: Settings) -> str:
    """As fields where the prompt is a JSON object, and otherwise as sentences."""
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(prompt), dict):
            return json.dumps(_with_fields(fields, settings))
    return with_sentences(prompt, settings)


def with_sentences(prompt: str, settings: Settings, negated: bool = False) -> str:
    verb, kind = "is not" if negated else "is", "image" if settings.frames == 1 else "video"
    duration = (
        f"The video {verb} {settings.frames / settings.fps:.1f} seconds long and {verb} of {settings.fps:.0f} FPS"
    )
    size = f"This {kind} {verb} of {settings.height}x{settings.width} resolution"
    return ". ".join(filter(None, [prompt.rstrip(".").strip(), duration * (kind == "video"), size])) + "."


def _with_fields(fields: dict[str, Any], settings: Settings) -> dict[str, Any]:
    fields |= {"duration": f"{int(settings.frames / settings.fps)}s", "fps": float(settings.fps)}
    fields["resolution"] = {"H": settings.height, "W": settings.width}
    if settings.frames == 1:
        del fields["duration"], fields["fps"]
    if "aspect_ratio" in fields:
        fields["aspect_ratio"] = aspect_ratio(settings.height, settings.width)
    return fields
