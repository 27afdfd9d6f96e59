"""`evenstep generate`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from evenstep_policy.errors import EvenstepError, SettingsError
from evenstep_service.config.flags import NUMBER_LIST, PolicyFlags, option, with_policy_flags
from evenstep_service.config.options import GUARDRAIL_CHOICES, WorldSizes
from evenstep_service.observability.logs import configure_logging
from evenstep_service.observability.terminal import StartupProgress, one_line


def _flags_under(title: str | None) -> Any:
    def flag(description: str, *names: str, **more: Any) -> Any:
        return typer.Option(*names, help=description, show_default=False, rich_help_panel=title, **more)

    return flag


_flag, _prompt, _input, _format, _transfer, _action = map(
    _flags_under, (None, "Prompts", "Inputs", "Images and video", "Transfer", "Actions")
)


@with_policy_flags
def generate(
    policy: PolicyFlags,
    sizes: WorldSizes,
    output: Annotated[list[Path], _flag("A .png, .jpg, .mp4, .wav, .json (actions) or .npy (latents); may repeat.")],
    server: Annotated[str | None, _flag("Ask the server at HOST:PORT instead of a checkpoint.")] = None,
    spec: Annotated[Path | None, _flag("A sample file of NVIDIA's cosmos-framework. Flags beat its keys.")] = None,
    sample: Annotated[str | None, _flag("The name of the sample to take from a .jsonl --spec.")] = None,
    seed: Annotated[int | None, _flag("Default: a random one.")] = None,
    num_outputs: Annotated[int | None, _flag("Results to make: clip.mp4, clip-1.mp4 and so on.")] = None,
    fps: Annotated[float | None, _flag("Frames a second.")] = None,
    step_cache_threshold: Annotated[float | None, _flag("Reuse a step while steps differ by less than this.")] = None,
    prompt: Annotated[str | None, _prompt("What should happen, in words or as a JSON object.")] = None,
    prompt_file: Annotated[Path | None, _prompt("A text or JSON file that holds the prompt.")] = None,
    negative_prompt: Annotated[str | None, _prompt("What to steer away from.")] = None,
    negative_prompt_file: Annotated[Path | None, _prompt("A text or JSON file that holds that.")] = None,
    describe_format: Annotated[bool | None, _prompt("Add the duration and resolution to the prompts.")] = None,
    describe_duration: Annotated[bool | None, _prompt("Add the duration, whatever --describe-format says.")] = None,
    describe_resolution: Annotated[bool | None, _prompt("Add the resolution, likewise.")] = None,
    negative_format: Annotated[str | None, _prompt("What the negative gets of them: none, same or inverse.")] = None,
    system_prompt: Annotated[bool | None, _prompt("Put the system prompt first.")] = None,
    system_text: Annotated[str | None, _prompt("Your own system prompt.")] = None,
    image: Annotated[Path | None, _input("The first frame.")] = None,
    video: Annotated[Path | None, _input("A video to continue, label or start from, or a transfer's source.")] = None,
    start_frame: Annotated[int | None, _input("The first frame to use of each input video, from 0.")] = None,
    clean_latent_frames: Annotated[str | None, _input("Those taken from --video.", metavar=NUMBER_LIST)] = None,
    from_end: Annotated[bool | None, _input("Take them from its end.")] = None,
    size: Annotated[str | None, _format("WIDTHxHEIGHT, in multiples of 16.")] = None,
    aspect_ratio: Annotated[str | None, _format("Such as 16:9; with --resolution, it chooses the size.")] = None,
    frames: Annotated[int | None, _format("To make, rounded up to 4k + 1, or the most to label or transfer.")] = None,
    sound: Annotated[bool, _format("Generate sound too. Default for a .wav.", "--sound")] = False,
    sound_duration: Annotated[float | None, _format("Seconds of sound. Default: as long as the video.")] = None,
    control: Annotated[
        list[str] | None, _transfer("KIND=FILE, or edge or blur alone with --video; may repeat.")
    ] = None,
    control_weight: Annotated[list[str] | None, _transfer("KIND=NUMBER, relative to the others; may repeat.")] = None,
    control_guidance: Annotated[float | None, _transfer("How strongly to follow the controls.")] = None,
    control_guidance_interval: Annotated[str | None, _transfer("Its two timesteps.", metavar=NUMBER_LIST)] = None,
    edge_threshold: Annotated[str | None, _transfer("very_low, low, medium, high or very_high.")] = None,
    blur_strength: Annotated[str | None, _transfer("none, very_low, low, medium, high or very_high.")] = None,
    chunk_frames: Annotated[int | None, _transfer("Frames in each chunk.")] = None,
    overlap_frames: Annotated[int | None, _transfer("Frames that a chunk takes over from the one before.")] = None,
    source_frames: Annotated[int | None, _transfer("Frames that the first chunk takes over from --video.")] = None,
    describe_controls: Annotated[bool | None, _transfer("Tell the model in words to follow the controls.")] = None,
    share_positions: Annotated[bool | None, _transfer("Give the controls the result's time positions.")] = None,
    show_controls: Annotated[bool | None, _transfer("Put the controls beside each frame.")] = None,
    show_source: Annotated[bool | None, _transfer("Put --video beside each frame.")] = None,
    actions: Annotated[Path | None, _action("Forward dynamics: a JSON list of rows, or an object with them.")] = None,
    inverse_dynamics: Annotated[bool, _action("Find the actions in --video.", "--inverse-dynamics")] = False,
    predict_actions: Annotated[bool, _action("Predict actions and their video.", "--predict-actions")] = False,
    action_width: Annotated[int | None, _action("Values in one action. Default: the plan's or the domain's.")] = None,
    action_offset: Annotated[int | None, _action("1, or 0 if each frame has its own action.")] = None,
    action_fps: Annotated[float | None, _action("Actions a second, where that is not --fps.")] = None,
    robot_units: Annotated[bool | None, _action("Take and give actions in the units of `infer`.")] = None,
    view: Annotated[str | None, _action("ego_view, third_person_view, wrist_view or concat_view.")] = None,
    guardrail: Annotated[
        str | None, option("guardrail", f"Without --server: {GUARDRAIL_CHOICES}. Default: none.")
    ] = None,
) -> None:
    """Generate an image, a video or sound, or try, find or predict actions, with a checkpoint or a server."""
    flags = dict(locals())
    from evenstep_client import PolicyError
    from evenstep_client.protocol.messages import InputError
    from evenstep_client.protocol.result_files import numbered
    from evenstep_service.commands.generate.job import read_job
    from evenstep_service.commands.generate.running import ask, run_alone

    if server is not None and (guardrail is not None or sizes != WorldSizes()):
        raise SettingsError("--guardrail, --geometries and the limits are the server's; leave them out with --server")
    configure_logging()
    job = read_job(flags)
    try:
        with StartupProgress() as display:
            result = run_alone(job, policy, sizes, guardrail, display) if server is None else ask(job, server, display)
    except (PolicyError, InputError, EvenstepError) as error:
        if (key := job.spec_key_behind(error)) is None and isinstance(error, EvenstepError):
            raise
        raise EvenstepError(f"{error}" + f" ({key} in {spec})" * bool(key)) from None
    for each in result.outputs:
        for path in output:
            typer.echo(one_line(f"wrote {numbered(path, each.index)}: {result.mode}, seed {result.seed}"))
