"""Puts a task into the caption format that the model was trained on. Every character of the fixed text matters."""

import json

from evenstep_policy.cosmos3.canvas import Canvas
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.robots.base import Caption

_SEVERAL_VIEWS = "This video contains concatenated views from multiple camera perspectives."


def robot_caption(task: str, caption: Caption, settings: Cosmos3Settings, canvas: Canvas) -> str:
    """Training says that there are several views even where there is one."""
    chunk, fps = settings.action_chunk_size, settings.conditioning_fps
    if caption.style == "training":
        idle = chunk + settings.use_state if caption.idle_frame else None
        return action_caption(task, f"{_SEVERAL_VIEWS} {caption.view}".rstrip(), settings, canvas, idle, int(fps))
    if settings.prompt_format == "json":
        return action_caption(task, _SEVERAL_VIEWS, settings, canvas, chunk if caption.idle_frame else None, int(fps))
    return (
        f"{task}{' ' if task.rstrip().endswith('.') else '. '}"
        f"The video is {(chunk + 1) / fps:.1f} seconds long and is of {fps:.0f} FPS. "
        f"This video is of {settings.image_height}x{settings.image_width} resolution."
    )


def action_caption(
    task: str, view: str, settings: Cosmos3Settings, canvas: Canvas, idle: int | None = None, rate: int | None = None
) -> str:
    """Writes a task's caption, in which `view` describes the cameras.

    `idle` is the number of rows, for a caption that says none of them is idle. `rate` replaces the `fps` of a JSON one.
    """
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
    idle_frame = {} if idle is None else {"idle_frame": f"0 out of {idle}."}
    return json.dumps(
        {
            "cinematography": {"framing": view},
            "actions": [{"time": f"0:00-{end}", "description": _ended(task.strip(), ".!?")} | idle_frame],
            "duration": f"{int(seconds)}s",
            "fps": float(rate or fps),
            "resolution": {"H": canvas.height, "W": canvas.width},
            "aspect_ratio": canvas.aspect_ratio,
        }
    )


def _ended(sentence: str, endings: str) -> str:
    return sentence if sentence[-1] in endings else f"{sentence}."
