"""Between the protocol's messages and the policy's own types."""

import json
import os
import re
from dataclasses import fields
from functools import lru_cache
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any

import numpy as np

from evenstep_client.protocol import droid
from evenstep_client.protocol.images import MAX_IMAGE_PIXELS, decode_image
from evenstep_client.protocol.messages import (
    IMAGE,
    IMAGES,
    MAX_BATCH_SIZE,
    MAX_MESSAGE_BYTES,
    InputError,
    Request,
    Violation,
    name_of,
)
from evenstep_client.protocol.proto import ACTION_SPACES, ON_LIMIT, column_to_dict
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_policy.observation import Observation
from evenstep_policy.robots.base import Array, Cameras, Column, RobotSpec, column_parts
from evenstep_policy.settings import (
    MAX_PROMPT_BYTES,
    MAX_PROMPT_TOKENS,
    MAX_SAMPLES,
    MAX_STEPS,
    PolicySettings,
    Sampling,
)

if TYPE_CHECKING:
    from evenstep_engines.cosmos3.world.loading import LoadedWorld
    from evenstep_engines.startup.policy import LoadedPolicy
    from evenstep_policy.policy import Policy

# A folder's own name, and the folders below it that trainers name alike in every run.
_OWN_NAME = re.compile(r"[^/]+(/(checkpoints|(iter_)?\d+|pretrained_model(_ema)?|export|model))*$")
_SAMPLING = [each.name for each in fields(Sampling)]
_FRANKA_COLUMNS = [("joint_position", 7, "radian"), ("gripper_position", 1, "fraction")]
_MAX_DECODED_PIXELS = 3 * MAX_IMAGE_PIXELS  # of one request's named images; a small file can hold a huge one


def policy_info(
    loaded: "LoadedPolicy | None", world: "LoadedWorld | None", on_limit: str, robot: RobotSpec | None, name: str
) -> pb.GetPolicyInfoResponse:
    """Describes what is served. `robot` is that of `loaded`, with the limits in effect."""
    info = pb.GetPolicyInfoResponse(
        limits=pb.Limits(
            max_prompt_tokens=MAX_PROMPT_TOKENS,
            max_prompt_bytes=MAX_PROMPT_BYTES,
            max_image_pixels=MAX_IMAGE_PIXELS,
            max_message_bytes=MAX_MESSAGE_BYTES,
            max_num_steps=MAX_STEPS,
            max_batch_size=MAX_BATCH_SIZE,
            max_num_samples=MAX_SAMPLES,
        ),
        policy=name,
        server_version=SERVER_VERSION,
        on_limit=ON_LIMIT[on_limit],
    )
    if loaded and robot:
        info.policy_fingerprint, info.policy_id = loaded.fingerprint, loaded.policy_id
        info.settings.CopyFrom(_settings_to_proto(loaded.policy.settings))
        info.robot.CopyFrom(robot_to_proto(robot, loaded.policy.settings))
        info.robot_json = json.dumps(loaded.policy.settings.description(robot))
        info.modes.extend(loaded.policy.modes)
        info.noise_shape.extend(loaded.policy.noise_shape or ())
        info.limits.max_prompt_tokens = loaded.policy.max_prompt_tokens
        info.failed_parity_graphs.extend(graph for graph, verdict in loaded.verdicts.items() if not verdict.passed)
    if world is not None:
        info.modes.extend(world.modes)
        info.failed_parity_graphs.extend(sorted(world.failed_graphs))
    main = loaded or world
    assert main is not None
    info.family, info.backend = main.checkpoint.model_name, main.backend
    info.precision, info.device = main.precision, main.device_name
    info.checkpoint, info.checkpoint_revision = public_name(main.checkpoint.origin), main.checkpoint.revision or ""
    return info


def public_name(name: str) -> str:
    """Cuts a path down to what tells checkpoints apart. Where a folder lies on the server is not for clients."""
    short = found[0] if os.path.isabs(name) and (found := _OWN_NAME.search(name)) else name
    return short.encode(errors="replace").decode()  # a path need not be UTF-8


def _settings_to_proto(settings: PolicySettings) -> pb.PolicySettings:
    own = settings.as_json()  # a family may lack some of these
    interval = own.get("guidance_interval")
    return pb.PolicySettings(
        num_steps=settings.num_steps,
        shift=own.get("shift"),
        guidance=settings.guidance,
        guidance_interval=None if interval is None else pb.GuidanceInterval(low=interval[0], high=interval[1]),
        prompt_format=own.get("prompt_format"),
        action_chunk_size=settings.action_chunk_size,
        rate_hz=settings.conditioning_fps,
        image_height_px=settings.image_height,
        image_width_px=settings.image_width,
        resolution=own.get("resolution"),
        domain_name=own.get("domain_name"),
        action_space=ACTION_SPACES[settings.action_space],
        use_state=settings.use_state,
        history_length=settings.history_length,
    )


def robot_to_proto(spec: RobotSpec, settings: PolicySettings) -> pb.Robot:
    view_height, view_width = spec.cameras.view_size or (0, 0)
    return pb.Robot(
        name=spec.name,
        cameras=_cameras_to_proto(spec.cameras),
        view_height_px=view_height,
        view_width_px=view_width,
        resize=spec.cameras.resize,
        columns=[_column_to_proto(*each) for each in column_parts(spec.columns)],
        width=spec.width,
        absolute=spec.absolute,  # type: ignore[arg-type]  # None leaves it unset
        state_rows=settings.state_rows,
        state_width=spec.state_width,
        state_normalization=spec.state_normalization.method,
        action_normalization=spec.action_normalization.method,
        view_description=spec.caption.view,
    )


@lru_cache(maxsize=64)
def reply_columns(columns: tuple[Column, ...]) -> tuple[dict[str, Any], ...]:
    return tuple(column_to_dict(_column_to_proto(*each)) for each in column_parts(columns))


def _cameras_to_proto(cameras: Cameras) -> list[pb.Camera]:
    sizes = cameras.tile_sizes(cameras.view_size or (0, 0))
    return [
        pb.Camera(
            name=name,
            row=row,
            tile_height_px=height,
            tile_width_px=width,
            turn=cameras.turn.get(name),
            optional=name in (cameras.optional or ()),
        )
        for row, names in enumerate(cameras.rows)
        for name, (height, width) in zip(names, sizes[row], strict=True)
    ]


def _column_to_proto(column: Column, part: slice) -> pb.Column:
    lowest, highest = column.limits or (None, None)
    return pb.Column(
        name=column.name,
        start=part.start,
        width=column.width,
        unit=column.unit,
        lowest=lowest,
        highest=highest,
        max_velocity=column.max_velocity,
        max_acceleration=column.max_acceleration,
        max_jerk=column.max_jerk,
        max_jump=column.max_jump,
    )


try:
    SERVER_VERSION = version("evenstep")
except PackageNotFoundError:  # run from a checkout that was never installed
    SERVER_VERSION = "unknown"


def observation_of(request: Request, robot: RobotSpec | None = None) -> Observation:
    """Decodes a request's images, and turns the client's keys into the names of `robot`'s cameras and columns.

    Images from other cameras keep their names and have no pixels. Without `robot`, each key gives its own name.
    """
    keys = robot.openpi_keys if robot else {}
    tiled, sent = (None, request.all_images()) if IMAGE in keys else (request.image, dict(request.images))
    if tiled is not None:
        tiled, sent = _pixels(IMAGE, tiled), {}
    if robot and all(key.startswith("observation/") for key in (*sent, *request.state)):
        _refuse_foreign_state(request, robot)
    images, pixels = {}, 0
    names = {key: keys.get(usual := droid.usual_key(key, sent)) or name_of(usual) for key in sent}
    aliases = (robot and robot.cameras.aliases) or {}
    for key, image in sent.items():
        if (name := aliases.get(names[key], names[key])) in names.values():  # a camera's own name beats its alias
            name = names[key]
        is_used = robot is None or name in robot.cameras.slots
        images[name] = _pixels(key, image) if is_used else np.empty((0, 0, 3), np.uint8)
        if (pixels := pixels + images[name].size // 3) > _MAX_DECODED_PIXELS:
            raise InputError(IMAGES, f"got more than {_MAX_DECODED_PIXELS // 10**6} megapixels in all, need fewer")
    committed = request.committed_actions, request.committed_action_space
    return Observation(request.prompt, tiled, images, state_of(request, robot), *committed)


def sampling_of(request: Request, policy: "Policy") -> Sampling:
    """Gives a request's departures from the settings. Those that `policy` would ignore are refused."""
    for name in () if policy.noise_shape else ("noise", "num_samples", "previous_actions"):
        if getattr(request, name) is not None:
            raise InputError(name, "this policy's family does not take it")
    return Sampling(**{name: getattr(request, name) for name in _SAMPLING})


def state_of(request: Request, robot: RobotSpec | None) -> dict[str, Array]:
    """Gives a request's state by the names of `robot`'s columns."""
    keys = robot.openpi_keys if robot else {}
    return {keys.get(key) or name_of(key): rows for key, rows in request.state.items()}


def violation_of(robot: RobotSpec, kind: str, action: int, index: int, excess: float) -> Violation:
    """Words a breach by value `index` of a row as the robot's clients know that value."""
    if droid.is_joint(robot.action_space, index):
        return Violation(kind, action, index, excess)
    column = next(column for column, part in column_parts(robot.columns) if index < part.stop)
    return Violation(kind, action, index, excess, column.name, column.unit)


def _pixels(key: str, image: Array | bytes) -> Array:
    return decode_image(key, image) if isinstance(image, bytes) else image


def _refuse_foreign_state(request: Request, robot: RobotSpec) -> None:
    """A client that knows only DROID's keys would run whatever rows it gets as a Franka's joints."""
    is_franka = robot.absolute and [(each.name, each.width, each.unit) for each in robot.columns] == _FRANKA_COLUMNS
    if request.state and not is_franka and not request.state.keys() & robot.openpi_keys.keys():
        problem = f"got DROID's state, but this policy drives {robot.name}, with {robot.layout}"
        need = "observation.state instead" if robot.state_rows else "no state"
        raise InputError(next(iter(request.state)), f"{problem}; need {need}")
