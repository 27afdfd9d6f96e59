"""`evenstep infer`"""

import asyncio
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from PIL import Image

from evenstep_client import PolicyError
from evenstep_client.protocol import droid
from evenstep_client.protocol.messages import IMAGE, STATE, InputError, image_key
from evenstep_client.protocol.openpi import reply_to_dict, request_from_dict, with_keys_that_came
from evenstep_policy.errors import EvenstepError, InvalidInput, SettingsError
from evenstep_policy.robots.base import Column
from evenstep_policy.settings import MAX_SEED
from evenstep_service.commands._shared import PER_REQUEST, USUAL, Server, check_writable, request_settings, writing
from evenstep_service.config.credentials import Credentials
from evenstep_service.config.flags import NUMBER_LIST, PolicyFlags, flag, parse_numbers, with_flags
from evenstep_service.config.options import ServingOptions
from evenstep_service.config.source import PolicySource
from evenstep_service.errors import ServingError
from evenstep_service.messages import observation_of
from evenstep_service.observability.metrics import Metrics
from evenstep_service.observability.terminal import StartupProgress, one_line, print_table
from evenstep_service.runtime.loader import load_source
from evenstep_service.runtime.service import InferenceService
from evenstep_service.storage.observations import read_image, read_observation

if TYPE_CHECKING:
    from evenstep_policy.policy import Shown

_DROID: dict[str, Any] = {"hidden": True, "rich_help_panel": "DROID, in place of --camera and --state"}
_MEANINGS = {"absolute": "Targets", "relative": "Motions", "unknown": "Targets or motions (nothing says which)"}
# By action space, for DROID's two: short headings, and what the rows are.
_OWN_HEADINGS = {
    "joint_pos": ([f"joint {number}" for number in range(1, 8)], "Joint angles in radians"),
    "midtrain": (["x m", "y m", "z m", "qx", "qy", "qz", "qw"], "End-effector poses"),
}

# What `PolicyClient.infer` returns, and what a checkpoint's model was shown.
Answer = tuple[dict[str, Any], "Shown | None"]


@with_flags(USUAL)
def infer(
    policy: PolicyFlags,
    credentials: Credentials,
    server: Server = None,
    observation: Annotated[Path | None, flag("A JSON file of the observation. Other flags beat its keys.")] = None,
    prompt: Annotated[str | None, flag("The task in words.")] = None,
    image: Annotated[Path | None, flag("In place of --camera, the views already tiled.")] = None,
    camera: Annotated[list[str] | None, flag("One camera's image; repeat it for each.", metavar="NAME=FILE")] = None,
    state: Annotated[str | None, flag("The whole state, in the robot's units.", metavar=NUMBER_LIST)] = None,
    wrist_image: Annotated[Path | None, flag("The wrist camera's image.", **_DROID)] = None,
    exterior_image_1: Annotated[Path | None, flag("The first outside camera's image.", **_DROID)] = None,
    exterior_image_2: Annotated[Path | None, flag("The second outside camera's image.", **_DROID)] = None,
    joint_position: Annotated[str | None, flag("Seven angles in radians.", metavar=NUMBER_LIST, **_DROID)] = None,
    gripper_position: Annotated[float | None, flag("From 0 (open) to 1 (closed).", **_DROID)] = None,
    eef_pos: Annotated[str | None, flag("The end effector's x y z in metres.", metavar=NUMBER_LIST, **_DROID)] = None,
    eef_quat: Annotated[str | None, flag("Its quaternion, x y z w.", metavar=NUMBER_LIST, **_DROID)] = None,
    seed: Annotated[int | None, flag("Of the noise. Default: a random one.", min=0, max=MAX_SEED)] = None,
    save_input: Annotated[Path | None, flag("Write the model's image as a PNG; print its caption and state.")] = None,
    as_json: Annotated[bool, flag("Print JSON instead of a table.", "--json")] = False,
) -> None:
    """Compute the actions for one observation. Needs --checkpoint or --server."""
    check_writable("--save-input", save_input, ".png")
    if save_input and server is not None:
        raise SettingsError("--save-input: a server does not send its canvas; pass its --checkpoint and flags instead")
    values = {} if observation is None else read_observation(observation)
    views = {droid.WRIST: wrist_image, droid.EXTERIOR_1: exterior_image_1, droid.EXTERIOR_2: exterior_image_2}
    if any(views.values()):
        if image is not None:
            raise SettingsError("got --image and a single view too; pass either the tiled image or the three views")
        values.pop(IMAGE, None)  # the file's tiled image would win over the views
    values |= {key: read_image(key, path) for key, path in (views | {IMAGE: image}).items() if path is not None}
    parts = {"joint_position": joint_position, "eef_pos": eef_pos, "eef_quat": eef_quat}
    values |= {f"observation/{name}": parse_numbers(name, text) for name, text in parts.items() if text is not None}
    plain = {"prompt": prompt, droid.GRIPPER: gripper_position, "seed": seed}
    values |= {key: value for key, value in plain.items() if value is not None}
    if camera:
        values = _with_cameras(values, camera, image)
    values = _with_state(values, state, any(each is not None for each in (*parts.values(), gripper_position)))
    try:
        if server is None:
            result, shown = _infer_here(policy.source(), values, save_input)
        else:
            with credentials.client(server) as client:
                result, shown = client.infer(values, **request_settings(policy)), None
    except (PolicyError, InputError) as error:
        raise EvenstepError(str(error)) from None
    except (ServingError, InvalidInput) as error:
        raise EvenstepError(with_keys_that_came(str(error), values)) from None
    if as_json:
        result |= {"input": {"caption": shown.text, "state_rows": shown.state_rows}} if shown else {}
        return typer.echo(json.dumps(result, default=lambda array: array.tolist()))
    _print_table(result)
    if shown:
        rows = [" ".join(f"{value:.4f}" for value in row) for row in shown.state_rows] or ["none"]
        typer.echo("\n  ".join([f"Caption: {one_line(shown.text)}\nState, as the model sees it:", *rows]))


def _with_cameras(values: dict[str, Any], cameras: list[str], tiled: Path | None) -> dict[str, Any]:
    values = {key: value for key, value in values.items() if key != IMAGE}  # the file's would win over the cameras
    if tiled is not None or any(values.get(key) is not None for key in (IMAGE, *droid.VIEW_FIELDS)):
        raise SettingsError("got --camera and --image or one of DROID's views too; name every image with --camera")
    images: dict[str, Any] = {}
    for text in cameras:
        name, _, file = text.partition("=")
        if not name or not file or (key := image_key(name)) in images:
            raise SettingsError(f"--camera: got {text!r:.80}, need NAME=FILE, with each name once")
        images[key] = read_image(key, Path(file).expanduser())
    return values | images


def _with_state(values: dict[str, Any], state: str | None, has_parts: bool) -> dict[str, Any]:
    """The whole state beats its parts, so a flag for a part would be lost beside it."""
    if has_parts and (state is not None or values.get(STATE) is not None):
        raise SettingsError("got the whole state and a flag for a part of it too; pass all of it with --state")
    if state is None:
        return values
    parts = droid.JOINTS, droid.GRIPPER, droid.EEF_POS, droid.EEF_QUAT
    return values | dict.fromkeys(parts) | {STATE: parse_numbers("state", state)}


def _infer_here(source: PolicySource, observation: dict[str, Any], save_input: Path | None) -> Answer:
    """Takes the same path as a server's request."""
    request = request_from_dict(observation)  # before loading, which may take minutes
    overridden: dict[str, Any] = {name: None for name in PER_REQUEST if name in source.settings}
    request = replace(request, **overridden)  # a flag beats the file
    service = InferenceService(Metrics(), ServingOptions(limits=source.limits))
    try:
        with StartupProgress() as progress:
            service.models.install(loaded := load_source(source, progress, warm=False))
        policy, shown = loaded.policy, None
        if save_input:  # first, since it is most wanted where the actions are refused
            shown = policy.shown(observation_of(request, policy.robot.spec))
            with writing("--save-input", save_input):
                Image.fromarray(shown.image).save(save_input, "PNG")
        return reply_to_dict(asyncio.run(service.infer(lambda: request))), shown
    finally:
        service.close()


def _print_table(result: dict[str, Any]) -> None:
    rows = [(str(step), *(f"{value:.4f}" for value in row)) for step, row in enumerate(result["actions"])]
    headings, legend = _headings(result)
    print_table(("step", *map(one_line, headings)), rows)
    typer.echo(one_line(f"{legend}. Seed {result['seed']}."))
    if (count := len(result.get("samples", ()))) > 1:
        typer.echo(f"This is the first of {count} samples; --json prints them all.")
    if result["limit_violations"]:
        outcome = "Clamped to the robot's limits" if result["clamped"] else "Beyond the robot's limits"
        typer.echo(one_line(f"{outcome}: {result['limit_violations']}."))
    if result["warnings"]:
        typer.echo(one_line(f"Warning: {result['warnings']}."))


def _headings(result: dict[str, Any]) -> tuple[list[str], str]:
    """One for each value of a row, and a sentence on what the rows mean."""
    space, rate = result["action_space"], f"at {result['rate_hz']:g} Hz"
    if space in _OWN_HEADINGS:
        headings, meaning = _OWN_HEADINGS[space]
        return [*headings, "gripper"], f"{meaning} {rate}; gripper 0 open, 1 closed"
    columns = [Column(each["name"], each["width"], each["unit"]) for each in json.loads(result["columns"])]
    units = ", ".join(f"{column.name}: {column.unit}" for column in columns if column.unit)
    legend = f"{_MEANINGS[space]} {rate}; {units}" if units else f"{_MEANINGS[space]} {rate}"
    return [label for column in columns for label in column.labels], legend
