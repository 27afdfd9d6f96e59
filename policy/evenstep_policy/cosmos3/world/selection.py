"""Which mode a task asks for, and every reason to refuse it that needs no decoding."""

from dataclasses import dataclass, replace

from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint
from evenstep_policy.cosmos3.world.captions import on_one_line
from evenstep_policy.cosmos3.world.frames import segment_length, start_in
from evenstep_policy.cosmos3.world.geometries import JobGeometry
from evenstep_policy.cosmos3.world.model import SoundFormat, WorldModel
from evenstep_policy.cosmos3.world.modes import clips, dynamics, transfer
from evenstep_policy.cosmos3.world.modes.base import Mode
from evenstep_policy.cosmos3.world.task import Limits, Settings, Task
from evenstep_policy.errors import InvalidInput
from evenstep_policy.robots.domains import domain_id
from evenstep_policy.settings import checked_prompt

_WITH_ACTIONS = ("forward_dynamics", "inverse_dynamics", "policy")
_ON_EDGE = ("text_to_image", "text_to_video", "image_to_video", *_WITH_ACTIONS)
_MODES = (*_ON_EDGE, "video_to_video", "video_with_sound", "transfer")
_DISTILLED = ("text_to_image", "image_to_video")


@dataclass(frozen=True)
class Order:
    """A task that has been accepted."""

    task: Task
    mode: Mode
    settings: Settings
    geometry: JobGeometry


def accept(task: Task, model: WorldModel, limits: Limits) -> Order:
    texts = {"prompt": task.prompt, "negative_prompt": task.negative_prompt}
    for name, text in (texts | {"system_text": task.options.get("system_text", "")}).items():
        try:
            model.tokenizer.encode(on_one_line(checked_prompt(text)))
        except InvalidInput as error:
            raise InvalidInput(name, error.problem) from None
    mode = _mode_of(task)
    if reason := unsupported_reason(mode.name, model.checkpoint, model.sound):
        raise InvalidInput("mode", f"got {mode.name}, but {reason}")
    if unread := sorted(set(task.options) - mode.options):
        raise InvalidInput(unread[0], f"{mode.name} does not use it; its options are {', '.join(sorted(mode.options))}")
    settings = mode.settle(task, model)
    if model.checkpoint.distilled_sigmas is not None:
        settings = _as_distilled(task, settings, len(model.checkpoint.distilled_sigmas))
    if settings.domain_name:
        _check_robot(task, settings, model, limits)
    limits.check_size(settings.width, settings.height)
    _check_frames(task, settings, limits.max_frames)
    _check_lengths(task, settings, limits)
    return Order(task, mode, settings, mode.geometry(task, settings))


def possible_modes(checkpoint: Cosmos3Checkpoint, sound: SoundFormat | None) -> list[str]:
    """Lists the modes that a checkpoint can run, but for `policy`, which a server lists if it can drive a robot."""
    return [name for name in _MODES if name != "policy" and unsupported_reason(name, checkpoint, sound) is None]


def unsupported_reason(mode: str, checkpoint: Cosmos3Checkpoint, sound: SoundFormat | None) -> str | None:
    if checkpoint.distilled_sigmas is not None and mode not in _DISTILLED:
        return f"a distilled checkpoint does only {' and '.join(_DISTILLED)}"
    if checkpoint.model_name == "edge" and mode not in _ON_EDGE:
        return "Edge was not trained for it"
    if mode in _WITH_ACTIONS and not checkpoint.config.action_gen:
        return "this checkpoint has no action weights"
    if mode == "video_with_sound" and sound is None:
        return "this checkpoint has no sound weights"
    return None


def _mode_of(task: Task) -> Mode:
    acts = task.actions is not None or task.infers_actions or task.predicts_actions
    is_image = task.options.get("frames") == 1
    has_image, has_video, transfers = task.image is not None, task.video is not None, bool(task.controls)
    for field, wanted, clash, other in (
        ("sound", task.sound, is_image, "image output (one frame)"),
        ("sound", task.sound, acts, "actions"),
        ("sound", task.sound, transfers, "transfer"),
        ("controls", transfers, acts, "actions"),
        ("controls", transfers, has_image, "an image input"),
        ("image", has_image, has_video and not acts, "a video input, outside dynamics"),
        ("image", has_image, has_video and task.predicts_actions, "a video input in the policy mode"),
        ("actions", task.actions is not None, task.infers_actions, "inverse dynamics, which finds them"),
        ("actions", task.actions is not None, task.predicts_actions, "the policy mode, which predicts them"),
        ("frames", is_image, (has_image or has_video) and not (acts or transfers), "an input; need more than 1"),
    ):
        if wanted and clash:
            raise InvalidInput(field, f"cannot be combined with {other}")
    if task.predicts_actions:
        return dynamics.POLICY
    if acts:
        return dynamics.INVERSE if task.infers_actions else dynamics.FORWARD
    if transfers or is_image:
        return transfer.MODE if transfers else clips.TEXT_TO_IMAGE
    mode = clips.VIDEO_TO_VIDEO if has_video else clips.IMAGE_TO_VIDEO if has_image else clips.TEXT_TO_VIDEO
    return clips.with_sound(mode) if task.sound else mode


def _as_distilled(task: Task, settings: Settings, steps: int) -> Settings:
    own = {"num_steps": steps, "guidance": 1, "guidance_interval": None, "shift": None, "step_cache_threshold": 0}
    for name, fixed in own.items():
        if task.options.get(name, fixed) != fixed:
            raise InvalidInput(name, f"a distilled checkpoint takes its own {steps} steps, unguided; leave it out")
    if task.negative_prompt:
        raise InvalidInput("negative_prompt", "a distilled checkpoint is unguided, and would ignore it; leave it out")
    return replace(settings, num_steps=steps, guidance=1)


def _check_robot(task: Task, settings: Settings, model: WorldModel, limits: Limits) -> None:
    config, canvas = model.checkpoint.config, dynamics.canvas_of(task, settings)
    if domain_id(settings.domain_name) >= config.num_embodiment_domains:
        raise InvalidInput("domain_name", f"this checkpoint has no weights for {settings.domain_name}")
    if settings.action_width > config.action_dim:
        raise InvalidInput("action_width", f"got {settings.action_width}, need at most {config.action_dim}")
    limits.check_size(canvas.width, canvas.height, "resolution")
    if settings.frames > limits.max_frames:
        longest = limits.max_frames - settings.action_offset
        raise InvalidInput("action_chunk_size", f"got {settings.action_chunk_size}, need at most {longest}")


def _check_frames(task: Task, settings: Settings, most: int) -> None:
    """In a job that goes a chunk at a time, the settings have a chunk's length and the task the whole length."""
    asked = task.options.get("frames", 0)
    if (frames := max(settings.frames, asked)) > most:
        how = " once rounded up to 4k + 1" if frames > asked else ""
        raise InvalidInput("frames", f"got {frames}{how}, need at most {most}")


def _check_lengths(task: Task, settings: Settings, limits: Limits) -> None:
    """A file may have any length. The limit is on the frames that the job goes through."""
    inputs = {"video": task.video, **{f"controls.{kind}": each for kind, each in task.controls.items()}}
    if settings.start_frame and (task.image or not any(clip and clip.frame_count > 1 for clip in inputs.values())):
        raise InvalidInput("start_frame", f"got {settings.start_frame}, but the input is an image; need a video")
    reads_video = task.infers_actions or None in task.controls.values()
    for name, clip in inputs.items():
        if clip is None:
            continue
        length, is_read_through = segment_length(clip, task, settings), reads_video or name != "video"
        if is_read_through and clip.is_cut_off and start_in(clip, settings) + length == clip.frame_count:
            # Reading would find it too, but only after the work on every chunk before the damage.
            got = f"a damaged or cut-off file that ends after {clip.frame_count - 1} frames"
            raise InvalidInput(name, f"got {got}, need a complete one, or an earlier segment")
        if is_read_through and length > limits.max_frames:
            need = f"need at most {limits.max_frames}; choose a segment with start_frame and frames"
            raise InvalidInput(name, f"got {length} frames, {need}")
    if (seconds := settings.sound_duration) and seconds > (longest := limits.max_frames / settings.fps):
        raise InvalidInput("sound_duration", f"got {seconds:g}, need at most the {longest:g} s of the longest video")
