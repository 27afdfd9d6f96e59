"""Control videos are clean, and a video that follows them is generated in chunks that overlap."""

from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evenstep_policy.cosmos3.canvas import aspect_ratio
from evenstep_policy.cosmos3.checkpoint.config import FRAMES_PER_LATENT
from evenstep_policy.cosmos3.world.captions import Captions, media_captions
from evenstep_policy.cosmos3.world.controls import BLUR_STRENGTHS, COMPUTED, EDGE_THRESHOLDS
from evenstep_policy.cosmos3.world.frames import (
    Frames,
    bounced,
    chunk_count,
    in_chunks,
    latent_count,
    read_bouncing,
    segment_length,
    whole_latents,
)
from evenstep_policy.cosmos3.world.geometries import JobGeometry
from evenstep_policy.cosmos3.world.model import WorldModel
from evenstep_policy.cosmos3.world.modes import base
from evenstep_policy.cosmos3.world.modes.base import Mode, at_rate_of, on_tier, with_options
from evenstep_policy.cosmos3.world.run import Part, Run, to_frames
from evenstep_policy.cosmos3.world.task import CONTROLS, Clip, Output, Settings, Task
from evenstep_policy.errors import InvalidInput
from evenstep_policy.values import check_choice, check_number

_SYSTEM_PROMPT = (
    "You are a helpful assistant that generates images or videos following the user's instructions"
    " and control signals (edge maps, blur, depth, or segmentation)."
)
_DIRECTIVE = (
    "Follow the {0} control video precisely: shape, contour, silhouette, position, and motion of every "
    "visible structure must align with the {0} signal at every frame."
)
_DEFAULTS = Settings(control_guidance=1, describe_format=True, negative_format="same", system_text=_SYSTEM_PROMPT)
_ALONE: dict[tuple[str, ...], dict[str, Any]] = {  # defaults for a control that comes without another
    **{(kind,): {"guidance": 3, "control_guidance": 1.5} for kind in ("edge", "blur", "depth")},
    ("seg",): {"guidance": 3, "control_guidance": 2},
    ("wsm",): {"guidance": 1, "control_guidance": 3, "chunk_frames": 101, "fps": 10},
}
_PRESETS: dict[str, tuple[str, Collection[str]]] = {
    "edge": ("edge_threshold", EDGE_THRESHOLDS),
    "blur": ("blur_strength", BLUR_STRENGTHS),
}
_OPTIONS = frozenset(
    {"control_guidance", "control_guidance_interval", "control_weights", "edge_threshold", "blur_strength"}
    | {"chunk_frames", "overlap_frames", "source_frames", "start_frame"}
    | {"describe_controls", "share_positions", "show_controls", "show_source"}
)


def settle(task: Task, model: WorldModel) -> Settings:
    """Settles the task's settings. Their `frames` is a chunk's length, while the task's cuts the whole video short."""
    sources = _sources(task)
    clips = [clip for clip in (task.video, *sources.values()) if clip]
    shaped = on_tier(clips[0].size, replace(_DEFAULTS, resolution=task.options.get("resolution", "720")))
    defaults = at_rate_of(next((clip for clip in clips if clip.fps), None), shaped)
    settings = with_options(replace(defaults, **_ALONE.get(tuple(sources), {})), task)
    total = _total_frames(task, settings)
    length = 1 if total == 1 else whole_latents(min(settings.chunk_frames, task.options.get("frames", np.inf)))
    _check(task, settings, total, length)
    return replace(
        settings,
        frames=length,
        chunks=chunk_count(total, length, settings.overlap_frames),
        control_weights=_weights(task),
        aspect_ratio=aspect_ratio(settings.height, settings.width),
    )


def generate(task: Task, run: Run) -> Iterator[Output]:
    settings, captions = run.settings, _captions(task, run.settings)
    total, length, overlap = _total_frames(task, settings), settings.frames, settings.overlap_frames
    videos = [_control_frames(task, settings, kind, total) for kind in _sources(task)]
    first: Frames | Tensor | None = None  # the frames that a chunk begins with
    if task.video is not None and settings.source_frames:
        first = np.stack(list(read_bouncing(task.video, settings, settings.source_frames)))
    if task.video is not None and settings.show_source:
        videos.insert(0, read_bouncing(task.video, settings, total))
    for index, inputs in enumerate(zip(*(in_chunks(video, length, overlap) for video in videos), strict=True)):
        controls = inputs[settings.show_source :]
        shown = inputs if settings.show_controls else inputs[: settings.show_source]
        guides = [run.clean_part(run.encode(bounced(frames, length))) for frames in controls]
        latents = run.latents(run.sample([_target(run, first)], captions, controls=guides)["video"])
        yield Output(latents=latents.numpy())
        first = yield from _frames(run, latents, len(inputs[0]), overlap * (index > 0), shown)


def _frames(
    run: Run, latents: Tensor, count: int, repeated: int, shown: Sequence[Frames]
) -> Generator[Output, None, Tensor]:
    """Yields the first `count` frames but for the `repeated` ones, and returns the next chunk's overlap, unrounded."""
    done, last = 0, torch.empty(0)
    for pixels in run.decoded(latents, range(count)):
        beside = [frames[done : done + len(pixels)] for frames in shown]
        if len(new := np.concatenate([*beside, to_frames(pixels)], 2)[max(repeated - done, 0) :]):
            yield Output(new)
        done, last = done + len(pixels), torch.cat([last, pixels])
        last = last[max(len(last) - run.settings.overlap_frames, 0) :]
    return last


def _target(run: Run, first: Frames | Tensor | None) -> Part:
    if first is None or not len(first):
        return run.video_part()
    count = latent_count(len(first))  # a latent frame is clean only if all of its frames are given
    return run.video_part(run.encode(first[: (count - 1) * FRAMES_PER_LATENT + 1]), range(count))


def _sources(task: Task) -> dict[str, Clip]:
    if unknown := sorted(set(task.controls) - set(CONTROLS)):
        raise InvalidInput("controls", f"got {unknown[0]!r:.40}, need some of {', '.join(CONTROLS)}")
    sources = {}
    for name in filter(task.controls.__contains__, CONTROLS):
        if (source := task.controls[name] or (task.video if name in COMPUTED else None)) is None:
            other = ", or `video` to compute it from" if name in COMPUTED else "; only edge and blur can be computed"
            raise InvalidInput(f"controls.{name}", f"got no video, need one{other}")
        sources[name] = source
    return sources


def _total_frames(task: Task, settings: Settings) -> int:
    """As many as the longest control has. Images alone are held for as many as the task asks."""
    clips = _sources(task).values()
    if all(clip.frame_count == 1 for clip in clips):
        return int(task.options.get("frames", 1))
    return max(segment_length(clip, task, settings) for clip in clips)


def _weights(task: Task) -> tuple[float, ...]:
    given = task.options.get("control_weights", {})
    for kind, weight in given.items():
        check_choice("control_weights", kind, task.controls)
        check_number(f"control_weights.{kind}", weight, 0, 1_000_000)
    if not (whole := sum(weights := [given.get(kind, 1.0) for kind in _sources(task)])):
        raise InvalidInput("control_weights", "got only zeros, need at least one that is above 0")
    return tuple(weight / whole for weight in weights)


def _check(task: Task, settings: Settings, total: int, length: int) -> None:
    for kind, (name, presets) in _PRESETS.items():
        check_choice(name, getattr(settings, name), presets)
        if name in task.options and (kind not in task.controls or task.controls[kind]):
            raise InvalidInput(name, f"applies only where the {kind} control is computed from `video`")
    for name in ("source_frames", "show_source"):
        if getattr(settings, name) and task.video is None:
            raise InvalidInput(name, "needs the source in `video`")
    for name, matters in (("overlap_frames", total > length), ("source_frames", True)):
        if matters and (count := getattr(settings, name)) >= length:
            raise InvalidInput(name, f"got {count}, need fewer than the {length} frames of a chunk")


def _control_frames(task: Task, settings: Settings, kind: str, total: int) -> Iterator[NDArray[Any]]:
    frames = read_bouncing(_sources(task)[kind], settings, total)
    if task.controls[kind]:
        return frames
    return map(partial(COMPUTED[kind], preset=getattr(settings, _PRESETS[kind][0])), frames)


def _captions(task: Task, settings: Settings) -> Captions:
    captions, directive = media_captions(task, settings, "video"), _DIRECTIVE.format(", ".join(_sources(task)))
    return (
        captions._replace(prompt=f"{captions.prompt} {directive}".strip()) if settings.describe_controls else captions
    )


def _geometry(task: Task, settings: Settings) -> JobGeometry:
    return JobGeometry("transfer", settings.width, settings.height, settings.frames, len(task.controls))


MODE = Mode("transfer", base.SAMPLING_OPTIONS | base.FORMAT_OPTIONS | _OPTIONS, settle, generate, _geometry)
