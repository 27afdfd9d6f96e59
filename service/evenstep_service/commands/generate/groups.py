"""The flags of `evenstep generate` that describe its job, in groups that give the job's arguments."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenstep_policy.errors import SettingsError
from evenstep_policy.values import setting
from evenstep_service.config.flags import flag_name
from evenstep_service.observability.terminal import one_line
from evenstep_service.storage.user_files import read_actions, read_prompt

logger = logging.getLogger(__name__)


class Group:
    reads_variables = False  # EVENSTEP_SEED and the like are meant for a server

    def arguments(self) -> dict[str, Any]:
        """Returns the job's arguments, with None for those that no flag sets."""
        return {name: None if value == () else value for name, value in vars(self).items()}


@dataclass(frozen=True)
class Prompts(Group):
    prompt: str | None = setting(None, "What should happen, in words or as a JSON object.")
    prompt_file: Path | None = setting(None, "A text or JSON file that holds the prompt.")
    negative_prompt: str | None = setting(None, "What to steer away from.")
    negative_prompt_file: Path | None = setting(None, "A text or JSON file that holds the negative prompt.")
    describe_format: bool | None = setting(None, "Add duration and resolution to the prompts. Default: in transfer.")
    describe_duration: bool | None = setting(None, "Add the duration and rate, whatever --describe-format says.")
    describe_resolution: bool | None = setting(None, "Add the resolution, whatever --describe-format says.")
    negative_format: str | None = setting(None, "What the negative prompt gets of those: none, same or inverse.")
    system_prompt: bool | None = setting(None, "Put the system prompt first. Default: in video to video.")
    system_text: str | None = setting(None, "Your own system prompt, which also turns it on. Not in transfer.")

    def arguments(self) -> dict[str, Any]:
        values = super().arguments()
        for name in ("prompt", "negative_prompt"):
            values[name] = _prompt(name, values[name], values.pop(f"{name}_file"))
        return values


@dataclass(frozen=True)
class Inputs(Group):
    image: Path | None = setting(None, "The first frame.")
    video: Path | None = setting(None, "A video to continue, label or start from, or a transfer's source.")
    start_frame: int | None = setting(None, "The first frame to use of each input video, counted from 0.")
    clean_latent_frames: tuple[int, ...] = setting((), "The latent frames that come from --video. Default: 0 1.")
    from_end: bool | None = setting(None, "Take those latent frames from the end of --video.")


@dataclass(frozen=True)
class Results(Group):
    size: str | None = setting(None, "WIDTHxHEIGHT, in multiples of 16. The action modes take --resolution instead.")
    aspect_ratio: str | None = setting(None, "1:1, 4:3, 3:4, 16:9, 9:16 or 2:3; with --resolution it gives the size.")
    frames: int | None = setting(None, "Frames to make, rounded up to 4k + 1, or the most to label or transfer.")
    fps: float | None = setting(None, "Frames a second. Default: the input file's, or else 24.")
    sound: bool | None = setting(None, "Generate sound too. Default: for a .wav.")
    sound_duration: float | None = setting(None, "Seconds of sound. Default: as long as the video.")
    seed: int | None = setting(None, "Of the noise. Default: a random one, which is printed.")
    num_outputs: int | None = setting(None, "Results to make, up to 16: clip.mp4, clip-1.mp4 and so on.")
    step_cache_threshold: float | None = setting(None, "Reuse a step while steps differ by less than this.")

    def arguments(self) -> dict[str, Any]:
        values = super().arguments()
        if (size := values.pop("size")) is None:
            return values
        if not (found := re.fullmatch(r"(\d{1,6})[xX×](\d{1,6})", size.strip())):
            raise SettingsError(f"--size: got {size!r:.40}, need WIDTHxHEIGHT, such as 832x480")
        return values | {"width": int(found[1]), "height": int(found[2])}


@dataclass(frozen=True)
class Transfer(Group):
    control: list[str] | None = setting(
        None, "KIND=FILE for edge, blur, depth, seg or wsm, or edge or blur alone with --video; may repeat."
    )
    control_weight: list[str] | None = setting(None, "KIND=NUMBER, relative to the others' 1; may repeat.")
    control_guidance: float | None = setting(None, "How strongly to follow the controls.")
    control_guidance_interval: tuple[float, ...] = setting((), "The two timesteps from and to which that applies.")
    edge_threshold: str | None = setting(None, "very_low, low, medium (default), high or very_high: the fewest edges.")
    blur_strength: str | None = setting(None, "none, very_low, low, medium (default), high or very_high.")
    chunk_frames: int | None = setting(None, "Frames in each chunk. Default: 93.")
    overlap_frames: int | None = setting(None, "Frames that a chunk takes over from the one before. Default: 1.")
    source_frames: int | None = setting(None, "Frames that the first chunk takes over from --video. Default: 0.")
    describe_controls: bool | None = setting(None, "Tell the model in words to follow the controls. Default: on.")
    share_positions: bool | None = setting(None, "Give the controls the result's time positions. Default: on.")
    show_controls: bool | None = setting(None, "Put the controls beside each frame.")
    show_source: bool | None = setting(None, "Put --video beside each frame.")

    def arguments(self) -> dict[str, Any]:
        values = super().arguments()
        controls = {kind: path or None for kind, path in _by_kind("--control", values.pop("control")).items()}
        words = values.pop("control_weight")
        try:
            weights = {kind: float(weight) for kind, weight in _by_kind("--control-weight", words).items()}
        except ValueError:
            raise SettingsError(f"--control-weight: got {words!r:.80}, need KIND=NUMBER, such as depth=2") from None
        return values | {"controls": controls or None, "control_weights": weights or None}


@dataclass(frozen=True)
class Actions(Group):
    actions: Path | None = setting(None, "Show what these actions do: a JSON list of rows, or an object with them.")
    inverse_dynamics: bool = setting(False, "Find the actions in --video.")
    predict_actions: bool = setting(False, "Predict actions and their video.")
    action_width: int | None = setting(None, "Values in one action. Default: the plan's or the domain's.")
    action_offset: int | None = setting(None, "1 (default), or 0 if each frame has its own action.")
    action_fps: float | None = setting(None, "Actions a second, where that is not --fps.")
    robot_units: bool | None = setting(None, "Take and give actions in the units of `infer`, not the model's own.")
    view: str | None = setting(None, "The camera: ego_view (default), third_person_view, wrist_view or concat_view.")

    def arguments(self) -> dict[str, Any]:
        values = super().arguments()
        del values["inverse_dynamics"], values["predict_actions"]  # they choose the call
        return values | {"actions": self.actions and read_actions("--actions", self.actions)}


def _prompt(name: str, text: str | None, path: Path | None) -> str | None:
    flag, file_flag = flag_name(name), flag_name(f"{name}_file")
    if path is not None:
        if text is not None:
            raise SettingsError(f"{flag} and {file_flag}: need one or the other")
        return read_prompt(file_flag, path, may_be_empty=name != "prompt")
    if text and os.path.isfile(os.path.expanduser(text)):
        hint = "use --prompt-file or --negative-prompt-file for its content"
        logger.warning("%s %s is the name of a file, and that name is now the text; %s", flag, one_line(text), hint)
    return text


def _by_kind(flag: str, words: list[str] | None) -> dict[str, str]:
    values = {kind: value for kind, _, value in (word.partition("=") for word in words or ())}
    if len(values) != len(words or ()):
        raise SettingsError(f"{flag}: need each kind at most once")
    return values
