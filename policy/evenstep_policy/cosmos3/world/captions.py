"""The captions of generated images and video. Every character of the fixed text matters, its typo included."""

import json
import math
import re
from contextlib import suppress
from typing import Any, NamedTuple

from evenstep_policy.cosmos3.canvas import aspect_ratio
from evenstep_policy.cosmos3.world.task import Settings, Task

_BYTE_ORDER_MARK = "\ufeff"  # it stays in the text when a file from Windows is read as plain UTF-8


class Captions(NamedTuple):
    prompt: str
    negative: str
    system: str | None = None


def media_captions(task: Task, settings: Settings, kind: str) -> Captions:
    """Writes a task's captions. `kind` is what they call the result: image or video."""
    prompt = with_fields(task.prompt, settings) or _with_sentences(task.prompt, settings, kind)
    negative = on_one_line(task.negative_prompt).strip()
    if settings.negative_format != "none":
        negative = _with_sentences(negative, settings, kind, negated=settings.negative_format == "inverse")
    return Captions(prompt, negative, system_text(settings, kind))


def system_text(settings: Settings, kind: str) -> str | None:
    usual = f"You are a helpful assistant who will generate {kind}s from a give prompt."
    return settings.system_text or (usual if settings.system_prompt else None)


def on_one_line(prompt: str) -> str:
    """A JSON object as training wrote it, however its file was indented. Other text is left alone."""
    return prompt if (fields := _json_object(prompt)) is None else json.dumps(fields)


def without_escapes(prompt: str) -> str:
    """For a guardrail: a JSON object on one line with its letters spelled out, since escapes would hide a word."""
    if (fields := _json_object(prompt)) is None:
        return prompt
    return json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace").decode()  # of half a surrogate pair


def with_fields(prompt: str, settings: Settings) -> str | None:
    """A JSON object on one line, with the format's fields in place of its own. None for any other text."""
    if (fields := _json_object(prompt)) is None:
        return None
    fields |= {"duration": f"{int(settings.frames / settings.fps)}s", "fps": float(settings.fps)}
    fields["resolution"] = {"H": settings.height, "W": settings.width}
    if settings.frames == 1:
        del fields["duration"], fields["fps"]
    nearest, own = aspect_ratio(settings.height, settings.width), fields.get("aspect_ratio")
    if settings.aspect_ratio or (own is not None and ratio_name(str(own)) != nearest):
        fields["aspect_ratio"] = settings.aspect_ratio or nearest
    return json.dumps(fields)


def ratio_name(text: str) -> str | None:
    """Names an aspect ratio as captions do, such as "16,9" for "32:18". None if `text` is no ratio."""
    if not (found := re.fullmatch(r"\s*([1-9]\d{0,4})\s*[:,]\s*([1-9]\d{0,4})\s*", text)):
        return None
    across, down = map(int, found.groups())
    return f"{across // math.gcd(across, down)},{down // math.gcd(across, down)}"


def _json_object(prompt: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(prompt.removeprefix(_BYTE_ORDER_MARK).strip()), dict):
            return fields
    return None


def _with_sentences(prompt: str, settings: Settings, kind: str, negated: bool = False) -> str:
    tells_duration, tells_size = (
        settings.describe_format if switch is None else switch
        for switch in (settings.describe_duration, settings.describe_resolution)
    )
    verb, seconds, sentences = "is not" if negated else "is", settings.frames / settings.fps, []
    if tells_duration and settings.frames > 1:
        sentences.append(f"The video {verb} {seconds:.1f} seconds long and {verb} of {settings.fps:.0f} FPS")
    if tells_size:
        sentences.append(f"This {kind} {verb} of {settings.height}x{settings.width} resolution")
    if not sentences:
        return prompt.strip()
    return ". ".join(filter(None, [prompt.strip().rstrip(".").strip(), *sentences])) + "."
