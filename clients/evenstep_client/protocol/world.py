"""World-model jobs on the wire: from a caller's arguments to a task, and between a result and its stream of events."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from PIL import Image

from evenstep_client.protocol.clips import is_video_file, require_still
from evenstep_client.protocol.generation import Generation
from evenstep_client.protocol.images import decode_image, numeric_array, read_image, stacked_frames
from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES, InputError
from evenstep_client.protocol.openpi import real_number, whole_number
from evenstep_client.protocol.plans import plan_arguments
from evenstep_client.protocol.proto import write_image, write_video
from evenstep_client.v1 import world_model_pb2 as pb

SERVICE = "evenstep.v1.WorldModelService"
OPTION_FIELDS = {  # where the names differ
    "width": "width_px",
    "height": "height_px",
    "frames": "frame_count",
    "num_outputs": "output_count",
    "sound_duration": "sound_duration_s",
}
PARTS = {
    "video": (pb.RESULT_PART_VIDEO, "u1"),
    "sound": (pb.RESULT_PART_SOUND, "<f4"),
    "actions": (pb.RESULT_PART_ACTIONS, "<f4"),
    "latents": (pb.RESULT_PART_LATENTS, "<f4"),
}
PIECE_BYTES = 2**20
_CLIENTS_OWN = ("timeout", "progress", "output", "on_stretch")
_INTERVALS = ("guidance_interval", "control_guidance_interval")
_PROMPTS = ("prompt", "negative_prompt")
_NEEDS = {
    "video": "a path, a file's bytes, or frames",
    "controls": "a dict from each kind to its video, or to None",
    "control_weights": "a dict from kinds to numbers",
    "clean_latent_frames": "a list of whole numbers from 0",
    **dict.fromkeys(_INTERVALS, "two timesteps"),
    **dict.fromkeys(_PROMPTS, "text, or a dict that JSON can hold"),
}

Prompt = str | Mapping[str, Any]  # a dict is sent as a JSON object
Progress = Callable[[str, int, int], None]  # stage, done, total


class GenerationOptions(TypedDict, total=False):
    """An option that is left out or None keeps the mode's default. Media are paths, a file's bytes, or arrays."""

    timeout: float | None  # seconds; the client's default, meant for robots, does not apply
    progress: Progress | bool | None  # True draws a bar on stderr
    output: "str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None"  # files, written as the result comes
    on_stretch: Callable[[Generation], Any] | None  # gets each segment of the result as it comes
    negative_prompt: Prompt | None
    seed: int | None
    controls: Mapping[str, Any] | None  # kind: its video, or None to compute it from `video`
    sound: bool | None
    return_latents: bool | None
    width: int | None
    height: int | None
    frames: int | None
    fps: float | None
    num_steps: int | None
    guidance: float | None
    guidance_interval: tuple[float, float] | None
    shift: float | None
    describe_format: bool | None
    system_prompt: bool | None
    clean_latent_frames: Sequence[int] | None
    from_end: bool | None
    control_guidance: float | None
    chunk_frames: int | None
    domain_name: str | int | None
    action_width: int | None
    action_chunk_size: int | None
    action_offset: int | None
    resolution: str | None
    view: str | None
    start_frame: int | None
    step_cache_threshold: float | None
    num_outputs: int | None
    system_text: str | None
    describe_duration: bool | None
    describe_resolution: bool | None
    negative_format: str | None
    aspect_ratio: str | None
    sound_duration: float | None
    control_weights: Mapping[str, float] | None
    control_guidance_interval: tuple[float, float] | None
    edge_threshold: str | None
    blur_strength: str | None
    overlap_frames: int | None
    source_frames: int | None
    describe_controls: bool | None
    share_positions: bool | None
    show_controls: bool | None
    show_source: bool | None
    action_fps: float | None
    robot_units: bool | None


def task_to_proto(values: Mapping[str, Any]) -> pb.GenerationTask:
    task, given = pb.GenerationTask(), {name: value for name, value in values.items() if value is not None}
    if isinstance(given.get("actions"), Mapping):
        plan = plan_arguments(given.pop("actions"))
        given = plan | given | {"prompt": given.get("prompt") or plan.get("prompt")}
    for name, value in given.items():
        if value is None or name in _CLIENTS_OWN:
            continue
        try:
            _write(task, name, value)
        except InputError:
            raise
        except (TypeError, ValueError, AttributeError, RecursionError):
            is_switch = GenerationOptions.__annotations__.get(name) == bool | None
            need = _NEEDS.get(name, "True or False" if is_switch else "text")
            raise InputError(name, f"got {value!r:.60}, need {need}") from None
    return task


def with_start(rpc: str, inputs: dict[str, Any]) -> dict[str, Any]:
    """Moves a video file that came as `image` to `video`, in the calls whose actions may start from one."""
    if rpc not in ("ForwardDynamics", "PredictActions") or inputs.get("video") is not None:
        return inputs
    start = _file_or("image", inputs.get("image"))
    is_video = isinstance(start, bytes | bytearray | memoryview) and is_video_file(start)
    return inputs | ({"image": None, "video": start} if is_video else {"image": start})


def _write(task: pb.GenerationTask, name: str, value: Any) -> None:
    if name in _PROMPTS:
        setattr(task, name, json.dumps(dict(value)) if isinstance(value, Mapping) else value)
    elif name == "image":
        write_image(task.image, read_image(name, _file_or(name, value)))
    elif name == "video":
        _write_clip(task.video, name, value)
    elif name == "controls":
        for kind, clip in value.items():
            control = task.controls.add(kind=kind)
            if clip is not None:
                _write_clip(control.video, f"controls.{kind}", clip)
    elif name == "actions":
        rows = numeric_array(name, value, "numbers shaped [rows, values]")
        if rows.ndim != 2 or not rows.size:
            raise InputError(name, f"got shape {rows.shape}, need [rows, values]")
        task.actions.extend(pb.ModelAction(values=row) for row in rows.tolist())
    elif name in _INTERVALS:
        interval = getattr(task.options, name)
        interval.SetInParent()
        interval.low, interval.high = value
    elif name == "control_weights":
        task.options.control_weights.update({kind: real_number(name, weight) for kind, weight in value.items()})
    elif name == "clean_latent_frames":
        if not len(value):
            raise InputError(name, "got none, need at least one")
        task.options.clean_latent_frames.extend(value)
    else:
        message: Any = task if name in task.DESCRIPTOR.fields_by_name else task.options
        field = message.DESCRIPTOR.fields_by_name[OPTION_FIELDS.get(name, name)]
        read = {field.TYPE_UINT32: whole_number, field.TYPE_DOUBLE: real_number}.get(field.type)
        may_be_digits = name in ("resolution", "domain_name")
        setattr(message, field.name, str(value) if may_be_digits else read(name, value) if read else value)


def _write_clip(message: pb.InputVideo, name: str, value: Any) -> None:
    value = _file_or(name, value)
    if isinstance(value, bytes | bytearray | memoryview):
        message.encoded = bytes(value)
        return
    if isinstance(value, Image.Image):
        require_still(name, value)
    if isinstance(value, Image.Image) or getattr(value, "ndim", None) == 3:  # an image is a video of one frame
        value = [value]
    frames = [_frame(name, frame) for frame in value]
    if len({frame.shape for frame in frames}) != 1:
        raise InputError(name, "need at least one frame, and one size throughout")
    if (size := len(frames) * frames[0].nbytes) > MAX_MESSAGE_BYTES:
        raise InputError(name, f"got {size} bytes of pixels, need at most {MAX_MESSAGE_BYTES}; send an MP4 instead")
    write_video(message.raw, np.stack(frames))


def _frame(name: str, value: Any) -> Any:
    if stacked_frames(value) > 1:  # `decode_image` would keep only the last
        raise InputError(name, "got a batch of videos, need one video: [frames, height, width, 3]")
    return decode_image(name, value, check_jpeg=False)


def _file_or(name: str, value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    try:
        with Path(value).expanduser().open("rb") as file:
            data = file.read(MAX_MESSAGE_BYTES + 1)
    except OSError as error:
        raise InputError(name, f"cannot read {value}: {error.strerror}") from None
    if len(data) > MAX_MESSAGE_BYTES:
        raise InputError(name, f"{value} is larger than the limit of {MAX_MESSAGE_BYTES} bytes")
    return data


class StoredFrames(NamedTuple):
    """A video that is not in memory."""

    shape: tuple[int, ...]
    pieces: Iterator[bytes]  # of at most PIECE_BYTES


def result_events(
    result: Generation, output_count: int, stored: StoredFrames | None = None
) -> Iterator[pb.GenerationEvent]:
    """Yields one header and its pieces. `stored` stands for `result.video`."""
    parts: dict[Any, tuple[tuple[int, ...], Iterator[bytes]]] = {pb.RESULT_PART_VIDEO: stored} if stored else {}
    for name, (part, dtype) in PARTS.items():
        if (array := getattr(result, name)) is not None:
            parts[part] = array.shape, _pieces(np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8))
    header = pb.ResultHeader(
        mode=result.mode,
        seed=result.seed,
        fps=result.fps,
        sample_rate_hz=result.sample_rate,
        forward_pass_count=result.forward_passes,
        request_id=result.request_id,
        shapes=[pb.ResultShape(part=part, dimensions=shape) for part, (shape, _) in parts.items()],
        output_index=result.index,
        output_count=output_count,
    )
    yield pb.GenerationEvent(header=header)
    for part, (_, pieces) in parts.items():
        for data in pieces:
            yield pb.GenerationEvent(piece=pb.ResultPiece(part=part, data=data))


def _pieces(data: Any) -> Iterator[bytes]:
    return (data[start:][:PIECE_BYTES].tobytes() for start in range(0, len(data), PIECE_BYTES))
