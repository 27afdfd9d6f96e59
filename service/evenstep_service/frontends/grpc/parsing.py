"""Parses a client's protobuf message, after checking that parsing cannot blow it up.

Two bytes on the wire make an empty submessage, so 64 MiB of them would become gigabytes.
"""

from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES, InputError

M = TypeVar("M", bound=Message)

MAX_FIELDS = 100_000
_HARMLESS_BYTES = 2 * MAX_FIELDS
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


def parse(kind: type[M], data: bytes, max_bytes: int = MAX_MESSAGE_BYTES) -> M:
    if len(data) > max_bytes:  # Ray's proxy has a limit of its own
        raise InputError("request", f"got {len(data)} bytes, need at most {max_bytes}")
    try:
        if len(data) > _HARMLESS_BYTES:
            _count_fields(kind.DESCRIPTOR, data, 0, len(data), 0)
        return kind.FromString(data)
    except (DecodeError, IndexError):
        problem = f"got {len(data)} bytes that do not parse, need {kind.DESCRIPTOR.name} with its strings in UTF-8"
        raise InputError("request", problem) from None


def _count_fields(descriptor: Any, data: bytes, position: int, end: int, count: int) -> int:
    """Our messages do not contain themselves, so the depth is bounded."""
    while position < end:
        if (count := count + 1) > MAX_FIELDS:
            raise InputError("request", f"got more than {MAX_FIELDS} fields, need fewer states or observations")
        tag, position = _varint(data, position)
        if tag & 7 == 0:
            position = _varint(data, position)[1]
        elif tag & 7 == 2:
            length, position = _varint(data, position)
            known = descriptor.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
            if known is not None and known.message_type is not None:
                count = _count_fields(known.message_type, data, position, position + length, count)
            position += length
        elif tag & 7 in _FIXED_SIZES:
            position += _FIXED_SIZES[tag & 7]
        else:
            raise DecodeError
    return count


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[position + index] & 0x7F) << 7 * index
        if data[position + index] < 0x80:
            return value, position + index + 1
    raise DecodeError
