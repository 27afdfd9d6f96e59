"""Turns an observation and its options into the bytes of a request, copying each image once.

A protobuf object would copy the pixels three times: to bytes, into the message, and out again. Protobuf merges the
occurrences of a message field, so the images can follow the rest of the request as a second `observation`.
"""

import io
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from numpy.typing import ArrayLike
from PIL import Image

from evenstep_client._errors import refusing
from evenstep_client.protocol.messages import PINNED, POLICY, ImageData, InputError, Request, name_of
from evenstep_client.protocol.openpi import read_option, read_options, real_number, request_from_dict
from evenstep_client.protocol.proto import request_to_proto, view_field
from evenstep_client.v1 import policy_pb2 as pb

Pieces = list[bytes | memoryview]  # a serialized message, once joined

_MAX_TIMEOUT_S = 10**7
_MAX_JPEG_SIDE = 65_500


class InferOptions(TypedDict, total=False):
    """An option that is left out or None keeps the observation's value, or else the server's choice."""

    seed: int | None
    timeout: float | None  # seconds; left out, it is the client's
    num_steps: int | None
    guidance: float | None
    shift: float | None
    num_samples: int | None
    noise: ArrayLike | None
    previous_actions: ArrayLike | None
    inference_delay: int | None
    execution_horizon: int | None
    prefix_attention_schedule: str | None  # linear, exp, ones or zeros
    max_guidance_weight: float | None
    on_limit: str | None  # report, clamp or refuse
    return_video: bool | None
    pinned_policy_id: str | None  # left out here and in the observation, it is the client's
    policy: str | None  # its name; likewise


@dataclass(frozen=True)
class Encoder:
    default_timeout: float | None
    jpeg_quality: int | None
    default_pin: str | None = None
    default_policy: str | None = None

    def __post_init__(self) -> None:
        _seconds(self.default_timeout)
        read_option(PINNED, PINNED, self.default_pin)
        read_option(POLICY, POLICY, self.default_policy)
        if self.jpeg_quality is not None and not (type(self.jpeg_quality) is int and 1 <= self.jpeg_quality <= 100):
            raise InputError("jpeg_quality", f"got {self.jpeg_quality!r}, need a whole number from 1 to 100, or None")

    @refusing()
    def timeout(self, given: float | None) -> float | None:
        return _seconds(self.default_timeout if given is None else given)

    @refusing()
    def overrides(self, options: InferOptions) -> dict[str, Any]:
        """The attributes of `Request` that the options set."""
        check_known(options, InferOptions)
        names = (name for name in options if name not in ("timeout", "return_video"))
        values = {name: read_option(name, name, options.get(name)) for name in names}
        values["time_budget_s"] = self.timeout(options.get("timeout"))
        values["return_video"] = bool(options.get("return_video"))
        return {name: value for name, value in values.items() if value is not None}

    @refusing()
    def request(
        self, observation: Mapping[str, Any], overrides: dict[str, Any], is_item: bool = False
    ) -> tuple[Pieces, Request]:
        """An InferRequest, which points into the caller's images until it is joined, and what it asks besides them.

        The overrides beat an observation's own options, unless it `is_item` of a batch.
        """
        request = request_from_dict(observation)
        chosen = {POLICY: request.policy or self.default_policy, PINNED: request.pinned_policy_id or self.default_pin}
        changes: dict[str, Any] = chosen | overrides | (read_options(observation) if is_item else {})
        asked = replace(request.without_images(), **changes)
        images = nest(pb.InferRequest, "observation", self._cameras(request))
        return [request_to_proto(asked).SerializeToString(), *images], asked

    def _cameras(self, request: Request) -> Pieces:
        pieces: Pieces = []
        if request.image is not None:  # OpenPI's LIBERO client sends a wrist view beside it
            pieces += nest(pb.Observation, "composite_image", self._image(request.image))
        for key, image in request.images.items():
            if field := view_field(key, request):
                pieces += nest(pb.Observation, "views", nest(pb.CameraViews, field, self._image(image)))
            else:
                name = pb.NamedImage(name=name_of(key)).SerializeToString()
                pieces += nest(pb.Observation, "images", [name, *nest(pb.NamedImage, "image", self._image(image))])
        return pieces

    def _image(self, image: ImageData) -> Pieces:
        if isinstance(image, bytes):
            return nest(pb.Image, "encoded", [image])
        height, width, _ = image.shape
        if self.jpeg_quality is not None and max(height, width) <= _MAX_JPEG_SIDE:
            file = io.BytesIO()
            Image.fromarray(image).save(file, "JPEG", quality=self.jpeg_quality)
            return nest(pb.Image, "encoded", [file.getvalue()])
        size = pb.RawImage(width_px=width, height_px=height).SerializeToString()
        return nest(pb.Image, "raw", [size, *nest(pb.RawImage, "rgb", [image.reshape(-1).data])])


def nest(message_type: Any, field: str, content: Pieces) -> Pieces:
    """A `message_type` that holds only `field`, which is a message or bytes."""
    length_delimited = 2
    tag = message_type.DESCRIPTOR.fields_by_name[field].number << 3 | length_delimited
    return [_varint(tag) + _varint(sum(map(len, content))), *content]


def check_known(options: Mapping[str, Any], kind: type) -> None:
    """Refuses a keyword that the TypedDict `kind` lacks, as Python would for a parameter."""
    if unknown := options.keys() - kind.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(kind.__annotations__)}")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _seconds(timeout: Any) -> float | None:
    seconds = real_number("timeout", timeout)
    if seconds is not None and not 0 < seconds <= _MAX_TIMEOUT_S:
        raise InputError("timeout", f"got {seconds:g}, need seconds above 0 and up to {_MAX_TIMEOUT_S}, or None")
    return seconds
