"""Reads tensors from safetensors files one at a time, so that a model is never in memory twice.

The safetensors library maps a file into memory with each of its backends, and a process that touches a mapping after
someone has copied over the file dies of SIGBUS. So the format is read here, with plain reads.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import SEEK_END, BufferedReader
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, Self

import torch

from evenstep_policy.checkpoint import zeros
from evenstep_policy.errors import CheckpointError
from evenstep_policy.fence import check_path
from evenstep_policy.json_files import read_json

SINGLE_FILE = "diffusion_pytorch_model.safetensors"
INDEX_FILE = f"{SINGLE_FILE}.index.json"

_FLOATS = ("BF16", "F16", "F32", "F64")
_DTYPES = {
    "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool, "U8": torch.uint8,
    "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
}  # fmt: skip
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_SCAN_BYTES = 2**16
_HASH_BYTES = 2**18

Stamp = tuple[int, ...]
Shapes = dict[str, tuple[int, ...]]  # by tensor
Digests = Mapping[Path, Mapping[str, str]]  # what `hash_file` gives for each file


class Weights(Protocol):
    @property
    def files(self) -> Mapping[Path, Stamp]:
        """Where the tensors are, and each file's stamp when it was opened."""

    def read(self, name: str) -> torch.Tensor:
        """A tensor that no file backs: overwriting a checkpoint must not change a policy that is being served."""

    def describe(self, name: str, digests: Digests) -> object:
        """Returns JSON values that hold all that `read(name)` depends on, but not which file the tensor is in."""


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it


class _Place(NamedTuple):
    header: Header
    start: int  # bytes from the start of the file
    end: int


def stamp(path: Path) -> Stamp:
    """Changes whenever the file does. Unlike mtime, ctime cannot be put back by `cp -p` or rsync."""
    try:
        status = path.stat()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def hash_file(path: Path) -> dict[str, str]:
    """Reads a file once for its SHA-256, under `file`, and for that of each tensor, under the byte where it starts."""
    whole, digests, edges = hashlib.sha256(), {}, {0}
    with path.open("rb") as file:
        with suppress(ValueError):  # a file in another format is one piece
            edges |= {place.start for place in _read_header(file).values()}
        for start, end in pairwise(sorted({*edges, file.seek(0, SEEK_END)})):
            piece = hashlib.sha256()
            for at in range(file.seek(start), end, _HASH_BYTES):
                whole.update(block := file.read(min(_HASH_BYTES, end - at)))
                piece.update(block)
            digests[str(start)] = piece.hexdigest()
    return digests | {"file": whole.hexdigest()}


def shard_names(folder: Path, single_file: str = SINGLE_FILE) -> list[str]:
    """Lists the files of weights from the index alone, because published folders also hold stray files."""
    if not (index := folder / f"{single_file}.index.json").exists():
        return [single_file]
    shards = read_json(index).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(isinstance(name, str) and "/" not in name for name in names):
        raise CheckpointError(f"{index}: weight_map must map tensors to files in its own folder")
    return sorted(set(names))


def shard_paths(folder: Path, single_file: str = SINGLE_FILE) -> list[Path]:
    return [folder / name for name in shard_names(folder, single_file)]


def check_tensors(origin: object, found: Mapping[str, Header], wanted: Shapes, unread: tuple[str, ...]) -> None:
    if scale := next((name for name in found if name.endswith(("weight_scale", "input_scale"))), None):
        advice = "use the bfloat16 checkpoint, or ModelOpt's FP8 export of it in the diffusers layout"
        raise CheckpointError(f"{origin} is a quantised export whose {scale} cannot be applied; {advice}")
    if missing := [name for name in wanted if name not in found]:
        raise CheckpointError(f"{origin} lacks {len(missing)} of its tensors, starting with {missing[0]}")
    for name, header in found.items():
        if name.startswith(unread):
            continue
        if name not in wanted:
            raise CheckpointError(f"{origin} has a tensor that config.json does not explain: {name}")
        if header.shape != wanted[name]:
            raise CheckpointError(f"{origin}: {name} has shape {header.shape}, config.json needs {wanted[name]}")
        if header.dtype not in _FLOATS:
            raise CheckpointError(f"{origin}: {name} has type {header.dtype}, need one of {', '.join(_FLOATS)}")


class AbsentWeights:
    """Of a checkpoint that has not been downloaded."""

    files: Mapping[Path, Stamp] = {}

    def read(self, name: str) -> torch.Tensor:
        raise CheckpointError(f"{name} has not been downloaded")

    def describe(self, name: str, digests: Digests) -> object:
        return None


class TensorFiles:
    """The tensors of some files, unchecked. `rename` gives our name for a key, or None to leave the tensor out."""

    def __init__(self, paths: Sequence[Path], rename: Callable[[str], str | None]) -> None:
        for path in paths:
            check_path(path)
        self.files = {path: stamp(path) for path in paths}
        self.headers: dict[str, Header] = {}
        self._places: dict[str, tuple[Path, _Place]] = {}
        for path in self.files:
            with self._open(path) as file:
                places = _read_header(file)
                if unwritten := _first_unwritten(file, places):
                    raise _unfinished(path, "ends in zeros", unwritten)
                vital = {key: place for key, place in places.items() if zeros.is_never_zero(key) and rename(key)}
                for key, (_, start, end) in vital.items():  # this finds large holes now, and `read` finds the others
                    if zeros.CHANCE_BYTES <= end - start == _trailing_zeros(file, start, end):
                        raise _unfinished(path, "has a run of zeros", key)
            for key, place in sorted(places.items()):
                if (name := rename(key)) is None:
                    continue
                if name in self.headers:
                    raise CheckpointError(f"{path.parent} holds {name} twice")
                self.headers[name], self._places[name] = place.header, (path, place)

    def checked(self, wanted: Shapes, unread: tuple[str, ...]) -> Self:
        check_tensors(next(iter(self.files)).parent, self.headers, wanted, unread)
        return self

    def read(self, name: str) -> torch.Tensor:
        path, ((shape, dtype), start, end) = self._find(name)
        if dtype not in _DTYPES:
            raise CheckpointError(f"{path}: {name} has type {dtype:.20}, need one of {', '.join(_DTYPES)}")
        tensor = torch.empty(shape, dtype=_DTYPES[dtype], device="cpu")
        data = tensor.view(-1).view(torch.uint8).numpy()
        with self._open(path) as file:
            file.seek(start)
            if file.readinto(data.data) != end - start:
                raise ValueError(f"it ends within {name}")
        if zeros.has_hole(name, shape, data):
            raise _unfinished(path, "has a run of zeros", name)
        return tensor

    def describe(self, name: str, digests: Digests) -> object:
        path, (header, start, end) = self._find(name)
        return header, digests[path][str(start)] if end > start else None

    def _find(self, name: str) -> tuple[Path, _Place]:
        if name not in self._places:
            raise CheckpointError(f"{next(iter(self.files)).parent} lacks the tensor {name}")
        return self._places[name]

    @contextmanager
    def _open(self, path: Path) -> Iterator[BufferedReader]:
        try:
            with path.open("rb") as file:
                yield file
        except (OSError, ValueError) as error:
            self._check_unchanged(path)
            raise CheckpointError(f"{path} is damaged, incomplete or a Git LFS pointer: {error}") from None
        self._check_unchanged(path)

    def _check_unchanged(self, path: Path) -> None:
        if stamp(path) != self.files[path]:
            raise CheckpointError(f"{path} changed while it was being loaded; try again once it is complete")


def _read_header(file: BinaryIO) -> dict[str, _Place]:
    """In the file's order. Raises ValueError unless the tensors fill the rest of the file exactly."""
    if not 0 < (length := int.from_bytes(file.read(8), "little")) <= _MAX_HEADER_BYTES:
        raise ValueError("it does not begin with a header")
    places, at = {}, 8 + length
    try:
        entries = {key: entry for key, entry in json.loads(file.read(length)).items() if key != "__metadata__"}
        for key, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            header, (start, end) = Header(tuple(entry["shape"]), str(entry["dtype"])), entry["data_offsets"]
            are_sizes = all(type(number) is int and number >= 0 for number in (*header.shape, start, end))
            if not are_sizes or 8 + length + start != at or end < start:
                raise ValueError(f"its header misplaces {key!r:.200}")
            if header.dtype in _DTYPES and math.prod(header.shape) * _DTYPES[header.dtype].itemsize != end - start:
                raise ValueError(f"the shape of {key!r:.200} does not fit its bytes")
            places[key] = _Place(header, at, at := at + end - start)
    except (AttributeError, KeyError, TypeError, RecursionError):
        raise ValueError("its header does not describe tensors") from None
    if (actual := file.seek(0, SEEK_END)) != at:
        raise ValueError(f"it has {actual} bytes, and its header describes {at}")
    return places


def _unfinished(path: Path, symptom: str, tensor: str) -> CheckpointError:
    problem = f"{symptom} where {tensor:.200} should be, as an unfinished download does"
    return CheckpointError(f"{path} {problem}; download or copy it again")


def _first_unwritten(file: BinaryIO, places: dict[str, _Place]) -> str | None:
    """A weight that the zeros at the file's end have replaced, if they are not the model's own."""
    last_weight = None
    for key, ((shape, _), start, end) in reversed(places.items()):
        count, size = _trailing_zeros(file, start, end), end - start
        if is_weight := zeros.is_weight(key) and size > 0:
            last_weight = key
        if count < size:
            unexplained = count % (size // shape[0]) if shape and zeros.is_table(key) else count
            return key if is_weight and unexplained >= zeros.CHANCE_BYTES else None
        if is_weight and zeros.is_never_zero(key):
            return key
    return last_weight  # nothing but the header was written


def _trailing_zeros(file: BinaryIO, start: int, end: int) -> int:
    for stop in range(end, start, -_SCAN_BYTES):
        begin = file.seek(max(start, stop - _SCAN_BYTES))
        if (block := file.read(stop - begin)) != bytes(len(block)):
            return end - begin - len(block.rstrip(b"\0"))
    return end - start
