"""Between the protocol's JSON and the service's types. All of it may take milliseconds, so none runs on the loop."""

import base64
import io
import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from evenstep_client.protocol.images import decode_image, numeric_array
from evenstep_client.protocol.messages import MAX_BATCH_SIZE, STATE, InputError, Request
from evenstep_client.protocol.openpi import read_options
from evenstep_client.protocol.options import stated_options
from evenstep_service.config.options import RequestGeometry
from evenstep_service.runtime.http_policies import RequestWithGeometry
from evenstep_service.runtime.priority.robots import MAX_ROBOT_MESSAGE_BYTES, MAX_ROBOT_PIXELS, count_pixels

_MAX_VALUES = 2**18  # an empty list is 3 bytes as JSON, and 64 as an object
_SIDES = (16, 4096)
_MAX_SHORT_SIDE = 960


def parse_body(body: bytes | bytearray) -> dict[str, Any]:
    if sum(map(body.count, (b",", b"[", b"{"))) > _MAX_VALUES:
        raise InputError("request", f"got more than {_MAX_VALUES} JSON values; send each image as a base64 PNG")
    try:
        message = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError("request", f"got invalid JSON: {error}") from None
    if not isinstance(message, dict):
        raise InputError("request", f"got {_kind(message)}, need a JSON object")
    return message


def batch_items(message: dict[str, Any]) -> list[Any]:
    items = message.get("items")
    if not isinstance(items, list) or not 0 < len(items) <= MAX_BATCH_SIZE:
        got = f"{len(items)} items" if isinstance(items, list) else _kind(items)
        raise InputError("items", f"got {got}, need a list of 1 to {MAX_BATCH_SIZE} requests")
    shared = read_options(message)
    return [_with_defaults(item, shared) if isinstance(item, dict) else item for item in items]


def _with_defaults(item: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    own = {stated.option for stated in stated_options(item)} if options else set()
    return item | {name: value for name, value in options.items() if name not in own}


def read_item(item: Any, decoding: Callable[[list[int]], AbstractContextManager[object]] = nullcontext) -> Request:
    """Reads one observation, within `decoding` of its pixels. Unknown keys are ignored, as on NVIDIA's server."""
    if not isinstance(item, dict):
        raise InputError("request", f"got {_kind(item)}, need a JSON object")
    for key, kind, need in (
        ("image", str, "a base64 PNG"),
        ("prompt", str, "text"),
        ("domain_name", str, "a name such as libero"),
        ("image_size", int, "the image's height, as a whole number"),
    ):
        if type(item.get(key)) is not kind:
            raise InputError(key, f"got {_kind(item.get(key))}, need {need}")
    file = _from_base64(item["image"])
    with decoding([count_pixels(file)]):
        image = _resized(decode_image("image", file), item["image_size"])
    state = {} if item.get("state") is None else {STATE: _state(item["state"])}
    geometry = RequestGeometry(image.shape[0], image.shape[1], item["domain_name"].strip().lower(), bool(state))
    return RequestWithGeometry(item["prompt"], image, state=state, geometry=geometry, **read_options(item))


def has_large_image(item: dict[str, Any]) -> bool:
    """Says whether the image is larger than a robot's, going by the file's header. `read_item` refuses a bad one."""
    if isinstance(text := item.get("image"), str):
        with suppress(InputError):
            return len(text) > MAX_ROBOT_MESSAGE_BYTES or count_pixels(_from_base64(text)) > MAX_ROBOT_PIXELS
    return False


def encode_video(video: NDArray[Any]) -> list[str]:
    """uint8 [frames, height, width, 3] -> a base64 PNG for each frame"""
    frames = []
    for frame in video:
        Image.fromarray(frame).save(file := io.BytesIO(), "PNG", compress_level=1)
        frames.append(base64.b64encode(file.getvalue()).decode())
    return frames


def _from_base64(text: str) -> bytes:
    """Takes a data URL, line breaks, either alphabet and missing padding."""
    data = text.partition(",")[2] if text[:64].lstrip().lower().startswith("data:") else text
    try:
        return base64.urlsafe_b64decode(data + "==")
    except ValueError:
        raise InputError("image", "got text that is not base64, need a base64 PNG") from None


def _resized(image: NDArray[Any], height: int) -> NDArray[Any]:
    low, high = _SIDES
    if not low <= height <= high:
        raise InputError("image_size", f"got {height!r:.20}, need {low} to {high}")
    width = round(image.shape[1] * (height / image.shape[0]))
    if not low <= width <= high or min(height, width) > _MAX_SHORT_SIDE:
        need = f"sides of {low} to {high} pixels, the shorter at most {_MAX_SHORT_SIDE}"
        raise InputError("image_size", f"it makes the image {width}x{height}, need {need}")
    if height == len(image):
        return image
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))


def _state(value: Any) -> NDArray[Any]:
    """In float32, as a recording keeps it."""
    rows = numeric_array("state", value, "a list of numbers, as wide as an action")
    with np.errstate(over="ignore"):  # infinity is refused later
        return np.atleast_2d(rows).astype(np.float32)


def _kind(value: Any) -> str:
    names = {type(None): "nothing", str: "text", list: "a list", dict: "an object"}
    return names.get(type(value)) or f"{value!r:.40}"
