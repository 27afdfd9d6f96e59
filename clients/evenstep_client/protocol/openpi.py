"""Reads a dict with OpenPI's keys or LeRobot's.

Ordinary variations give the same request as a clean one; ambiguous ones are refused.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep_client.protocol import droid
from evenstep_client.protocol.droid import EEF_POS, EEF_QUAT, EXTERIOR_0, EXTERIOR_2, GRIPPER, JOINTS, WRIST
from evenstep_client.protocol.images import numeric_array, read_image, stacked_frames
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
    PINNED,
    POLICY,
    PREVIOUS,
    SCHEDULE,
    STATE,
    WHOLE_STATE,
    ImageData,
    InputError,
    Reply,
    Request,
    check_names,
    check_state_width,
    image_key,
    read_pin,
    read_policy_name,
    state_key,
)
from evenstep_client.protocol.options import stated_options
from evenstep_client.protocol.proto import ACTION_SPACES, ON_LIMIT, SCHEDULES

_LONE_IMAGE = "observation.image"  # LeRobot's key for a robot's only camera, which we name "image"
_LIBERO_WRIST = "observation/wrist_image"  # OpenPI's LIBERO client sends it, with a state that its policy ignores
_MISSING_CAMERA = re.compile(r"observation[./]\S*image\S*( \(\S+\))?: missing")  # gRPC adds the field in the proto
_SENSED = re.compile(r"(observation/.*image.*|observation\.(images\..*|(image|state)(\..*)?))(?<!_is_pad)")
_MAX_UINT32 = 2**32 - 1
PROTO_FIELDS = {
    "prompt": "observation.prompt",
    IMAGE: "observation.composite_image",
    **{key: f"observation.views.{field}" for key, field in droid.VIEW_FIELDS.items()},
    **{key: f"observation.state.{field}" for key, field in droid.STATE_FIELDS.items()},
    STATE: "observation.state.values",
    "history": "observation.history",
    "num_steps": "sampling.num_steps",
    "guidance": "sampling.guidance",
    "shift": "sampling.shift",
    **{key: f"chunk_guidance.{key}" for key in (PREVIOUS, SCHEDULE, *GUIDE_NUMBERS)},
}


def request_from_dict(observation: Mapping[str, Any]) -> Request:
    """Reads an observation and its options. Unknown keys are ignored, and a value of None counts as absent.

    Where OpenPI's keys say enough, LeRobot's are not read: a DROID client may keep anything under them.
    """
    if not isinstance(observation, Mapping):
        raise InputError("observation", f"got {type(observation).__name__}, need a dict with keys such as {IMAGE!r}")
    own_state, prompt, views = _droid_state(observation), _prompt(observation), _views(observation)
    images = views or _named_images(observation)
    state = own_state if views and own_state else own_state | _named_state(observation)
    if IMAGE in views and not own_state and observation.get(_LIBERO_WRIST) is not None:
        images[image_key("wrist_image")] = read_image(_LIBERO_WRIST, observation[_LIBERO_WRIST])
    frames = stacked_frames(observation.get(IMAGE if IMAGE in views else WRIST))
    is_alike = frames > 1 and any(len(rows) == frames for key, rows in state.items() if key not in (GRIPPER, EEF_QUAT))
    return Request(
        prompt=prompt,
        image=images.pop(IMAGE, None),
        images=images,
        state=state,
        stacked_frames=frames if is_alike else 0,
        labels=Labels.from_dict(observation),
        **read_options(observation),
        **_committed(observation, bool(own_state)),
    )


def read_options(observation: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the attributes of `Request` that the options in a dict set."""
    options: dict[str, Any] = {}
    for option, key, given in stated_options(observation):
        first = options.setdefault(option, value := read_option(option, key, given))
        if first is not value and not np.array_equal(first, value):
            raise InputError(key, f"got {value!s:.80}, and {first!s:.80} under another of its names; need one")
    return options


def read_option(option: str, key: str, value: Any) -> Any:
    """Checks the value of one option, which errors call `key`."""
    if option == PINNED:
        return read_pin(value)
    if option == POLICY:
        return read_policy_name(value)
    if option == "on_limit":
        return _choice(key, value, ON_LIMIT)
    if option == SCHEDULE:  # LeRobot writes them in capitals
        return _choice(key, value.lower() if isinstance(value, str) else value, SCHEDULES)
    if option == "noise":
        return None if value is None else _noise(key, value)
    if option == PREVIOUS:
        return _rows(key, value) if _has_rows(key, value) else None
    if option in ("seed", "num_steps", "num_samples", "inference_delay", "execution_horizon"):
        return whole_number(key, value, lowest=int(option.startswith("num_")))
    return real_number(key, value)


def with_keys_that_came(refusal: str, keys: Iterable[Any]) -> str:
    """Adds a dict's keys to the refusal of a missing camera. The policy cannot name those that were not read."""
    if not _MISSING_CAMERA.match(refusal):
        return refusal
    names = [repr(key[:60]) for key in islice(keys, 32) if isinstance(key, str | bytes)]
    return f"{refusal}. The observation's keys are {', '.join(names)}"


def is_sensed(key: Any) -> bool:
    """Whether a key is an image's or a state's."""
    return key in droid.STATE_FIELDS or (isinstance(key, str) and bool(_SENSED.fullmatch(key)))


def is_depth(key: str) -> bool:
    """Whether a named image says that it is a depth map, which no camera of a Cosmos3 policy gives."""
    return key.startswith(_LONE_IMAGE) and "depth" in key.lower()


def real_number(key: str, value: Any) -> float | None:
    if value is None:
        return None
    array = numeric_array(key, value, "a number")
    if array.size != 1:
        raise InputError(key, f"got shape {array.shape}, need one number")
    if not math.isfinite(array.item()):
        raise InputError(key, f"got {array.item()}, need a finite number")
    return float(array.item())


def whole_number(key: str, value: Any, lowest: int = 0) -> int | None:
    number = real_number(key, value)
    if number is None:
        return None
    if not number.is_integer() or not lowest <= number <= _MAX_UINT32:
        raise InputError(key, f"got {number:.15g}, need a whole number, at least {lowest} and below 2**32")
    return int(number)


def _choice(key: str, value: Any, choices: Mapping[str, Any]) -> str | None:
    if value is not None and not (isinstance(value, str) and value in choices):
        got = repr(value[:40]) if isinstance(value, str) else type(value).__name__
        raise InputError(key, f"got {got}, need one of {', '.join(choices)}")
    return value


def _noise(key: str, value: Any) -> NDArray[Any]:
    need = f"[chunk, model width], or one such block for each sample, with at most {MAX_NOISE_VALUES} values"
    array = numeric_array(key, value, f"numbers shaped {need}")
    if array.ndim not in (2, 3) or not 0 < array.size <= MAX_NOISE_VALUES:
        raise InputError(key, f"got shape {array.shape}, need {need}")
    return array.astype(np.float64)


def _has_rows(key: str, value: Any) -> bool:
    return value is not None and numeric_array(key, value, "numbers shaped [rows, width]").size > 0


def _committed(observation: Mapping[str, Any], droid_state: bool) -> dict[str, Any]:
    value = observation.get(COMMITTED)
    space = _choice("committed_action_space", observation.get("committed_action_space"), ACTION_SPACES)
    if not _has_rows(COMMITTED, value):
        return {"committed_action_space": space}
    rows = _rows(COMMITTED, value, droid.WIDTH if space in droid.SPACES or (droid_state and not space) else None)
    unstated = "joint_pos" if rows.shape[1] == droid.WIDTH else "unknown"
    return {"committed_actions": rows, "committed_action_space": space or unstated}


def prompt_key(observation: Mapping[str, Any]) -> str:
    return "task" if observation.get("prompt") is None and observation.get("task") is not None else "prompt"


def _prompt(observation: Mapping[str, Any]) -> str:
    key = prompt_key(observation)
    if (value := observation.get(key)) is None:
        raise InputError(key, "missing; need the task in words, such as 'Pick up the cup'")
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    elif isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if not isinstance(value, str | bytes | bytearray):
        raise InputError(key, f"got {type(value).__name__}, need one string")
    try:
        return (value.encode() if isinstance(value, str) else value).decode()
    except UnicodeError as error:
        raise InputError(key, f"got text that is not valid Unicode ({error.args[-1]}), need UTF-8") from None


def _views(observation: Mapping[str, Any]) -> dict[str, ImageData]:
    """The images under OpenPI's keys. Beside observation/image, the others are not read."""
    keys = [key for key in (IMAGE, EXTERIOR_0, *droid.VIEW_FIELDS) if observation.get(key) is not None]
    if IMAGE not in keys and EXTERIOR_0 in keys and EXTERIOR_2 in keys:
        raise InputError(EXTERIOR_0, f"got it and {EXTERIOR_2}, need two exterior views, numbered 1 and 2 or 0 and 1")
    return {key: read_image(key, observation[key]) for key in ([IMAGE] if IMAGE in keys else keys)}


def _named_images(observation: Mapping[str, Any]) -> dict[str, ImageData]:
    keys = [*_keys_under(observation, IMAGES), *_keys_under(observation, _LONE_IMAGE, "image")]
    check_names(IMAGES, [name for name, _ in keys], MAX_NAMED_IMAGES)
    images, left_out = {}, []
    for name, key in keys:
        shape: tuple[int, ...] = getattr(observation[key], "shape", ())
        try:
            if len(shape) == 4 and shape[0] > 1:  # to LeRobot a batch, of which only the last would be answered
                raise InputError(key, f"got shape {tuple(shape)}, need one image or a batch of one")
            images[image_key(name)] = read_image(key, observation[key])
        except InputError as error:
            # Only the server knows the policy's cameras, and it names any that is missing.
            if not is_depth(key) and sum(size != 1 for size in shape) != 2:  # 2 is a single channel
                raise
            left_out.append(error)
    if left_out and not images:
        raise left_out[0]
    return images


def _named_state(observation: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    keys = _keys_under(observation, STATE, WHOLE_STATE)
    check_names(STATE, [name for name, _ in keys], MAX_NAMED_VALUES)
    state, width, left_out = {}, 0, []
    for name, key in keys:
        try:
            rows = _rows(key, observation[key], booleans=name != WHOLE_STATE)
        except InputError as error:
            if name == WHOLE_STATE:
                raise
            left_out.append(error)  # as with cameras
            continue
        state[state_key(name)], width = rows, width + rows.shape[1]
        check_state_width(width)
    if left_out and not state:
        raise left_out[0]
    return state


def _droid_state(observation: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """Beside joints, a pose in another form is left out. A policy that needs it will say that it is missing."""
    state = {}
    for key, width in ((JOINTS, None), (EEF_POS, 3), (EEF_QUAT, 4)):
        with suppress(InputError) if JOINTS in state else nullcontext():
            if observation.get(key) is not None:
                state[key] = _rows(key, observation[key], width)
    if observation.get(GRIPPER) is not None:
        state[GRIPPER] = _gripper(observation[GRIPPER], {len(state[key]) for key in (JOINTS, EEF_POS) if key in state})
    return {key: state[key] for key in droid.STATE_FIELDS if key in state}


def _keys_under(observation: Mapping[str, Any], stem: str, own_name: str | None = None) -> list[tuple[str, str]]:
    """(NAME, key) for each key `stem.NAME`, and for `stem` itself if it has a name."""
    prefix = f"{stem}."
    keys = [(key[len(prefix) :], key) for key in observation if isinstance(key, str) and key.startswith(prefix)]
    keys += [(own_name, stem)] if own_name else []
    # A frame of a LeRobot data set has a mask `KEY_is_pad` beside each key that it stacks over time.
    return [(name, key) for name, key in keys if observation.get(key) is not None and not key.endswith("_is_pad")]


def _rows(key: str, value: Any, width: int | None = None, booleans: bool = False) -> NDArray[Any]:
    """[T, width], from one row, several, or a batch of one."""
    across = width or ("joints" if key == JOINTS else "values")
    need = f"[{across}] or [time, {across}]"
    array = numeric_array(key, value, f"numbers shaped {need}", booleans)
    rows = np.atleast_2d(array[0] if array.ndim == 3 and len(array) == 1 else array)
    if rows.ndim != 2 or not rows.size or rows.shape[1] > MAX_STATE_WIDTH or width not in (None, rows.shape[1]):
        raise InputError(key, f"got shape {array.shape}, need {need}")
    if len(rows) > MAX_STATE_ROWS:
        raise InputError(key, f"got {len(rows)} time steps, need at most {MAX_STATE_ROWS}")
    return rows.astype(np.float64)


def _gripper(value: Any, time_steps: set[int]) -> NDArray[Any]:
    """[T, 1]. A flat list is a history only if the arm's state is as long; otherwise it may be one value per finger."""
    array = numeric_array(GRIPPER, value, "a number from 0 (open) to 1 (closed)", booleans=True)
    if array.ndim == 1 and len(array) in time_steps:
        array = array[:, None]
    if array.ndim and array.shape[-1] > 1:
        problem = f"got shape {array.shape}, which could be fingers or time steps; need one number, or [time, 1]"
        raise InputError(GRIPPER, problem)
    return _rows(GRIPPER, array, width=1, booleans=True)


def reply_to_dict(reply: Reply) -> dict[str, Any]:
    """Gives what `infer` returns. Unasked, `actions` is its only array: OpenPI's ActionChunkBroker cuts all."""
    timing = {f"{stage}_ms": seconds * 1000 for stage, seconds in reply.timings_s.items()}
    result = {
        "actions": reply.actions,
        "action_space": reply.action_space,
        "rate_hz": reply.rate_hz,
        "seed": reply.seed,
        "prompt_tokens": reply.prompt_tokens,
        "forward_passes": reply.forward_passes,
        "policy_fingerprint": reply.policy_fingerprint,
        "request_id": reply.request_id,
        "limit_violations": "; ".join(map(str, reply.violations)),
        "clamped": reply.clamped,
        "warnings": "; ".join(reply.warnings),
        "policy": reply.policy,
        "policy_id": reply.policy_id,
        "columns": json.dumps(reply.columns),
        "server_timing": timing | {"infer_ms": timing.get("total_ms", 0.0)},
    } | ({} if reply.video is None else {"video": reply.video})
    if reply.samples:
        actions, violations, clamped = zip(*reply.samples, strict=True)
        result |= {"samples": np.stack(actions), "spread": reply.spread, "sample_clamped": list(clamped)}
        result["sample_limit_violations"] = ["; ".join(map(str, each)) for each in violations]
    return result


def proto_field(key: str) -> str:
    """The path in InferRequest of an OpenPI key or option name."""
    for stem, path in ((IMAGES, IMAGES), (STATE, f"{STATE}.columns")):
        if key.startswith(f"{stem}."):
            return f"{path}[name={key[len(stem) + 1 :]}]"
    return PROTO_FIELDS.get(key, key)
