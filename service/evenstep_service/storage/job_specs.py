"""The sample files of NVIDIA's cosmos-framework, as a job's arguments. A key that would have no effect is refused."""

import logging
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import Field, create_model, model_validator

from evenstep_client.protocol.messages import InputError
from evenstep_client.protocol.plans import plan_arguments
from evenstep_policy.cosmos3.world.task import CONTROLS
from evenstep_policy.errors import InvalidInput
from evenstep_policy.validation import Schema, need, validated
from evenstep_service.storage.user_files import parse_json, read_actions, read_json_object, read_prompt, read_text

logger = logging.getLogger(__name__)

# key in a spec: our argument
_ARGUMENTS = {
    **{same: same for same in ("prompt", "negative_prompt", "seed", "num_outputs", "fps", "resolution")},
    **{same: same for same in ("num_steps", "guidance", "guidance_interval", "shift", "aspect_ratio")},
    **{same: same for same in ("domain_name", "action_chunk_size", "control_guidance", "control_guidance_interval")},
    "num_frames": "frames",
    "enable_sound": "sound",
    "condition_frame_indexes_vision": "clean_latent_frames",
    "negative_metadata_mode": "negative_format",
    "image_size": "resolution",
    "raw_action_dim": "action_width",
    "view_point": "view",
    "num_video_frames_per_chunk": "chunk_frames",
    "num_conditional_frames": "overlap_frames",
    "num_first_chunk_conditional_frames": "source_frames",
    "emphasize_control_in_prompt": "describe_controls",
    "share_vision_temporal_positions": "share_positions",
    "show_control_condition": "show_controls",
    "show_input": "show_source",
}
_FILES = {"prompt_path": "prompt", "negative_prompt_file": "negative_prompt", "action_path": "actions"}
_PRESETS = {"edge.preset_edge_threshold": "edge_threshold", "blur.preset_blur_strength": "blur_strength"}
# model_mode: the call, and what `vision_path` is to it
_MODES = {
    "text2image": ("Generate", None),
    "text2video": ("Generate", None),
    "image2video": ("Generate", "image"),
    "video2video": ("Generate", "video"),
    "forward_dynamics": ("ForwardDynamics", "image"),
    "inverse_dynamics": ("InverseDynamics", "video"),
    **dict.fromkeys(("wam", "policy"), ("PredictActions", "image")),
}
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
_ACTION_DEFAULTS = {"shift": 10, "resolution": "256", "action_chunk_size": 16, "fps": 24}  # the framework's


_FileName = Annotated[str, Field(pattern=r"^[^\x00]+$"), need("the name of a file")]
_Off = Annotated[Literal[False] | None, need("false, as evenstep does not have this feature")]


class _Part(Schema):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        """NVIDIA's saved samples have null for many keys that we lack."""
        return {key: each for key, each in values.items() if each is not None} if isinstance(values, dict) else values


class _Control(_Part):
    control_path: _FileName | None = None
    weight: Any = None


class _Edge(_Control):
    preset_edge_threshold: Any = None


class _Blur(_Control):
    preset_blur_strength: Any = None


class _OwnKeys(_Part):
    name: Any = None  # these two label a sample, and change no result at NVIDIA either
    extra: Any = None
    model_mode: Literal[*_MODES] | None = None  # type: ignore[valid-type]
    max_frames: int | None = None
    condition_video_keep: Literal["first", "last"] | None = None
    negative_prompt_keep_metadata: bool | None = None
    normalize_cfg: _Off = None
    prompt_upsampling: _Off = None
    autoregressive: _Off = None


_FIELDS: dict[str, Any] = {
    **dict.fromkeys(_ARGUMENTS, (Any, None)),  # checked as the job's arguments
    **dict.fromkeys((*_FILES, "vision_path"), (_FileName | None, None)),
    **{kind: ({"edge": _Edge, "blur": _Blur}.get(kind, _Control) | None, None) for kind in CONTROLS},
}
_Sample = create_model("Sample", __base__=_OwnKeys, **_FIELDS)


class Spec(NamedTuple):
    rpc: str
    arguments: dict[str, Any]
    keys: dict[str, str]  # argument: the key in the file that it came from


def read_spec(path: Path, sample: str | None, typed: dict[str, Any]) -> Spec:
    """Reads a sample, and lays over it the arguments that flags give. A file that they replace need not exist."""
    values = {key: value for key, value in validated(_Sample, _chosen(path, sample)) if value is not None}
    controls = {kind: values.pop(kind) for kind in CONTROLS if kind in values}
    mode = values.get("model_mode") or ("video2video" if controls else _implied_mode(values))
    rpc, vision = _MODES[mode]
    _check_keys(values, mode)
    for key in _PRESETS:
        kind, _, name = key.partition(".")
        preset = getattr(controls.get(kind), name, None)
        # NVIDIA's own files name the default preset beside a ready-made control. The mode refuses any other there.
        if preset is not None and (controls[kind].control_path is None or preset != "medium"):
            values[key] = preset
    keys: dict[str, str] = {}
    for key, name in (_ARGUMENTS | _FILES | _PRESETS | {"vision_path": str(vision)}).items():
        if key in values and keys.setdefault(name, key) != key:
            raise InvalidInput(key, f"cannot be combined with {keys[name]}; need one or the other")
    spec = Spec(rpc, {name: values[key] for name, key in keys.items()}, keys)
    _read_lengths(spec, values, mode, bool(controls))
    if rpc == "Generate":
        _add_defaults(spec.arguments, values, mode, bool(controls))
    arguments = _laid_over(spec, typed, path.parent)
    if vision and not controls and not arguments.keys() & {"image", "video"}:
        raise InvalidInput("vision_path", f"missing; this model_mode needs it, or --{vision}")
    for kind, control in controls.items():
        if kind not in typed.get("controls", ()):
            file = control.control_path and _located(f"{kind}.control_path", control.control_path, path.parent)
            arguments["controls"] = arguments.get("controls", {}) | {kind: file}
        if control.weight is not None:
            arguments["control_weights"] = {kind: control.weight} | arguments.get("control_weights", {})
    if rpc != "Generate":
        arguments |= _action_defaults(rpc, arguments)
    return Spec(rpc, arguments, {name: key for name, key in keys.items() if name not in typed})


def _laid_over(spec: Spec, typed: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns `typed`, and those of the spec's arguments that they do not replace, with their files opened."""
    replaced = set(typed)
    if "width" in typed:
        replaced |= {"resolution", "aspect_ratio"}
    if replaced & {"image", "video"}:
        replaced |= {"image", "video"}
    kept = {name: value for name, value in spec.arguments.items() if name not in replaced}
    for name, key in spec.keys.items():
        if name in kept and key in (*_FILES, "vision_path"):
            kept[name] = path = _located(key, kept[name], folder)
            if key in _FILES:
                kept[name] = read_actions(key, path) if name == "actions" else read_prompt(key, path, name != "prompt")
    return kept | typed


def _located(key: str, name: str, folder: Path) -> Path:
    if "://" not in name:
        return folder / os.path.expanduser(name)
    if not os.path.isfile(beside := folder / _file_name(name)):
        problem = f"an address is never downloaded; save {name:.300} as {beside}, or pass a file with its flag"
        raise InvalidInput(key, problem)
    return beside


def _action_defaults(rpc: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The framework's, for what `arguments` and their action file leave open. A robot's units bring its own rate."""
    stated = arguments
    if isinstance(plan := arguments.get("actions"), dict):
        with suppress(InputError):  # it is refused when the task is made
            stated = plan_arguments(plan) | arguments
    defaults = {name: value for name, value in _ACTION_DEFAULTS.items() if name not in stated}
    if stated.get("robot_units"):
        defaults.pop("fps", None)
    if rpc == "InverseDynamics" and isinstance(chunk := (defaults | stated)["action_chunk_size"], int):
        defaults["frames"] = stated.get("frames", chunk + stated.get("action_offset", 1))
    return defaults


def _chosen(path: Path, sample: str | None) -> dict[str, Any]:
    if path.suffix.lower() != ".jsonl":
        samples = [read_json_object(path, "--spec", "model_mode")]
    else:
        lines = enumerate(read_text("--spec", path).split("\n"), 1)
        samples = [parse_json(line, f"{path}, line {at}", "a JSON object") for at, line in lines if line.strip()]
        if not samples or not all(isinstance(each, dict) for each in samples):
            raise InvalidInput(str(path), "need a JSON object on each line")
    names = [str(each.get("name") or f"{path.stem}_{index}") for index, each in enumerate(samples)]
    if len(found := [each for name, each in zip(names, samples, strict=True) if sample in (None, name)]) != 1:
        got = "missing" if sample is None else f"got {sample!r:.80}, which {len(found)} samples are called"
        raise InvalidInput("--sample", f"{got}; need one of {', '.join(names):.400}")
    return found[0]


def _implied_mode(values: dict[str, Any]) -> str:
    if vision := values.get("vision_path"):
        return "image2video" if _file_name(vision).lower().endswith(_IMAGE_SUFFIXES) else "video2video"
    return "text2image" if values.get("num_frames") == 1 else "text2video"


def _check_keys(values: dict[str, Any], mode: str) -> None:
    """Refuses those that the mode does not have, and drops the one that NVIDIA's framework does not read either."""
    rpc, vision = _MODES[mode]
    if rpc == "Generate" and "image_size" in values:
        raise InvalidInput("image_size", "only the modes with actions have it; the others have resolution")
    if rpc != "Generate" and "negative_prompt_keep_metadata" in values:
        raise InvalidInput("negative_prompt_keep_metadata", "only the modes without actions have it")
    if vision is None and "vision_path" in values:
        raise InvalidInput("vision_path", f"{mode} takes no image or video")
    if rpc in ("InverseDynamics", "PredictActions") and values.pop("action_path", None):
        logger.warning("action_path is not read: in %s it is the answer to compare with", mode)


def _file_name(address: str) -> str:
    try:
        return PurePosixPath(urlsplit(address).path if "://" in address else address).name
    except ValueError:
        return ""


def _read_lengths(spec: Spec, values: dict[str, Any], mode: str, is_transfer: bool) -> None:
    arguments = spec.arguments
    if (most := values.get("max_frames")) is not None:
        if not is_transfer or not isinstance(frames := arguments.get("frames", most), int):
            raise InvalidInput("max_frames", "only a transfer has it, and num_frames must then be a whole number")
        arguments["frames"], spec.keys["frames"] = min(most, frames), "max_frames"
    if values.get("condition_video_keep") == "last":
        arguments["from_end"], spec.keys["from_end"] = True, "condition_video_keep"
    if mode == "image2video" and arguments.get("clean_latent_frames") == [0]:
        del arguments["clean_latent_frames"]  # that is what an image is
    if mode == "text2image" and arguments.setdefault("frames", 1) != 1:
        raise InvalidInput("num_frames", f"got {arguments['frames']!r:.40}, need 1 for text2image")


def _add_defaults(arguments: dict[str, Any], values: dict[str, Any], mode: str, is_transfer: bool) -> None:
    """Those of the framework that decide the size, the rate and the captions."""
    if arguments.get("negative_format", "none") == "none":
        arguments["negative_format"] = "same" if values.get("negative_prompt_keep_metadata", True) else "none"
    arguments.setdefault("describe_format", True)
    if not is_transfer:
        arguments.setdefault("fps", 24)  # not the input's
        arguments.setdefault("aspect_ratio", "1,1" if mode == "text2image" else "16,9")
