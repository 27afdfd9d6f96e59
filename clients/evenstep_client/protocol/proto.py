"""Converts requests and replies to and from protobuf, on both sides of the socket.

Only what a message cannot represent is refused here. The policy judges whether the values make sense.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.json_format import MessageToDict
from numpy.typing import NDArray

from evenstep_client.protocol import droid
from evenstep_client.protocol.labels import Labels
from evenstep_client.protocol.messages import (
    COMMITTED,
    GUIDE_NUMBERS,
    IMAGE,
    IMAGES,
    MAX_NAMED_IMAGES,
    MAX_NAMED_VALUES,
    MAX_NOISE_VALUES,
    MAX_STATE_ROWS,
    MAX_STATE_WIDTH,
    PREVIOUS,
    SCHEDULE,
    STATE,
    WHOLE_STATE,
    ImageData,
    InputError,
    Reply,
    Request,
    Sample,
    Violation,
    check_names,
    check_state_width,
    image_key,
    name_of,
    read_pin,
    read_policy_name,
    state_key,
)
from evenstep_client.v1 import policy_pb2 as pb

ACTION_SPACES = {
    "joint_pos": pb.ACTION_SPACE_JOINT_POSITION,
    "midtrain": pb.ACTION_SPACE_END_EFFECTOR_POSE,
    "absolute": pb.ACTION_SPACE_ABSOLUTE,
    "relative": pb.ACTION_SPACE_RELATIVE,
    "unknown": pb.ACTION_SPACE_UNKNOWN,
}
ACTION_SPACE_NAMES = {value: name for name, value in ACTION_SPACES.items()}
ON_LIMIT = {"report": pb.ON_LIMIT_REPORT, "clamp": pb.ON_LIMIT_CLAMP, "refuse": pb.ON_LIMIT_REFUSE}  # lenient first
LIMIT_KINDS = {"range": pb.LIMIT_KIND_RANGE, "step": pb.LIMIT_KIND_STEP, "jump": pb.LIMIT_KIND_JUMP}
SCHEDULES = {
    name: getattr(pb, f"PREFIX_ATTENTION_SCHEDULE_{name.upper()}") for name in ("linear", "exp", "ones", "zeros")
}
_SCHEDULE_NAMES = {value: name for name, value in SCHEDULES.items()}
_ON_LIMIT_NAMES = {value: name for name, value in ON_LIMIT.items()}
_LIMIT_KIND_NAMES = {value: name for name, value in LIMIT_KINDS.items()}
_SAMPLING = ("num_steps", "guidance", "shift")
_COLUMN_LIMITS = ("lowest", "highest", "max_velocity", "max_acceleration", "max_jerk", "max_jump")
_to_dict = partial(MessageToDict, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


def request_to_proto(request: Request) -> pb.InferRequest:
    message = pb.InferRequest(seed=request.seed, num_samples=request.num_samples, return_video=request.return_video)
    message.policy, message.pinned_policy_id = request.policy or "", request.pinned_policy_id or ""
    request.labels.write(message)
    observation = message.observation
    observation.prompt, observation.stacked_frame_count = request.prompt, request.stacked_frames
    write_image(observation.composite_image, request.image)
    for key, image in request.images.items():
        if field := view_field(key, request):
            write_image(getattr(observation.views, field), image)
        else:
            write_image(observation.images.add(name=name_of(key)).image, image)
    _write_states(observation, request.state)
    if request.time_budget_s is not None:
        message.time_budget.FromNanoseconds(max(1, round(request.time_budget_s * 1e9)))
    for name in _SAMPLING:
        if getattr(request, name) is not None:
            setattr(message.sampling, name, getattr(request, name))
    if (rows := request.committed_actions) is not None:
        space = (request.committed_action_space or "joint_pos") if rows.shape[1] == droid.WIDTH else None
        _write_actions(message.committed_actions, rows, space)
    if (rows := request.previous_actions) is not None:
        guidance = pb.ChunkGuidance(**{name: getattr(request, name) for name in GUIDE_NUMBERS})
        guidance.prefix_attention_schedule = SCHEDULES[request.prefix_attention_schedule or "linear"]
        space = request.committed_action_space if rows.shape[1] == droid.WIDTH else None
        _write_actions(guidance.previous_actions, rows, space)
        message.chunk_guidance.CopyFrom(guidance)
    if (noise := request.noise) is not None:
        message.noise.row_count, message.noise.width = noise.shape[-2:]
        message.noise.values.extend(noise.ravel().tolist())
    if request.on_limit is not None:
        message.on_limit = ON_LIMIT[request.on_limit]
    return message


def view_field(key: str, request: Request) -> str | None:
    """Names the field of `CameraViews` that carries one of a request's images, unless it travels by name."""
    return droid.VIEW_FIELDS.get(droid.usual_key(key, request.images))


def request_from_proto(message: pb.InferRequest) -> Request:
    observation = message.observation
    if not message.HasField("observation"):
        raise InputError("observation", "missing; need a prompt, images and the robot's state")
    if not observation.HasField("prompt"):
        raise InputError("prompt", "missing; need the task in words, such as 'Pick up the cup'")
    budget = _seconds(message.time_budget) if message.HasField("time_budget") else None
    if budget is not None and budget <= 0:
        raise InputError("time_budget", f"got {budget:g} s, need a positive duration, or leave it unset")
    sampling: Any = message.sampling
    options: dict[str, Any] = {name: getattr(sampling, name) for name in _SAMPLING if sampling.HasField(name)}
    if message.HasField("chunk_guidance"):
        options |= _read_chunk_guidance(message.chunk_guidance)
    if message.committed_actions:
        rows, space = _read_rows(COMMITTED, message.committed_actions)
        options |= {COMMITTED: rows, "committed_action_space": space or "unknown"}
    if message.on_limit and message.on_limit not in _ON_LIMIT_NAMES:
        raise InputError("on_limit", f"got {message.on_limit}, need a value of OnLimit that this server knows")
    return Request(
        prompt=observation.prompt,
        image=read_image(IMAGE, observation.composite_image),
        images=_read_images(observation),
        state=_read_states(observation),
        stacked_frames=observation.stacked_frame_count,
        seed=message.seed if message.HasField("seed") else None,
        time_budget_s=budget,
        on_limit=_ON_LIMIT_NAMES.get(message.on_limit),
        return_video=message.return_video,
        policy=read_policy_name(message.policy or None),
        pinned_policy_id=read_pin(message.pinned_policy_id or None),
        labels=Labels.from_proto(message),
        num_samples=message.num_samples if message.HasField("num_samples") else None,
        noise=_read_noise(message.noise) if message.HasField("noise") else None,
        **options,
    )


def reply_to_proto(reply: Reply) -> pb.InferResponse:
    message = pb.InferResponse(
        action_space=ACTION_SPACES[reply.action_space],
        rate_hz=reply.rate_hz,
        seed=reply.seed,
        prompt_token_count=reply.prompt_tokens,
        forward_pass_count=reply.forward_passes,
        policy_fingerprint=reply.policy_fingerprint,
        request_id=reply.request_id,
        clamped=reply.clamped,
        warnings=reply.warnings,
        policy=reply.policy,
        policy_id=reply.policy_id,
        columns=reply.columns,
        spread=None if reply.spread is None else reply.spread.ravel().tolist(),
    )
    _write_actions(message.actions, reply.actions, reply.action_space)
    for actions, violations, clamped in reply.samples:
        sample = message.samples.add(limit_violations=map(_violation_to_proto, violations), clamped=clamped)
        _write_actions(sample.actions, actions, reply.action_space)
    if reply.video is not None:
        write_video(message.video, reply.video)
    message.limit_violations.extend(map(_violation_to_proto, reply.violations))
    for stage, seconds in reply.timings_s.items():
        duration = getattr(message.timings, stage)  # its `FromNanoseconds` takes several times as long
        duration.seconds, duration.nanos = divmod(round(seconds * 1e9), 10**9)
    return message


def reply_from_proto(message: pb.InferResponse) -> Reply:
    space = ACTION_SPACE_NAMES.get(message.action_space)
    if space is None:
        raise ValueError(f"the server's action space {message.action_space} is unknown to this client; upgrade it")
    actions, violations, clamped = read_sample(message, space)
    return Reply(
        actions=actions,
        action_space=space,
        rate_hz=message.rate_hz,
        seed=message.seed,
        timings_s={stage.name: _seconds(value) for stage, value in message.timings.ListFields()},
        prompt_tokens=message.prompt_token_count,
        forward_passes=message.forward_pass_count,
        policy_fingerprint=message.policy_fingerprint,
        request_id=message.request_id,
        violations=violations,
        clamped=clamped,
        samples=tuple(read_sample(each, space) for each in message.samples),
        spread=np.array(message.spread, np.float32).reshape(actions.shape) if message.spread else None,
        video=read_video("video", message.video) if message.HasField("video") else None,
        warnings=tuple(message.warnings),
        policy=message.policy,
        policy_id=message.policy_id,
        columns=tuple(map(column_to_dict, message.columns)),
    )


def read_sample(message: pb.Sample | pb.InferResponse, space: str) -> Sample:
    actions = np.array([_action_row(action, space) for action in message.actions], np.float32)
    return Sample(actions, tuple(map(_violation_from_proto, message.limit_violations)), message.clamped)


def column_to_dict(message: pb.Column) -> dict[str, Any]:
    """Gives a column as `robot_to_dict` does, but quickly enough for every reply."""
    place = {"name": message.name, "start": message.start, "width": message.width, "unit": message.unit}
    return place | {name: getattr(message, name)[:] for name in _COLUMN_LIMITS}


def robot_to_dict(message: pb.Robot) -> dict[str, Any]:
    """Gives a robot by its fields' names. `absolute` is None where the description does not say."""
    return {"absolute": None} | _to_dict(message)


def info_to_dict(message: pb.GetPolicyInfoResponse) -> dict[str, Any]:
    info = _to_dict(message)
    info["on_limit"] = _ON_LIMIT_NAMES.get(message.on_limit)
    info["robot"] = robot_to_dict(message.robot) if message.HasField("robot") else None
    if message.HasField("settings"):  # a world model alone has none
        info["settings"].setdefault("guidance_interval", None)
        info["settings"]["action_space"] = ACTION_SPACE_NAMES.get(message.settings.action_space)
    return info


def _violation_to_proto(violation: Violation) -> pb.LimitViolation:
    values: dict[str, Any] = vars(violation) | {"kind": LIMIT_KINDS[violation.kind]}
    if violation.column:  # a client that knows no columns must not take degrees for radians
        values["excess"] = values.pop("excess_rad")
    return pb.LimitViolation(**values)


def _violation_from_proto(message: pb.LimitViolation) -> Violation:
    kind = _LIMIT_KIND_NAMES.get(message.kind, "other")
    excess = message.excess if message.column else message.excess_rad
    return Violation(kind, message.action_index, message.joint_index, excess, message.column, message.unit)


def _write_actions(actions: Any, rows: NDArray[Any], space: str | None) -> None:
    if space in droid.SPACES:
        return droid.write_actions(actions, rows.tolist(), space)
    for row in rows.tolist():
        actions.add(values=row)


def _action_row(action: pb.Action, space: str | None) -> list[float]:
    return droid.read_action(action, space) if space in droid.SPACES else action.values[:]


def _read_noise(message: pb.Noise) -> NDArray[Any]:
    count, rows, width = len(message.values), message.row_count, message.width
    if not rows * width or not 0 < count <= MAX_NOISE_VALUES or count % (rows * width):
        need = f"need row_count * width for each sample, and at most {MAX_NOISE_VALUES} in all"
        raise InputError("noise", f"got {count} values for {rows} rows of {width}, {need}")
    blocks = np.array(message.values, np.float32).reshape(-1, rows, width)
    return blocks[0] if len(blocks) == 1 else blocks


def _read_chunk_guidance(message: Any) -> dict[str, Any]:
    if (schedule := message.prefix_attention_schedule) and schedule not in _SCHEDULE_NAMES:
        raise InputError(SCHEDULE, f"got {schedule}, need a value of PrefixAttentionSchedule that this server knows")
    options = {name: getattr(message, name) for name in GUIDE_NUMBERS if message.HasField(name)}
    if message.previous_actions:
        options[PREVIOUS], options["committed_action_space"] = _read_rows(PREVIOUS, message.previous_actions)
    return options | {SCHEDULE: _SCHEDULE_NAMES.get(schedule)}


def _read_rows(key: str, actions: Sequence[pb.Action]) -> tuple[NDArray[Any], str | None]:
    """Gives a request's actions, and their action space if DROID's fields say it."""
    width = max(len(action.values) or len(action.joint_positions_rad) for action in actions)
    if len(actions) > MAX_STATE_ROWS or width > MAX_STATE_WIDTH:
        problem = f"got {len(actions)} rows of {width} values, need at most {MAX_STATE_ROWS} of {MAX_STATE_WIDTH}"
        raise InputError(key, problem)
    space = "joint_pos" if actions[0].joint_positions_rad else "midtrain"
    stated = None if any(action.values for action in actions) else space
    rows = [_action_row(action, stated) for action in actions]
    for index, row in enumerate(rows):
        if stated and len(row) != droid.WIDTH:
            raise InputError(key, f"action {index} is incomplete; need 7 joint angles in each, or a whole pose")
        if len(row) != (first := len(rows[0])):
            raise InputError(key, f"got {len(row)} values in action {index} but {first} in the first, need the same")
    return np.array(rows), stated


def _write_states(observation: pb.Observation, series: Mapping[str, NDArray[Any]]) -> None:
    for age in range(max(map(len, series.values()), default=0), 0, -1):
        state = observation.state if age == 1 else observation.history.add()
        for key, values in ((key, rows[-age].tolist()) for key, rows in series.items() if age <= len(rows)):
            if key in droid.STATE_FIELDS:
                droid.write_part(state, key, values)
            else:
                (state if key == STATE else state.columns.add(name=name_of(key))).values.extend(values)


def _read_states(observation: pb.Observation) -> dict[str, NDArray[Any]]:
    """Gives each quantity over time. It may start late, but a gap would shift earlier rows to the wrong tick."""
    if (count := len(observation.history)) >= MAX_STATE_ROWS:
        raise InputError("history", f"got {count} states, need fewer than {MAX_STATE_ROWS}")
    series: dict[str, list[list[float]]] = {}
    for index, state in enumerate((*observation.history, observation.state)):
        step = _read_state(state)
        for key, rows in series.items():
            if (width := len(step.get(key, ()))) != len(rows[0]):
                got = f"{width} values in {'state' if index == count else f'history[{index}]'}"
                first = f"{len(rows[0])} in history[{index - len(rows)}]"
                raise InputError(key, f"got {got} but {first}, need the same in each")
        for key, values in step.items():
            if len(values) > MAX_STATE_WIDTH:
                raise InputError(key, f"got {len(values)} values in one state, need at most {MAX_STATE_WIDTH}")
            series.setdefault(key, []).append(values[:])
    return {key: np.array(rows, np.float64) for key, rows in series.items()}


def _read_state(state: pb.RobotState) -> dict[str, Any]:
    """Gives the parts that have values, by their keys."""
    named = [(column.name, column.values) for column in state.columns]
    if state.values:
        named.append((WHOLE_STATE, state.values))
    check_names(STATE, [name for name, _ in named], MAX_NAMED_VALUES)
    check_state_width(sum(len(values) for _, values in named))
    parts = droid.read_state(state) | {state_key(name): values for name, values in named}
    return {key: values for key, values in parts.items() if values}


def _read_images(observation: pb.Observation) -> dict[str, ImageData]:
    check_names(IMAGES, [each.name for each in observation.images], MAX_NAMED_IMAGES)
    views = droid.VIEW_FIELDS if observation.HasField("views") else {}
    messages = {key: getattr(observation.views, field) for key, field in views.items()}
    messages |= {image_key(each.name): each.image for each in observation.images}
    return {key: image for key, each in messages.items() if (image := read_image(key, each)) is not None}


def _seconds(duration: Any) -> float:
    return duration.seconds + duration.nanos / 1e9


def write_image(message: pb.Image, image: ImageData | None) -> None:
    if isinstance(image, bytes):
        message.encoded = image
    elif image is not None:
        message.raw.height_px, message.raw.width_px = image.shape[:2]
        message.raw.rgb = image.tobytes()


def read_image(key: str, message: pb.Image) -> ImageData | None:
    if message.HasField("encoded"):
        return message.encoded
    if not message.HasField("raw"):
        return None
    height, width = message.raw.height_px, message.raw.width_px
    if not height or not width:
        raise InputError(key, f"got width_px {width} and height_px {height}, need both to be positive")
    pixels = message.raw.rgb  # each read of this field copies it
    if len(pixels) != height * width * 3:
        raise InputError(key, f"got {len(pixels)} bytes, need {height * width * 3} for {width}x{height} RGB pixels")
    return np.frombuffer(pixels, np.uint8).reshape(height, width, 3)


def write_video(message: pb.RawVideo, frames: NDArray[Any]) -> None:
    message.frame_count, message.height_px, message.width_px = frames.shape[:3]
    message.rgb = frames.tobytes()


def read_video(key: str, message: pb.RawVideo) -> NDArray[Any]:
    count, height, width, pixels = message.frame_count, message.height_px, message.width_px, message.rgb
    if not pixels or len(pixels) != count * height * width * 3:
        raise InputError(key, f"got {len(pixels)} bytes for {count} RGB frames of {width}x{height}, need 3 a pixel")
    return np.frombuffer(pixels, np.uint8).reshape(count, height, width, 3)
