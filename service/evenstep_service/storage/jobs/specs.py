"""The sample files of NVIDIA's cosmos-framework, as a job's arguments. A key that would have no effect is refused."""

import difflib
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from evenstep_client.protocol.messages import InputError
from evenstep_client.protocol.plans import plan_arguments
from evenstep_policy.cosmos3.world.task import CONTROLS
from evenstep_policy.errors import InvalidInput
from evenstep_service.storage.user_files import parse_json, read_json_object, read_text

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
_OTHER_KEYS = ("model_mode", "vision_path", "max_frames", "condition_video_keep", "negative_prompt_keep_metadata")
_NOTES = ("name", "extra")  # they label a sample, and change no result at NVIDIA either
_SWITCHED_OFF = ("normalize_cfg", "prompt_upsampling", "autoregressive")  # we lack these, so only false will do
_PRESETS = {"edge": ("preset_edge_threshold", "edge_threshold"), "blur": ("preset_blur_strength", "blur_strength")}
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


@dataclass(frozen=True)
class SpecFile:
    """A file that a spec names. It is looked for only if no flag replaces it."""

    key: str
    name: str
    folder: Path

    def path(self) -> Path:
        if "://" not in self.name:
            return self.folder / os.path.expanduser(self.name)
        beside = self.folder / _file_name(self.name)
        if not os.path.isfile(beside):
            problem = f"an address is never downloaded; save {self.name:.300} as {beside}, or pass a file with its flag"
            raise InvalidInput(self.key, problem)
        return beside


@dataclass
class Spec:
    rpc: str = "Generate"
    arguments: dict[str, Any] = field(default_factory=dict)  # a `SpecFile` stands for a file's content
    keys: dict[str, str] = field(default_factory=dict)  # argument: its key in the file
    unread: list[str] = field(default_factory=list)  # sentences on what NVIDIA's framework does not read either


def read_spec(path: Path, sample: str | None = None) -> Spec:
    path = path.expanduser()
    values = {key: value for key, value in _chosen(path, sample).items() if value is not None}
    _refuse_unknown(values, [*_ARGUMENTS, *_FILES, *_OTHER_KEYS, *_NOTES, *_SWITCHED_OFF, *CONTROLS])
    if switched_on := [key for key in _SWITCHED_OFF if values.get(key, False) is not False]:
        raise InvalidInput(switched_on[0], "evenstep does not have this feature; need false, or no such key")
    mode, spec = _mode(values), Spec()
    spec.rpc, vision = _MODES[mode]
    if spec.rpc == "Generate" and "image_size" in values:
        raise InvalidInput("image_size", "only the modes with actions have it; the others have resolution")
    if spec.rpc in ("InverseDynamics", "PredictActions") and values.pop("action_path", None):
        spec.unread.append(f"action_path is not read: in {mode} it is the answer to compare with")
    for key, name in (_ARGUMENTS | _FILES).items():
        if key in values:
            _set(spec, name, key, _file(key, values[key], path) if key in _FILES else values[key])
    _read_controls(spec, values, path)
    if "vision_path" in values:
        if vision is None:
            raise InvalidInput("vision_path", f"{mode} takes no image or video")
        _set(spec, vision, "vision_path", _file("vision_path", values["vision_path"], path))
    elif vision and "controls" not in spec.arguments:
        spec.arguments[vision] = None  # a flag has to bring it
    _read_lengths(spec, values, mode)
    _add_defaults(spec, values, mode)
    return spec


def action_defaults(rpc: str, arguments: dict[str, Any]) -> dict[str, Any]:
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


def _refuse_unknown(values: dict[str, Any], known: list[str], prefix: str = "") -> None:
    if unknown := [key for key in values if key not in known]:
        near = "".join(f"; did you mean {each}?" for each in difflib.get_close_matches(unknown[0][:80], known, 1, 0.85))
        names = ", ".join(prefix + key for key in unknown)
        raise InvalidInput(f"{names:.300}", f"evenstep would ignore this in a spec, so take it out{near}")


def _mode(values: dict[str, Any]) -> str:
    if vision := values.get("vision_path"):
        implied = "image2video" if _file_name(str(vision)).lower().endswith(_IMAGE_SUFFIXES) else "video2video"
    else:
        implied = "text2image" if values.get("num_frames") == 1 else "text2video"
    mode = values.get("model_mode", "video2video" if values.keys() & set(CONTROLS) else implied)
    if not isinstance(mode, str) or mode not in _MODES:
        raise InvalidInput("model_mode", f"got {mode!r:.40}, need one of {', '.join(_MODES)}")
    return mode


def _set(spec: Spec, name: str, key: str, value: Any) -> None:
    if name in spec.keys:
        raise InvalidInput(key, f"cannot be combined with {spec.keys[name]}; need one or the other")
    spec.arguments[name], spec.keys[name] = value, key


def _file(key: str, name: Any, spec_path: Path) -> SpecFile:
    if not isinstance(name, str) or not name or "\0" in name:
        raise InvalidInput(key, f"got {name!r:.60}, need the name of a file")
    return SpecFile(key, name, spec_path.parent)


def _file_name(address: str) -> str:
    try:
        return PurePosixPath(urlsplit(address).path if "://" in address else address).name
    except ValueError:
        return ""


def _read_controls(spec: Spec, values: dict[str, Any], path: Path) -> None:
    for kind in filter(values.__contains__, CONTROLS):
        if not isinstance(control := values[kind], dict):
            raise InvalidInput(kind, f"got {control!r:.60}, need an object, which may have a control_path")
        control = {key: value for key, value in control.items() if value is not None}
        preset, name = _PRESETS.get(kind, ("", ""))
        _refuse_unknown(control, ["control_path", "weight", *filter(None, [preset])], f"{kind}.")
        video = _file(f"{kind}.control_path", control["control_path"], path) if "control_path" in control else None
        spec.arguments.setdefault("controls", {})[kind] = video
        if "weight" in control:
            spec.arguments.setdefault("control_weights", {})[kind] = control["weight"]
        # NVIDIA's own files name the default preset beside a ready-made control. The mode refuses any other there.
        if preset in control and (video is None or control[preset] != "medium"):
            _set(spec, name, f"{kind}.{preset}", control[preset])


def _read_lengths(spec: Spec, values: dict[str, Any], mode: str) -> None:
    arguments = spec.arguments
    if "max_frames" in values:
        lengths = [values["max_frames"], arguments.get("frames", values["max_frames"])]
        if "controls" not in arguments or not all(isinstance(each, int) for each in lengths):
            raise InvalidInput("max_frames", "need a whole number, as for num_frames, and only in a transfer")
        arguments["frames"], spec.keys["frames"] = min(lengths), "max_frames"
    if (keep := values.get("condition_video_keep", "first")) not in ("first", "last"):
        raise InvalidInput("condition_video_keep", f"got {keep!r:.40}, need first or last")
    if keep == "last":
        _set(spec, "from_end", "condition_video_keep", True)
    if mode == "image2video" and arguments.get("clean_latent_frames") == [0]:
        del arguments["clean_latent_frames"]  # that is what an image is
    if mode == "text2image" and arguments.setdefault("frames", 1) != 1:
        raise InvalidInput("num_frames", f"got {arguments['frames']!r:.40}, need 1 for text2image")


def _add_defaults(spec: Spec, values: dict[str, Any], mode: str) -> None:
    """Those of the framework that decide the size, the rate and the captions."""
    arguments, keeps = spec.arguments, values.get("negative_prompt_keep_metadata", True)
    if not isinstance(keeps, bool) or (spec.rpc != "Generate" and "negative_prompt_keep_metadata" in values):
        raise InvalidInput("negative_prompt_keep_metadata", "need true or false, and only in a mode without actions")
    if spec.rpc != "Generate":
        return
    if arguments.get("negative_format", "none") == "none":
        arguments["negative_format"] = "same" if keeps else "none"
    arguments.setdefault("describe_format", True)
    if "controls" not in arguments:
        arguments.setdefault("fps", 24)  # not the input's
        arguments.setdefault("aspect_ratio", "1,1" if mode == "text2image" else "16,9")
