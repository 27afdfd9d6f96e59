"""Puts a task into the caption format that the model was trained on. Every character of the fixed text matters."""

import json

from evenstep_policy.canvas import Canvas
from evenstep_policy.settings import PolicySettings


def action_caption(task: str, view: str, settings: PolicySettings, canvas: Canvas) -> str:
    """`view` describes the cameras."""
    if not task.strip():
        return ""
    fps = settings.conditioning_fps
    seconds = (settings.action_chunk_size + 1) / fps
    if settings.prompt_format == "plain":
        return (
            f"{_ended(task.rstrip(), '.')} {view} "
            f"The video is {int(seconds):.1f} seconds long and is of {fps:.0f} FPS. "
            f"This video is of {canvas.height}x{canvas.width} resolution."
        )
    end = "{}:{:02}".format(*divmod(round(seconds), 60))
    return json.dumps(
        {
            "cinematography": {"framing": view},
            "actions": [{"time": f"0:00-{end}", "description": _ended(task.strip(), ".!?")}],
            "duration": f"{int(seconds)}s",
            "fps": float(fps),
            "resolution": {"H": canvas.height, "W": canvas.width},
            "aspect_ratio": canvas.aspect_ratio,
        }
    )


def _ended(sentence: str, endings: str) -> str:
    return sentence if sentence[-1] in endings else f"{sentence}."
