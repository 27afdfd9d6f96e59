"""OpenPI's msgpack, with numpy arrays as maps.

`msgpack.unpackb` cannot read a client's message safely: one byte makes an empty list, so 64 MiB would become
gigabytes, all while holding the GIL. This reader counts before it allocates, and leaves pixels in the message.
"""

import math
import re
import struct
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES, InputError
from evenstep_policy.settings import MAX_PROMPT_BYTES

MAX_DEPTH = 16
_MAX_AXES = 8
_BULK_NUMBERS = range(32, 8193)  # a list with this many numbers, such as a row of pixels, is left to the library
_DTYPE = re.compile(r"[<>|=]?([biuf]\d\d?|[SU]\d{1,8})|bool|u?int\d\d?|float\d\d")

_KEY_TYPES = (str, bytes, int, float, type(None))
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + index: struct.Struct(f">{code}") for index, code in enumerate("fdBHIQbhiq")}
# First byte: the kind of value, and how many bytes give its length.
_SIZED = {
    first + index: (kind, width)
    for kind, first, widths in (
        ("bytes", 0xC4, (1, 2, 4)),
        ("extension", 0xC7, (1, 2, 4)),
        ("text", 0xD9, (1, 2, 4)),
        ("list", 0xDC, (2, 4)),
        ("map", 0xDE, (2, 4)),
    )
    for index, width in enumerate(widths)
}
# First byte: the kind of value, and its length.
_SHORT = {
    first + index: (kind, length)
    for kind, first, lengths in (
        ("map", 0x80, range(16)),
        ("list", 0x90, range(16)),
        ("text", 0xA0, range(32)),
        ("extension", 0xD4, (1, 2, 4, 8, 16)),
    )
    for index, length in enumerate(lengths)
}


@dataclass(frozen=True)
class Budget:
    values: int = 100_000  # Python objects
    listed_numbers: int = 8_400_000  # in regular nested lists: three 720p images
    copied_bytes: int = MAX_MESSAGE_BYTES


class OverBudget(InputError):
    pass


class Extension:
    """A msgpack extension, such as a timestamp. It is harmless under a key that nothing reads."""


def pack(value: Any) -> bytes:
    return msgpack.packb(value, default=_numpy_to_plain)


def unpack(message: bytes, budget: Budget) -> dict[Any, Any]:
    """Raises only `InputError`. Arrays may be views of `message`; text that is too long or not UTF-8 stays bytes."""
    return _Reader(message, budget).read_message()


def _numpy_to_plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}
    return value.item()


class _Reader:
    def __init__(self, message: bytes, budget: Budget) -> None:
        self._data, self._position = memoryview(message), 0
        self._budget, self._left = budget, vars(budget).copy()
        self._key = "request"  # the top-level key being read, for errors
        self._bulk = True

    def read_message(self) -> dict[Any, Any]:
        kind, length = self._header()
        if kind != "map":
            raise self._error(f"got {len(self._data)} bytes of something else, need a binary frame with a msgpack map")
        self._spend("values", 2 * length)
        message: dict[Any, Any] = {}
        for _ in range(length):
            key = self._map_key(message, 1)
            self._key = key if isinstance(key, str) and key.isprintable() and 0 < len(key) <= 80 else "request"
            message[key] = self._value(1)
            self._key = "request"
        if extra := len(self._data) - self._position:
            raise self._error(f"got {extra} more bytes after the map, need one msgpack map in each frame")
        return message

    def _value(self, depth: int, as_view: bool = False) -> Any:
        start = self._position
        kind, content = self._header()
        if kind in ("number", "constant"):
            return content
        if kind in ("list", "map"):
            if depth >= MAX_DEPTH:
                raise self._error(f"got more than {MAX_DEPTH} levels of nesting, need fewer")
            return self._list(start, content, depth + 1) if kind == "list" else self._map(content, depth + 1)
        if kind == "extension":
            self._take(1 + content)
            return Extension()
        view = self._take(content)
        if kind == "bytes" and as_view:
            return view
        self._spend("copied_bytes", content)
        return _text(bytes(view)) if kind == "text" else bytes(view)

    def _header(self) -> tuple[str, Any]:
        """The next value's kind, and either the value or its length."""
        try:
            first = self._data[self._position]
        except IndexError:
            raise self._cut_off() from None
        self._position += 1
        if first in _SHORT:
            return _SHORT[first]
        if first < 0x80 or first >= 0xE0:
            return "number", first if first < 0x80 else first - 256
        if first in _NUMBERS:
            return "number", _NUMBERS[first].unpack(self._take(_NUMBERS[first].size))[0]
        if first in _CONSTANTS:
            return "constant", _CONSTANTS[first]
        if first in _SIZED:
            kind, width = _SIZED[first]
            return kind, int.from_bytes(self._take(width))
        raise self._error(f"got byte {first:#x} at offset {self._position - 1}, need valid msgpack")

    def _map(self, length: int, depth: int) -> Any:
        self._spend("values", 2 * length)
        entries: dict[Any, Any] = {}
        for _ in range(length):
            key = self._map_key(entries, depth)
            entries[key] = self._value(depth, as_view=key == "data")
        if "__ndarray__" in entries:
            return self._array(entries.get("dtype"), entries.get("shape"), entries.get("data"))
        if "__npgeneric__" in entries:
            self._dtype(entries.get("dtype"))
            if isinstance(value := entries.get("data"), memoryview):
                self._spend("copied_bytes", len(value))
                return bytes(value)
            if not isinstance(value, int | float | str | bytes):
                raise self._error(f"got a numpy scalar holding {type(value).__name__}, need a number or text")
            return value
        if entries.keys() >= {"nd", "type", "data"}:  # msgpack-numpy, whose object arrays are pickles
            return self._array(entries["type"], entries.get("shape") if entries["nd"] is True else [], entries["data"])
        return entries

    def _map_key(self, entries: dict[Any, Any], depth: int) -> Any:
        key = self._value(depth)
        if not isinstance(key, _KEY_TYPES):
            raise self._error(f"got a key of type {type(key).__name__}, need a string")
        key = _text(key) if isinstance(key, bytes) else key
        if key in entries:
            raise self._error(f"got the key {_brief(key)} twice, need it once")
        return key

    def _list(self, start: int, length: int, depth: int) -> Any:
        shape = self._shape_ahead(length) if self._bulk else ()
        count = math.prod(shape)
        if count > self._left["listed_numbers"]:
            self._spend("listed_numbers", count)  # refuses a whole image before reading its first row
        if count in _BULK_NUMBERS and depth + len(shape) <= MAX_DEPTH:
            self._spend("listed_numbers", count)
            if (array := self._numbers(start, shape)) is not None:
                return array
            self._bulk = False  # failed attempts would add up
        self._spend("values", length)
        return [self._value(depth) for _ in range(length)]

    def _shape_ahead(self, length: int) -> tuple[int, ...]:
        """The shape that this list has if it is a regular block of numbers, going by its first elements."""
        position, shape, kind = self._position, [length], "list"
        while kind == "list" and shape[-1] and len(shape) <= _MAX_AXES:
            kind, content = self._header()
            if kind == "list":
                shape.append(content)
        self._position = position
        return tuple(shape) if kind == "number" else ()

    def _numbers(self, start: int, shape: tuple[int, ...]) -> NDArray[Any] | None:
        longest = sum(5 * math.prod(shape[:axis]) for axis in range(len(shape))) + 9 * math.prod(shape)
        only_lists = {f"max_{kind}_len": 0 for kind in ("str", "bin", "map", "ext")}
        unpacker = msgpack.Unpacker(max_buffer_size=longest, max_array_len=max(shape), use_list=False, **only_lists)
        unpacker.feed(self._data[start : start + longest])
        try:
            array = np.array(unpacker.unpack())
        except (ValueError, msgpack.UnpackException):
            return None
        if array.shape != shape or array.dtype.kind not in "iuf":
            return None
        self._position = start + unpacker.tell()
        return array

    def _array(self, name: Any, shape: Any, data: Any) -> NDArray[Any]:
        dtype = self._dtype(name)
        is_shape = isinstance(shape, list) and len(shape) <= _MAX_AXES
        if not is_shape or not all(type(length) is int and length >= 0 for length in shape):
            raise self._error(f"got an array without a valid shape, need up to {_MAX_AXES} lengths, none negative")
        size = math.prod(shape) * dtype.itemsize
        if not isinstance(data, memoryview) or len(data) != size:
            got = f"{len(data)} bytes" if isinstance(data, memoryview) else f"data of type {type(data).__name__}"
            raise self._error(f"got {got}, need {size} bytes for {dtype.name} {tuple(shape)}")
        if not size:  # nothing above has bounded its other axes
            if math.prod(filter(None, shape)) > MAX_MESSAGE_BYTES:
                raise self._error(f"got an empty array of shape {tuple(shape)}, need shorter axes")
            return np.zeros(shape, dtype if dtype.itemsize else "U1") if 0 in shape else np.broadcast_to("", shape)
        if dtype.kind == "U":
            self._spend("copied_bytes", size)
            if np.frombuffer(data, f"{dtype.str[0]}u4").max() > 0x10FFFF:
                raise self._error("got a string array that is not valid Unicode, need UTF-32")
        return np.frombuffer(data, dtype).reshape(shape)

    def _dtype(self, name: Any) -> np.dtype[Any]:
        name = _text(name) if isinstance(name, bytes) else name
        try:
            if isinstance(name, str) and _DTYPE.fullmatch(name):
                return np.dtype(name)
        except TypeError:
            pass
        raise self._error(f"got dtype {_brief(name)}, need numbers or text, such as '|u1' or '<f4'")

    def _take(self, size: int) -> memoryview:
        start, self._position = self._position, self._position + size
        if self._position > len(self._data):
            raise self._cut_off()
        return self._data[start : self._position]

    def _spend(self, what: str, amount: int) -> None:
        self._left[what] -= amount
        if self._left[what] < 0:
            limit = f"{getattr(self._budget, what)} {what.replace('_', ' ')}"
            raise OverBudget(self._key, f"got more than {limit} in one message, need fewer; send numpy arrays")

    def _cut_off(self) -> InputError:
        return self._error(f"got a message cut off after {len(self._data)} bytes, need a complete msgpack map")

    def _error(self, problem: str) -> InputError:
        return InputError(self._key, problem)


def _text(raw: bytes) -> str | bytes:
    try:
        return raw.decode() if len(raw) <= MAX_PROMPT_BYTES else raw
    except UnicodeError:
        return raw


def _brief(value: Any) -> str:
    return repr(value[:40]) if isinstance(value, str | bytes) else f"of type {type(value).__name__}"
