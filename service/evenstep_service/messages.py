"""Between the protocol's messages and the policy's own types."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import fields
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any

import numpy as np

from evenstep_client.protocol.images import MAX_IMAGE_PIXELS, decode_image
from evenstep_client.protocol.messages import (
    IMAGE_KEYS,
    IMAGES,
    MAX_BATCH_SIZE,
    MAX_MESSAGE_BYTES,
    InputError,
    Request,
    image_key,
)
from evenstep_client.protocol.proto import ACTION_SPACES, ON_LIMIT, column_to_dict
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_policy.observation import Observation
from evenstep_policy.robots.base import Array, Cameras, Column, RobotSpec
from evenstep_policy.settings import MAX_PROMPT_BYTES, MAX_PROMPT_TOKENS, MAX_STEPS, PolicySettings

if TYPE_CHECKING:
    from evenstep_engines.cosmos3.world.loading import LoadedWorld
    from evenstep_engines.startup.policy import LoadedPolicy

# A folder's own name, and the folders below it that trainers name alike in every run.
_OWN_NAME = re.compile(r"[^/]+(/(checkpoints|(iter_)?\d+|pretrained_model(_ema)?|export|model))*$")
_MAX_DECODED_PIXELS = 3 * MAX_IMAGE_PIXELS  # of one request's named images; a small file can hold a huge one


def policy_info(
    loaded: "LoadedPolicy | None", world: "LoadedWorld | None", on_limit: str, robot: RobotSpec | None = None
) -> pb.GetPolicyInfoResponse:
    """`robot` is the description with the limits in effect. Without it, the policy's own is reported."""
    info = pb.GetPolicyInfoResponse(
        limits=pb.Limits(
            max_prompt_tokens=MAX_PROMPT_TOKENS,
            max_prompt_bytes=MAX_PROMPT_BYTES,
            max_image_pixels=MAX_IMAGE_PIXELS,
            max_message_bytes=MAX_MESSAGE_BYTES,
            max_num_steps=MAX_STEPS,
            max_batch_size=MAX_BATCH_SIZE,
        ),
        server_version=SERVER_VERSION,
        on_limit=ON_LIMIT[on_limit],
    )
    if loaded is not None:
        info.policy_fingerprint, info.policy_id = loaded.fingerprint, loaded.policy_id
        info.settings.CopyFrom(_settings_to_proto(loaded.policy.settings))
        robot = robot or loaded.policy.robot.spec
        info.robot.CopyFrom(robot_to_proto(robot, loaded.policy.settings))
        info.robot_json = json.dumps(loaded.policy.settings.description(robot))
        info.modes.extend(loaded.policy.modes)
        info.limits.max_prompt_tokens = loaded.policy.max_prompt_tokens
        info.failed_parity_graphs.extend(graph for graph, verdict in loaded.verdicts.items() if not verdict.passed)
    if world is not None:
        info.modes.extend(world.modes)
        info.failed_parity_graphs.extend(sorted(world.failed_graphs))
    main = loaded or world
    assert main is not None
    info.family, info.backend = main.checkpoint.model_name, main.backend
    info.precision, info.device = main.precision, main.device_name
    info.checkpoint, info.checkpoint_revision = _public_name(main.checkpoint.origin), main.checkpoint.revision or ""
    return info


def _public_name(name: str) -> str:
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
    robot = pb.Robot(
        name=spec.name,
        cameras=_cameras_to_proto(spec.cameras),
        view_height_px=view_height,
        view_width_px=view_width,
        resize=spec.cameras.resize,
        columns=[_column_to_proto(column, spec.slices[column.name].start) for column in spec.columns],
        width=spec.width,
        # A history ends at the present state, even where the model is not shown that.
        state_rows=settings.history_length and settings.history_length + (not settings.use_state),
        state_normalization=spec.state_normalization.method,
        action_normalization=spec.action_normalization.method,
        view_description=spec.caption.view,
    )
    if spec.absolute is not None:
        robot.absolute = spec.absolute
    return robot


def reply_columns(spec: RobotSpec) -> tuple[dict[str, Any], ...]:
    return tuple(column_to_dict(_column_to_proto(column, spec.slices[column.name].start)) for column in spec.columns)


def _cameras_to_proto(cameras: Cameras) -> list[pb.Camera]:
    sizes = cameras.tile_sizes(cameras.view_size or (0, 0))
    return [
        pb.Camera(name=name, row=row, tile_height_px=height, tile_width_px=width, turn=cameras.turn.get(name))
        for row, names in enumerate(cameras.rows)
        for name, (height, width) in zip(names, sizes[row], strict=True)
    ]


def _column_to_proto(column: Column, start: int) -> pb.Column:
    lowest, highest = column.limits or (None, None)
    return pb.Column(
        name=column.name,
        start=start,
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


def observation_of(request: Request, cameras: Collection[str] | None = None) -> Observation:
    """With `cameras`, the files of other named images are not decoded: they keep their names and have no pixels."""
    values = {part.name: getattr(request, part.name) for part in fields(Observation)}
    for name, key in IMAGE_KEYS.items():
        if isinstance(values[name], bytes):
            values[name] = decode_image(key, values[name])
    values["images"] = _named_pixels(request, cameras) if request.image is None else {}
    return Observation(**values)


def _named_pixels(request: Request, cameras: Collection[str] | None) -> dict[str, Array]:
    images, pixels = {}, 0
    for name, image in request.images.items():
        if cameras is not None and name not in cameras:
            image = np.empty((0, 0, 3), np.uint8)
        images[name] = decode_image(image_key(name), image) if isinstance(image, bytes) else image
        if (pixels := pixels + images[name].size // 3) > _MAX_DECODED_PIXELS:
            raise InputError(IMAGES, f"got more than {_MAX_DECODED_PIXELS // 10**6} megapixels in all, need fewer")
    return images
